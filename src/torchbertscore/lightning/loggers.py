"""Tables, histograms and the signature, for each logger that can hold them."""

import html
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torchbertscore.analysis.summary import Summary
from torchbertscore.lightning.internals import classes
from torchbertscore.results.alignment import Alignment
from torchbertscore.results.scores import Scores, values_of
from torchbertscore.settings import MEASURES

_COLUMNS = ("epoch", "id", "group", "prediction", "reference", "precision", "recall", "f1")


@dataclass
class Media:
    summary: Summary
    epoch: int
    worst: int
    followed: int

    @cached_property
    def tables(self) -> dict[str, Scores]:
        parts = {
            "worst": self.summary.scores.worst(self.worst),
            "followed": self.summary.followed(self.followed),
        }
        return {self.summary.key(name): part for name, part in parts.items() if part}

    @cached_property
    def alignments(self) -> dict[str, list[Alignment]]:
        return {key: self.summary.scorer.explain(part) for key, part in self.tables.items()}

    def rows(self, part: Scores) -> Iterator[list[Any]]:
        for row in range(len(part)):
            labels = (column and column[row] for column in (part.ids, part.groups))
            texts = (part.predictions[row], part.references[row][int(part.best_reference[row])])
            yield [
                self.epoch,
                *("" if label is None else str(label) for label in labels),
                *(text.encode(errors="replace").decode() for text in texts),
                *(float(getattr(part, measure)[row]) for measure in MEASURES),
            ]


def log_media(logger: Any, media: Media, step: int) -> None:
    if isinstance(logger, classes("loggers", "WandbLogger")):
        _to_wandb(logger, media, step)
    elif isinstance(logger, classes("loggers", "TensorBoardLogger")):
        _to_tensorboard(logger, media, step)
    elif isinstance(logger, classes("loggers", "CSVLogger")):
        logger.log_hyperparams({media.summary.key("signature"): media.summary.scores.signature})


def define_maxima(logger: Any, summary: Summary) -> None:
    """Have W&B's summary show the best value of each curve. It must precede the first value."""
    if isinstance(logger, classes("loggers", "WandbLogger")):
        for measure in MEASURES:
            logger.experiment.define_metric(
                summary.key(measure), summary="max", step_metric="trainer/global_step"
            )


def _to_wandb(logger: Any, media: Media, step: int) -> None:
    import wandb

    summary = media.summary
    signature = {summary.key("signature"): summary.scores.signature}
    logger.experiment.config.update(signature, allow_val_change=True)
    values = values_of(summary.scores, "f1")
    logged: dict[str, Any] = {summary.key("f1_histogram"): wandb.Histogram(values)}
    for key, part in media.tables.items():
        pages = (
            wandb.Html(f'<meta charset="utf-8">{alignment.to_html()}', inject=False)
            for alignment in media.alignments[key]
        )
        data = [[*row, page] for row, page in zip(media.rows(part), pages, strict=True)]
        logged[key] = wandb.Table(columns=[*_COLUMNS, "alignment"], data=data)
    logger.log_metrics(logged, step=step)


def _to_tensorboard(logger: Any, media: Media, step: int) -> None:
    summary, writer = media.summary, logger.experiment
    writer.add_histogram(summary.key("f1_histogram"), values_of(summary.scores, "f1"), step)
    writer.add_text(summary.key("signature"), _verbatim(summary.scores.signature), step)
    for key, part in media.tables.items():
        lines = (
            f"F1 {f1:.4f}\nprediction: {prediction}\nreference:  {reference}"
            for *_, prediction, reference, _, _, f1 in media.rows(part)
        )
        writer.add_text(key, _verbatim("\n\n".join(lines)), step)


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, except in a block of HTML."""
    return f"<pre>{html.escape(text)}</pre>"
