"""The callback that keeps the `Loop` of a Trainer's metrics current. It only watches the run."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from itertools import count, islice
from typing import Any
from weakref import WeakSet

from torch.nn import Module

from torchbertscore.distributed import Ranks
from torchbertscore.lightning import internals, sampling
from torchbertscore.metric.loops import TRAINING, Loop, Place, is_evaluation
from torchbertscore.metric.metric import BERTScore
from torchbertscore.metric.views import MeasureView
from torchbertscore.notices import Once
from torchbertscore.scorer import engine_of

tracked: WeakSet[Any] = WeakSet()  # Trainers; the Tuner takes their callbacks away for a while
_runs = count()
_MOST_MEMBERS = 1000  # a longer list holds data, not metrics
_ONE_NUMBER = (
    "self.log needs one number, and a BERTScore has three. Log metric.f1, or all of them with "
    'self.log_dict(metric). In a MetricCollection, give each BERTScore a measure: measure="f1"'
)


class Tracker:
    """It has no effect on a Trainer whose module and callbacks hold no `BERTScore`."""

    def __init__(self, package: str) -> None:
        self._package, self._once = package, Once()
        self._weights = ExitStack()  # keeps them on the device through a validation or test
        self._clear()

    def _clear(self) -> None:
        self._weights.close()
        self._loop = Loop()
        self._metrics: list[BERTScore] = []
        self._places: dict[int, Place] = {}  # of each dataloader, as if all its batches had come
        self._steps: Counter[int] = Counter()
        self._self_fed: dict[int, float | None] = {}
        self._loaders = 0  # of the validation or test under way
        self._streams: list[int] = []  # dataloaders that may have left a rank without a batch
        self._missed: list[tuple[internals.Logged, Any]] = []  # values that only other ranks log

    def __reduce__(self) -> tuple[Any, ...]:  # `ddp_spawn` pickles the Trainer
        return tracker_for, (self._package,)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # We go first, so that other callbacks find the loop as it is. A list of callbacks that
        # several Trainers were given has a tracker from each.
        trainer.callbacks = [self, *(c for c in trainer.callbacks if not isinstance(c, Tracker))]
        tracked.add(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._places, self._steps, self._loaders = {}, Counter(), 0
        self._follow(trainer, module, TRAINING)

    on_train_start = on_train_epoch_start  # Lightning skips that hook when it resumes in an epoch

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._step(trainer, module, TRAINING)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        if self._metrics and self._steps[self._loop.place.loader or 0] == 1:
            for logged in internals.logged_metrics(trainer):
                metric = module.get_submodule(logged.path)
                if isinstance(metric, BERTScore) and metric.only_measure is None:
                    raise ValueError(f"cannot log {logged.name!r}: {_ONE_NUMBER}")

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._loop.place, self._loop.is_over = replace(self._loop.place, step=None), True

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._steps, self._loaders = Counter({TRAINING: self._steps[TRAINING]}), 0
        self._follow(trainer, module, 0)

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._join_other_ranks(trainer, dataloader_idx - 1)
        self._loop.has_gathered = False
        self._step(trainer, module, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._join_other_ranks(trainer, self._loaders)
        while self._missed:
            internals.log_again(trainer, *self._missed.pop(0))
        if self._loaders > 1:  # what the module now logs or updates belongs to none of them
            places = [self._place(loader) for loader in range(self._loaders)]
            padded = (p.sharding for p in places if p.sharding and p.sharding.has_padding)
            self._loop.place = Place(run=places[0].run, sharding=next(padded, None))
        self.on_train_epoch_end(trainer, module)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._weights.close()
        self._enter(TRAINING)
        self._loop.is_sanity_check = False
        self._loaders, self._loop.per_loader, self._loop.has_gathered = 0, False, False

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end = on_train_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        # A metric that is logged after the steps fails in Lightning before we can see it.
        found = str(exception).partition("must be a tensor. Found")[2]
        if any(f"'{metric.key_prefix}f1'" in found for metric in self._metrics):
            exception.args = (f"{exception}: {_ONE_NUMBER}",)
        run = self._places[0].run if self._loaders else self._loop.place.run
        for metric in self._metrics:
            metric.trainer_loop = Loop(interrupted_run=run)
        self._clear()

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        for metric in self._metrics:
            metric.trainer_loop = Loop()
        if self._metrics:
            internals.drop_finished(trainer, MeasureView)
        self._clear()

    def _follow(self, trainer: Any, module: Any, loader: int) -> None:
        """Find the metrics, and tell them of the loop that is starting."""
        self._metrics = metrics_in(trainer, module)
        if not self._metrics:
            return
        if loader != TRAINING and not self._loaders:
            self._start_evaluation(trainer)
        elif loader == TRAINING and TRAINING not in self._places:
            loaders = sampling.as_list(trainer.train_dataloader)
            self._places[TRAINING] = sampling.place_in(loaders, TRAINING, next(_runs))
        self._self_fed[loader] = sampling.self_fed_batches(trainer, loader)
        self._loop.device = trainer.strategy.root_device
        for metric in self._metrics:
            is_new = metric.trainer_loop is not self._loop
            metric.join_loop(self._loop, self._loaders)
            if self._loaders:
                self._weights.enter_context(engine_of(metric.scorer).keep_weights())
            if is_new:  # damaged weights must not wait for the first epoch's end
                engine_of(metric.scorer).load()
        internals.rescan_metrics(module)
        internals.drop_finished(trainer, MeasureView)
        self._enter(loader)

    def _start_evaluation(self, trainer: Any) -> None:
        loaders, run = internals.evaluation_loaders(trainer), next(_runs)
        for index, group in enumerate(loaders):
            self._places[index] = sampling.place_in(group, index, run)
        self._loaders, self._loop.is_sanity_check = len(loaders), trainer.sanity_checking
        for metric in self._metrics:  # a checkpoint's examples are not of this run
            metric.forget_batches(lambda tag: tag.restored and is_evaluation(tag.loader))
        if trainer.world_size > 1 and any(metric.sync_on_compute for metric in self._metrics):
            self._streams = [k for k, g in enumerate(loaders) if any(map(sampling.is_stream, g))]
        self._loop.before_gather = (lambda: self._before_gather(trainer)) if self._streams else None
        is_resumed = trainer.state.fn == "fit" and internals.batches_before_resume(trainer) > 0
        self._loop.is_partial = is_resumed and sum(trainer.num_val_batches) < math.inf
        if any(sampling.drops_samples(loader) for group in loaders for loader in group):
            self._once.warn(
                "drop_last",
                "with drop_last=True the ranks leave out some validation or test samples, so the "
                "score depends on their number; set it to False, and BERTScore drops the padding",
            )

    def _step(self, trainer: Any, module: Any, loader: int) -> None:
        if not self._steps[loader]:  # the module may have made a metric since the loop's start
            self._follow(trainer, module, loader)
        self._steps[loader] += 1
        self._enter(loader)

    def _enter(self, loader: int) -> None:
        self._loop.place = self._place(loader)
        self._loop.per_loader, self._loop.is_over = True, False

    def _place(self, loader: int) -> Place:
        place, steps = self._places.get(loader, Place()), self._steps[loader]
        if place.sharding is None or not steps:
            return replace(place, step=steps, sharding=None)
        batches = self._self_fed[loader]
        dealt = min(place.sharding.samples, (batches or steps) * place.sharding.batch_size)
        sharding = replace(place.sharding, samples=int(dealt))
        return replace(place, step=None if batches else steps, sharding=sharding)

    def _before_gather(self, trainer: Any) -> None:
        if self._streams and internals.is_between_loaders(trainer):
            self._join_other_ranks(trainer, self._loop.place.loader or 0)

    def _join_other_ranks(self, trainer: Any, last_loader: int) -> None:
        """Compute what any rank has logged for the finished streams.

        A rank that a stream gave no batch has logged nothing, so Lightning would not compute there.
        """
        while self._streams and self._streams[0] <= last_loader:
            loader, find = self._streams.pop(0), trainer.lightning_module.get_submodule
            own = [
                logged
                for logged in internals.logged_metrics(trainer)
                if logged.loader in (None, loader)
                and isinstance(find(logged.path), BERTScore | MeasureView)
            ]
            by_rank = Ranks.of(trainer.strategy.root_device).gather(own.copy)
            if any(theirs != own for theirs in by_rank):
                before_gather = self._loop.before_gather
                self._loop.has_gathered, self._loop.before_gather = False, None
                for metric in self._metrics:  # so that all ranks hold the same results
                    metric.forget_batches(lambda tag: False)
                for logged in dict.fromkeys(item for theirs in by_rank for item in theirs):
                    self._missed += [(logged, find(logged.path).compute())] * (logged not in own)
                self._loop.has_gathered, self._loop.before_gather = True, before_gather


def tracker_for(package: str) -> Any:
    """Each spelling of Lightning takes only callbacks that descend from its own class."""
    return type("BERTScoreLoops", (Tracker, import_module(package).Callback), {})(package)


def track(trainer: Any) -> None:
    """Give the Trainer a tracker, unless the entry point has."""
    tracked.add(trainer)
    if not any(isinstance(callback, Tracker) for callback in trainer.callbacks):
        packages = (kind.__module__.partition(".trainer.")[0] for kind in type(trainer).__mro__)
        package = next(p for p in packages if p in ("lightning.pytorch", "pytorch_lightning"))
        trainer.callbacks = [tracker_for(package), *trainer.callbacks]


def metrics_of(module: Any) -> dict[str, BERTScore]:
    """Each `BERTScore` in the module, by its path."""
    return {path: m for path, m in module.named_modules() if isinstance(m, BERTScore)}


def metrics_in(trainer: Any, module: Any) -> list[BERTScore]:
    """Also those that a callback holds, or the module in a plain list or dict."""
    held = [module]
    for owner in (module, *(c for c in trainer.callbacks if not isinstance(c, Tracker))):
        for value in vars(owner).values():
            members = value.values() if type(value) is dict else value
            held += islice(members, _MOST_MEMBERS) if type(value) in (dict, list) else [value]
    modules = {id(m): m for m in held if isinstance(m, Module)}
    return list(dict.fromkeys(m for part in modules.values() for m in metrics_of(part).values()))
