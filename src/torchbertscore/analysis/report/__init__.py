"""One self-contained HTML page: the ranking or curve, the warnings, and the examples."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from torchbertscore.analysis import tables
from torchbertscore.analysis.comparison import in_fixed_order, in_order_of
from torchbertscore.analysis.ranking import Ranking, System, rank_systems
from torchbertscore.analysis.report.examples import flags_of, listed_examples
from torchbertscore.io.files import PathLike, write_whole
from torchbertscore.results.scores import (
    Scores,
    extra_measures_of,
    group_means,
    length_ratio,
    sign_shares,
    values_of,
)
from torchbertscore.results.signs import SIGNS
from torchbertscore.scorer import Scorer
from torchbertscore.settings import Measure

__all__ = ["write_report"]

_MOST_GROUPS = 50  # in the summary
_BINS = 40
_RARE = 0.01  # signs mark up to this share of good predictions by mistake
_MOST_BY_CHANCE = 5  # so few examples may be in the order of their texts by chance
_FAILURES = ["length ratio", *(sign.label for sign in SIGNS.values())]


def write_report(
    path: PathLike,
    systems: Mapping[str, Scores],
    scorer: Scorer | None,
    ranking: Ranking | None = None,
    warnings: Sequence[str] = (),
) -> None:
    """One system needs no ranking. Without a scorer, the examples are not coloured."""
    name, first = next(iter(systems.items()))
    ranking = ranking or rank_systems([System(name, [first], [])], "f1", 0.95)
    systems = {name: in_order_of(first, scores) for name, scores in systems.items()}
    measures = list(ranking.systems[0].means)
    charted = [ranking.measure]
    charted += [m for m in measures if m not in (ranking.measure, "precision", "recall")]
    data = listed_examples(list(systems.values()), ranking, charted, scorer) | {
        "names": list(systems),
        "titles": list(map(tables.title_of, measures)),
        "best": list(systems).index(ranking.best) if ranking.best in systems else 0,
        "charts": [_charts(list(systems.values()), ranking, measure) for measure in charted],
    }
    script = "".join(map(_read, ("charts.js", "examples.js", "view.js")))
    template = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    ).from_string(_read("page.html"))
    page = template.render(
        data=data,
        ranking=ranking,
        measure=tables.title_of(ranking.measure),
        ranking_cells=_ranking_cells(ranking, systems),
        ranking_note=tables.note_on(ranking),
        summaries=[_summary(scores, ranking) for scores in systems.values()],
        groups=len(group_means(first, ranking.measure)),
        warnings={message: [] for message in warnings} | warnings_of(systems),
        extras=[measure for measure in extra_measures_of(first) if measure.name in measures],
        numbering=_numbering(first),
        style=_read("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with write_whole(path) as file:
        file.write(page)


def warnings_of(systems: Mapping[str, Scores]) -> dict[str, list[str]]:
    """What scoring warned of, and each sign of failure that is not rare, with whom it concerns."""
    found: dict[str, list[str]] = {}
    for name, scores in systems.items():
        messages, total = list(scores.warnings), len(scores)
        if scores.empty:
            messages.append(
                f"{scores.empty} of {total} examples have an empty prediction or reference"
            )
        if scores.truncated and not scores.warnings:  # 0.1.0 saved no warnings
            messages.append(f"texts in {scores.truncated} of {total} examples were cut short")
        for attribute, sign in SIGNS.items():
            if (count := int(getattr(scores, attribute).sum())) > _RARE * total:
                messages.append(f"{count} of {total} predictions {sign.clause}")
        for message in messages:
            found.setdefault(message, []).append(name)
    return found


def _numbering(scores: Scores) -> str:
    """What the examples' numbers follow: the "ids", the order of the "texts", or of "scoring"."""
    if scores.ids:
        return "ids"
    is_sorted = (
        len(scores) > _MOST_BY_CHANCE and in_fixed_order(scores).references == scores.references
    )
    return "texts" if is_sorted else "scoring"


def _read(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _ranking_cells(ranking: Ranking, systems: Mapping[str, Scores]) -> tables.Cells:
    header, *rows = tables.cells_of(ranking)
    if all(row[0] in systems for row in rows):  # seeds have these in their summaries alone
        header += _FAILURES
        rows = [row + _failures(systems[row[0]]) for row in rows]
    # A phone shows the first three columns.
    gap = tables.gap_title(ranking)
    first = [0, header.index(tables.title_of(ranking.measure)), header.index(gap)]
    order = dict.fromkeys([*first, *range(len(header))])
    return [[row[column] for column in order] for row in (header, *rows)]


def _failures(scores: Scores) -> list[str]:
    shares = {key: f"{share:.1%}" for key, share in sign_shares(scores).items()}
    return [f"{length_ratio(scores):.2f}", *(shares.get(s.key, "n/a") for s in SIGNS.values())]


def _summary(scores: Scores, ranking: Ranking) -> tables.Cells:
    """A row for all the examples, and one for each of the lowest groups."""
    measure, confidence, measures = ranking.measure, ranking.confidence, ranking.systems[0].means
    groups = scores.by_group()
    lowest = set(sorted(groups, key=lambda label: groups[label].mean(measure))[:_MOST_GROUPS])
    parts = [("all", scores), *((str(k), part) for k, part in groups.items() if k in lowest)]
    interval = tables.interval_title(measure, confidence)
    titles = map(tables.title_of, measures)
    cells = [["group", "examples", *titles, interval, *_FAILURES, "flagged"]]
    for label, part in parts:
        counts = ((flag, mask.sum()) for flag, mask in flags_of(part).items())
        cells.append(
            [
                *(label, f"{len(part):,}"),
                *(f"{part.mean(name):.4f}" for name in measures),
                tables.interval_text(*part.interval(measure, confidence)),
                *_failures(part),
                ", ".join(f"{flag} ({count:,})" for flag, count in counts if count),
            ]
        )
    return cells


def _charts(systems: Sequence[Scores], ranking: Ranking, measure: Measure) -> dict[str, Any]:
    """One measure's histogram, and for the epochs of a run its curve."""
    epochs = zip(ranking.systems, systems, strict=True) if ranking.is_curve else ()
    curve, is_ranked = [], measure == ranking.measure
    for row, scores in epochs:
        interval = row.interval if is_ranked else scores.interval(measure, ranking.confidence)
        curve.append((row.steps[0], row.means[measure], *interval))
    values = np.stack([values_of(scores, measure) for scores in systems])
    # A few empty texts must not squeeze all the rest into one bar.
    low, high = np.quantile(values, 0.005, method="lower"), values.max()
    edges = np.linspace(min(low, high - 0.01), high, _BINS + 1)
    return {
        "title": tables.title_of(measure),
        "curve": curve,
        "edges": edges.tolist(),
        "counts": [np.histogram(row.clip(edges[0], high), edges)[0].tolist() for row in values],
        "clipped": bool(values.min() < edges[0]),
    }
