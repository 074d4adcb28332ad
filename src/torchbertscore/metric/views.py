"""Scalar views of a metric, which `self.log` can take."""

from typing import Any

from torch import Tensor
from torchmetrics import Metric

from torchbertscore.entry_points import uncompiled
from torchbertscore.metric.base import ViewMetric
from torchbertscore.results.scores import means_of


class MeasureView(ViewMetric):
    """One measure of the parent, over all its examples or those of one dataloader."""

    def __init__(self, parent: Metric, measure: str, loader: int | None = None) -> None:
        super().__init__(parent)
        self._measure = measure
        self._loader = loader

    def update(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            f".{self._measure} is a view for logging and cannot be updated. Update the BERTScore "
            f"itself, or use BERTScore(measure={self._measure!r}) where a scalar metric is needed"
        )

    def forward(self, *args: Any, **kwargs: Any) -> None:
        self.update()

    @uncompiled
    def compute(self) -> Tensor:
        return self._scalar(means_of(self._parent.gather_scores(self._loader))[self._measure])

    def reset(self) -> None:
        if self._loader is None:
            self._parent.reset()
        else:
            self._parent.forget_batches(lambda tag: tag.loader == self._loader)

    def _last_step(self) -> Tensor | None:
        step: Tensor | None = self._parent.step_means.get(self._measure)
        return step

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._parent, self._measure)  # the parent makes its views anew
