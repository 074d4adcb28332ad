"""The user's other metrics, on the answers that BERTScore gets."""

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection

from torchbertscore.hf.borrowing import random_state_kept
from torchbertscore.notices import Once

References = Sequence[Sequence[str]]

_TRAINERS_KEYS = ("loss", "runtime", "samples_per_second", "steps_per_second")


class ExtraMetrics:
    """Metrics by name. Each sees all answers in one process, so no rank is synchronized."""

    def __init__(self, metrics: Mapping[str, Any] | None, device: torch.device) -> None:
        if not isinstance(metrics, Mapping | None) or isinstance(metrics, MetricCollection):
            raise TypeError(f"extra_metrics is {metrics!r:.60}; expected a dict of metrics by name")
        self._metrics: dict[str, Any] = {}
        for name, metric in (metrics or {}).items():
            if not (isinstance(name, str) and name) or name in _TRAINERS_KEYS:
                raise ValueError(f"extra_metrics has the name {name!r}; choose another string")
            if isinstance(metric, type) or not (callable(metric) or hasattr(metric, "compute")):
                raise TypeError(
                    f"extra_metrics[{name!r}] is {metric!r:.60}; expected a torchmetrics metric, "
                    "an evaluate module, or a function of predictions and references"
                )
            if isinstance(metric, Metric | MetricCollection):
                metric = _local_copy(metric).to(device)
            self._metrics[name] = metric
        self.keys: dict[str, list[str]] = {}  # by name, as `try_out` found them
        self._once = Once()

    def prefers_lower(self, name: str) -> bool:
        return getattr(self._metrics[name], "higher_is_better", None) is False

    def try_out(self, references: References) -> None:
        """Score a few references against themselves, and raise if a metric can't."""
        by_count = {len(texts): texts for texts in references}
        shortest = min(references, key=lambda texts: min(map(len, texts)))
        sample = [*references[:4], *by_count.values(), shortest]
        for name, metric in self._metrics.items():
            try:
                figures = _figures(name, metric, [texts[0] for texts in sample], sample)
            except Exception as error:
                form = "lists" if max(by_count) > 1 else "plain texts"
                raise ValueError(
                    f"extra_metrics[{name!r}] failed on a trial, with references as {form}: "
                    f"{error!r}"
                ) from error
            self.keys[name] = list(figures)

    def compute(self, predictions: Sequence[str], references: References) -> dict[str, float]:
        """The figures by key. A metric that fails gives NaN, so that training goes on."""
        figures: dict[str, float] = {}
        for name, metric in self._metrics.items():
            try:
                figures |= _figures(name, metric, predictions, references)
            except Exception as error:
                self._once.warn(name, f"extra_metrics[{name!r}] is NaN, since it raised {error!r}")
                figures |= dict.fromkeys(self.keys[name], math.nan)
        return figures


def _local_copy(metric: Metric | MetricCollection) -> Metric | MetricCollection:
    """A copy, since the user's own may hold training's state."""
    metric = copy.deepcopy(metric)
    for module in metric.modules():
        if isinstance(module, Metric):
            module.distributed_available_fn = lambda: False
    return metric


def _figures(
    name: str, metric: Any, predictions: Sequence[str], references: References
) -> dict[str, float]:
    # Whether a text begins with a space depends on the template, and not on the model.
    predictions = [text.strip() for text in predictions]
    lists = [[text.strip() for text in texts] for texts in references]
    with random_state_kept():
        result = _result(metric, predictions, lists)
    if not (figures := _numbers(name, result)):
        raise TypeError(f"it gave {result!r:.60}; expected a number or a dict of numbers")
    return figures


def _result(metric: Any, predictions: list[str], lists: list[list[str]]) -> Any:
    if isinstance(metric, MetricCollection):
        return {key: _result(member, predictions, lists) for key, member in metric.items()}
    is_plain = all(len(texts) == 1 for texts in lists) and not _takes_only_lists(metric)
    references = [texts[0] for texts in lists] if is_plain else lists
    if isinstance(metric, Metric):
        metric.reset()
        metric.update(predictions, references)
        return metric.compute()
    if hasattr(metric, "compute"):
        return metric.compute(predictions=predictions, references=references)
    return metric(predictions, references)


def _takes_only_lists(metric: Any) -> bool:
    """torchmetrics' BLEU would take each character of a plain text for a reference."""
    if not isinstance(metric, Metric):
        return False
    target = inspect.signature(type(metric).update).parameters.get("target")
    return target is not None and target.annotation == Sequence[Sequence[str]]


def _numbers(key: str, result: Any) -> dict[str, float]:
    """The single numbers in a result. Lists and texts, such as a signature, are left out."""
    if isinstance(result, Mapping):
        parts = (_numbers(f"{key}_{name}", value) for name, value in result.items())
        return {name: number for part in parts for name, number in part.items()}
    is_number = isinstance(result, Real) or getattr(result, "shape", None) == ()
    return {key: float(result)} if is_number else {}
