"""From all ranks' batches to the examples that one process would have seen.

Each batch records its rank, dataloader, run and step, and how a `DistributedSampler` sharded it.
An example is dropped only for one of these reasons. Where the facts cannot decide, all examples
stay, and the user is warned.

- Its id came before. With ids, nothing else is looked at.
- It is a replica's. Under model parallelism several processes have the same rank in the sampler.
  They count as replicas if they passed exactly the same predictions and references.
- It is padding. The sampler gives every rank as many samples by repeating its first few, so its
  sizes tell which ranks end with a repeat. That rank's last batch must have given one example for
  each sample, and the references of the first batch must show which of them is the repeat.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

from torchbertscore.inputs import Examples
from torchbertscore.metric.loops import TRAINING, Loader, Place, Sharding, is_evaluation
from torchbertscore.metric.state import Batch

Warnings = dict[str, str]  # by topic

_USE_IDS = "so some examples may count twice; pass ids to update(), and each example counts once"


class _Row(NamedTuple):
    example: tuple[Any, ...]  # its prediction, references, id, group and source
    step: tuple[int, int]  # the shard's number, and the trainer's step or else minus the update's
    in_step: bool  # whether it was passed during a step. If not, it may come from anywhere

    @property
    def references(self) -> Any:
        return self.example[1]


@dataclass
class _Shard:
    """What one rank took from one dataloader in one run."""

    rank: int
    place: Place  # of its last update
    rows: list[_Row]

    @property
    def sharding(self) -> Sharding:
        assert self.place.sharding is not None
        return self.place.sharding

    @property
    def has_a_row_per_sample(self) -> bool:
        return len(self.rows) == self.sharding.samples


def merge(batches: Sequence[tuple[int, Batch]], is_shared: bool) -> tuple[Examples, Warnings]:
    """The examples in id order, the sampler's order or by rank, and what to warn of.

    Each batch comes with the rank that holds it. `is_shared` says that several ranks took part.
    """
    warnings: Warnings = {}
    by_loader: dict[Loader, list[tuple[int, Batch]]] = {}
    for holder, batch in batches:
        by_loader.setdefault(batch.place.loader, []).append((holder, batch))
    rows: list[_Row] = []
    last_steps: set[tuple[int, int]] = set()
    for loader in sorted(by_loader, key=lambda k: TRAINING - 1 if k is None else k):
        runs = _runs(by_loader[loader])
        if len(runs) > 1 and is_evaluation(loader):
            warnings["runs"] = (
                f"this score pools the examples of {len(runs)} validation or test runs, a sanity "
                "check counting as one. Call reset() after each compute(), also in the sanity "
                "check, or log the metric itself with self.log_dict(metric)"
            )
        for shards in runs:
            last_steps |= {shard.rows[-1].step for shard in shards if len(shards) > 1}
            kept, problems = _rows_of_run(shards, is_shared)
            rows += kept
            if problems:
                warnings["padding"] = f"{problems[0]}, {_USE_IDS}"
    if len(known := [loader for loader in by_loader if loader is not None]) > 1:
        names = (f"dataloader {k}" if is_evaluation(k) else "training" for k in sorted(known))
        warnings["loaders"] = (
            f"this score pools the examples of {' and '.join(names)}. To keep them apart, use a "
            "metric for each, or log self.log_dict(metric) or metric.f1 in the step"
        )
    restored = [batch for _, batch in batches if batch.restored]
    present, ranks = {b.rank for b in restored}, max((b.ranks for b in restored), default=0)
    if len(present) < ranks:
        warnings["restored"] = (
            f"the restored state holds the examples of only {len(present)} of {ranks} ranks, and "
            "what the others had collected is missing from this score. Save inside "
            "`with metric.sync_context():` on every rank, or call reset() after loading"
        )
    examples = _as_examples(rows)
    if examples.ids and "runs" not in warnings:
        # An id with two predictions earns a warning, unless padding explains it. Padding lies in a
        # rank's last step, so each last step is searched alone, and all other steps together.
        parts: dict[tuple[int, int] | None, list[int]] = {}
        for number, row in enumerate(rows):
            parts.setdefault(row.step if row.step in last_steps else None, []).append(number)
        if message := next(filter(None, map(examples.repeated_ids_warning, parts.values())), None):
            warnings["ids"] = message
    return examples.by_id(), warnings


def _runs(batches: Sequence[tuple[int, Batch]]) -> list[list[_Shard]]:
    """One dataloader's shards: each rank's first run, then each rank's second, and so on."""

    def origin(item: tuple[int, Batch]) -> tuple[int, int | None, bool]:
        holder, batch = item
        rank = holder if batch.rank is None else batch.rank
        return rank, batch.place.run, batch.restored and batch.place.run is not None

    runs: dict[int, list[_Shard]] = {}
    seen: Counter[int] = Counter()
    for number, ((rank, _, _), group) in enumerate(groupby(batches, origin)):
        rows: list[_Row] = []
        for update, (_, batch) in enumerate(group):
            place, absent = batch.place, [None] * len(batch.examples)
            step = (number, -update if place.step is None else place.step)
            in_step = place.step is not None or place.run is None  # 0.1.0 stored neither
            columns = (column or absent for column in vars(batch.examples).values())
            rows += (_Row(example, step, in_step) for example in zip(*columns, strict=True))
        runs.setdefault(seen[rank], []).append(_Shard(rank, place, rows))
        seen[rank] += 1
    return list(runs.values())


def _rows_of_run(shards: list[_Shard], is_shared: bool) -> tuple[list[_Row], list[str]]:
    """The rows that count, and any reasons to think that repeats are among them."""
    rows = [row for shard in shards for row in shard.rows]
    if not rows or rows[0].example[2] is not None:  # with ids, `by_id` drops the repeats
        return rows, []
    if not all(shard.place.sharding for shard in shards):
        return rows, _signs_of_repeats(shards) if is_shared else []
    outside_steps = _only(shards, in_step=False)
    held = [{row.references for row in shard.rows} for shard in shards]
    pads, overlap = shards[0].sharding.has_padding, sum(map(len, held)) > len(set().union(*held))
    # Examples that were passed outside the steps, such as at the epoch's end, count as the
    # sampler's only if each rank passed one for each of its samples, and, where the sampler pads,
    # two ranks hold the same references. Otherwise they are all kept.
    is_complete = all(shard.has_a_row_per_sample for shard in shards)
    if not outside_steps or (
        shards[0].place.loader is not None and is_complete and (overlap or not pads)
    ):
        return _in_sampler_order(shards)
    kept, problems = _rows_of_run(_only(shards, in_step=True), is_shared)
    problems += _signs_of_repeats(outside_steps)
    problems += ["the sampler pads, and update() was not called step by step"] * (pads and overlap)
    return kept + [row for shard in outside_steps for row in shard.rows], problems


def _only(shards: list[_Shard], in_step: bool) -> list[_Shard]:
    parts = (replace(s, rows=[row for row in s.rows if row.in_step == in_step]) for s in shards)
    return [part for part in parts if part.rows]


def _in_sampler_order(shards: list[_Shard]) -> tuple[list[_Row], list[str]]:
    """The rows of a `DistributedSampler`'s ranks, without replicas and padding."""
    problems, placed = [], []
    copies: dict[Any, list[_Shard]] = {}
    for shard in shards:
        content = frozenset(Counter(row.example for row in shard.rows).items())
        copies.setdefault((shard.sharding.rank, content), []).append(shard)
    if len(set(map(len, copies.values()))) == 1:  # every shard has as many replicas as the next
        shards = [first for first, *_ in copies.values()]
    else:
        problems.append("some ranks passed the very same examples, and others did not")
    seen: Counter[int] = Counter()  # by sampler rank, since each node may shard its own data
    is_complete = all(shard.has_a_row_per_sample for shard in shards)
    for shard in shards:
        rows, sharding = list(shard.rows), shard.sharding
        if sharding.position(sharding.samples - 1) >= sharding.size:  # its last sample is padding
            if isinstance(found := _find_padding(shard, shards), str):
                problems.append(f"the sampler's padding cannot be dropped ({found})")
            else:
                del rows[found]
        # Rows take the data set's order if each stands for one sample, and else keep the ranks'.
        placed += [
            (seen[sharding.rank], sharding.position(k) * is_complete, row)
            for k, row in enumerate(rows)
        ]
        seen[sharding.rank] += 1
    return [row for *_, row in sorted(placed, key=lambda item: item[:2])], problems


def _find_padding(shard: _Shard, shards: list[_Shard]) -> int | str:
    """The index of the row that repeats a sample, or why that is unknown."""
    rows, sharding = shard.rows, shard.sharding
    count = (sharding.samples - 1) % sharding.batch_size + 1  # of samples in the last batch
    if not shard.has_a_row_per_sample and sum(r.step == rows[-1].step for r in rows) != count:
        return f"rank {shard.rank} passed {len(rows)} examples for {sharding.samples} samples"
    # The sampler pads with the start of its own order, which is some rank's first sample.
    origin = sharding.position(sharding.samples - 1) % sharding.size
    owners = [
        other for other in shards if other.sharding.rank == origin and other.has_a_row_per_sample
    ]
    first = [row for owner in owners for row in owner.rows[: sharding.batch_size]]
    is_last = not owners or rows[-1].references in (owner.rows[0].references for owner in owners)
    twins = {row.example for row in rows[-count:]} & {row.example for row in first}
    if is_last and (sharding.keeps_order or count == 1 or twins == {rows[-1].example}):
        return -1
    # The batches may have been reordered, and the repeat's prediction sampled anew.
    known = {row.references for row in first}
    matches = {rows[k].example: k for k in range(-count, 0) if rows[k].references in known}
    if len(matches) == 1:
        return matches.popitem()[1]
    return f"the texts do not show which example of rank {shard.rank}'s last batch is the repeat"


def _signs_of_repeats(shards: list[_Shard]) -> list[str]:
    """What shows that ranks saw the same samples, where the sampler's order is unknown."""
    rows = [row for shard in shards for row in shard.rows]
    if len(shards) > 1 and (size := shards[0].place.size):
        first_steps: dict[tuple[str, ...], tuple[int, int]] = {}
        repeats = sum(first_steps.setdefault(r.references, r.step) != r.step for r in rows)
        if repeats >= len(rows) - size > 0:
            return [f"the ranks passed {len(rows)} examples for a data set of {size}"]
    ranks: dict[frozenset[Any], int] = {}
    for shard in shards:
        counts = Counter((row.references, row.example[4]) for row in shard.rows)
        other = ranks.setdefault(frozenset(counts.items()), shard.rank)
        if other != shard.rank and len(counts) > 2:  # fewer can agree by chance
            return [f"ranks {other} and {shard.rank} passed the very same references"]
    return []


def _as_examples(rows: Sequence[_Row]) -> Examples:
    predictions, references, *extras = ([row.example[k] for row in rows] for k in range(5))
    named = len(rows) - extras[0].count(None)
    if 0 < named < len(rows):
        raise ValueError(
            f"{named} of {len(rows)} examples came with ids; pass ids in every update, or in none"
        )
    given = (column if column.count(None) < len(column) else None for column in extras)
    return Examples(predictions, references, *given)
