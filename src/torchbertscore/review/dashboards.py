"""Writing a review to a W&B run or a TensorBoard writer.

The scalars are left to the trainer. `rename` turns a key into the name that the trainer gives it
in that logger, as transformers turns `eval_f1` into `eval/f1`.
"""

import html
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from torchbertscore.results.scores import measures_of, values_of
from torchbertscore.review.example_tables import Table
from torchbertscore.review.summary import Review

Rename = Callable[[str], str]

_TEXTS = ("source", "prediction", "reference", "best_prediction", "least_supported", "evidence")


def define_maxima(run: Any, review: Review, step_metric: str, rename: Rename = str) -> None:
    """Have W&B's summary show the best value of each curve. It must precede the first value."""
    for measure in measures_of(review.scores):
        key = rename(review.key(measure))
        run.define_metric(key, summary="max", step_metric=step_metric)


def for_wandb(
    run: Any, review: Review, tables: Mapping[str, Table], rename: Rename = str
) -> dict[str, Any]:
    """The histogram and the tables, which the caller passes to `run.log` with its own step.

    The signature goes into the run's config at once. So do the best epoch's own figures into its
    summary, which otherwise mixes epochs.
    """
    wandb = import_module("wandb")
    signature = {rename(review.key("signature")): review.scores.signature}
    run.config.update(signature, allow_val_change=True)
    if review.best and "figures" in review.best:
        figures = (review.best["figures"] | {"epoch": review.best["epoch"]}).items()
        run.summary.update({rename(review.key(f"best_{name}")): v for name, v in figures})
    logged = {review.key("f1_histogram"): wandb.Histogram(values_of(review.scores, "f1"))}
    for key, table in tables.items():
        rows = []
        for number, (row, alignment) in enumerate(zip(table.rows, table.alignments, strict=True)):
            page = wandb.Html(f'<meta charset="utf-8">{alignment.to_html()}', inject=False)
            rows += [*(epoch[number] for epoch in table.earlier), row | {"alignment": page}]
        columns = list(rows[-1])
        logged[key] = wandb.Table(columns, [list(map(row.get, columns)) for row in rows])
    return {rename(key): value for key, value in logged.items()}


def to_tensorboard(
    writer: Any, review: Review, tables: Mapping[str, Table], step: int, rename: Rename = str
) -> None:
    """Write the histogram, the signature and the tables, as text, to a `SummaryWriter`."""
    writer.add_histogram(rename(review.key("f1_histogram")), values_of(review.scores, "f1"), step)
    writer.add_text(rename(review.key("signature")), _verbatim(review.scores.signature), step)
    for key, table in tables.items():
        lines = (
            f"F1 {row['f1']:.4f}"
            + (f" ({row['f1_vs_best']:+.4f})" if "f1_vs_best" in row else "")
            + "".join(f"\n{name + ':':11} {row[name]}" for name in _TEXTS if name in row)
            for row in table.rows
        )
        writer.add_text(rename(key), _verbatim("\n\n".join(lines)), step)


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, except in a block of HTML."""
    return f"<pre>{html.escape(text)}</pre>"
