import pytest
import torch

from tests.cuda.devices import ON_GPU
from tests.support import IS_SIMULATED, ROOT, run, torchrun, with_cuda

pytestmark = ON_GPU

NCCL = pytest.param("nccl", marks=pytest.mark.skipif(IS_SIMULATED, reason="NCCL is not simulated"))


@pytest.mark.parametrize("backend", [NCCL, "gloo"])
def test_ranks_agree_and_end_with_one_signature(bert, backend):
    """NCCL needs a GPU for each rank. Under gloo, two ranks can share one."""
    ranks = min(2, torch.cuda.device_count()) if backend == "nccl" else 2
    program = with_cuda(ROOT / "tests/programs/cuda_ranks.py", backend, bert)
    assert run(*torchrun(ranks), *program, cuda=True).count("passed") == ranks
