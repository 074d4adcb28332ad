"""The callback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torchbertscore.analysis.summary import Summary
from torchbertscore.io.formats import check_stamp, stamp
from torchbertscore.lightning import internals
from torchbertscore.lightning.loggers import Media, define_maxima, log_media
from torchbertscore.lightning.sampling import as_list, sharding_of
from torchbertscore.metric.metric import BERTScore
from torchbertscore.metric.state import TRAINING
from torchbertscore.notices import Once
from torchbertscore.settings import check_confidence, check_count

_VERSION = 1


class BERTScoreCallback(internals.Callback):
    """Makes the module's `BERTScore` metrics exact under DDP, and logs what lies behind them.

    It drops `DistributedSampler`'s padding and keeps dataloaders apart. After each validation or
    test run it logs whichever of these the module has not: the means, F1's interval, each group,
    the counts of empty and truncated texts, and the paired test against the best epoch so far.
    It resets the metric before the next loop begins. It skips the sanity check, and runs in which
    a metric got no data.

    Args:
        worst: How many of the worst examples to show in W&B and TensorBoard.
        followed: How many fixed examples to show there every epoch.
        confidence: The level of the intervals.
    """

    def __init__(self, worst: int = 5, followed: int = 5, confidence: float = 0.95) -> None:
        super().__init__()
        self._worst = check_count("worst", worst, least=0)
        self._followed = check_count("followed", followed, least=0)
        self._confidence = check_confidence(confidence)
        self._best: dict[str, dict[str, Any]] = {}
        self._once = Once()
        self._metrics: dict[str, BERTScore] = {}
        self._loaders = 0
        self._needs_reset = False
        self._pending: list[tuple[Summary, dict[str, float]]] = []

    def state_dict(self) -> dict[str, Any]:
        return stamp("callback", _VERSION) | {"best": dict(self._best)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_stamp(state_dict, "callback", _VERSION, "BERTScoreCallback's state")
        self._best = dict(state_dict["best"])

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        loaders = as_list(trainer.train_dataloader)
        sharding = sharding_of(loaders[0], trainer.num_training_batches)
        for metric in self._find(pl_module):
            metric._loader = TRAINING
            metric._keep_apart(0)
            if sharding is not None and len(loaders) == 1:
                metric._shardings[TRAINING] = sharding
        internals.rescan_metrics(pl_module)

    def on_train_batch_start(self, *_: Any) -> None:
        if self._needs_reset:
            self._reset()
            for metric in self._metrics.values():
                metric._apart = True

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        is_sanity = trainer.sanity_checking
        batches = trainer.num_sanity_val_batches if is_sanity else trainer.num_val_batches
        self._start(pl_module, as_list(trainer.val_dataloaders), batches)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(pl_module, as_list(trainer.test_dataloaders), trainer.num_test_batches)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        for metric in self._metrics.values():
            metric._loader = dataloader_idx

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        for metric in self._metrics.values():
            # What the module logs from here on is about no one of several dataloaders.
            metric._apart = self._loaders == 1
        if trainer.sanity_checking:
            return
        is_training = trainer.state.fn == "fit"
        for summary in self._summaries():
            record = summary.record(trainer.current_epoch)
            best = self._best.get(summary.key("f1"))
            if best is not None and best["digest"] != record["digest"]:
                best = None  # other examples or settings, so no pairing
            scalars = summary.scalars(best, self._confidence)
            if is_training and (best is None or scalars[summary.key("f1_vs_best")] > 0):
                self._best[summary.key("f1")] = record
            taken = internals.names_logged_by_module(trainer)
            ours = {name: value for name, value in scalars.items() if name not in taken}
            # Training must outlive a logger's failure, so there we call the loggers ourselves.
            internals.publish(trainer, ours, to_loggers=not is_training)
            self._pending.append((summary, ours if is_training else {}))
            for logger in trainer.loggers if trainer.is_global_zero else ():
                with self._tolerating(logger):
                    define_maxima(logger, summary)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        pending, self._pending = self._pending, []
        for summary, scalars in pending if trainer.is_global_zero else ():
            self._log(trainer, summary, scalars)
        for metric in self._metrics.values():
            metric._apart = False
            metric._loader = TRAINING if trainer.state.fn == "fit" else None
        # Not reset yet: the module and later callbacks may still ask for the scores.
        self._needs_reset = True

    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._needs_reset:
            self._reset()
        for metric in self._metrics.values():
            metric._loader, metric._apart, metric._shardings = None, False, {}
        self._metrics, self._pending = {}, []

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def _find(self, module: Any) -> list[BERTScore]:
        self._metrics = {n: m for n, m in module.named_modules() if isinstance(m, BERTScore)}
        if not self._metrics:
            self._once.warn(
                "none", "BERTScoreCallback found no BERTScore; make one an attribute of the module"
            )
        return list(self._metrics.values())

    def _start(self, module: Any, loaders: Sequence[Any], batches: Sequence[float]) -> None:
        self._loaders = len(loaders)
        found = [sharding_of(loader, count) for loader, count in zip(loaders, batches, strict=True)]
        metrics = self._find(module)
        self._reset()  # also what an interrupted run or a checkpoint left behind
        for metric in metrics:
            metric._loader = 0
            metric._shardings |= {k: v for k, v in enumerate(found) if v is not None}
            metric._keep_apart(len(loaders))
        internals.rescan_metrics(module)

    def _reset(self) -> None:
        """Forget what validation and test runs have given the metrics."""
        self._needs_reset = False
        for metric in self._metrics.values():
            metric._forget(lambda loader: loader not in (None, TRAINING))
            metric._shardings = {k: v for k, v in metric._shardings.items() if k == TRAINING}

    def _summaries(self) -> Iterator[Summary]:
        """One for each dataloader of each metric that got data on some rank."""
        for loader in range(self._loaders):
            suffix = f"/dataloader_idx_{loader}" if self._loaders > 1 else ""
            found: dict[tuple[str, int], tuple[str, BERTScore, Any]] = {}
            for path, metric in self._metrics.items():
                if scores := metric._gather(loader, quiet=True):
                    # The scalar metrics of a collection share one result, which is told once.
                    found.setdefault((metric._key_prefix, id(scores)), (path, metric, scores))
            prefixes = [prefix for prefix, _ in found]
            for (prefix, _), (path, metric, scores) in found.items():
                name = prefix if prefixes.count(prefix) == 1 else f"{path}/{prefix}"
                yield Summary.of(metric.scorer, scores, name, suffix)

    def _log(self, trainer: Any, summary: Summary, scalars: dict[str, float]) -> None:
        step, taken = internals.scalar_step(trainer), internals.names_logged_by_module(trainer)
        scalars = {name: value for name, value in scalars.items() if name not in taken}
        media = Media(summary, trainer.current_epoch, self._worst, self._followed)
        for logger in trainer.loggers:
            with self._tolerating(logger):
                if scalars:
                    logger.log_metrics(scalars | {"epoch": trainer.current_epoch}, step=step)
            with self._tolerating(logger):
                log_media(logger, media, step)
                logger.save()

    @contextmanager
    def _tolerating(self, logger: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name = type(logger).__name__
            self._once.warn(name, f"BERTScoreCallback could not log to {name}: {error!r}")
