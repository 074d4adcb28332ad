"""Which part of a review goes to which of Lightning's loggers."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from torchbertscore.analysis import dashboards
from torchbertscore.analysis.example_tables import Table
from torchbertscore.analysis.reviewer import Review
from torchbertscore.io.formats import digest
from torchbertscore.lightning.internals import key_in


def _is(logger: Any, kind: str) -> bool:
    """By name, for both spellings of Lightning."""
    return any(base.__name__ == kind for base in type(logger).__mro__)


def define_maxima(logger: Any, review: Review) -> None:
    if _is(logger, "WandbLogger"):
        dashboards.define_maxima(
            logger.experiment, review, "trainer/global_step", partial(key_in, logger)
        )


def log_scalars(logger: Any, review: Review, taken: set[str], step: int) -> None:
    rename, key = _for_mlflow if _is(logger, "MLFlowLogger") else str, review.summary.key
    named = {key(rename(name)): v for name, v in review.figures.items() if key(name) not in taken}
    logger.log_metrics(named | {"epoch": review.when.epoch}, step=step)


def _for_mlflow(name: str) -> str:
    """MLflow stores a name as a file, so `f1` and `f1/news` collide. It also takes only ASCII."""
    measure, is_group, label = name.partition("/")
    if not is_group:
        return name
    spelled = re.sub(r"[^a-zA-Z0-9_ -]", lambda found: f"_u{ord(found[0]):04x}", label)
    if not 0 < len(spelled) <= 120:
        spelled = f"{spelled[:100]}_{digest(label)}"
    return f"{measure}_by_group/{spelled}"


def log_tables(logger: Any, review: Review, tables: Mapping[str, Table], step: int) -> None:
    if _is(logger, "WandbLogger"):
        media = dashboards.for_wandb(logger.experiment, review, tables, partial(key_in, logger))
        prefix = key_in(logger, "")  # which the logger adds again
        logger.log_metrics({key.removeprefix(prefix): v for key, v in media.items()}, step=step)
    elif _is(logger, "TensorBoardLogger"):
        dashboards.to_tensorboard(logger.experiment, review, tables, step)
    elif _is(logger, "CSVLogger"):
        logger.log_hyperparams({review.summary.key("signature"): review.summary.scores.signature})
