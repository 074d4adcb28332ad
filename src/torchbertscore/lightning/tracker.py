"""Follows a Trainer's events, and keeps the `Loop` of its module's metrics current."""

from collections import Counter
from dataclasses import replace
from itertools import count
from typing import Any

from torchbertscore.distributed import Ranks
from torchbertscore.lightning import internals
from torchbertscore.lightning.hook import metrics_in
from torchbertscore.lightning.sampling import as_list, is_stream, place_in
from torchbertscore.metric.loops import TRAINING, Loop, Place, is_evaluation
from torchbertscore.metric.metric import BERTScore
from torchbertscore.metric.views import MeasureView

_runs = count()


class Tracker:
    def __init__(self, trainer: Any, module: Any) -> None:
        self._trainer, self._module = trainer, module
        self._loop = Loop()
        self._metrics: list[BERTScore] = []
        self._places: dict[int, Place] = {}  # of each dataloader, as if all its batches had come
        self._steps: Counter[int] = Counter()
        self._self_fed: dict[int, float | None] = {}
        self._loaders = 0
        self._is_evaluating = False
        self._streams: list[int] = []  # dataloaders that may have left a rank without a batch
        self._missed: list[tuple[internals.Logged, Any]] = []  # values that only other ranks log

    def on_train_start(self) -> None:
        internals.restart_interrupted_validation(self._trainer)
        self.on_train_epoch_start()  # Lightning skips that hook when it resumes within an epoch

    def on_train_epoch_start(self) -> None:
        loaders = as_list(self._trainer.train_dataloader)
        self._places[TRAINING] = place_in(loaders, TRAINING, next(_runs))
        self._steps[TRAINING] = 0
        self._find_metrics()
        self._enter(TRAINING)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if TRAINING not in self._places:
            self.on_train_epoch_start()
        self._step(TRAINING)

    def on_train_epoch_end(self) -> None:
        self._leave()

    def on_validation_start(self) -> None:
        loaders, run = internals.evaluation_loaders(self._trainer), next(_runs)
        for index, group in enumerate(loaders):
            self._places[index], self._steps[index] = place_in(group, index, run), 0
        self._loaders, self._is_evaluating = len(loaders), True
        self._find_metrics()
        for metric in self._metrics:  # a checkpoint's examples are not of this run
            metric.forget_batches(lambda tag: tag.restored and is_evaluation(tag.loader))
        if self._trainer.world_size > 1 and any(m.sync_on_compute for m in self._metrics):
            self._streams = [k for k, group in enumerate(loaders) if any(map(is_stream, group))]
        self._loop.before_gather = self._before_gather if self._streams else None
        self._enter(0)

    def on_validation_batch_start(
        self, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not self._is_evaluating:
            self.on_validation_start()
        self._join_other_ranks(dataloader_idx - 1)
        self._loop.has_gathered = False
        self._step(dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        self._join_other_ranks(self._loaders)
        for logged, value in self._missed:
            internals.log_again(self._trainer, logged, value)
        self._missed = []
        if self._loaders > 1:  # what the module now logs or updates belongs to none of them
            places = [self._place(loader) for loader in range(self._loaders)]
            padded = (p.sharding for p in places if p.sharding and p.sharding.has_padding)
            self._loop.place = Place(run=places[0].run, sharding=next(padded, None))
        self._leave()

    def on_validation_end(self) -> None:
        self._is_evaluating = False
        self._enter(TRAINING)
        self._loop.per_loader = self._loop.has_gathered = False

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._is_evaluating and self._trainer.validating and self._trainer.state.fn == "fit":
            internals.mark_validation_interrupted(checkpoint)

    def on_exception(self, exception: BaseException) -> None:
        if isinstance(exception, ValueError) and "must be a tensor" in str(exception):
            for logged in internals.logged_metrics(self._trainer):
                metric = self._module.get_submodule(logged.path)
                if isinstance(metric, BERTScore) and len(metric.items()) > 1:
                    exception.args = (
                        f"self.log({logged.name!r}, metric) needs one number, and BERTScore has "
                        "three. Log metric.f1, or all of them with self.log_dict(metric)",
                    )
        run = self._places[0].run if self._is_evaluating else self._loop.place.run
        for metric in self._metrics:
            metric.trainer_loop = Loop(interrupted_run=run)
        self._metrics = []

    def teardown(self, stage: str) -> None:
        internals.drop_finished(self._trainer, MeasureView)
        for metric in self._metrics:
            metric.trainer_loop = Loop()

    def _find_metrics(self) -> None:
        self._metrics = metrics_in(self._trainer, self._module)
        for metric in self._metrics:
            if (run := metric.trainer_loop.interrupted_run) is not None:
                metric.forget_batches(lambda tag, run=run: tag.run == run)  # type: ignore[misc]
            metric.join_loop(self._loop, self._loaders)
        internals.rescan_metrics(self._module)
        internals.drop_finished(self._trainer, MeasureView)

    def _step(self, loader: int) -> None:
        if not self._steps[loader]:  # `MetricTracker` adds a metric after the loop's start
            self._find_metrics()
            self._self_fed[loader] = internals.self_fed_batches(self._trainer, loader)
        self._steps[loader] += 1
        self._enter(loader)

    def _enter(self, loader: int) -> None:
        self._loop.place = self._place(loader)
        self._loop.per_loader, self._loop.is_over = True, False

    def _leave(self) -> None:
        self._loop.place, self._loop.is_over = replace(self._loop.place, step=None), True

    def _place(self, loader: int) -> Place:
        place, steps = self._places.get(loader, Place()), self._steps[loader]
        if place.sharding is None or not steps:
            return replace(place, step=steps, sharding=None)
        batches = self._self_fed[loader]
        dealt = min(place.sharding.samples, (batches or steps) * place.sharding.batch_size)
        sharding = replace(place.sharding, samples=int(dealt))
        return replace(place, step=None if batches else steps, sharding=sharding)

    def _before_gather(self) -> None:
        if internals.is_between_loaders(self._trainer):
            self._join_other_ranks(self._loop.place.loader or 0)

    def _join_other_ranks(self, last_loader: int) -> None:
        """Compute what any rank has logged for the finished streams.

        A rank that a stream gave no batch has logged nothing, so Lightning would not compute there.
        """
        while self._streams and self._streams[0] <= last_loader:
            loader, trainer = self._streams.pop(0), self._trainer
            own = [
                logged
                for logged in internals.logged_metrics(trainer)
                if logged.loader in (None, loader)
                and isinstance(self._module.get_submodule(logged.path), BERTScore | MeasureView)
            ]
            by_rank = Ranks.of(trainer.strategy.root_device).gather(own.copy)
            if any(theirs != own for theirs in by_rank):
                self._loop.has_gathered, self._loop.before_gather = False, None
                for metric in self._metrics:  # so that all ranks hold the same results
                    metric.forget_batches(lambda tag: False)
                for logged in dict.fromkeys(item for theirs in by_rank for item in theirs):
                    value = self._module.get_submodule(logged.path).compute()
                    self._missed += [(logged, value)] * (logged not in own)
                self._loop.has_gathered, self._loop.before_gather = True, self._before_gather
