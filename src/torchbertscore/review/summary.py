"""What is known of one evaluation: its figures, how it stands to the best epoch, and its tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchbertscore.analysis.comparison import largest_losses, paired_test
from torchbertscore.io.formats import digest
from torchbertscore.results.scores import (
    Scores,
    extra_measures_of,
    group_means,
    length_ratio,
    means_of,
    measures_of,
    sign_shares,
    values_of,
)
from torchbertscore.results.signature import definition, differences
from torchbertscore.results.signs import SIGNS
from torchbertscore.review.runs import Moment
from torchbertscore.scorer import Scorer

BestEpoch = dict[str, Any]  # as checkpoints hold it: see `stored_epoch`
Row = dict[str, Any]

# The figures that describe the texts. The name of every other one begins with that of a mean.
TEXT_FIGURES = ("empty", "truncated", "length_ratio", *(sign.key for sign in SIGNS.values()))


@dataclass(frozen=True)
class Review:
    """What a `Reviewer` found in one evaluation of one metric on one data set."""

    scorer: Scorer
    scores: Scores  # in an order that is the same every epoch
    as_given: Scores  # in the metric's own order
    prefix: str
    suffix: str  # names the dataloader, if there are several
    aliases: Sequence[str]
    when: Moment
    figures: dict[str, float]  # by name, such as "f1_low"
    rival: BestEpoch | None  # the best earlier epoch, if it can be compared
    best: BestEpoch | None  # the best epoch, now that this one is known

    def key(self, name: str) -> str:
        return f"{self.prefix}{name}{self.suffix}"

    @property
    def values(self) -> dict[str, float]:
        """The scalars to log, by key, such as "eval_bertscore_f1_low"."""
        return {self.key(name): value for name, value in self.figures.items()}


class Table(NamedTuple):
    scores: Scores
    rows: list[Row]  # one for each of those examples
    earlier: Sequence[list[Row]] = ()  # the same examples' rows in each earlier epoch


def stored_epoch(scores: Scores, when: Moment, figures: dict[str, float]) -> BestEpoch:
    """Enough to test a later epoch against this one, and no text."""
    overall = {k: v for k, v in figures.items() if "/" not in k and "vs_best" not in k}
    return {
        "epoch": when.epoch,
        "digest": _digest(scores.signature, scores),
        "signature": scores.signature,
        "f1": scores.f1.clone(),
        "figures": overall | {"step": when.step},
    }


def is_comparable(scores: Scores, earlier: BestEpoch) -> bool:
    """Whether a stored epoch is of the same examples, model and settings."""
    # 0.1.0 stored no signature, and by default it cut long texts.
    as_cut = scores.signature.replace("long_text:window", "long_text:truncate")
    signatures = [earlier["signature"]] if "signature" in earlier else [scores.signature, as_cut]
    return any(
        not differences(signature, scores) and earlier["digest"] == _digest(signature, scores)
        for signature in signatures
    )


def _digest(signature: str, scores: Scores) -> str:
    return digest([definition(signature), scores.references])


def figures_of(scores: Scores, rival: BestEpoch | None, confidence: float) -> dict[str, float]:
    """The scalars to log, by their names without the prefix and the suffix."""
    found, measures = means_of(scores), measures_of(scores)
    for name in measures[2:]:  # all but precision and recall
        found[f"{name}_low"], found[f"{name}_high"] = scores.interval(name, confidence)
    found["empty"], found["truncated"] = scores.empty, scores.truncated
    found |= {"length_ratio": length_ratio(scores)} | sign_shares(scores)
    for measure in measures:
        found |= {f"{measure}/{k}": mean for k, mean in group_means(scores, measure).items()}
    if rival is not None:
        test = paired_test(values_of(scores, "f1") - rival["f1"].numpy(), confidence)
        found["f1_vs_best"], found["f1_vs_best_p"] = test.difference, test.p_value
        found["f1_vs_best_low"], found["f1_vs_best_high"] = test.interval
    return {name: float(value) for name, value in found.items()}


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
