"""Which loop, run and dataloader a batch comes from.

`lightning/tracker.py` gives one `Loop` to all the metrics of a module, and keeps it current. A
metric that no Trainer runs has a `Loop` of its own, which never changes.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

TRAINING = -1
_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")

# A dataloader: its index in validation or test, TRAINING, or None outside a known loop.
Loader = int | None


@dataclass(frozen=True)
class Sharding:
    """How a `DistributedSampler` deals a dataloader's samples to this rank."""

    rank: int
    replicas: int
    size: int  # of the data set: a sample at this position or beyond is padding
    samples: int  # that this rank has been dealt
    batch_size: int = 1
    keeps_order: bool = True  # whether the `collate_fn` is known to leave a batch in order

    def position(self, row: int) -> int:
        """The place of this rank's sample in the sampler's order over all ranks."""
        return self.rank + row * self.replicas

    @property
    def has_padding(self) -> bool:
        """Whether any rank has been dealt a repeat, if all have come as far as this one."""
        return self.samples * self.replicas > self.size


@dataclass(frozen=True)
class Place:
    """Where in a Trainer's work an update was made."""

    loader: Loader = None
    run: int | None = None  # one number for each validation, test or training epoch of a process
    step: int | None = None  # counts the dataloader's batches in that run; None if it is no step's
    size: int | None = None  # of the data set, if it has one
    sharding: Sharding | None = None  # if the sampler's order is known


@dataclass
class Loop:
    place: Place = Place()
    # Where the Trainer runs this rank. None if no Trainer follows the metric.
    device: torch.device | None = None
    # Whether the last validation was resumed, so that Lightning ran only some of its batches.
    is_partial: bool = False
    is_sanity_check: bool = False
    # Whether `metric.f1` stands for the current dataloader, and not for all examples.
    per_loader: bool = False
    # Whether that dataloader's last step is over.
    is_over: bool = False
    # The run that an exception ended. Its examples must not count in the next one.
    interrupted_run: int | None = None
    # Called before a metric gathers, so that ranks that got no batch can join in.
    before_gather: Callable[[], None] | None = None
    # Whether all ranks have just computed together, so that `compute` needs no collective.
    has_gathered: bool = False


def untracked_trainer() -> Any:
    """The Trainer within whose `fit`, `validate` or `test` this is called, if it has no tracker."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") not in _TRAINERS:
        frame = frame.f_back
    trainer = frame and frame.f_locals.get("self")
    return None if trainer is None or trainer in _tracker().tracked else trainer


def join_trainer() -> None:
    """Stand in for the entry point, which misses a Trainer made before the metric's import.

    It is also missing where the package is on the path without being installed.
    """
    if trainer := untracked_trainer():
        _tracker().track(trainer)


def _tracker() -> Any:
    return import_module("torchbertscore.lightning.tracker")  # by name, as an entry point does


def is_evaluation(loader: Loader) -> bool:
    return loader is not None and loader != TRAINING
