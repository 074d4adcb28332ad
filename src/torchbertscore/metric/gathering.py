"""From each rank's stored batches to scores that every rank holds."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from torch import Tensor

from torchbertscore.distributed import Ranks
from torchbertscore.io.formats import digest
from torchbertscore.metric.state import TRAINING, Loader, Sharding, batch_bytes, collect, merge
from torchbertscore.results.scores import Scores
from torchbertscore.results.signature import differences
from torchbertscore.scorer import Scorer


@dataclass(frozen=True)
class Result:
    scores: Scores
    local_state: str  # the digest of what this rank contributed
    notes: dict[str, str]  # warnings by topic
    answers: set[Loader]  # the dataloaders whose result this is, with None for all together


# Results that some metric still holds. Three scalar metrics of a collection, or three views of
# one metric, see the same text with the same settings, and so cost one pass of the encoder.
_results: WeakValueDictionary[str, Result] = WeakValueDictionary()


def state_digest(batches: Sequence[Tensor], shardings: Mapping[int, Sharding | str]) -> str:
    found = hashlib.sha256(repr(sorted(shardings.items())).encode())
    for batch in batches:
        found.update(batch_bytes(batch))
    return found.hexdigest()


def gather_and_score(
    scorer: Scorer,
    ranks: Ranks,
    batches: Sequence[Tensor],
    shardings: Mapping[int, Sharding | str],
    only: int | None = None,
    reuse: bool = True,
    cache_share: float = 1.0,
) -> Result:
    """Score all ranks' batches, or `only` one dataloader's. Every rank takes the same path."""
    held = dict(_results) if reuse else {}
    local_state = state_digest(batches, shardings)
    greetings = ranks.gather(lambda: (scorer.signature, local_state, list(held)))
    for rank, (signature, _, _) in enumerate(greetings):
        if unlike := differences(signature, greetings[0][0]):
            raise ValueError(f"rank {rank} and rank 0 have different settings: {'; '.join(unlike)}")
    states = [greeting[:2] for greeting in greetings]
    if all(digest([only, state, states]) in keys for _, state, keys in greetings):
        return held[digest([only, local_state, states])]

    collected = ranks.gather(lambda: collect(batches, shardings))
    present = sorted({loader for rank in collected for loader in rank}, key=_loader_order)
    loaders = [loader for loader in present if only is None or loader == only]
    with scorer.pipeline.embedder.cache.limited(cache_share):
        scores = scorer.score_examples(merge(collected, loaders), ranks)

    notes = {}
    doubts = (rank[k].doubt for rank in collected for k in loaders if k in rank and rank[k].doubt)
    if doubt := next(doubts, None):
        notes["padding"] = (
            f"the sampler's padding cannot be dropped ({doubt}), so a few examples may count "
            "twice; pass ids to update()"
        )
    if len(known := [loader for loader in loaders if loader is not None]) > 1:
        names = " and ".join("training" if k == TRAINING else f"dataloader {k}" for k in known)
        notes["mixed"] = (
            f"this score pools the examples of {names}. To keep them apart, use a metric for each, "
            "or add BERTScoreCallback and log with self.log_dict(metric) or metric.f1"
        )
    # Where one dataloader gave everything, its result is also that of the whole.
    answers = {None, *loaders} if len(present) == len(loaders) == 1 else {only}
    result = Result(scores, local_state, notes, answers)
    if reuse:
        _results.update({digest([loader, local_state, states]): result for loader in answers})
    return result


def _loader_order(loader: Loader) -> int:
    return TRAINING - 1 if loader is None else loader
