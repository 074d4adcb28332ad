import os

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    GRADIO_ANALYTICS_ENABLED="False",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    MPLBACKEND="Agg",
    MASTER_ADDR="127.0.0.1",
)
if os.path.exists("/sys/class/net/lo"):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

from tests.internals.core import record_embedded
from tests.support import SMALL
from torchbertscore import Scorer


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():  # `make test-simulated` runs them
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("cuda")])
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]


@pytest.fixture(scope="session", autouse=True)
def cpu_by_default():
    """The same arithmetic on every machine. Tests that want a GPU name it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchbertscore.encoder.device.best_device", lambda: torch.device("cpu"))
        yield


@pytest.fixture(scope="session")
def scorer():
    return Scorer(SMALL, cache_bytes=0)


@pytest.fixture
def embedded(monkeypatch):
    """The ids of every text that reaches an encoder from now on."""
    return record_embedded(monkeypatch)
