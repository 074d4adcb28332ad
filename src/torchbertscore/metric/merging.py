"""From all ranks' batches to the examples that one process would have seen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from typing import Any, NamedTuple

from torchbertscore.inputs import Examples
from torchbertscore.metric.loops import TRAINING, Loader, Place, Sharding, is_evaluation
from torchbertscore.metric.state import Batch

Warnings = dict[str, str]  # by topic

_USE_IDS = "pass ids to update(), and each example counts once"


class _Row(NamedTuple):
    prediction: str
    references: tuple[str, ...]
    id: Any
    group: Any
    source: str | None
    step: tuple[int, int]  # the share and the step that it came from
    in_step: bool  # if not, it need not come from the dataloader at all


@dataclass
class _Share:
    """What one rank took from one dataloader in one run."""

    rank: int
    place: Place  # of its last update
    rows: list[_Row] = field(default_factory=list)

    @property
    def last_step(self) -> list[_Row]:
        return [row for row in self.rows if row.step == self.rows[-1].step]

    @property
    def samples(self) -> Counter[tuple[tuple[str, ...], str | None]]:
        return Counter((row.references, row.source) for row in self.rows)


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
            rows += _rows_of_run(shares, is_shared, warnings)
    if len(known := [loader for loader in by_loader if loader is not None]) > 1:
        names = (f"dataloader {k}" if is_evaluation(k) else "training" for k in sorted(known))
        warnings["loaders"] = (
            f"this score pools the examples of {' and '.join(names)}. To keep them apart, use a "
            "metric for each, or log self.log_dict(metric) or metric.f1 in the step"
        )
    if missing := _missing_shares([batch for _, batch in batches]):
        warnings["restored"] = missing

    examples = _as_examples(rows)
    if (
        examples.ids
        and "runs" not in warnings
        and (message := _repeats(examples, rows, last_steps))
    ):
        warnings["ids"] = message
    return examples.by_id(), warnings


def _runs(batches: Sequence[tuple[int, Batch]]) -> list[list[_Share]]:
    """One dataloader's shares: each rank's first run, then each rank's second, and so on."""

    def origin(item: tuple[int, Batch]) -> tuple[int, int | None, bool]:
        holder, batch = item
        in_loop = batch.place.run is not None
        rank = holder if batch.rank is None else batch.rank
        return rank, batch.place.run, batch.restored and in_loop

    runs: list[list[_Share]] = []
    seen: Counter[int] = Counter()
    for number, ((rank, _, _), group) in enumerate(groupby(batches, origin)):
        own = [batch for _, batch in group]
        share = _Share(rank, own[-1].place)
        for update, batch in enumerate(own):
            place, absent = batch.place, [None] * len(batch.examples)
            step = (number, -update if place.step is None else place.step)
            in_step = place.step is not None or place.run is None  # 0.1.0 stored neither
            columns = (column or absent for column in vars(batch.examples).values())
            share.rows += (_Row._make((*row, step, in_step)) for row in zip(*columns, strict=True))
        if seen[rank] == len(runs):
            runs.append([])
        runs[seen[rank]].append(share)
        seen[rank] += 1
    return runs


def _rows_of_run(shares: list[_Share], is_shared: bool, warnings: Warnings) -> list[_Row]:
    rows = list(chain.from_iterable(share.rows for share in shares))
    if rows[0].id is not None:  # ids make repeats harmless
        return rows
    shardings = [share.place.sharding for share in shares if share.place.sharding]
    if len(shardings) < len(shares):
        if is_shared and (cause := _sign_of_repeats(shares, rows)):
            warnings["padding"] = f"{cause}, so some examples probably count twice; {_USE_IDS}"
        return rows
    # Examples that were passed outside the steps are the dataloader's if they look like it.
    late = _only(shares, in_step=False)
    may_repeat = shardings[0].has_padding and _overlap(shares)
    if not late or (
        shares[0].place.loader is not None
        and [len(share.rows) for share in shares] == [sharding.samples for sharding in shardings]
        and may_repeat == shardings[0].has_padding
    ):
        return [row for deal in _deals(shares) for row in _without_padding(deal, warnings)]
    rows = [row for share in late for row in share.rows]
    cause = "the sampler pads, and update() was not called step by step" if may_repeat else None
    if cause := cause or _sign_of_repeats(late, rows):
        warnings["padding"] = f"{cause}, so some examples probably count twice; {_USE_IDS}"
    in_steps = _only(shares, in_step=True)
    return (_rows_of_run(in_steps, is_shared, warnings) if in_steps else []) + rows


def _only(shares: list[_Share], in_step: bool) -> list[_Share]:
    parts = (replace(s, rows=[row for row in s.rows if row.in_step == in_step]) for s in shares)
    return [part for part in parts if part.rows]


def _overlap(shares: list[_Share]) -> bool:
    """Whether two ranks hold the same references."""
    held = [{row.references for row in share.rows} for share in shares]
    return sum(map(len, held)) > len(set().union(*held))


def _deals(shares: list[_Share]) -> list[dict[int, tuple[Sharding, _Share]]]:
    """The shares of each data set, by the sampler's rank. Each node may deal its own."""
    deals: list[dict[int, tuple[Sharding, _Share]]] = []
    for share in shares:
        sharding = share.place.sharding
        assert sharding is not None
        alike = [deal[sharding.rank][1] for deal in deals if sharding.rank in deal]
        if alike and share.samples in (other.samples for other in alike):
            continue  # tensor-parallel replicas are dealt the same, and the first counts
        if len(alike) == len(deals):
            deals.append({})
        deals[len(alike)][sharding.rank] = sharding, share
    return deals


def _without_padding(dealt: dict[int, tuple[Sharding, _Share]], warnings: Warnings) -> list[_Row]:
    """The rows of a `DistributedSampler`'s ranks, without the samples that it repeated."""
    # The sampler pads with the start of its own order, which is in some rank's first batch.
    first_batches = {
        rank: share.rows[: sharding.batch_size]
        for rank, (sharding, share) in dealt.items()
        if len(share.rows) == sharding.samples
    }
    placed = []
    for rank, (sharding, share) in dealt.items():
        rows, last = list(share.rows), sharding.position(sharding.samples - 1)
        if last >= sharding.size:
            count, back = (sharding.samples - 1) % sharding.batch_size + 1, None
            cause = f"rank {rank} passed {len(rows)} examples for {sharding.samples} samples"
            if rank in first_batches or len(share.last_step) == count:
                back = _find_repeat(rows[-count:], first_batches.get(last % sharding.size, []))
                cause = "the examples of a batch are not in the sampler's order"
            if back is None:
                warnings["padding"] = (
                    f"the sampler's padding cannot be dropped ({cause}), so a few examples may "
                    f"count twice; {_USE_IDS}"
                )
            else:
                del rows[-back]
        placed += [(sharding.position(number), row) for number, row in enumerate(rows)]
    if len(first_batches) == len(dealt):
        placed.sort(key=lambda item: item[0])
    return [row for _, row in placed]


def _find_repeat(batch: Sequence[_Row], originals: Sequence[_Row]) -> int | None:
    """How far from the batch's end its padding is: 1, unless a `collate_fn` has reordered it."""
    if not originals or batch[-1].references == originals[0].references:
        return 1
    for width in (slice(0, 2), slice(1, 2)):  # by prediction and references, then by references
        known = {row[width] for row in originals}
        if found := {
            row[:2]: back for back, row in enumerate(batch[::-1], 1) if row[width] in known
        }:
            return min(found.values()) if len(found) == 1 else None
    return 1  # the data set gives other references each time


def _sign_of_repeats(shares: list[_Share], rows: list[_Row]) -> str | None:
    """What shows that ranks saw the same samples, where the sampler's order is unknown."""
    if len(shares) < 2:
        return None
    if size := shares[0].place.size:
        first_steps: dict[tuple[str, ...], tuple[int, int]] = {}
        repeats = sum(first_steps.setdefault(r.references, r.step) != r.step for r in rows)
        if repeats >= len(rows) - size > 0:
            return f"the ranks passed {len(rows)} examples for a data set of {size}"
    ranks: dict[frozenset[Any], int] = {}
    for share in shares:
        counts = share.samples
        other = ranks.setdefault(frozenset(counts.items()), share.rank)
        if other != share.rank and len(counts) > 2:  # fewer can agree by chance
            return f"ranks {other} and {share.rank} passed the very same references"
    return None


def _missing_shares(batches: Sequence[Batch]) -> str | None:
    restored = [batch for batch in batches if batch.restored]
    present, ranks = {b.rank for b in restored}, max((b.ranks for b in restored), default=0)
    if len(present) >= ranks:
        return None
    return (
        f"the restored state holds the examples of only {len(present)} of {ranks} ranks, and what "
        "the others had collected is missing from this score. Save inside "
        "`with metric.sync_context():` on every rank, or call reset() after loading"
    )


def _repeats(examples: Examples, rows: list[_Row], last_steps: set[tuple[int, int]]) -> str | None:
    """A sampler's padding repeats ids too, but only from another step into a rank's last."""
    parts: dict[tuple[int, int] | None, list[int]] = {}
    for number, row in enumerate(rows):
        parts.setdefault(row.step if row.step in last_steps else None, []).append(number)
    return next(filter(None, map(examples.repeated_ids_warning, parts.values())), None)


def _as_examples(rows: Sequence[tuple[Any, ...]]) -> Examples:
    predictions, references, *extras = ([row[k] for row in rows] for k in range(5))
    named = len(rows) - extras[0].count(None)
    if 0 < named < len(rows):
        raise ValueError(
            f"{named} of {len(rows)} examples came with ids; pass ids in every update, or in none"
        )
    given = (column if column.count(None) < len(column) else None for column in extras)
    return Examples(predictions, references, *given)
