import pytest
import torch

from tests.internals import encoder as internals
from tests.tiny import save_tiny


@pytest.fixture(autouse=True)
def gpu_by_default(monkeypatch):
    internals.use_the_gpu_by_default(monkeypatch)


@pytest.fixture
def fresh(monkeypatch):
    internals.as_in_a_new_process(monkeypatch)


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    save_tiny("bert", folder, hidden_size=128, intermediate_size=512)
    return folder


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """As wide as bert-base, which is where "auto" leaves float32."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 768, "intermediate_size": 1024, "num_attention_heads": 12}
    save_tiny("bert", folder, **sizes, initializer_range=0.03)
    return folder


@pytest.fixture
def counted():
    """Imported only here, since on a real GPU the simulator must stay out of the process."""
    from tests.simulator.card import counted

    return counted
