"""Gathering the ranks' batches, and scoring them once."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar
from weakref import WeakSet

from torch import Tensor

from torchbertscore.distributed import Ranks
from torchbertscore.inputs import Examples, label_order
from torchbertscore.io.formats import digest
from torchbertscore.metric.loops import TRAINING, Kind, Loader, Loop, Stage, Tag
from torchbertscore.metric.merging import Row, Shard, without_repeats
from torchbertscore.metric.state import Batch, BatchIndex, as_bytes
from torchbertscore.results.scores import Scores
from torchbertscore.results.signature import differences
from torchbertscore.results.signs import failure_warnings
from torchbertscore.scoring.engine import Engine

Warnings = dict[str, str]  # by topic

_MAY_REPEAT = (
    "the ranks seem to repeat some samples, as a sampler's padding does. Your own sampler, collate "
    "function or loop decides the order of the rows, and their texts do not show the repeats. So "
    "an example may count twice; pass ids to update(), and each counts once"
)
_OTHER_RANKS_MISSING = (
    "the restored state holds the examples of only {} of {} ranks, and what the others had "
    "collected is missing from this score. Save inside `with metric.sync_context():` on every "
    "rank, or call reset() after loading"
)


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
    """The examples that one process would have seen, and what to warn of."""
    loaders: dict[int, dict[Any, Shard]] = {}
    restored: dict[int | None, int] = {}  # each saving rank, and how many ranks its run had
    for holder, stored in gather_batches(ranks, batches):
        batch = Batch.decode(stored)
        place, absent = batch.place, [None] * len(batch.examples)
        # A stand-in for `dist_sync_fn` repeats this process, and its copies are meant to count.
        rank = batch.rank if batch.rank is not None else min(holder, ranks.size - 1)
        run = None if place.run is None else (place.run, batch.restored)
        shards = loaders.setdefault(TRAINING - 1 if place.loader is None else place.loader, {})
        examples = zip(*(column or absent for column in vars(batch.examples).values()), strict=True)
        shards.setdefault((rank, run), []).extend(Row(e, e[1], place) for e in examples)
        if batch.restored:
            restored[batch.rank] = batch.ranks
    warnings: Warnings = {}
    if len(restored) < (saved_by := max(restored.values(), default=0)):
        warnings["restored"] = _OTHER_RANKS_MISSING.format(len(restored), saved_by)
    parts = {loader: _rows_that_count(loaders[loader], warnings) for loader in sorted(loaders)}
    joined = _as_examples([row for rows in parts.values() for row in rows])
    ids = [{row.example[2] for row in rows} for rows in parts.values()]
    if joined.ids and sum(map(len, ids)) > len(set(joined.ids)):  # each dataloader counts from 0
        named = (f"{loader}/{row.example[2]}" for loader, rows in parts.items() for row in rows)
        joined = replace(joined, ids=list(named))
    if labels := joined.ids:
        by_id = sorted(joined.first_of_each_id(), key=lambda row: label_order(labels[row]))
        joined = joined.select(by_id)
    return joined, warnings


def _rows_that_count(shards: dict[Any, Shard], warnings: Warnings) -> list[Row]:
    """Of one dataloader. Repeated ids are left for the caller to drop."""
    rows, ranks = [row for s in shards.values() for row in s], len({rank for rank, _ in shards})
    if not (examples := _as_examples(rows)).ids:
        rows, is_sure = without_repeats(list(shards.values()), ranks)
        if not is_sure:
            warnings["padding"] = _MAY_REPEAT
        return rows
    # Padding explains an id with two predictions, but only if it lies in a rank's last update.
    last_updates = {id(shard[-1].place) for shard in shards.values()} if ranks > 1 else set()
    updates: dict[int, list[int]] = {}
    for number, row in enumerate(rows):
        updates.setdefault(id(row.place) if id(row.place) in last_updates else 0, []).append(number)
    for message in filter(None, map(examples.repeated_ids_warning, updates.values())):
        warnings["ids"] = message
    return rows


def _as_examples(rows: Sequence[Row]) -> Examples:
    predictions, references, *extras = ([row.example[k] for row in rows] for k in range(5))
    named = len(rows) - extras[0].count(None)
    if 0 < named < len(rows):
        raise ValueError(
            f"{named} of {len(rows)} examples came with ids; pass ids in every update, or in none"
        )
    given = (column if column.count(None) < len(column) else None for column in extras)
    return Examples(predictions, references, *given)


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

    def has_scored(self, stage: Stage) -> bool:
        return any(kind.stage == stage for kinds in self._results for kind in kinds)

    @property
    def results(self) -> list[Result]:
        return [result for _, result in self._results.values()]


def _digest(batches: Sequence[Tensor]) -> str:
    found = hashlib.sha256()
    for batch in batches:
        found.update(as_bytes(batch))
    return found.hexdigest()
