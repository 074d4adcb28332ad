"""Both spellings of Lightning, and every private part of it that we lean on."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

_PACKAGES = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ImportError("BERTScoreCallback needs Lightning, which the `lightning` extra installs")

_OUR_HOOK = "BERTScoreCallback"


def classes(module: str, name: str) -> tuple[Any, ...]:
    """A class of Lightning's, from each installed spelling."""
    return tuple(getattr(import_module(f"{package}.{module}"), name) for package in _PACKAGES)


# Each Trainer accepts only callbacks that descend from its own package's class.
Callback: Any = type("Callback", classes("callbacks", "Callback"), {"__module__": __name__})


def scalar_step(trainer: Any) -> int:
    """The step at which Lightning logs scalars. At an epoch's end, `global_step` is one more."""
    if "step" in trainer.callback_metrics:  # the module's way of choosing its own
        return int(trainer.callback_metrics["step"])
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def names_logged_by_module(trainer: Any) -> set[str]:
    """The names that others have logged for the end of this run."""
    results = trainer._results
    return {
        results._forked_name(item, on_step=False)[1]
        for item in results.values()
        if not item.has_reset and item.meta.on_epoch and item.meta.fx != _OUR_HOOK
    }


def publish(trainer: Any, scalars: Mapping[str, float], to_loggers: bool) -> None:
    """Make scalars visible to checkpoints and early stopping, as `self.log` does.

    `self.log` itself would fail if the module then logged the same name in the same hook.
    """
    for name, value in scalars.items():
        trainer._results.log(
            _OUR_HOOK,
            name,
            torch.tensor(value, dtype=torch.float32, device=trainer.strategy.root_device),
            logger=to_loggers,
            sync_dist=True,  # with no function to sync by: every rank has the same value
            add_dataloader_idx=False,
            batch_size=1,
        )


def rescan_metrics(module: Any) -> None:
    """Let `self.log` find metrics that were added since it last looked."""
    module._metric_attributes = None
