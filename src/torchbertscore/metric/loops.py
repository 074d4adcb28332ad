"""Which run and dataloader a batch comes from, and which batches a `compute` means.

A run is one validation, one test or one training epoch. `lightning/tracker.py` gives one `Loop` to
all the metrics of a Trainer, and keeps it current. Outside a Trainer, a metric has its own `Loop`.
"""

import inspect
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal, NamedTuple

import torch

from torchbertscore.inputs import Orientation

TRAINING = -1
_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")

# A dataloader: its index in validation or test, TRAINING, or None if it is unknown.
Loader = int | None
Stage = Literal["evaluation", "training", "outside"]


@dataclass(frozen=True)
class Sharding:
    """How a `DistributedSampler` deals a dataloader's samples to this rank."""

    rank: int
    replicas: int
    size: int  # of the data set: a sample at this position or beyond is padding
    samples: int  # that this rank is dealt
    batch_size: int = 1
    keeps_order: bool = True  # whether a batch is known to come in the sampler's order

    def position(self, row: int) -> int:
        """The place of this rank's sample in the sampler's order over all ranks."""
        return self.rank + row * self.replicas

    @property
    def has_padding(self) -> bool:
        """Whether any rank is dealt a repeat."""
        return self.samples * self.replicas > self.size


@dataclass(frozen=True)
class Place:
    """Where in a Trainer's work an update was made."""

    loader: Loader = None
    run: int | None = None  # one number for each run of a process
    step: int | None = None  # counts the dataloader's batches from 1; None if it is no step's
    size: int | None = None  # of the data set, if it has one
    sharding: Sharding | None = None  # if the sampler is a `DistributedSampler`


class Tag(NamedTuple):
    """What a batch can be selected by without decoding it."""

    loader: Loader
    run: int | None
    restored: bool = False

    @property
    def stage(self) -> Stage:
        if self.loader == TRAINING:
            return "training"
        return "outside" if self.loader is None and self.run is None else "evaluation"


class Kind(NamedTuple):
    """A tag in the terms that all ranks share, since each process numbers its runs by itself."""

    stage: Stage
    is_past: bool  # whether a later run of that stage has begun
    loader: Loader


@dataclass
class Loop:
    """What a metric knows of the work around it."""

    place: Place = Place()
    # The latest run of each stage.
    runs: dict[Stage, int] = field(default_factory=dict)
    # The stages in which each metric has been updated, by the metric's id.
    updated: dict[int, set[Stage]] = field(default_factory=dict)
    # The dataloader whose steps are under way in a validation or test.
    open_loader: Loader = None
    # Whether a validation or test has begun, and its first step has not.
    is_starting: bool = False
    # Whether training was resumed inside this epoch, so that a checkpoint's batches belong to it.
    continues_epoch: bool = False
    is_sanity_check: bool = False
    is_test: bool = False
    is_untrained: bool = False  # whether the Trainer has made no step of training before this run
    # Where the Trainer runs this rank. None outside a Trainer.
    device: torch.device | None = None
    orientation: Orientation = field(default_factory=Orientation)
    # Called before a metric gathers, so that ranks that got no batch can join in.
    before_gather: Callable[[], None] | None = None
    # Whether all ranks have just computed together, so that `compute` needs no collective.
    has_gathered: bool = False

    @property
    def stage(self) -> Stage:
        return Tag(self.place.loader, self.place.run).stage

    def kind_of(self, tag: Tag) -> Kind:
        if tag.stage not in self.runs:
            is_past = False
        elif tag.restored:
            is_past = not (tag.stage == "training" and self.continues_epoch)
        else:
            is_past = tag.run != self.runs[tag.stage]
        return Kind(tag.stage, is_past, tag.loader)

    def choose(self, kinds: Set[Kind], updated: Set[Stage], loader: Loader) -> frozenset[Kind]:
        """Which of a metric's batches `compute` means now, or `scores(loader)` if that is given.

        In a stage that updates the metric, they are those of the run under way. Elsewhere, as
        after `fit`, they are those of the latest run that has any.
        """
        now = "training" if self.is_starting else self.stage  # a hook may close training's score
        stages: list[Stage] = [now, "evaluation", "training", "outside"]
        if loader is not None:
            stages = ["evaluation"]
        elif now == "outside" and self.runs and "outside" not in updated:
            del stages[0]  # what came before the Trainer must not hide what came in it
        if stages[0] == now and now in updated:
            choices = [(now, False)]
            if loader is None and now == "evaluation":
                loader = self.open_loader
        else:
            choices = [(stage, is_past) for stage in stages for is_past in (False, True)]
        for choice in choices:
            if chosen := [k for k in kinds if k[:2] == choice and loader in (None, k.loader)]:
                return frozenset(chosen)
        return frozenset()


def join_trainer(metric: Any = None) -> bool:
    """Whether this is called inside a Trainer's `fit`, `validate`, `test` or `predict`.

    If so, that Trainer follows the metric from now on. This also stands in for the entry point,
    which misses a Trainer that was made before the metric's import.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") not in _TRAINERS:
        frame = frame.f_back
    if trainer := frame and frame.f_locals.get("self"):
        # By name, as an entry point does, since the tracker is a layer above this one.
        import_module("torchbertscore.lightning.tracker").track(trainer, metric)
    return bool(trainer)
