"""The examples that lost most between two systems or epochs, for the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchbertscore.analysis.comparison import NOISE, in_order_of
from torchbertscore.analysis.ranking import Ranking, System, each_run, find_name
from torchbertscore.analysis.tables import Numbers, title_of
from torchbertscore.results.scores import Scores, values_of
from torchbertscore.settings import Measure
from torchbertscore.text.cells import escaped

_LONGEST = 400  # characters of one text. JSON has all of it


@dataclass(frozen=True)
class Regressions:
    """Its fields are the keys under `regressions` in `compare --json`."""

    before: str
    after: str
    measure: str
    worse: int
    total: int
    examples: list[dict[str, Any]]  # the largest loss first


def default_pair(ranking: Ranking, last_epoch: str | None) -> tuple[str, str]:
    """From the baseline or the best row, to the last epoch of training or the worst other row."""
    means = {row.name: row.mean for row in ranking.systems}
    names = list(means)
    if ranking.is_curve:
        after = last_epoch or names[-1]
        return ranking.against or max(names[: names.index(after) + 1], key=means.__getitem__), after
    before = ranking.against or ranking.best
    others = [name for name in reversed(names) if name != before]
    return before, min(others, key=means.__getitem__, default=before)


def between(
    systems: Sequence[System], names: Sequence[str], measure: Measure, most: int
) -> Regressions:
    """From the first of `names` to the second. Of several seeds, an example's mean counts."""
    known = {name: runs for name, runs, _ in systems}
    seeds = {name: [scores] for name, scores in each_run(systems).items()}
    first, second = (n if n in seeds else find_name(n, known, "--between") for n in names)
    known |= seeds
    order = known[second][0]
    before, after = ([in_order_of(order, s, measure) for s in known[n]] for n in (first, second))
    was, now = (np.stack([values_of(s, measure) for s in side]) for side in (before, after))
    gaps = now.mean(0) - was.mean(0)
    worse = int((gaps < -NOISE).sum())

    def side(runs: list[Scores], values: Any, row: int) -> dict[str, Any]:
        """The prediction is that of the seed whose score is nearest to the seeds' mean."""
        mean = float(values[:, row].mean())
        typical = int(np.abs(values[:, row] - mean).argmin())
        run = typical + 1 if len(runs) > 1 else None
        return {"prediction": runs[typical].predictions[row], measure: mean, "run": run}

    examples = [
        {
            "id": order.ids[row] if order.ids else None,
            "number": row + 1,
            "source": order.sources[row] if order.sources else None,
            "reference": order.references[row][order.best_reference[row]],
            "before": side(before, was, row),
            "after": side(after, now, row),
        }
        for row in gaps.argsort(kind="stable")[: min(most, worse)].tolist()
    ]
    return Regressions(first, second, measure, worse, len(order), examples)


def as_text(found: Regressions, numbers: Numbers, is_shuffled: bool) -> str:
    measure, before, after = found.measure, escaped(found.before), escaped(found.after)
    if found.before == found.after:
        return f"No regressions: both sides are {after}. --between names two others."
    counts = f"{found.worse:,} of {found.total:,} examples"
    lines = [f"From {before} to {after}, {title_of(measure)} fell on {counts}."]
    if any(example[side]["run"] for example in found.examples for side in ("before", "after")):
        lines.append("A score is the mean over the seeds. The text is from the run nearest to it.")
    if is_shuffled:
        lines.append("The examples were shuffled, so their numbers are not the data set's rows.")
    for example in found.examples:
        was, now = example["before"][measure], example["after"][measure]
        name = f"example {example['number']}" if example["id"] is None else f"id {example['id']}"
        change = f"{numbers.text(was)} to {numbers.text(now)} ({numbers.text(now - was, '+')})"
        lines += ["", f"{escaped(name)}: {change}"]
        texts = {key: example[key] for key in ("source", "reference") if example[key] is not None}
        for side in ("before", "after"):
            run, text = example[side]["run"], example[side]["prediction"]
            texts[side] = f"(run {run}) {text}" if run else text
        for title, text in texts.items():
            shown = escaped(text[:_LONGEST]) + ("..." if len(text) > _LONGEST else "")
            lines.append(f"  {title:10} {shown}")
    return "\n".join(lines)
