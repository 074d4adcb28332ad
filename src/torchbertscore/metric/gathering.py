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
from torchbertscore.metric.loops import Loader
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
    return merge(decoded, is_shared=ranks.size > 1)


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
    """A metric's results by dataloader. They last until its next `update` or `reset`.

    A collection of three scalar metrics updates each with the same text, and then computes each.
    So that this costs one pass of the encoder, a metric also reuses the result of any other that
    has computed since the last update, if the signatures and the batches of all ranks are equal.
    """

    _since_last_update: ClassVar[WeakSet["ResultCache"]] = WeakSet()

    def __init__(self) -> None:
        self._results: dict[Loader, Result] = {}

    def clear(self) -> None:
        self._results = {}
        self._since_last_update.clear()

    def local(self, index: BatchIndex, loader: int | None) -> Result | None:
        """The result of an earlier `compute`, found without a collective."""
        result = self._results.get(loader)
        return result if result and result.own_batches == _digest(index.select(loader)) else None

    def compute(
        self, engine: Engine, ranks: Ranks, index: BatchIndex, loader: int | None, reuse: bool
    ) -> Result:
        """Score one dataloader's batches, or all. Every rank takes the same path through here."""
        batches, caches = index.select(loader), [*self._since_last_update, self] if reuse else []
        held = {result.key: result for cache in caches for result in cache.results}
        own = _digest(batches)
        reports = ranks.gather(lambda: (engine.signature(), own, index.loaders, set(held)))
        signatures, digests, loaders, keys = zip(*reports, strict=True)
        check_signatures(signatures)
        key = digest([signatures, digests])
        if all(key in theirs for theirs in keys):  # a rank that lacks it needs the others to score
            result = held[key]
        else:
            examples, warnings = gather_examples(ranks, batches)
            scores = engine.score(examples, ranks)
            scores = replace(scores, warnings=(*warnings.values(), *scores.warnings))
            result = Result(key, own, scores, warnings, failure_warnings(examples))
        self._results[loader] = result
        if len(present := set().union(*loaders)) == 1 and loader in (None, *present):
            # With a single dataloader, its result is also the result of all dataloaders.
            self._results |= dict.fromkeys([None, *present], result)
        self._since_last_update.add(self)
        return result

    @property
    def results(self) -> list[Result]:
        return list(self._results.values())


def _digest(batches: Sequence[Tensor]) -> str:
    found = hashlib.sha256()
    for batch in batches:
        found.update(as_bytes(batch))
    return found.hexdigest()
