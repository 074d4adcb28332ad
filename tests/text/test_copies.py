import json
import shutil

import pytest

from tests.support import DISTILBERT, SMALL_NLI, assert_close, corpus, folder_of
from torchbertscore import BERTScoreWarning, Scorer, compare


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(folder_of(SMALL_NLI), tmp_path / "encoder")


@pytest.mark.slow
@pytest.mark.filterwarnings("error::torchbertscore.BERTScoreWarning")
def test_a_copied_folder_gets_the_layer_and_the_baseline_of_its_original(copy):
    ours, theirs = (Scorer(m, lang="en", rescale_with_baseline=True) for m in (copy, SMALL_NLI))
    assert ours.settings.num_layers == 10 and ours.signature == theirs.signature
    scores = ours.score(*corpus(3)), theirs.score(*corpus(3))
    assert_close(*scores, 0)
    assert compare(*scores).difference == 0
    assert Scorer(copy, num_layers=3).settings.num_layers == 3


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["weights", "config"])
def test_a_folder_that_differs_in_one_value_is_no_copy(changed, copy):
    if changed == "config":
        config = json.loads((copy / "config.json").read_text())
        (copy / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 0.1}))
    else:
        with (copy / "model.safetensors").open("r+b") as file:
            file.seek(100_000)  # past the header, and between two of the sampled stretches
            file.write(bytes(4))
    with pytest.warns(BERTScoreWarning, match="no tuned layer"):
        assert Scorer(copy).settings.num_layers == 9


@pytest.mark.shared
@pytest.mark.parametrize(
    "model", [DISTILBERT, "roberta-base", "bert-base-multilingual-cased", "xlm-roberta-base"]
)
def test_the_catalog_has_the_digests_of_what_the_hub_serves(model):
    assert Scorer(folder_of(model)).signature == Scorer(model).signature
