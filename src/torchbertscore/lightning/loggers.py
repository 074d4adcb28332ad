"""Which part of a review goes to which of Lightning's loggers."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from torchbertscore.io.formats import digest
from torchbertscore.lightning import internals
from torchbertscore.review import dashboards
from torchbertscore.review.summary import Review, Table


def _is(logger: Any, kind: str) -> bool:
    """By name, for both spellings of Lightning."""
    return any(base.__name__ == kind for base in type(logger).__mro__)


def add_to_row(trainer: Any, logger: Any, review: Review, tables: Mapping[str, Table]) -> None:
    """Before Lightning logs the module's values. W&B gets ours in the same row."""
    if _is(logger, "WandbLogger"):
        run, rename = logger.experiment, partial(internals.key_in, logger)
        step = internals.scalar_step(trainer)
        dashboards.to_wandb(run, review, tables, "trainer/global_step", step, rename)
        run.log({rename("epoch"): review.when.epoch}, commit=False)


def log_review(trainer: Any, logger: Any, review: Review, tables: Mapping[str, Table]) -> None:
    """After Lightning has logged the module's values. The other loggers get the rest now."""
    if _is(logger, "WandbLogger"):
        return
    rename = _for_mlflow if _is(logger, "MLFlowLogger") else str
    step, key = internals.scalar_step(trainer), review.key
    taken = internals.names_logged_by_module(trainer)
    named = {key(rename(name)): v for name, v in review.figures.items() if key(name) not in taken}
    logger.log_metrics(named | {"epoch": review.when.epoch}, step=step)
    if _is(logger, "TensorBoardLogger"):
        dashboards.to_tensorboard(logger.experiment, review, tables, step)
    elif _is(logger, "CSVLogger"):
        logger.log_hyperparams({key("signature"): review.scores.signature})
    logger.save()


def end_row(trainer: Any, logger: Any) -> None:
    if _is(logger, "WandbLogger"):
        dashboards.end_wandb_row(logger.experiment, trainer.global_step)


def _for_mlflow(name: str) -> str:
    """MLflow stores a name as a file, so `f1` and `f1/news` collide. It also takes only ASCII."""
    measure, is_group, label = name.partition("/")
    if not is_group:
        return name
    spelled = re.sub(r"[^a-zA-Z0-9_ -]", lambda found: f"_u{ord(found[0]):04x}", label)
    if not 0 < len(spelled) <= 120:
        spelled = f"{spelled[:100]}_{digest(label)}"
    return f"{measure}_by_group/{spelled}"
