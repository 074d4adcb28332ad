"""Which of the ranks' rows repeat a sample, where the user has given no ids.

A row's position in the sampler's order stands in for its id. A sampler pads by starting over, so a
position past the data set's size repeats the id `position % size`. In a Trainer, the batches record
the size. Elsewhere the texts show it.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torchbertscore.metric.loops import Place, Sharding


@dataclass(eq=False)
class Row:
    example: tuple[Any, ...]  # its prediction, references, id, group and source
    references: tuple[str, ...]
    place: Place


Shard = list[Row]  # what one rank took from one dataloader


def without_repeats(shards: list[Shard], ranks: int) -> tuple[list[Row], bool]:
    """The rows that count, and whether no repeat seems to be left among them."""
    copies: dict[Any, list[Shard]] = {}
    for shard in shards if ranks > 1 else ():
        rows = frozenset(Counter(row.example for row in shard).items())
        sharding = _sharding(shard) if shard[0].place.step else None
        # Two ranks of a sampler may hold equal rows by chance, unless they gathered them.
        own_rank = sharding.rank if sharding and len(shard) <= sharding.samples else None
        copies.setdefault((own_rank, rows), []).append(shard)
    if len(set(map(len, copies.values()))) == 1:  # replicas, as under model parallelism
        shards = [first for first, *_ in copies.values()]
    dealt = [(sharding, shard) for shard in shards if (sharding := _sharding(shard))]
    if len(dealt) < len(shards):
        repeats, is_sure = _repeats_by_text(shards, ranks)
        return [row for shard in shards for row in shard if row not in repeats], is_sure
    repeats, is_sure = set[Row](), True
    placed, nodes = [], Counter[int]()  # each node may shard a data set of its own
    for sharding, shard in dealt:
        first = sharding.position(sharding.samples - 1) % sharding.size
        padding, is_known = _padding(sharding, shard, [s for o, s in dealt if o.rank == first])
        repeats, is_sure = repeats.union(padding), is_sure and is_known
        kept = enumerate(row for row in shard if row not in padding)
        placed += [(nodes[sharding.rank], sharding.position(k), row) for k, row in kept]
        nodes[sharding.rank] += 1
    if is_sure and not repeats and not shards[0][0].place.step:  # perhaps a loop of the user's own
        repeats, is_sure = _repeats_by_text(shards, ranks)
    return [row for *_, row in sorted(placed, key=lambda x: x[:2]) if row not in repeats], is_sure


def _sharding(shard: Shard) -> Sharding | None:
    """How the rank's samples were dealt, unless it has passed more than that, or others."""
    sharding = next(filter(None, (row.place.sharding for row in reversed(shard))), None)
    in_steps = [row for row in shard if row.place.step]
    if sharding is None or (not in_steps and len(shard) % sharding.samples):
        return None
    distinct = {row.references for row in in_steps or shard}
    return sharding if len(distinct) <= sharding.samples else None


def _padding(sharding: Sharding, shard: Shard, owners: list[Shard]) -> tuple[list[Row], bool]:
    """The rows of this rank's last sample, if that repeats the first sample of one of `owners`.

    They are the last rows, unless a collate function or the module has reordered the batch.
    """
    if sharding.position(sharding.samples - 1) < sharding.size:
        return [], True
    steps, count = (n + 1 for n in divmod(sharding.samples - 1, sharding.batch_size))
    last_batch = [row for row in shard if (row.place.step or 0) >= steps]
    is_whole = len(last_batch) == count
    if not owners:  # this rank scores alone, so only the order can tell
        return last_batch[-1:] if is_whole and sharding.keeps_order else [], True
    if not is_whole and len(shard) % sharding.samples == 0:
        last_batch = shard[-count * (len(shard) // sharding.samples) :]
    each = max(1, len(last_batch) // count)  # rows for one sample
    last = {row.references for row in last_batch[-each:]}
    is_last = len(last_batch) == count * each and any(last == {o[0].references} for o in owners)
    if is_last and sharding.keeps_order:
        return last_batch[-each:], True
    first_batch = [row for owner in owners for row in owner[: sharding.batch_size * each]]
    references, examples = {r.references for r in first_batch}, {r.example for r in first_batch}
    alike = [row for row in last_batch if row.references in references]
    for twins in (alike, [row for row in alike if row.example in examples]):
        if len(twins) == each or (len(twins) > each and len({row.example for row in twins}) == 1):
            return twins[-each:], True
    return last_batch[-each:] if is_last else [], not (is_whole or alike)


def _repeats_by_text(shards: list[Shard], ranks: int) -> tuple[set[Row], bool]:
    """The repeats where the sampler is unknown, and whether none seems to be left."""
    rows, place = [row for shard in shards for row in shard], shards[0][0].place
    ranks = max(ranks, place.sharding.replicas if place.sharding else 1)
    surplus = None if place.size is None else len(rows) - place.size
    if ranks == 1 or surplus == 0 or (place.step and surplus and surplus < 0):
        return set(), True
    firsts: dict[Any, tuple[Row, Shard]] = {}
    later = {r for s in shards for r in s if firsts.setdefault(r.references, (r, s))[0] is not r}
    shared = {r for s in shards for r in s if firsts[r.references][1] is not s}
    if len(shared) == surplus:
        return shared, True
    if len(later) == surplus and len(later) < ranks:
        return later, True
    if repeats := _repeated_tail(shards, ranks):
        return repeats, True
    # A few rows with the first row's references may be padding, or further answers to a prompt.
    is_first_shared = any(row.references == rows[0].references for row in shared)
    return set(), not (is_first_shared and len(shared) < len(rows) / 2)


def _repeated_tail(shards: list[Shard], ranks: int) -> set[Row]:
    """The longest tail that repeats the head, if the ranks took turns at blocks of equal size.

    `DistributedSampler` deals single samples, and Accelerate whole batches. Both pad until every
    rank has as many, so they add less than one block for each rank. A single shard is what all
    ranks gathered, or a data set so small that every rank got all of it.
    """
    length, total, longest = len(shards[0]), sum(map(len, shards)), list[Row]()
    heads = sum(row.example == shards[0][0].example for shard in shards for row in shard)
    if heads == 1 or any(len(shard) != length for shard in shards):
        return set()
    for block in (size for size in range(1, length + 1) if length % size == 0):
        rows = [r for k in range(0, length, block) for s in shards for r in s[k : k + block]]
        for size in range(max(1, total - block * len(shards) + 1), total - len(longest)):
            is_even = len(shards) > 1 or total % ranks == 0 or total % size == 0
            tail = range(size, total)
            if is_even and all(rows[k].example == rows[k % size].example for k in tail):
                longest = rows[size:]
                break
    return set(longest)
