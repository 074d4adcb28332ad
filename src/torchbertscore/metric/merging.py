"""From all ranks' batches to the examples that one process would have seen.

Each batch records its rank, dataloader, run and step, and how a `DistributedSampler` dealt it.
An example is dropped only as one of these, and where they cannot decide, all stay with a warning.

- A repeated id. With ids, nothing else is looked at.
- A replica's: two ranks have one rank in the sampler, and passed the very same examples, with the
  same predictions.
- Padding: the sampler's arithmetic says that a rank's last batch repeats a sample, that batch gave
  one example for each sample, and the references of the first batch show which is the repeat.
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
    step: tuple[int, int]  # numbers the share, and the step or else the update within it
    in_step: bool  # if not, it need not come from the dataloader at all

    @property
    def references(self) -> Any:
        return self.example[1]


@dataclass
class _Share:
    """What one rank took from one dataloader in one run."""

    rank: int
    place: Place  # of its last update
    rows: list[_Row]

    @property
    def dealt(self) -> Sharding:
        assert self.place.sharding is not None
        return self.place.sharding

    @property
    def has_a_row_per_sample(self) -> bool:
        return len(self.rows) == self.dealt.samples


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
        for shares in runs:
            last_steps |= {share.rows[-1].step for share in shares if len(shares) > 1}
            kept, doubts = _rows_of_run(shares, is_shared)
            rows += kept
            if doubts:
                warnings["padding"] = f"{doubts[0]}, {_USE_IDS}"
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
        # Padding repeats ids too, but only from another step into a rank's last.
        parts: dict[tuple[int, int] | None, list[int]] = {}
        for number, row in enumerate(rows):
            parts.setdefault(row.step if row.step in last_steps else None, []).append(number)
        if message := next(filter(None, map(examples.repeated_ids_warning, parts.values())), None):
            warnings["ids"] = message
    return examples.by_id(), warnings


def _runs(batches: Sequence[tuple[int, Batch]]) -> list[list[_Share]]:
    """One dataloader's shares: each rank's first run, then each rank's second, and so on."""

    def origin(item: tuple[int, Batch]) -> tuple[int, int | None, bool]:
        holder, batch = item
        rank = holder if batch.rank is None else batch.rank
        return rank, batch.place.run, batch.restored and batch.place.run is not None

    runs: dict[int, list[_Share]] = {}
    seen: Counter[int] = Counter()
    for number, ((rank, _, _), group) in enumerate(groupby(batches, origin)):
        rows: list[_Row] = []
        for update, (_, batch) in enumerate(group):
            place, absent = batch.place, [None] * len(batch.examples)
            step = (number, -update if place.step is None else place.step)
            in_step = place.step is not None or place.run is None  # 0.1.0 stored neither
            columns = (column or absent for column in vars(batch.examples).values())
            rows += (_Row(example, step, in_step) for example in zip(*columns, strict=True))
        runs.setdefault(seen[rank], []).append(_Share(rank, place, rows))
        seen[rank] += 1
    return list(runs.values())


def _rows_of_run(shares: list[_Share], is_shared: bool) -> tuple[list[_Row], list[str]]:
    """The rows that count, and any reasons to think that repeats are among them."""
    rows = [row for share in shares for row in share.rows]
    if not rows or rows[0].example[2] is not None:  # with ids, `by_id` drops the repeats
        return rows, []
    if not all(share.place.sharding for share in shares):
        return rows, _signs_of_repeats(shares) if is_shared else []
    late = _only(shares, in_step=False)
    held = [{row.references for row in share.rows} for share in shares]
    pads, overlap = shares[0].dealt.has_padding, sum(map(len, held)) > len(set().union(*held))
    # Updates after the steps follow the sampler only if every rank passed as many examples as it
    # was dealt, and if its padding shows as references that two ranks hold.
    is_complete = all(share.has_a_row_per_sample for share in shares)
    if not late or (shares[0].place.loader is not None and is_complete and (overlap or not pads)):
        return _in_sampler_order(shares)
    kept, doubts = _rows_of_run(_only(shares, in_step=True), is_shared)
    doubts += _signs_of_repeats(late)
    doubts += ["the sampler pads, and update() was not called step by step"] * (pads and overlap)
    return kept + [row for share in late for row in share.rows], doubts


def _only(shares: list[_Share], in_step: bool) -> list[_Share]:
    parts = (replace(s, rows=[row for row in s.rows if row.in_step == in_step]) for s in shares)
    return [part for part in parts if part.rows]


def _in_sampler_order(shares: list[_Share]) -> tuple[list[_Row], list[str]]:
    """The rows of a `DistributedSampler`'s ranks, without replicas and padding."""
    doubts, placed = [], []
    copies: dict[Any, list[_Share]] = {}
    for share in shares:
        content = frozenset(Counter(row.example for row in share.rows).items())
        copies.setdefault((share.dealt.rank, content), []).append(share)
    if len(set(map(len, copies.values()))) == 1:  # every share has as many replicas as the next
        shares = [first for first, *_ in copies.values()]
    else:
        doubts.append("some ranks passed the very same examples, and others did not")
    seen: Counter[int] = Counter()  # each node may deal a data set of its own
    is_complete = all(share.has_a_row_per_sample for share in shares)
    for share in shares:
        rows, dealt = list(share.rows), share.dealt
        if dealt.position(dealt.samples - 1) >= dealt.size:
            if isinstance(found := _find_padding(share, shares), str):
                doubts.append(f"the sampler's padding cannot be dropped ({found})")
            else:
                del rows[found]
        placed += [
            (seen[dealt.rank], dealt.position(k) * is_complete, row) for k, row in enumerate(rows)
        ]
        seen[dealt.rank] += 1
    return [row for *_, row in sorted(placed, key=lambda item: item[:2])], doubts


def _find_padding(share: _Share, shares: list[_Share]) -> int | str:
    """The index of the row that repeats a sample, or why that is unknown."""
    rows, dealt = share.rows, share.dealt
    count = (dealt.samples - 1) % dealt.batch_size + 1  # of samples in the last batch
    if not share.has_a_row_per_sample and sum(r.step == rows[-1].step for r in rows) != count:
        return f"rank {share.rank} passed {len(rows)} examples for {dealt.samples} samples"
    # The sampler pads with the start of its own order, which is some rank's first sample.
    origin = dealt.position(dealt.samples - 1) % dealt.size
    owners = [
        other for other in shares if other.dealt.rank == origin and other.has_a_row_per_sample
    ]
    first = [row for owner in owners for row in owner.rows[: dealt.batch_size]]
    is_last = not owners or rows[-1].references in (owner.rows[0].references for owner in owners)
    twins = {row.example for row in rows[-count:]} & {row.example for row in first}
    if is_last and (dealt.keeps_order or count == 1 or twins == {rows[-1].example}):
        return -1
    # The batches may have been reordered, and the repeat's prediction sampled anew.
    known = {row.references for row in first}
    matches = {rows[k].example: k for k in range(-count, 0) if rows[k].references in known}
    if len(matches) == 1:
        return matches.popitem()[1]
    return f"the texts do not show which example of rank {share.rank}'s last batch is the repeat"


def _signs_of_repeats(shares: list[_Share]) -> list[str]:
    """What shows that ranks saw the same samples, where the sampler's order is unknown."""
    rows = [row for share in shares for row in share.rows]
    if len(shares) > 1 and (size := shares[0].place.size):
        first_steps: dict[tuple[str, ...], tuple[int, int]] = {}
        repeats = sum(first_steps.setdefault(r.references, r.step) != r.step for r in rows)
        if repeats >= len(rows) - size > 0:
            return [f"the ranks passed {len(rows)} examples for a data set of {size}"]
    ranks: dict[frozenset[Any], int] = {}
    for share in shares:
        counts = Counter((row.references, row.example[4]) for row in share.rows)
        other = ranks.setdefault(frozenset(counts.items()), share.rank)
        if other != share.rank and len(counts) > 2:  # fewer can agree by chance
            return [f"ranks {other} and {share.rank} passed the very same references"]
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
