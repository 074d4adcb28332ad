"""The examples that lost most between two systems or epochs, for the terminal."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchbertscore.analysis.comparison import NOISE, in_order_of
from torchbertscore.analysis.ranking import Ranking
from torchbertscore.analysis.tables import one_line, title_of
from torchbertscore.results.scores import Scores, values_of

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


def between(
    runs: Mapping[str, Scores], ranking: Ranking, names: Sequence[str] | None, most: int
) -> Regressions:
    """From the first of `names` to the second, or else from the ranking's best to its last row."""
    names = names or (ranking.best, ranking.systems[-1].name)
    first, second = (_find(name, list(runs)) for name in names)
    measure, after = ranking.measure, runs[second]
    before = in_order_of(after, runs[first], measure)
    was, now = values_of(before, measure), values_of(after, measure)
    worse = int((was - now > NOISE).sum())
    examples = [
        {
            "id": after.ids[row] if after.ids else None,
            "number": row + 1,
            "source": after.sources[row] if after.sources else None,
            "reference": after.references[row][after.best_reference[row]],
            "before": {"prediction": before.predictions[row], measure: was[row]},
            "after": {"prediction": after.predictions[row], measure: now[row]},
        }
        for row in (now - was).argsort(kind="stable")[: min(most, worse)].tolist()
    ]
    return Regressions(first, second, measure, worse, len(after), examples)


def _find(wanted: str, names: list[str]) -> str:
    """A whole name, or for "epoch 3, step 40" also "epoch 3", "step 40" or "3"."""
    if wanted in names:
        return wanted
    part = f"epoch {wanted}" if re.fullmatch(r"[\d.]+", wanted) else wanted
    found = [name for name in names if part in name.split(", ")]
    if len(found) != 1:
        raise ValueError(
            f"{wanted!r} does not name one system or epoch; give --between two of: "
            + ", ".join(map(repr, found or names))
        )
    return found[0]


def as_text(found: Regressions) -> str:
    measure, before, after = found.measure, one_line(found.before), one_line(found.after)
    if found.before == found.after:
        return f"No regressions: both sides are {after}. --between names two others."
    counts = f"{found.worse:,} of {found.total:,} examples"
    lines = [f"From {before} to {after}, {title_of(measure)} fell on {counts}."]
    for example in found.examples:
        was, now = example["before"], example["after"]
        name = f"example {example['number']}" if example["id"] is None else f"id {example['id']}"
        change = f"{was[measure]:.4f} to {now[measure]:.4f} ({now[measure] - was[measure]:+.4f})"
        lines += ["", f"{one_line(name)}: {change}"]
        texts = {key: example[key] for key in ("source", "reference") if example[key] is not None}
        texts |= {"before": was["prediction"], "after": now["prediction"]}
        for title, text in texts.items():
            shown = one_line(text[:_LONGEST]) + "..." * (len(text) > _LONGEST)
            lines.append(f"  {title:10} {shown}")
    return "\n".join(lines)
