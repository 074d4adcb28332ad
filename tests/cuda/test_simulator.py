"""Faults that the simulated device must catch, or the other tests here would prove little."""

import pytest
import torch

from tests.cuda.devices import ON_GPU, SIMULATED, on
from tests.internals import encoder as internals
from tests.support import assert_close, corpus

pytestmark = [*ON_GPU, SIMULATED]


def test_a_tensor_left_on_the_host(bert, monkeypatch):
    internals.replace_upload_in_matching(monkeypatch, lambda array, device: torch.from_numpy(array))
    with pytest.raises(RuntimeError, match="two devices"):
        on("cuda", bert).score(*corpus(4))


def test_a_read_before_an_asynchronous_copy_has_ended():
    copied = torch.ones(3, device="cuda").to("cpu", non_blocking=True)
    for read in (torch.Tensor.numpy, torch.Tensor.tolist, torch.sum):
        with pytest.raises(RuntimeError, match="before its copy from the GPU had ended"):
            read(copied)
    torch.cuda.synchronize()
    assert copied.tolist() == [1, 1, 1]


def test_tf32_left_on(bert, monkeypatch, tf32):
    scorer, exact = on("cuda", bert, cache_bytes=0), on("cpu", bert).score(*corpus(20))
    assert_close(scorer.score(*corpus(20)), exact)
    internals.ignore_the_trainers_precision(monkeypatch)
    assert (scorer.score(*corpus(20)).f1 - exact.f1).abs().max() > 1e-5


def test_a_wait_inside_the_loop(bert, monkeypatch, counted):
    scorer = on("cuda", bert, cache_bytes=0)
    scorer.score(*corpus(4))
    with counted() as counts:
        scorer.score(*corpus(4))
    assert counts["wait"] == 1
    internals.replace_upload_in_matching(monkeypatch, lambda x, device: torch.tensor(x).to(device))
    with counted() as counts:
        scorer.score(*corpus(4))
    assert counts["wait"] > 1


def test_memory_is_counted_by_storage():
    before = torch.cuda.memory_allocated()
    view = torch.zeros(1000, device="cuda")[:10]
    assert view.is_cuda and torch.cuda.memory_allocated() == before + 4000
    del view
    assert torch.cuda.memory_allocated() == before
