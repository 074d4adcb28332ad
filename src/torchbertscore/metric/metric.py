"""The metric."""

import sys
from collections.abc import Callable, ItemsView, Sequence
from types import FrameType
from typing import Any, Self

import torch
from torch import Tensor
from torchmetrics import Metric

from torchbertscore.inputs import check_decoder, check_examples
from torchbertscore.metric.base import TextMetric
from torchbertscore.metric.gathering import Result, gather_and_score, state_digest
from torchbertscore.metric.state import TRAINING, Loader, Sharding, decode_batch, encode_batch
from torchbertscore.metric.views import MeasureView
from torchbertscore.notices import Once, warn
from torchbertscore.results.scores import Scores, host_tensor
from torchbertscore.scorer import Scorer
from torchbertscore.settings import MEASURES, Settings, check_choice

_METRIC_KWARGS = frozenset(
    {
        "compute_on_cpu",
        "compute_with_cache",
        "dist_sync_fn",
        "dist_sync_on_step",
        "distributed_available_fn",
        "process_group",
        "sync_on_compute",
    }
)
# `forward` may see every training batch, and must leave room for the validation set.
_FORWARD_CACHE_SHARE = 0.5


class BERTScore(TextMetric):
    """BERTScore over all the examples of all ranks, as a `torchmetrics.Metric`.

    `update` stores text, and `compute` runs the encoder. The encoder is no submodule: it stays
    out of checkpoints, `parameters()`, pickles and the trainer's precision.

    >>> metric = BERTScore("distilbert-base-uncased")
    >>> metric.update(["general kenobi"], ["the sun is shining"])
    >>> metric.compute()["bertscore_f1"]
    tensor(0.5732)

    Args:
        model: A hub name or a folder. Default: the model for `lang`.
        prefix: Put before `precision`, `recall` and `f1` in the result's keys.
        measure: `"precision"`, `"recall"` or `"f1"`, to compute that one scalar, as a logged
            `MetricCollection` and `MetricTracker` need.
        decode_with: A tokenizer, or a function from a list of ids to text, so that `update` takes
            token ids. Negative ids such as -100 are dropped, and a tokenizer drops special tokens.
        **kwargs: Any of `Settings`, and the arguments of `torchmetrics.Metric`.
    """

    def __init__(
        self,
        model: Any = None,
        *,
        prefix: str = "bertscore_",
        measure: str | None = None,
        decode_with: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{k: v for k, v in kwargs.items() if k in _METRIC_KWARGS})
        check_decoder(decode_with)
        self._key_prefix = _check_prefix(prefix)  # a nested collection overwrites `.prefix`
        self._measure = None if measure is None else check_choice("measure", measure, MEASURES)
        self._decode_with = decode_with
        settings = {k: v for k, v in kwargs.items() if k not in _METRIC_KWARGS and v is not None}
        self._scorer = Scorer(model, **({"offload": True} | settings))
        self._views = torch.nn.ModuleDict({name: MeasureView(self, name) for name in MEASURES})
        self._once = Once()
        self._results: dict[Loader, Result] = {}
        self._step_means: dict[str, Tensor] = {}
        # BERTScoreCallback sets these while a loop runs.
        self._loader: Loader = None
        self._apart = False
        self._shardings: dict[int, Sharding | str] = {}

    @property
    def settings(self) -> Settings:
        """The settings in force."""
        return self._scorer.settings

    @property
    def scorer(self) -> Scorer:
        """The `Scorer` behind the metric, for `align` and `explain`. It uses this rank alone."""
        is_usable = self.device.type in ("cuda", "mps")
        self._scorer.default_device = self.device if is_usable else torch.device("cpu")
        return self._scorer

    @property
    def precision(self) -> Metric:
        """A scalar view for `self.log`. So are `recall` and `f1`. Its `reset` is the metric's."""
        return self._view("precision")

    @property
    def recall(self) -> Metric:
        return self._view("recall")

    @property
    def f1(self) -> Metric:
        return self._view("f1")

    def items(self) -> ItemsView[str, Metric]:
        """The keys and their views, which makes `self.log_dict(metric)` work."""
        measures = [self._measure] if self._measure else MEASURES
        return {self._key_prefix + name: self._view(name) for name in measures}.items()

    def update(self, preds: Any, target: Any, *, ids: Any = None, groups: Any = None) -> None:
        """Check a batch and store its text. Bad input raises at once and changes nothing.

        Args:
            preds: A string, or a sequence of strings. With `decode_with`, also token ids.
            target: For each prediction, a reference or a list of references.
            ids: An int or a string for each example. Of a repeated id, the first by rank and
                order counts, and the results come in id order.
            groups: A label for each example, or one string for the whole batch.
        """
        examples = check_examples(preds, target, ids, groups, self._decode_with)
        loader = _running_dataloader() if self._loader is None else self._loader
        self._append([encode_batch(examples, loader)] if examples else [])

    def forward(self, preds: Any, target: Any, *, ids: Any = None, groups: Any = None) -> Any:
        """Store a batch as `update` does, and return that batch's own means."""
        with self._tentatively(preds, target, ids=ids, groups=groups) as batch:
            ranks = self._ranks(self.dist_sync_on_step)
            scores = gather_and_score(
                self.scorer, ranks, batch, {}, reuse=False, cache_share=_FORWARD_CACHE_SHARE
            ).scores
        self._step_means = {name: self._mean(scores, name) for name in MEASURES}
        self._forward_cache = self._means(scores)
        return self._forward_cache

    def compute(self) -> Any:
        """The means as 0-d float32 tensors: a dict of three, or the one that `measure` names.

        Every rank must call it. With no examples on any rank it warns and gives NaN.
        """
        return self._means(self._gather(None))

    def scores(self, dataloader_idx: int | None = None) -> Scores:
        """The `Scores` behind the means, for all ranks' examples.

        After a `compute()` with no update since, it is local and free, so rank 0 alone may call
        it. Otherwise it computes, and every rank must call it.

        Args:
            dataloader_idx: Score only what came from this Lightning dataloader.
        """
        state = state_digest(self.batches, self._shardings)
        for result in self._results.values():
            if result.local_state == state and dataloader_idx in result.answers:
                return result.scores
        return self._gather(dataloader_idx)

    def reset(self) -> None:
        """Forget the examples. The reference cache stays."""
        super().reset()
        self._results, self._step_means = {}, {}

    def clone(self, prefix: str | None = None) -> Self:
        """A copy with its own examples, which shares the encoder and the reference cache."""
        twin: Any = super().clone()
        twin._key_prefix = self._key_prefix if prefix is None else _check_prefix(prefix)
        return twin  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        settings = self.settings
        return f"{type(self).__name__}({settings.model!r}, num_layers={settings.num_layers})"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_results": {}}

    def _gather(self, loader: int | None, quiet: bool = False) -> Scores:
        ranks, reuse = self._compute_ranks(), self.compute_with_cache
        result = gather_and_score(self.scorer, ranks, self.batches, self._shardings, loader, reuse)
        self._results[loader] = result
        for topic, message in result.notes.items():
            self._once.warn(topic, message)
        if not result.scores and not quiet:
            warn("BERTScore has no examples on any rank, so its result is NaN; call update() first")
        return result.scores

    def _mean(self, scores: Scores, measure: str) -> Tensor:
        with torch.inference_mode(False):
            return host_tensor(scores.mean(measure)).to(self.device)

    def _means(self, scores: Scores) -> Any:
        if self._measure:
            return self._mean(scores, self._measure)
        return {self._key_prefix + name: self._mean(scores, name) for name in MEASURES}

    def _view(self, measure: str) -> Metric:
        is_apart = self._apart and self._loader is not None
        view = self._views[f"{measure}_{self._loader}" if is_apart else measure]
        assert isinstance(view, Metric)
        return view

    def _keep_apart(self, loaders: int) -> None:
        """From now on, hand out views of the dataloader that is running."""
        self._apart = True
        for loader in range(TRAINING, loaders):
            for name in MEASURES:
                if f"{name}_{loader}" not in self._views:
                    self._views[f"{name}_{loader}"] = MeasureView(self, name, loader)

    def _forget(self, is_over: Callable[[Loader], bool]) -> None:
        """Reset, but for the batches of dataloaders that are still running."""
        kept = [batch for batch in self.batches if not is_over(decode_batch(batch)["loader"])]
        self.reset()
        self._append(kept, len(kept))

    def _append(self, batches: Sequence[Tensor], updates: int = 1) -> None:
        super()._append(batches, updates)
        self._results = {}  # after an empty batch too, so that all ranks gather again

    def _collective_device(self) -> torch.device:
        return self.scorer.device if self.scorer.device.type == "cuda" else self.device


def _check_prefix(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix is {prefix!r}; expected a string")
    return prefix


def _running_dataloader() -> Loader:
    """The dataloader of the Lightning step that is calling, if there is one.

    Without the callback nothing else tells a metric that two dataloaders feed it.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_name in ("validation_step", "test_step"):
            index = frame.f_locals.get("dataloader_idx")
            return index if isinstance(index, int) else 0
        if frame.f_code.co_name == "training_step":
            return TRAINING
        frame = frame.f_back
    return None
