"""Passing a review's tables to the Trainer's own W&B run and TensorBoard writer."""

import sys
from typing import Any

from torchbertscore.review import dashboards
from torchbertscore.review.reviewer import Reviewer
from torchbertscore.review.summary import Review

_STEP = "train/global_step"


def log_tables(trainer: Any, reviewer: Reviewer, review: Review) -> None:
    """On the main rank, just before the Trainer logs the scalars."""
    from transformers.integrations import TensorBoardCallback, WandbCallback, rewrite_logs

    def rename(key: str) -> str:
        return str(*rewrite_logs({key: None}))

    args, state, tables = trainer.args, trainer.state, reviewer.tables(review)
    # Outside training, both callbacks start their logger only when they first log.
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, WandbCallback):
            with reviewer.tolerating("log to W&B"):
                if sys.modules["wandb"].run is None:
                    callback.setup(args, state, trainer.model)
                run = sys.modules["wandb"].run
                dashboards.to_wandb(run, review, tables, _STEP, state.global_step, rename)
        elif isinstance(callback, TensorBoardCallback):
            with reviewer.tolerating("log to TensorBoard"):
                callback.on_log(args, state, trainer.control, logs={})
                writer = callback.tb_writer
                dashboards.to_tensorboard(writer, review, tables, state.global_step, rename)
