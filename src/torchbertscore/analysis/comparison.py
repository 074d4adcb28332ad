"""The paired test of two systems, or two epochs, on the same references."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torchbertscore.io.formats import Record, public
from torchbertscore.results.scores import Scores, values_of
from torchbertscore.results.signature import differences
from torchbertscore.results.statistics import mean_interval, sign_flip_p_value
from torchbertscore.settings import Measure


@public
@dataclass(frozen=True)
class Comparison(Record):
    """The result of `compare(a, b)`.

    Attributes:
        difference: The mean of a, minus the mean of b.
        interval: `(low, high)` for that difference, by a paired bootstrap.
        p_value: How often a difference this large arises, in either direction, if a and b are
            interchangeable. It is 1 for identical scores, and never below 1/2001.
    """

    difference: float
    interval: tuple[float, float]
    p_value: float


def compare(
    a: Scores, b: Scores, measure: Measure = "f1", confidence: float = 0.95, *, seed: int = 0
) -> Comparison:
    """Test whether `a` differs from `b` by more than chance, example by example.

    Examples are paired by id where both sides have the same ids, and by position otherwise.

    Raises:
        ValueError: If the references differ, or a setting that defines the score does. Another
            version or `encoder_dtype` is no obstacle.
    """
    for name, scores in (("a", a), ("b", b)):
        if not isinstance(scores, Scores):
            raise TypeError(f"{name} is of type {type(scores).__name__}; expected Scores")
    if unlike := differences(a.signature, b.signature):
        raise ValueError(f"a and b were scored with different settings: {'; '.join(unlike)}")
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
    return paired_test(values_of(a, measure) - values_of(b, measure), confidence, seed)


def paired_test(gaps: NDArray[np.float64], confidence: float = 0.95, seed: int = 0) -> Comparison:
    # Batching alone moves a score by up to 1e-6, which is no evidence of a difference.
    evidence = np.where(np.abs(gaps) > 1e-6, gaps, 0.0)
    interval = mean_interval(gaps, confidence, seed)
    return Comparison(float(gaps.mean()), interval, sign_flip_p_value(evidence, seed))
