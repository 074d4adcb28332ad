"""Seeded resampling of per-example values, in bounded memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from torchbertscore.settings import check_confidence

RESAMPLES = 2000
_BLOCK = 2**21  # values drawn at a time


def mean_interval(values: NDArray[np.float64], confidence: float, seed: int) -> tuple[float, float]:
    """The percentile bootstrap's interval for the mean."""
    from scipy import stats  # takes half a second to import

    check_confidence(confidence)
    if len(values) == 0:
        raise ValueError("there are no scores to draw an interval from")
    if np.ptp(values) == 0:
        return float(values[0]), float(values[0])
    # Sorted, so that the interval does not depend on the order in which examples came.
    low, high = stats.bootstrap(
        (np.sort(values),),
        np.mean,
        n_resamples=RESAMPLES,
        batch=max(1, _BLOCK // len(values)),
        confidence_level=confidence,
        method="percentile",
        random_state=np.random.default_rng(seed),  # `rng`, its newer name, needs SciPy 1.15
    ).confidence_interval
    return float(low), float(high)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: the chance of any false alarm among these tests stays below the level."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return [min(1.0, float(value)) for value in adjusted]


def sign_flip_p_value(differences: NDArray[np.float64], seed: int) -> float:
    """The two-sided paired permutation test of a mean difference of 0.

    SciPy's `permutation_test` shuffles each pair on its own, where a random bit is enough.
    """
    values = np.sort(differences)
    count, total = len(values), values.sum()
    observed = abs(total) - 1e-9 * np.abs(values).sum()  # a tie counts, despite rounding
    rng = np.random.default_rng(seed)
    batch = max(1, _BLOCK // count)
    as_extreme = 0
    for done in range(0, RESAMPLES, batch):
        shape = (min(batch, RESAMPLES - done), (count + 7) // 8)
        flipped = np.unpackbits(rng.integers(256, size=shape, dtype=np.uint8), axis=1, count=count)
        sums = total - 2 * np.einsum("rn,n->r", flipped, values)
        as_extreme += int((np.abs(sums) >= observed).sum())
    return (as_extreme + 1) / (RESAMPLES + 1)


def welch_p_value(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    """The two-sided t-test of two samples' means, whose variances may differ."""
    from scipy import stats

    if np.ptp(a) == np.ptp(b) == 0:
        return float(a[0] == b[0])
    first, second = ((values.mean(), values.std(ddof=1), len(values)) for values in (a, b))
    return float(stats.ttest_ind_from_stats(*first, *second, equal_var=False).pvalue)
