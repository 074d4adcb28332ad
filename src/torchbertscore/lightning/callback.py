"""The callback, which logs what lies behind the means."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from torchbertscore.distributed import Ranks
from torchbertscore.io.files import PathLike
from torchbertscore.io.formats import Pickled, stamp
from torchbertscore.lightning import internals, loggers
from torchbertscore.lightning.keys import scored_metrics
from torchbertscore.lightning.tracker import metrics_in, track
from torchbertscore.notices import Once
from torchbertscore.review.reviewer import Reviewer
from torchbertscore.review.runs import Moment, check_save_dir
from torchbertscore.review.summary import Review, Table

_ARGUMENTS = ("worst", "followed", "confidence", "save_dir")
_PACKAGES = [p for p in ("lightning.pytorch", "pytorch_lightning") if find_spec(p.split(".")[0])]
if not _PACKAGES:
    raise ImportError("BERTScoreCallback needs Lightning, which the `lightning` extra installs")

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    # Each spelling of Lightning takes only callbacks that descend from its own class.
    _BASES = tuple(import_module(package).Callback for package in _PACKAGES)
    Callback = type("Callback", _BASES, {"__module__": __name__})


class BERTScoreCallback(Pickled, Callback):
    """Logs what lies behind the means of the module's `BERTScore` metrics.

    After each validation or test run it logs whichever of these the module has not: the means,
    F1's interval, each group, the counts of empty and truncated texts, the ratio of lengths, the
    shares of predictions that loop, copy or are off target, and the paired test against the best
    epoch so far. It skips the sanity check, and runs in which a metric got no data. No logger gets
    any of your text unless you set `worst` or `followed`.

    Args:
        worst: How many of the worst examples to show in W&B and TensorBoard, and how many of
            those that lost most against the best epoch.
        followed: How many fixed examples to show there every epoch.
        confidence: The level of the intervals.
        save_dir: A folder or an fsspec URL in which to keep each validation's and test's
            `Scores`, for `torchbertscore compare`. Each training run gets a folder `run-N` in it.
    """

    def __init__(
        self,
        worst: int = 0,
        followed: int = 0,
        confidence: float = 0.95,
        *,
        save_dir: PathLike | None = None,
    ) -> None:
        super().__init__()
        self._reviewer = Reviewer(worst, followed, confidence, save_dir=save_dir)
        self._validation_keys: set[str] = set()
        self._once = Once()
        self._loaded: dict[str, int] = {}  # the step and the epoch of this run's checkpoint
        self._pending: list[tuple[Review, dict[str, Table]]] = []
        self._outputs: list[dict[str, Any]] = []

    def state_dict(self) -> dict[str, Any]:
        return self._reviewer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._reviewer.load_state_dict(state_dict)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._loaded = {}
        track(trainer)
        ranks = Ranks.of(trainer.strategy.root_device) if _has_process_group(trainer) else Ranks()
        check_save_dir(self._reviewer.save_dir, ranks)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":  # only `fit` restores the Trainer's counters
            self._loaded = {"step": checkpoint["global_step"], "epoch": checkpoint["epoch"]}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero:
            self._reviewer.start_training(trainer.global_step)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._pending, self._outputs = [], internals.outputs_of_run(trainer)
        if not metrics_in(trainer):
            self._once.warn(
                "none", "BERTScoreCallback found no BERTScore; make one an attribute of the module"
            )
        if trainer.sanity_checking:
            return
        stage = trainer.state.fn.value
        checkpoint = str(trainer.ckpt_path) if stage != "fit" and trainer.ckpt_path else None
        counters = {"step": trainer.global_step, "epoch": trainer.current_epoch} | self._loaded
        when = Moment(stage, counters["step"], counters["epoch"], checkpoint)
        for metric, scores, (prefix, suffix), aliases in scored_metrics(trainer):
            review = self._reviewer.review(
                scores, metric.scorer, when, prefix=prefix, suffix=suffix, aliases=aliases
            )
            self._check_key(trainer, review.key("f1"))
            _publish(trainer, review.values, trainer.callback_metrics)
            is_shown = trainer.is_global_zero and trainer.loggers
            tables = self._reviewer.tables(review) if is_shown else {}
            self._pending.append((review, tables))
            self._to_each_logger(trainer, loggers.add_to_row, review, tables)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        pending, self._pending = self._pending, []
        for review, tables in pending:
            _publish(trainer, review.values, trainer.logged_metrics, *self._outputs)
            if trainer.is_global_zero:
                self._reviewer.save(review)
            self._to_each_logger(trainer, loggers.log_review, review, tables)
        if pending:
            self._to_each_logger(trainer, loggers.end_row)

    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def _check_key(self, trainer: Any, key: str) -> None:
        if not trainer.testing:
            self._validation_keys.add(key)
        elif trainer.loggers and (key in self._validation_keys or key in self._reviewer.best):
            self._once.warn(
                key,
                f"the test run logs {key}, so its score lands on the validation curve; give the "
                "metric prefix='val/bertscore_', which becomes 'test/bertscore_' in a test",
            )

    def _to_each_logger(self, trainer: Any, log: Callable[..., None], *arguments: Any) -> None:
        """We call the loggers ourselves, so that the run outlives a logger's failure."""
        for logger in trainer.loggers if trainer.is_global_zero else ():
            with self._reviewer.tolerating(f"log to {type(logger).__name__}"):
                log(trainer, logger, *arguments)

    def _pickled_values(self) -> dict[str, Any]:
        # Lightning attaches `log` and `log_dict`, which would bring the whole module along.
        ours = {*vars(BERTScoreCallback()), "log", "log_dict"}
        return {
            "arguments": {name: getattr(self._reviewer, name) for name in _ARGUMENTS},
            "state": BERTScoreCallback.state_dict(self),
            "subclass": {name: value for name, value in vars(self).items() if name not in ours},
        }

    def _restore_values(self, values: dict[str, Any]) -> None:
        BERTScoreCallback.__init__(self, **values["arguments"])
        BERTScoreCallback.load_state_dict(self, values["state"])
        vars(self).update(values["subclass"])

    def _from_first_release(self, state: dict[str, Any]) -> dict[str, Any]:
        arguments = {name: state.pop(f"_{name}") for name in ("worst", "followed", "confidence")}
        saved = stamp("callback", 1) | {"best": state.pop("_best")}
        subclass = {k: v for k, v in state.items() if k not in ("_metrics", "_loaders", "_pending")}
        return {"arguments": arguments, "state": saved, "subclass": subclass}


def _has_process_group(trainer: Any) -> bool:
    return bool(trainer.world_size > 1 and torch.distributed.is_initialized())


def _publish(trainer: Any, values: dict[str, float], *into: Any) -> None:
    """Add the values that the module has not logged to some of the Trainer's dicts."""
    taken, device = internals.names_logged_by_module(trainer), trainer.strategy.root_device
    tensors = torch.tensor(list(values.values()), dtype=torch.float32, device=device).unbind()
    ours = {key: value for key, value in zip(values, tensors, strict=True) if key not in taken}
    for metrics in into:
        metrics.update(ours)
