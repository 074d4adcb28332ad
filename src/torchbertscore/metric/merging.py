"""From all ranks' batches to the examples that one process would have seen.

Each example counts once for its id. Without ids, its position in the sampler's order stands in for
one. A sampler pads by starting over, so a position past the data set's size repeats the id
`position % size`. In a Trainer, the batches record the size. Elsewhere the texts show it.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchbertscore.inputs import Examples
from torchbertscore.metric.loops import TRAINING, Sharding
from torchbertscore.metric.state import Batch

Warnings = dict[str, str]  # by topic

_MAY_REPEAT = (
    "the ranks seem to repeat some samples, as a sampler's padding does, and their texts do not "
    "show which. So an example may count twice; pass ids to update(), and each counts once"
)
_OTHER_RANKS_MISSING = (
    "the restored state holds the examples of only {} of {} ranks, and what the others had "
    "collected is missing from this score. Save inside `with metric.sync_context():` on every "
    "rank, or call reset() after loading"
)


@dataclass(eq=False)
class _Row:
    example: tuple[Any, ...]  # its prediction, references, id, group and source
    step: int | None
    update: Batch


Shard = list[_Row]  # what one rank took from one dataloader


def _example(row: _Row) -> Any:
    return row.example


def _references(row: _Row) -> Any:
    return row.example[1]


def merge(batches: Sequence[tuple[int, Batch]]) -> tuple[Examples, Warnings]:
    """The examples in id order, the sampler's order or by rank, and what to warn of.

    Each batch comes with the rank that holds it.
    """
    loaders: dict[int, dict[Any, Shard]] = {}
    for holder, batch in batches:
        place, absent = batch.place, [None] * len(batch.examples)
        run = None if place.run is None else (place.run, batch.restored)
        shards = loaders.setdefault(TRAINING - 1 if place.loader is None else place.loader, {})
        columns = (column or absent for column in vars(batch.examples).values())
        shards.setdefault((holder if batch.rank is None else batch.rank, run), []).extend(
            _Row(example, place.step, batch) for example in zip(*columns, strict=True)
        )
    rows: list[_Row] = []
    last_updates, warnings = set(), {}
    for loader in sorted(loaders):
        by_rank, ranks = list(loaders[loader].values()), len({rank for rank, _ in loaders[loader]})
        kept, is_sure = _without_repeats(by_rank, ranks)
        rows += kept
        if ranks > 1:
            last_updates |= {id(shard[-1].update) for shard in by_rank}
        if not is_sure:
            warnings["padding"] = _MAY_REPEAT
    examples = _as_examples(rows)
    # Padding explains an id with two predictions, but only if it lies in a rank's last update.
    parts: dict[int, list[int]] = {}
    for number, row in enumerate(rows if examples.ids else ()):
        parts.setdefault(id(row.update) if id(row.update) in last_updates else 0, []).append(number)
    for message in filter(None, map(examples.repeated_ids_warning, parts.values())):
        warnings["ids"] = message
    restored = [batch for _, batch in batches if batch.restored]
    present, ranks = len({b.rank for b in restored}), max((b.ranks for b in restored), default=0)
    if present < ranks:
        warnings["restored"] = _OTHER_RANKS_MISSING.format(present, ranks)
    return examples.by_id(), warnings


def _sharding(shard: Shard) -> Sharding | None:
    return next(filter(None, (row.update.place.sharding for row in reversed(shard))), None)


def _without_repeats(shards: list[Shard], ranks: int) -> tuple[list[_Row], bool]:
    """One dataloader's rows that count, and whether no repeat seems to be left among them."""
    if shards[0][0].example[2] is not None:  # `by_id` drops repeated ids
        return [row for shard in shards for row in shard], True
    copies: dict[Any, list[Shard]] = {}
    for shard in shards if ranks > 1 else ():
        sharding, rows = _sharding(shard), frozenset(Counter(map(_example, shard)).items())
        copies.setdefault((sharding and sharding.rank, rows), []).append(shard)
    if len(set(map(len, copies.values()))) == 1:  # replicas, as under model parallelism
        shards = [first for first, *_ in copies.values()]
    dealt = [(sharding, shard) for shard in shards if (sharding := _sharding(shard))]
    if len(dealt) < len(shards):
        repeats, is_sure = _repeats_by_text(shards, ranks)
        return [row for shard in shards for row in shard if row not in repeats], is_sure
    placed, is_sure, nodes = [], True, Counter[int]()  # each node may shard a data set of its own
    for sharding, shard in dealt:
        owner = sharding.position(sharding.samples - 1) % sharding.size
        padding, is_known = _padding(sharding, shard, [s for o, s in dealt if o.rank == owner])
        is_sure &= is_known
        kept = enumerate(row for row in shard if row not in padding)
        placed += [(nodes[sharding.rank], sharding.position(k), row) for k, row in kept]
        nodes[sharding.rank] += 1
    return [row for *_, row in sorted(placed, key=lambda item: item[:2])], is_sure


def _padding(sharding: Sharding, shard: Shard, owners: list[Shard]) -> tuple[list[_Row], bool]:
    """The rows of this rank's last sample, if that repeats the first sample of one of `owners`.

    They are the last rows, unless a collate function or the module has reordered the batch.
    """
    if sharding.position(sharding.samples - 1) < sharding.size:
        return [], True
    steps, count = (n + 1 for n in divmod(sharding.samples - 1, sharding.batch_size))
    last_batch = [row for row in shard if (row.step or 0) >= steps]
    is_whole = len(last_batch) == count
    if not owners:  # this rank scores alone, so only the order can tell
        return last_batch[-1:] if is_whole and sharding.keeps_order else [], True
    if not is_whole and len(shard) % sharding.samples == 0:
        last_batch = shard[-count * (len(shard) // sharding.samples) :]
    each = max(1, len(last_batch) // count)  # rows for one sample
    first_batch = [row for owner in owners for row in owner[: sharding.batch_size * each]]
    is_last = len(last_batch) == count * each and any(
        set(map(_references, last_batch[-each:])) == {_references(owner[0])} for owner in owners
    )
    if is_last and sharding.keeps_order:
        return last_batch[-each:], True
    for key in (_references, _example):
        known = set(map(key, first_batch))
        twins = [row for row in last_batch if key(row) in known]
        if len(twins) == each or (len(twins) > each and len(set(map(_example, twins))) == 1):
            return twins[-each:], True
    known = set(map(_references, first_batch))
    unplaced = [*last_batch, *(row for row in shard if row.step is None)]
    is_doubtful = is_whole or any(_references(row) in known for row in unplaced)
    return last_batch[-each:] if is_last else [], not is_doubtful


def _repeats_by_text(shards: list[Shard], ranks: int) -> tuple[set[_Row], bool]:
    """The repeats where the sampler is unknown, and whether none seems to be left."""
    total, size = sum(map(len, shards)), shards[0][0].update.place.size
    if ranks == 1 or total <= (size or 0):
        return set(), True
    holders: dict[Any, Shard] = {}
    shared = {r for s in shards for r in s if holders.setdefault(_references(r), s) is not s}
    if size and len(shared) == total - size:
        return shared, True
    if repeats := _repeated_tail(shards, ranks, _example):
        return repeats, True
    if size:
        return set(), len(shared) < total - size
    # A short tail with other predictions may be padding, or further answers to the same prompts.
    is_short = 0 < len(shared) < total / 2
    return set(), not (is_short and _repeated_tail(shards, ranks, _references) == shared)


def _repeated_tail(shards: list[Shard], ranks: int, key: Callable[[_Row], Any]) -> set[_Row]:
    """The longest tail that repeats the head, if the ranks took turns at blocks of equal size.

    `DistributedSampler` deals single samples, and Accelerate whole batches. Both pad until every
    rank has as many, so they add less than one block for each rank. A single shard is what all
    ranks gathered, or a data set so small that every rank got all of it.
    """
    length, total, longest = len(shards[0]), sum(map(len, shards)), list[_Row]()
    if any(len(shard) != length for shard in shards):
        return set()
    if [key(row) for shard in shards for row in shard].count(key(shards[0][0])) == 1:
        return set()
    for block in (size for size in range(1, length + 1) if length % size == 0):
        rows = [r for k in range(0, length, block) for s in shards for r in s[k : k + block]]
        keys = list(map(key, rows))
        for size in range(max(1, total - block * len(shards) + 1), total - len(longest)):
            is_even = len(shards) > 1 or total % ranks == 0 or total % size == 0
            if is_even and all(keys[k] == keys[k % size] for k in range(size, total)):
                longest = rows[size:]
                break
    return set(longest)


def _as_examples(rows: Sequence[_Row]) -> Examples:
    predictions, references, *extras = ([row.example[k] for row in rows] for k in range(5))
    named = len(rows) - extras[0].count(None)
    if 0 < named < len(rows):
        raise ValueError(
            f"{named} of {len(rows)} examples came with ids; pass ids in every update, or in none"
        )
    given = (column if column.count(None) < len(column) else None for column in extras)
    return Examples(predictions, references, *given)
