"""The tables of examples that go with an evaluation, as plain rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchbertscore.analysis.comparison import largest_losses
from torchbertscore.results.scores import Scores, extra_measures_of, measures_of
from torchbertscore.review.runs import Moment
from torchbertscore.review.summary import Review

Row = dict[str, Any]


class Table(NamedTuple):
    scores: Scores
    rows: list[Row]  # one for each of those examples
    earlier: Sequence[list[Row]] = ()  # the same examples' rows in each earlier epoch


def tables_of(
    review: Review, worst: int, followed: int, best: Scores | None, earlier: Sequence[list[Row]]
) -> dict[str, Table]:
    """The tables that have rows, by key. `best` is the best earlier epoch, with its text."""
    scores = review.scores
    lost, before = largest_losses(scores, best or scores, "f1", worst)

    def table(part: Scores, then: Scores | None = None, earlier: Sequence[list[Row]] = ()) -> Table:
        return Table(part, table_rows(part, review.when, then), earlier)

    tables = {
        "worst": table(scores.worst(worst)),
        "followed": table(followed_in(scores, followed), earlier=earlier),
        "regressions": table(lost, before),
    }
    for measure in extra_measures_of(scores) if worst else ():
        tables |= {k: table(scores.select(v[:worst])) for k, v in measure.tables(scores).items()}
    return {review.key(name): table for name, table in tables.items() if table.rows}


def followed_in(scores: Scores, count: int) -> Scores:
    """Examples spread evenly over the set: the same ones every epoch, and after a resume."""
    count = min(count, len(scores))
    return scores.select([(2 * k + 1) * len(scores) // (2 * count) for k in range(count)])


def table_rows(part: Scores, when: Moment, best: Scores | None = None) -> list[Row]:
    """`best` has the same examples, as they were in the best epoch."""
    rows: list[Row] = []
    for row, reference in enumerate(part.best_reference.tolist()):
        cells: Row = {
            "id": part.ids and part.ids[row],
            "group": part.groups and part.groups[row],
            **({"source": part.sources[row]} if part.sources else {}),
            "prediction": part.predictions[row],
            "reference": part.references[row][reference],
            **({"best_prediction": best.predictions[row]} if best else {}),
        }
        figures: Row = {name: float(getattr(part, name)[row]) for name in measures_of(part)}
        for measure in extra_measures_of(part):
            for name, cell in measure.cells(part, row).items():
                (figures if isinstance(cell, float) else cells)[name] = cell
        if best:
            figures["f1_vs_best"] = figures["f1"] - float(best.f1[row])
        texts = {name: "" if cell is None else str(cell) for name, cell in cells.items()}
        texts = {name: text.encode(errors="replace").decode() for name, text in texts.items()}
        rows.append({"epoch": when.epoch, **texts, **figures, "step": when.step})
    return rows
