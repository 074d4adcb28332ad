"""The callback that keeps the `Loop` of a Trainer's metrics current."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from itertools import count, islice
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from torch.nn import Module
from torchmetrics import Metric, MetricTracker

from torchbertscore.distributed import Ranks
from torchbertscore.inputs import Orientation, text_columns
from torchbertscore.lightning import internals, sampling
from torchbertscore.metric.base import MeasureView, restored_states
from torchbertscore.metric.loops import TRAINING, Loader, Loop, Place, Stage
from torchbertscore.metric.metric import BERTScore
from torchbertscore.notices import Once

_tracked: WeakSet[Any] = WeakSet()  # Trainers; the Tuner takes their callbacks away for a while
_runs = count()
_MOST_MEMBERS = 1000  # a longer list holds data, not metrics
_HIDDEN_METRIC = "torchbertscore.has_metric"
_ONE_NUMBER = (
    "self.log needs one number, and a BERTScore has three. Log metric.f1, or all of them with "
    'self.log_dict(metric). In a MetricCollection, give each BERTScore a measure: measure="f1"'
)
_DROP_LAST = (
    "with drop_last=True the ranks leave out some validation or test samples, so the score depends "
    "on their number; set it to False, and BERTScore drops the padding"
)


class Tracker:
    """It has no effect on a Trainer that runs no `BERTScore`."""

    def __init__(self, package: str) -> None:
        self._package, self._once = package, Once()
        self._followed: WeakValueDictionary[int, BERTScore] = WeakValueDictionary()  # by id
        self._weights = ExitStack()  # keeps them on the device through a validation or test
        self.has_hidden_metric = False  # that only its first `update` revealed
        self._clear()

    def _clear(self) -> None:
        self._weights.close()
        for metric in self._metrics:
            metric.leave_loop(self._loop)
        self._followed.clear()
        self._loop: Loop = Loop()
        self._steps: Counter[Loader] = Counter()
        self._places: dict[Loader, tuple[list[Any], Place, Orientation]] = {}  # with the loaders
        self._batch: Any = None  # of the step under way
        self._streams: list[int] = []  # dataloaders that may have left a rank without a batch
        self._missed: list[tuple[internals.Logged, Any]] = []  # values that only other ranks log
        self._repeated_batches = 0  # that a resumed validation had run before its checkpoint
        self._restored: list[tuple[Metric, dict[str, Any]]] = []

    @property
    def _metrics(self) -> list[BERTScore]:
        return list(self._followed.values())

    def __reduce__(self) -> tuple[Any, ...]:  # `ddp_spawn` pickles the Trainer
        return tracker_for, (self._package,)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # We go first, so that other callbacks find the loop as it is. A list of callbacks that
        # several Trainers were given has a tracker from each.
        trainer.callbacks = [self, *(c for c in trainer.callbacks if not isinstance(c, Tracker))]
        _tracked.add(trainer)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self.has_hidden_metric:  # a resumed run must know before its first step
            checkpoint[_HIDDEN_METRIC] = True

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self.has_hidden_metric |= _HIDDEN_METRIC in checkpoint

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.on_train_epoch_start(trainer, module)  # Lightning skips it when it resumes in an epoch
        self._loop.continues_epoch = True
        if self._metrics or self.has_hidden_metric:
            self._repeated_batches = internals.restart_validation(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._steps, self._places = Counter(), {}
        self._start_run(trainer, "training", TRAINING)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._loop.continues_epoch &= batch_idx > 0
        self._repeated_batches = 0
        self._start_step(trainer, TRAINING, batch)

    def _end_step(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        self._batch = None
        if self._metrics and self._loop.place.step == 1:
            for logged in internals.logged_metrics(trainer):
                metric = module.get_submodule(logged.path)
                if isinstance(metric, BERTScore) and metric.only_measure is None:
                    raise ValueError(f"cannot log {logged.name!r}: {_ONE_NUMBER}")

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._enter(trainer, TRAINING)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._steps, self._places = Counter({TRAINING: self._steps[TRAINING]}), {}
        self._loop.is_sanity_check, self._loop.is_test = trainer.sanity_checking, trainer.testing
        self._start_run(trainer, "evaluation", 0)
        self._loop.is_starting = True
        if not self._metrics:
            return
        loaders = internals.evaluation_loaders(trainer)
        if trainer.world_size > 1 and any(metric.sync_on_compute for metric in self._metrics):
            self._streams = [k for k, g in enumerate(loaders) if any(map(sampling.is_stream, g))]
        self._loop.before_gather = (lambda: self._before_gather(trainer)) if self._streams else None
        if any(sampling.drops_samples(loader) for group in loaders for loader in group):
            self._once.warn("drop_last", _DROP_LAST)

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._loop.is_starting = False
        self._join_other_ranks(trainer, dataloader_idx - 1)
        self._loop.has_gathered = False
        if self._repeated_batches and not self._steps[0]:
            self._restored = restored_states(module)
        self._take_back_repeated_batch()  # what `on_validation_batch_end` added
        self._repeated_batches -= 1
        if self._repeated_batches < 0:
            self._restored, self._repeated_batches = [], 0
        self._start_step(trainer, dataloader_idx, batch)

    def on_validation_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        self._take_back_repeated_batch()
        self._end_step(trainer, module)

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._take_back_repeated_batch()
        self._restored, self._repeated_batches, self._loop.is_starting = [], 0, False
        loaders = len(internals.evaluation_loaders(trainer)) if self._metrics else 1
        self._join_other_ranks(trainer, loaders)
        while self._missed:
            internals.log_again(trainer, *self._missed.pop(0))
        # With several dataloaders, what the module now logs or updates belongs to none of them.
        self._enter(trainer, 0 if loaders == 1 else None)
        self._loop.open_loader = None

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._weights.close()
        self._loop.has_gathered = False

    def on_sanity_check_end(self, trainer: Any, module: Any) -> None:
        for metric in self._metrics:
            metric.forget_batches(lambda tag: tag.run == self._loop.place.run and not tag.restored)

    on_train_batch_end = _end_step
    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        # A metric that is logged after the steps fails in Lightning before we can see it.
        found = str(exception).partition("must be a tensor. Found")[2]
        if any(f"'{metric.key_prefix}f1'" in found for metric in self._metrics):
            exception.args = (f"{exception}: {_ONE_NUMBER}",)
        self._clear()

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        if self._metrics:
            internals.drop_finished(trainer, (BERTScore, MeasureView))
        self._clear()

    def follow(self, trainer: Any, metric: BERTScore) -> None:
        """Give the metric this Trainer's loop, once that has begun."""
        if not self._loop.runs or id(metric) in self._followed:
            return
        self._followed[id(metric)] = metric
        self._loop.device = trainer.strategy.root_device
        metric.join_loop(self._loop)
        self._describe_place(trainer)
        metric.engine.load()  # damaged weights must not wait for the first epoch's end

    def _start_run(self, trainer: Any, stage: Stage, loader: int) -> None:
        self._loop.runs[stage], self._loop.is_untrained = next(_runs), trainer.global_step == 0
        self._enter(trainer, loader)
        self._follow_all(trainer)
        for module in trainer.lightning_module.modules():
            if isinstance(module, MetricTracker):  # each of its copies keeps the run that it got
                for member in module.modules():
                    self._loop.updated.pop(id(member), None)

    def _start_step(self, trainer: Any, loader: int, batch: Any) -> None:
        self._steps[loader] += 1
        self._batch = batch
        self._enter(trainer, loader, self._steps[loader])
        if self._steps[loader] == 1:  # the module may have made a metric since the run's start
            self._follow_all(trainer)

    def _follow_all(self, trainer: Any) -> None:
        for metric in metrics_in(trainer).values():
            self.follow(trainer, metric)
            if self._loop.stage == "evaluation":
                self._weights.enter_context(metric.engine.keep_weights())

    def _enter(self, trainer: Any, loader: Loader, step: int | None = None) -> None:
        loop = self._loop
        if loader == TRAINING:
            loop.place, loop.open_loader = Place(loader, loop.runs.get("training"), step), None
            loop.is_sanity_check = loop.is_test = False
        else:
            loop.place, loop.open_loader = Place(loader, loop.runs.get("evaluation"), step), loader
        if self._metrics:
            self._describe_place(trainer)

    def _describe_place(self, trainer: Any) -> None:
        """Add what the dataloaders tell of their samples."""
        place = self._loop.place
        if place.loader not in self._places:
            loaders = _feeding(trainer, place.loader)
            size = max(map(sampling.batch_size, loaders), default=0)
            self._places[place.loader] = (
                loaders,
                sampling.place_in(loaders),
                Orientation(None, size),
            )
        loaders, known, orientation = self._places[place.loader]
        self._loop.place = replace(place, size=known.size, sharding=known.sharding)
        if self._batch is not None and all(map(sampling.transposes, loaders)):
            orientation.columns = list(text_columns(self._batch))
        self._loop.orientation = orientation

    def _take_back_repeated_batch(self) -> None:
        """A resumed validation starts over, but restored metrics already hold its first batches."""
        for metric, states in self._restored:
            for name, state in states.items():
                setattr(metric, name, copy.deepcopy(state))

    def _before_gather(self, trainer: Any) -> None:
        if self._streams and not self._loop.is_starting and internals.is_between_loaders(trainer):
            self._join_other_ranks(trainer, self._loop.place.loader or 0)

    def _join_other_ranks(self, trainer: Any, last_loader: int) -> None:
        """Compute what any rank has logged for the finished streams.

        A rank that a stream gave no batch has logged nothing, so Lightning would not compute there.
        """
        loop = self._loop
        while self._streams and self._streams[0] <= last_loader:
            loader, find = self._streams.pop(0), trainer.lightning_module.get_submodule
            own = [
                logged
                for logged in internals.logged_metrics(trainer)
                if logged.loader in (None, loader)
                and isinstance(find(logged.path), BERTScore | MeasureView)
            ]
            by_rank = Ranks.of(trainer.strategy.root_device).gather(own.copy)
            loop.has_gathered = False
            if any(theirs != own for theirs in by_rank):
                before = loop.before_gather, loop.open_loader
                loop.before_gather, loop.open_loader = None, loader
                for metric in self._metrics:  # so that all ranks hold the same results
                    metric.clear_cached_results()
                for logged in dict.fromkeys(item for theirs in by_rank for item in theirs):
                    value = find(logged.path).compute()
                    if logged not in own:
                        self._missed.append((logged, value))
                loop.has_gathered, (loop.before_gather, loop.open_loader) = True, before


def _feeding(trainer: Any, loader: Loader) -> list[Any]:
    """The dataloaders behind a step, or with `None` all those of the validation or test."""
    if loader == TRAINING:
        return sampling.as_list(trainer.train_dataloader)
    groups = internals.evaluation_loaders(trainer)
    return sampling.as_list(groups if loader is None else groups[loader])


def tracker_for(package: str) -> Any:
    """Each spelling of Lightning takes only callbacks that descend from its own class."""
    return type("BERTScoreLoops", (Tracker, import_module(package).Callback), {})(package)


def track(trainer: Any, metric: BERTScore | None = None) -> None:
    """Give the Trainer a tracker, unless the entry point has, and have that follow the metric."""
    tracker = next((c for c in trainer.callbacks if isinstance(c, Tracker)), None)
    if tracker is None and trainer not in _tracked:
        packages = (kind.__module__.partition(".trainer.")[0] for kind in type(trainer).__mro__)
        package = next(p for p in packages if p in ("lightning.pytorch", "pytorch_lightning"))
        trainer.callbacks = [tracker := tracker_for(package), *trainer.callbacks]
        if metric is not None and not trainer.predicting:  # the run is already under way
            hook = "on_train_epoch_start" if trainer.training else "on_validation_start"
            getattr(tracker, hook)(trainer, trainer.lightning_module)
    _tracked.add(trainer)
    if tracker is not None and metric is not None:
        tracker.has_hidden_metric = True
        tracker.follow(trainer, metric)


def metrics_in(trainer: Any) -> dict[str, BERTScore]:
    """Each `BERTScore` of the module and the callbacks by its path, also in plain containers."""
    module, paths = trainer.lightning_module, dict[BERTScore, str]()
    holders = [("", module), *_modules_in("", vars(module))]
    for callback in (c for c in trainer.callbacks if not isinstance(c, Tracker)):
        holders += _modules_in(type(callback).__name__, vars(callback))
    for prefix, holder in holders:
        for path, member in holder.named_modules(prefix=prefix):
            if isinstance(member, BERTScore):
                paths.setdefault(member, path)
    return {path: metric for metric, path in paths.items()}


def _modules_in(path: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Module]]:
    if isinstance(value, Module):
        yield path, value
    elif depth and isinstance(value, dict | list | tuple):
        members = value.items() if isinstance(value, Mapping) else enumerate(value)
        for name, member in islice(members, _MOST_MEMBERS):
            yield from _modules_in(f"{path}.{name}".removeprefix("."), member, depth - 1)
