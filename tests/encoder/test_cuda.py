"""Random weights only, so that these run with no network."""

import gc

import pytest
import torch

from tests.support import assert_close, corpus
from tests.tiny import MODELS, save_tiny
from torchbertscore import BERTScore, Scorer
from torchbertscore.encoder.attention import varlen_works

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("ignore::torchbertscore.BERTScoreWarning"),
]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
def test_cuda_agrees_with_the_cpu_with_tf32_on(name, dtype, tolerance, tmp_path, monkeypatch):
    save_tiny(name, tmp_path)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    expected = Scorer(tmp_path, num_layers=2, device="cpu").score(*corpus(40))
    scorer = Scorer(tmp_path, num_layers=2, device="cuda", encoder_dtype=dtype, offload=True)
    for _ in range(2):  # the second time from the cache
        assert_close(scorer.score(*corpus(40)), expected, tolerance)


def test_the_variable_length_kernel_is_used():
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("the kernel needs Ampere or later")
    assert varlen_works(torch.device("cuda", 0), torch.float16, 64)


def test_offload_gives_all_memory_back(tmp_path):
    save_tiny("bert", tmp_path)
    Scorer(tmp_path, num_layers=1, offload=True).score(*corpus(4))  # cuBLAS keeps a workspace
    metric = BERTScore(tmp_path, num_layers=2).cuda()
    gc.collect()
    before = torch.cuda.memory_allocated()
    metric.update(*corpus(200))
    assert metric.compute()["bertscore_f1"].is_cuda
    assert torch.cuda.memory_allocated() == before
