"""Three ranks, on some of which every pack runs out of memory."""

import pytest
import torch
import torch.distributed as dist

from tests.internals.core import before_embedding
from tests.support import SMALL, assert_close, corpus, end_rank
from torchbertscore import BERTScore, BERTScoreWarning, Scorer

dist.init_process_group("gloo")
RANK, (PREDS, REFS) = dist.get_rank(), corpus(30)
EXPECTED = Scorer(SMALL, idf=True).score(PREDS, REFS, ids=range(30))


def scores_when_full(ranks):
    def embed(*_):
        if RANK in ranks:
            raise torch.OutOfMemoryError("CUDA out of memory")

    metric = BERTScore(SMALL, idf=True)
    metric.update(PREDS[RANK::3], REFS[RANK::3], ids=range(RANK, 30, 3))
    with pytest.MonkeyPatch.context() as patch:
        before_embedding(patch, embed)
        return metric.scores()


for full in ([0], [1, 2]):
    with pytest.warns(BERTScoreWarning, match="the other ranks score their share"):
        assert_close(scores_when_full(full), EXPECTED)
with pytest.raises(torch.OutOfMemoryError):  # these ranks have no other device to fall back on
    scores_when_full([0, 1, 2])
print("passed")
end_rank()
