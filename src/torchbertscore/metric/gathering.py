"""Gathering the ranks' batches, and scoring them once."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar
from weakref import WeakSet

from torch import Tensor

from torchbertscore.distributed import Ranks
from torchbertscore.inputs import Examples
from torchbertscore.io.formats import digest
from torchbertscore.metric.loops import Kind, Loader, Loop, Stage, Tag
from torchbertscore.metric.merging import Warnings, merge
from torchbertscore.metric.state import Batch, BatchIndex, as_bytes
from torchbertscore.results.scores import Scores
from torchbertscore.results.signature import differences
from torchbertscore.results.signs import failure_warnings
from torchbertscore.scoring.engine import Engine


def gather_batches(ranks: Ranks, batches: Sequence[Tensor]) -> Iterator[tuple[int, bytes]]:
    """All ranks' batches, each with the rank that holds it.

    Under torch.distributed a batch records the rank that made it, so two ranks hold equal bytes
    only if one batch was copied, as when every rank loads the same checkpoint. Such copies count
    once. A batch that one rank made twice counts twice. With a user's own gather function, batches
    record no rank, and all of them count.
    """
    taken: Counter[bytes] = Counter()
    for holder, held in enumerate(ranks.gather(lambda: list(map(as_bytes, batches)))):
        counts: Counter[bytes] = Counter()
        for batch in held:
            counts[batch] += 1
            if counts[batch] > taken[batch] or not ranks.is_process_group:
                taken[batch] += 1
                yield holder, batch


def gather_examples(ranks: Ranks, batches: Sequence[Tensor]) -> tuple[Examples, Warnings]:
    decoded = [(holder, Batch.decode(batch)) for holder, batch in gather_batches(ranks, batches)]
    if ranks.size == 1:  # a stand-in for `dist_sync_fn` repeats this process, and means it
        decoded = [(0, batch) for _, batch in decoded]
    return merge(decoded)


def check_signatures(signatures: Sequence[str]) -> None:
    for rank, signature in enumerate(signatures):
        if unlike := differences(signature, signatures[0], None):
            raise ValueError(f"rank {rank} and rank 0 have different settings: {'; '.join(unlike)}")


@dataclass(frozen=True)
class Result:
    key: str  # the digest of all ranks' signatures and batches
    own_batches: str  # the digest of this rank's
    scores: Scores
    warnings: Warnings
    failures: Warnings  # that most predictions are empty, copied or off target


class ResultCache:
    """A metric's results. They last until its next `update` or `reset`.

    A collection of three scalar metrics updates each with the same text, and then computes each.
    So that this costs one pass of the encoder, a metric also reuses the result of any other that
    has computed since the last update, if the signatures and the batches of all ranks are equal.
    """

    _since_last_update: ClassVar[WeakSet["ResultCache"]] = WeakSet()

    def __init__(self) -> None:
        self._results: dict[frozenset[Kind], tuple[set[Tag], Result]] = {}
        self._kinds: set[Kind] = set()  # of all ranks' batches, at the last `compute`

    def clear(self) -> None:
        self._results = {}
        self._since_last_update.clear()

    def local(
        self, index: BatchIndex, loop: Loop, updated: set[Stage], loader: Loader
    ) -> Result | None:
        """The result of an earlier `compute`, found without a collective."""
        if (kinds := loop.choose(self._kinds, updated, loader)) not in self._results:
            return None
        tags, result = self._results[kinds]
        return result if result.own_batches == _digest(index.select(tags)) else None

    def compute(
        self,
        engine: Engine,
        ranks: Ranks,
        index: BatchIndex,
        loop: Loop,
        updated: set[Stage],
        loader: Loader,
        reuse: bool,
    ) -> Result:
        """Score the batches that the loop chooses. Every rank takes the same path through here."""
        # The ranks choose together, since one of them may have got no batch.
        holdings = ranks.gather(lambda: (set(map(loop.kind_of, index.tags)), updated))
        self._kinds = {kind for kinds, _ in holdings for kind in kinds}
        updated |= {stage for _, stages in holdings for stage in stages}
        kinds = loop.choose(self._kinds, updated, loader)
        tags = {tag for tag in index.tags if loop.kind_of(tag) in kinds}
        batches, caches = index.select(tags), [*self._since_last_update, self] if reuse else []
        held = {result.key: result for cache in caches for result in cache.results}
        own = _digest(batches)
        reports = ranks.gather(lambda: (engine.signature(), own, set(held)))
        signatures, digests, keys = zip(*reports, strict=True)
        check_signatures(signatures)
        key = digest([signatures, digests])
        if all(key in theirs for theirs in keys):  # a rank that lacks it needs the others to score
            result = held[key]
        else:
            examples, warnings = gather_examples(ranks, batches)
            scores = engine.score(examples, ranks)
            scores = replace(scores, warnings=(*warnings.values(), *scores.warnings))
            result = Result(key, own, scores, warnings, failure_warnings(examples))
        self._results[kinds] = tags, result
        self._since_last_update.add(self)
        return result

    @property
    def results(self) -> list[Result]:
        return [result for _, result in self._results.values()]


def _digest(batches: Sequence[Tensor]) -> str:
    found = hashlib.sha256()
    for batch in batches:
        found.update(as_bytes(batch))
    return found.hexdigest()
