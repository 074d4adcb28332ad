"""The paired test of two systems, or two epochs, on the same references."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.inputs import label_order
from torchbertscore.io.formats import Record
from torchbertscore.results.scores import Scores, host_tensor, values_of
from torchbertscore.results.signature import differences
from torchbertscore.results.statistics import mean_interval, sign_flip_p_value
from torchbertscore.settings import Measure, check_count

NOISE = 1e-6  # batching alone moves a score by this much, which is no evidence of a difference


@dataclass(frozen=True)
class Comparison(Record):
    """The result of `compare(a, b)`.

    Attributes:
        difference: The mean of a, minus the mean of b.
        interval: `(low, high)` for that difference, by a paired bootstrap.
        p_value: How often a difference this large arises, in either direction, if a and b are
            interchangeable. It is 1 for identical scores, and never below 1/2001.
        scores: a, and b with its examples in a's order.
        measure: The measure that was compared.
    """

    difference: float
    interval: tuple[float, float]
    p_value: float
    scores: tuple[Scores, Scores] | None = field(default=None, repr=False, compare=False)
    measure: Measure = field(default="f1", repr=False, compare=False)

    @property
    def differences(self) -> Tensor:
        """a minus b for each example, in a's order."""
        a, b = self._both()
        return host_tensor(values_of(a, self.measure) - values_of(b, self.measure))

    def regressions(self, k: int) -> tuple[Scores, Scores]:
        """a's and b's scores of the `k` examples where a lost most, or of fewer if fewer lost."""
        return largest_losses(*self._both(), self.measure, k)

    def improvements(self, k: int) -> tuple[Scores, Scores]:
        """The same for the examples where a gained most."""
        a, b = self._both()
        return largest_losses(b, a, self.measure, k)[::-1]

    def _both(self) -> tuple[Scores, Scores]:
        if self.scores is None:
            raise ValueError("this comparison holds no examples; make it again with compare(a, b)")
        return self.scores

    def _restore_values(self, values: dict[str, Any]) -> None:
        if paired := values.pop("_paired", None):  # where older pickles hold these two fields
            values |= {"scores": paired[:2], "measure": paired[2]}
        vars(self).update(values)


def compare(
    a: Scores, b: Scores, measure: Measure = "f1", confidence: float = 0.95, *, seed: int = 0
) -> Comparison:
    """Test whether `a` differs from `b` by more than chance, example by example.

    Examples are paired by id where both sides have the same ids, and by position otherwise.

    Raises:
        ValueError: If the references differ, or a setting that defines the score does. Another
            version or `encoder_dtype` is no obstacle.
    """
    b = in_order_of(a, b, measure)
    test = paired_test(values_of(a, measure) - values_of(b, measure), confidence, seed)
    return replace(test, scores=(a, b), measure=measure)


def in_order_of(a: Scores, b: Scores, measure: Measure = "f1") -> Scores:
    """b with its examples in a's order. Raises if the two cannot be compared."""
    for name, scores in (("a", a), ("b", b)):
        if not isinstance(scores, Scores):
            raise TypeError(f"{name} is of type {type(scores).__name__}; expected Scores")
    if unlike := differences(a, b, measure):
        raise ValueError(f"a and b were scored with different settings: {'; '.join(unlike)}")
    return same_examples(a, b)


def same_examples(a: Scores, b: Scores) -> Scores:
    """b with its examples in a's order, whatever they were scored with."""
    if len(a) != len(b):
        raise ValueError(f"a has {len(a)} examples and b has {len(b)}; expected the same ones")
    if a.ids and b.ids and a.ids != b.ids and set(a.ids) == set(b.ids):
        rows = {label: row for row, label in enumerate(b.ids)}
        b = b.select([rows[label] for label in a.ids])
    for row, (ours, theirs) in enumerate(zip(a.references, b.references, strict=True)):
        if ours != theirs and sorted(map(str.strip, ours)) != sorted(map(str.strip, theirs)):
            raise ValueError(
                f"a and b have different references at example {row}: {ours!r:.80} against "
                f"{theirs!r:.80}; a paired test needs the same examples in the same order, or ids"
            )
    return b


def in_fixed_order(scores: Scores, by_id: bool = True) -> Scores:
    """An order that a shuffled dataloader does not change: by id, or else by the texts."""
    if by_id and scores.ids is not None:
        ids = list(map(label_order, scores.ids))
        if ids == sorted(ids):
            return scores
        return scores.select(sorted(range(len(ids)), key=ids.__getitem__))
    sources = [source or "" for source in scores.sources or [""] * len(scores)]
    texts = list(zip(scores.references, sources, strict=True))
    return scores.select(sorted(range(len(scores)), key=texts.__getitem__))


def paired_test(gaps: NDArray[np.float64], confidence: float = 0.95, seed: int = 0) -> Comparison:
    interval = mean_interval(gaps, confidence, seed)
    return Comparison(float(gaps.mean()), interval, paired_p_value(gaps, seed))


def paired_p_value(gaps: NDArray[np.float64], seed: int = 0) -> float:
    return sign_flip_p_value(np.where(np.abs(gaps) > NOISE, gaps, 0.0), seed)


def largest_losses(a: Scores, b: Scores, measure: Measure, k: int) -> tuple[Scores, Scores]:
    gaps = values_of(a, measure) - values_of(b, measure)
    rows = np.argsort(gaps, kind="stable")[: check_count("k", k, least=0)]
    rows = rows[gaps[rows] < -NOISE]
    return a.select(rows), b.select(rows)
