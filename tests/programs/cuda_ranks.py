"""torchrun cuda_ranks.py BACKEND MODEL. Each rank checks against the one-process CPU result."""

import sys

import pytest
import torch
import torch.distributed as dist

from tests.cuda import faults
from tests.support import assert_close, corpus
from torchbertscore import BERTScore, Scorer


def main(backend, model):
    dist.init_process_group(backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.cuda.set_device(rank % torch.cuda.device_count())
    settings = {"num_layers": 2, "idf": True, "encoder_dtype": "float32"}
    preds, refs = corpus(31)
    alone = Scorer(model, device="cpu", **settings).score(preds, refs)
    for home in ("cuda", "cpu"):
        metric = BERTScore(model, **settings).to(home)
        metric.update(preds[rank::size], refs[rank::size], ids=range(rank, 31, size))
        assert metric.compute()["bertscore_f1"].device.type == home
        assert_close(metric.scores(), alone, 1e-5)
    if rank == 1:
        faults.nan_kernel(pytest.MonkeyPatch())
    metric = BERTScore(model, **settings | {"encoder_dtype": "float16"}).cuda()
    metric.update(preds[rank::size], refs[rank::size], ids=range(rank, 31, size))
    scores = metric.scores()
    assert_close(scores, alone, 1e-5)
    if size > 1:  # only rank 1 has stepped down, and both say so in one signature
        assert "|dtype:float16+float32|" in scores.signature
        assert [w.startswith("on rank 1, ") for w in scores.warnings if "NaN" in w] == [rank == 0]
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
    print("passed\n", end="")
