import pytest
import transformers


@pytest.fixture(autouse=True)
def original():
    assert transformers.__version__ == "4.46.3", "run these with `make test-oracle`"
    import bert_score

    return bert_score
