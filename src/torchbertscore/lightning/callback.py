"""The callback, which logs what lies behind the means."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torchmetrics import MetricCollection

from torchbertscore.analysis.comparison import in_fixed_order
from torchbertscore.analysis.runs import Moment, RunKeeper
from torchbertscore.analysis.summary import Summary
from torchbertscore.io.files import PathLike
from torchbertscore.io.formats import check_stamp, pickled, stamp, unpickled
from torchbertscore.lightning import internals
from torchbertscore.lightning.hook import Hook, hook_for, metrics_of
from torchbertscore.lightning.loggers import Media, define_maxima, log_best, log_media, log_scalars
from torchbertscore.metric.loops import is_evaluation
from torchbertscore.metric.metric import BERTScore
from torchbertscore.notices import Once
from torchbertscore.results.scores import Scores
from torchbertscore.settings import check_confidence, check_count

_VERSION = 2  # 2 added the run's id, and each best epoch's signature and figures
_PACKAGES = [p for p in ("lightning.pytorch", "pytorch_lightning") if find_spec(p.split(".")[0])]
if not _PACKAGES:
    raise ImportError("BERTScoreCallback needs Lightning, which the `lightning` extra installs")

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    # Each spelling of Lightning takes only callbacks that descend from its own class.
    _BASES = tuple(import_module(package).Callback for package in _PACKAGES)
    Callback = type("Callback", _BASES, {"__module__": __name__})


class BERTScoreCallback(Callback):
    """Logs what lies behind the means of the module's `BERTScore` metrics.

    After each validation or test run it logs whichever of these the module has not: the means,
    F1's interval, each group, the counts of empty and truncated texts, the ratio of lengths, the
    share of predictions that repeat themselves, and the paired test against the best epoch so far.
    As with `self.log`, what was logged is reset before the next loop. It skips the sanity check,
    and runs in which a metric got no data.

    Args:
        worst: How many of the worst examples to show in W&B and TensorBoard, and how many of
            those that lost most against the best epoch.
        followed: How many fixed examples to show there every epoch.
        confidence: The level of the intervals.
        save_dir: A folder in which to keep each validation's and test's `Scores`, for
            `torchbertscore compare`. Each training run gets a folder `run-N` in it.
    """

    __module__ = "torchbertscore.lightning"  # the public name, for pickles

    def __init__(
        self,
        worst: int = 5,
        followed: int = 5,
        confidence: float = 0.95,
        *,
        save_dir: PathLike | None = None,
    ) -> None:
        super().__init__()
        self._worst = check_count("worst", worst, least=0)
        self._followed = check_count("followed", followed, least=0)
        self._confidence = check_confidence(confidence)
        self._best: dict[str, dict[str, Any]] = {}
        self._save_dir = None if save_dir is None else os.fspath(save_dir)
        self._keeper = None if save_dir is None else RunKeeper(save_dir)
        self._best_scores: dict[str, Scores] = {}  # with their text, on rank 0
        self._validation_keys: set[str] = set()
        self._once = Once()
        self._needs_reset = False
        self._pending: list[tuple[Summary, dict[str, float], dict[str, Any] | None]] = []
        self._outputs: list[dict[str, Any]] = []

    def state_dict(self) -> dict[str, Any]:
        return stamp("callback", _VERSION) | {
            "best": dict(self._best),
            "run": self._keeper and self._keeper.id,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_stamp(state_dict, "callback", _VERSION, "BERTScoreCallback's state")
        self._best = dict(state_dict["best"])
        if self._keeper and state_dict.get("run"):
            self._keeper.id = state_dict["run"]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # The entry point is missing where the package is on the path without being installed.
        if not any(isinstance(callback, Hook) for callback in trainer.callbacks):
            package = next(p for p in _PACKAGES if isinstance(trainer, import_module(p).Trainer))
            trainer.callbacks = [hook_for(package), *trainer.callbacks]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._keeper and trainer.is_global_zero:
            with self._tolerating(f"save to {self._save_dir}"):
                self._keeper.start_training(trainer.global_step)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self._needs_reset:
            self._reset(pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._reset(pl_module)
        if not metrics_of(pl_module):
            self._once.warn(
                "none", "BERTScoreCallback found no BERTScore; make one an attribute of the module"
            )

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._pending, self._outputs = [], internals.outputs_of_run(trainer)
        if trainer.sanity_checking:
            return
        for summary, plain in _summaries(pl_module, len(internals.evaluation_loaders(trainer))):
            key, record = summary.key("f1"), summary.record(trainer.current_epoch)
            best = self._best.get(key) or self._best.get(plain.key("f1"))
            if best is not None and not summary.pairs_with(best):
                best = None
            values = summary.scalars(best, self._confidence)
            if trainer.state.fn == "fit" and (best is None or values["f1_vs_best"] > 0):
                overall = {k: v for k, v in values.items() if "/" not in k and "vs_best" not in k}
                self._best[key] = record | {"figures": overall | {"step": trainer.global_step}}
            self._check_key(trainer, key)
            self._pending.append((summary, values, best))
            if plain.key("f1") != key:  # checkpoints may monitor it without a collection's prefix
                _publish(trainer, plain, values, trainer.callback_metrics)
            _publish(trainer, summary, values, trainer.callback_metrics)
            for logger in trainer.loggers if trainer.is_global_zero else ():
                with self._tolerating(f"log to {type(logger).__name__}"):
                    define_maxima(logger, summary)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        pending, self._pending = self._pending, []
        for summary, values, best in pending:
            _publish(trainer, summary, values, trainer.logged_metrics, *self._outputs)
            if trainer.is_global_zero:
                self._save(trainer, summary)
                self._log(trainer, summary, values, best)
        # Not reset yet: the module and later callbacks may still ask for the scores.
        self._needs_reset = True

    on_test_start = on_validation_start
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._needs_reset:
            self._reset(pl_module)

    def _reset(self, module: Any) -> None:
        self._needs_reset = False
        for metric in metrics_of(module).values():
            metric.forget_batches(lambda tag: is_evaluation(tag.loader))

    def _check_key(self, trainer: Any, key: str) -> None:
        if not trainer.testing:
            self._validation_keys.add(key)
        elif trainer.loggers and (key in self._validation_keys or key in self._best):
            self._once.warn(
                key,
                f"the test run logs {key}, so its score lands on the validation curve; give "
                "test_step its own metric, such as metric.clone(prefix='test/bertscore_')",
            )

    def _save(self, trainer: Any, summary: Summary) -> None:
        if self._keeper:
            with self._tolerating(f"save to {self._save_dir}"):
                when = trainer.state.fn.value, trainer.global_step, trainer.current_epoch
                settings = summary.scorer.settings
                self._keeper.run.add(summary.as_given, settings, summary.key("f1"), Moment(*when))

    def _log(
        self, trainer: Any, summary: Summary, values: dict[str, float], best: dict[str, Any] | None
    ) -> None:
        """We call the loggers ourselves, so that the run outlives a logger's failure."""
        step, taken = internals.scalar_step(trainer), internals.names_logged_by_module(trainer)
        values = {name: value for name, value in values.items() if summary.key(name) not in taken}
        key = summary.key("f1")
        earlier = self._scores_of(key, best) if best and self._worst else None
        media = Media(summary, trainer.current_epoch, self._worst, self._followed, earlier)
        if self._worst and key in self._best and _are_those_of(summary.scores, self._best[key]):
            self._best_scores[key] = summary.scores
        for logger in trainer.loggers:
            action = f"log to {type(logger).__name__}"
            with self._tolerating(action):
                log_scalars(logger, summary, values, trainer.current_epoch, step)
            with self._tolerating(action):
                log_media(logger, media, step)
                log_best(logger, summary, self._best.get(key))
                logger.save()

    def _scores_of(self, key: str, record: dict[str, Any]) -> Scores | None:
        """A best epoch with its text: from memory, or after a resume from `save_dir`."""
        if key in self._best_scores and _are_those_of(self._best_scores[key], record):
            return self._best_scores[key]
        if self._keeper:
            with self._tolerating(f"read the best epoch from {self._save_dir}"):
                run, step = self._keeper.run, record.get("figures", {}).get("step")
                for entry in (e for e in run.entries if (e.key, e.step) == (key, step)):
                    if _are_those_of(scores := in_fixed_order(run.load(entry)), record):
                        self._best_scores[key] = scores
                        return scores
        return None

    @contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._once.warn(action, f"BERTScoreCallback could not {action}: {error!r}")

    def __getstate__(self) -> dict[str, Any]:
        # Lightning attaches `log` and `log_dict`, which would bring the whole module along.
        ours = {*vars(BERTScoreCallback()), "log", "log_dict"}
        return pickled(
            {
                "arguments": {name: vars(self)[f"_{name}"] for name in _ARGUMENTS},
                "state": BERTScoreCallback.state_dict(self),
                "subclass": {name: value for name, value in vars(self).items() if name not in ours},
            }
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (values := unpickled(state)) is None:
            BERTScoreCallback.__init__(self)
            vars(self).update({k: v for k, v in state.items() if k not in _DROPPED_SINCE_0_1_0})
        else:
            BERTScoreCallback.__init__(self, **values["arguments"])
            BERTScoreCallback.load_state_dict(self, values["state"])
            vars(self).update(values["subclass"])


_ARGUMENTS = ("worst", "followed", "confidence", "save_dir")
_DROPPED_SINCE_0_1_0 = ("_metrics", "_loaders", "_pending")


def _are_those_of(scores: Scores, record: dict[str, Any]) -> bool:
    return torch.equal(scores.f1, record["f1"].cpu())


def _publish(trainer: Any, summary: Summary, values: dict[str, float], *into: Any) -> None:
    """Add the values that the module has not logged to some of the Trainer's dicts."""
    taken, device = internals.names_logged_by_module(trainer), trainer.strategy.root_device
    tensors = torch.tensor(list(values.values()), dtype=torch.float32, device=device).unbind()
    ours = {k: v for k, v in zip(map(summary.key, values), tensors, strict=True) if k not in taken}
    for metrics in into:
        metrics.update(ours)


def _summaries(module: Any, loaders: int) -> Iterator[tuple[Summary, Summary]]:
    """One for each dataloader of each metric with data: with a collection's names, and without."""
    for loader in range(loaders):
        suffix = f"/dataloader_idx_{loader}" if loaders > 1 else ""
        found: dict[tuple[str, str, int], tuple[str, BERTScore, Scores]] = {}
        for path, metric in metrics_of(module).items():
            if scores := metric.gather_scores(loader, may_be_empty=True):
                # The scalar metrics of a collection share one result, which is logged once.
                found.setdefault((*_affixes(module, path), id(scores)), (path, metric, scores))
        names = [key[:2] for key in found]
        for (prefix, postfix, _), (path, metric, scores) in found.items():
            clash = f"{path}/" * (names.count((prefix, postfix)) > 1)
            summary = Summary.of(metric.scorer, scores, clash + prefix, postfix + suffix)
            clash = f"{path}/" * (
                sum(m.key_prefix == metric.key_prefix for _, m, _ in found.values()) > 1
            )
            yield summary, replace(summary, prefix=clash + metric.key_prefix, suffix=suffix)


def _affixes(module: Any, path: str) -> tuple[str, str]:
    """What stands before and after a measure's name in the metric's keys."""
    metric, parent = module.get_submodule(path), module.get_submodule(path.rpartition(".")[0])
    prefix, postfix = metric.key_prefix, ""
    if isinstance(parent, MetricCollection):
        for owner in (metric, parent):  # a nested collection leaves its own on its members
            prefix = (getattr(owner, "prefix", None) or "") + prefix
            postfix += getattr(owner, "postfix", None) or ""
    return prefix, postfix
