"""Writing a review to a W&B run or a TensorBoard writer.

`rename` turns a key into the name that the trainer gives it in that logger, as transformers turns
`eval_f1` into `eval/f1`.
"""

import html
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from torchbertscore.results.scores import means_of, values_of
from torchbertscore.review.summary import Review, Row, Table

Rename = Callable[[str], str]

# For each W&B run, by the key of a metric's F1: the row that the metric's last review went into.
_row_numbers: WeakKeyDictionary[Any, dict[str, int | None]] = WeakKeyDictionary()


def to_wandb(
    run: Any,
    review: Review,
    tables: Mapping[str, Table],
    step_key: str,
    step: int,
    rename: Rename = str,
) -> None:
    """Add the review to the row that the trainer is about to commit. Only the means get panels.

    A row of our own would move W&B's step on, and W&B would then drop the rows that the user
    logs with `step=global_step`.
    """
    wandb, scores = import_module("wandb"), review.scores
    run.config.update({rename(review.key("signature")): scores.signature}, allow_val_change=True)
    if review.best and "figures" in review.best:
        figures = (review.best["figures"] | {"epoch": review.best["epoch"]}).items()
        run.summary.update({rename(review.key(f"best_{name}")): v for name, v in figures})
    histogram = review.key("f1_histogram")
    row = review.values | {histogram: wandb.Histogram(values_of(scores, "f1"))}
    means = set(map(review.key, means_of(scores)))
    for key in row:
        if key not in means and "*" not in key:  # W&B reads a star, in a group's label, as a glob
            run.define_metric(rename(key), step_metric=step_key, hidden=True)
    for part in ("_type", "bins", "values"):  # W&B stores a histogram as these three
        run.define_metric(f"{rename(histogram)}.{part}", hidden=True, summary="none")
    row_numbers, subject = _row_numbers.setdefault(run, {}), rename(review.key("f1"))
    if subject in row_numbers and row_numbers[subject] == _open_row(run):
        run.log({}, commit=True)  # nothing has ended the last evaluation's row, which must be kept
    row_numbers[subject] = _open_row(run)
    run.log({rename(key): value for key, value in row.items()} | {step_key: step}, commit=False)
    for key, table in tables.items():  # apart, so that a failing encoder costs no figure
        run.log({rename(key): _wandb_table(review, table)}, commit=False)


def end_wandb_row(run: Any, global_step: int) -> None:
    """Commit the evaluation's row in the trainer's place, if the trainer had nothing to log.

    Left open, the row would join a later one, and be drawn at that one's step. But where W&B's
    step keeps pace with `global_step`, the user may be passing it as `step=`. The row then waits
    for the next training step.
    """
    number = _open_row(run)
    keeps_pace = global_step > 0 and number in (global_step, global_step + 1)
    if number in _row_numbers.get(run, {}).values() and not keeps_pace:
        run.log({}, commit=True)


def _open_row(run: Any) -> int | None:
    """W&B's own step. A run that several processes share has none."""
    return None if run.settings.mode == "shared" else int(run.step)


def _wandb_table(review: Review, table: Table) -> Any:
    wandb, alignments, rows = import_module("wandb"), review.scorer.explain(table.scores), []
    for number, (row, alignment) in enumerate(zip(table.rows, alignments, strict=True)):
        page = wandb.Html(f'<meta charset="utf-8">{alignment.to_html()}', inject=False)
        rows += [*(epoch[number] for epoch in table.earlier), row | {"alignment": page}]
    columns = list(rows[-1])
    return wandb.Table(columns, [list(map(row.get, columns)) for row in rows])


def to_tensorboard(
    writer: Any, review: Review, tables: Mapping[str, Table], step: int, rename: Rename = str
) -> None:
    """Write the histogram, the signature and the tables, as text, to a `SummaryWriter`."""
    writer.add_histogram(rename(review.key("f1_histogram")), values_of(review.scores, "f1"), step)
    writer.add_text(rename(review.key("signature")), _verbatim(review.scores.signature), step)
    for key, table in tables.items():
        writer.add_text(rename(key), _verbatim("\n\n".join(map(_as_text, table.rows))), step)


def _as_text(row: Row) -> str:
    change = f" ({row['f1_vs_best']:+.4f})" if "f1_vs_best" in row else ""
    texts = (f"{k + ':':11} {text}" for k, text in row.items() if text and isinstance(text, str))
    return "\n".join([f"F1 {row['f1']:.4f}{change}", *texts])


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, except in a block of HTML."""
    return f"<pre>{html.escape(text)}</pre>"
