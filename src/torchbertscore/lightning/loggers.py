"""Scalars, tables, histograms and the signature, for each logger that can hold them."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torchbertscore.analysis.comparison import largest_losses
from torchbertscore.analysis.summary import Summary
from torchbertscore.io.formats import digest
from torchbertscore.lightning.internals import key_in
from torchbertscore.results.alignment import Alignment
from torchbertscore.results.scores import Scores, measures_of, values_of

_TEXTS = ("source", "prediction", "reference", "best_prediction")


@dataclass
class Media:
    summary: Summary
    epoch: int
    worst: int
    followed: int
    best: Scores | None  # the best earlier epoch, if its text is at hand

    @cached_property
    def _regressions(self) -> tuple[Scores, Scores]:
        """The examples that lost most, as they are now and as they were in the best epoch."""
        scores = self.summary.scores
        return largest_losses(scores, self.best or scores, "f1", self.worst)

    @cached_property
    def tables(self) -> dict[str, Scores]:
        parts = {
            "worst": self.summary.scores.worst(self.worst),
            "followed": self.summary.followed(self.followed),
            "regressions": self._regressions[0],
        }
        scores = self.summary.scores
        if (contradicted := scores.is_contradicted) is not None:
            # Those that plain F1 overrates most come first.
            found = scores.select(contradicted)
            parts["contradicted_examples"] = found.select(
                found.f1.argsort(descending=True)[: self.worst]
            )
        return {self.summary.key(name): part for name, part in parts.items() if part}

    @cached_property
    def alignments(self) -> dict[str, list[Alignment]]:
        return {key: self.summary.scorer.explain(part) for key, part in self.tables.items()}

    def rows(self, part: Scores) -> Iterator[dict[str, Any]]:
        now, before = self._regressions
        for row, best in enumerate(part.best_reference.tolist()):
            cells = {
                "id": part.ids and part.ids[row],
                "group": part.groups and part.groups[row],
                **({"source": part.sources[row]} if part.sources else {}),
                "prediction": part.predictions[row],
                "reference": part.references[row][best],
                **({"best_prediction": before.predictions[row]} if part is now else {}),
            }
            figures = {str(name): float(getattr(part, name)[row]) for name in measures_of(part)}
            if part.contradiction is not None:
                figures["contradiction"] = float(part.contradiction[row])
            if part is now:
                figures["f1_vs_best"] = figures["f1"] - float(before.f1[row])
            texts = {name: "" if cell is None else str(cell) for name, cell in cells.items()}
            yield {
                "epoch": self.epoch,
                **{name: text.encode(errors="replace").decode() for name, text in texts.items()},
                **figures,
            }


def _is(logger: Any, kind: str) -> bool:
    """By name, for both spellings of Lightning."""
    return any(base.__name__ == kind for base in type(logger).__mro__)


def log_scalars(
    logger: Any, summary: Summary, values: dict[str, float], epoch: int, step: int
) -> None:
    rename = _for_mlflow if _is(logger, "MLFlowLogger") else str
    if named := {summary.key(rename(name)): value for name, value in values.items()}:
        logger.log_metrics(named | {"epoch": epoch}, step=step)


def _for_mlflow(name: str) -> str:
    """MLflow stores a name as a file, so `f1` and `f1/news` collide. It also takes only ASCII."""
    measure, is_group, label = name.partition("/")
    if not is_group:
        return name
    spelled = re.sub(r"[^a-zA-Z0-9_ -]", lambda found: f"_u{ord(found[0]):04x}", label)
    if not 0 < len(spelled) <= 120:
        spelled = f"{spelled[:100]}_{digest(label)}"
    return f"{measure}_by_group/{spelled}"


def log_media(logger: Any, media: Media, step: int) -> None:
    if _is(logger, "WandbLogger"):
        _to_wandb(logger, media, step)
    elif _is(logger, "TensorBoardLogger"):
        _to_tensorboard(logger, media, step)
    elif _is(logger, "CSVLogger"):
        logger.log_hyperparams({media.summary.key("signature"): media.summary.scores.signature})


def define_maxima(logger: Any, summary: Summary) -> None:
    """Have W&B's summary show the best value of each curve. It must precede the first value."""
    if _is(logger, "WandbLogger"):
        for measure in measures_of(summary.scores):
            logger.experiment.define_metric(
                key_in(logger, summary.key(measure)),
                summary="max",
                step_metric="trainer/global_step",
            )


def log_best(logger: Any, summary: Summary, record: dict[str, Any] | None) -> None:
    """Put the best epoch's own figures into W&B's summary, which otherwise mixes epochs."""
    if _is(logger, "WandbLogger") and record and "figures" in record:
        figures = (record["figures"] | {"epoch": record["epoch"]}).items()
        named = {key_in(logger, summary.key(f"best_{name}")): value for name, value in figures}
        logger.experiment.summary.update(named)


def _to_wandb(logger: Any, media: Media, step: int) -> None:
    import wandb

    summary = media.summary
    signature = {key_in(logger, summary.key("signature")): summary.scores.signature}
    logger.experiment.config.update(signature, allow_val_change=True)
    values = values_of(summary.scores, "f1")
    logged: dict[str, Any] = {summary.key("f1_histogram"): wandb.Histogram(values)}
    for key, part in media.tables.items():
        pages = (
            wandb.Html(f'<meta charset="utf-8">{alignment.to_html()}', inject=False)
            for alignment in media.alignments[key]
        )
        rows = [
            row | {"alignment": page} for row, page in zip(media.rows(part), pages, strict=True)
        ]
        logged[key] = wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
    logger.log_metrics(logged, step=step)


def _to_tensorboard(logger: Any, media: Media, step: int) -> None:
    summary, writer = media.summary, logger.experiment
    writer.add_histogram(summary.key("f1_histogram"), values_of(summary.scores, "f1"), step)
    writer.add_text(summary.key("signature"), _verbatim(summary.scores.signature), step)
    for key, part in media.tables.items():
        lines = (
            f"F1 {row['f1']:.4f}"
            + (f" ({row['f1_vs_best']:+.4f})" if "f1_vs_best" in row else "")
            + "".join(f"\n{name + ':':11} {row[name]}" for name in _TEXTS if name in row)
            for row in media.rows(part)
        )
        writer.add_text(key, _verbatim("\n\n".join(lines)), step)


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, except in a block of HTML."""
    return f"<pre>{html.escape(text)}</pre>"
