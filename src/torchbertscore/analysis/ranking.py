"""Several systems, or the epochs of one run, with their means and the tests between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbertscore.analysis.comparison import in_order_of, paired_p_value
from torchbertscore.results.scores import Scores, measures_of, sign_shares, values_of
from torchbertscore.results.signature import differences
from torchbertscore.results.statistics import holm, mean_interval, welch_p_value
from torchbertscore.settings import Measure

# Beyond this, a table tests only against the best: all pairs would be too wide to read, and
# Holm's correction would leave few of them significant.
_MOST_FOR_ALL_PAIRS = 8


class System(NamedTuple):
    name: str
    runs: Sequence[Scores]  # several are seeds
    steps: Sequence[int] = ()  # the training step of each, if they come from run folders


@dataclass(frozen=True)
class Standing:
    """One row of a ranking. Its fields, like `Ranking`'s, are the keys of `compare --json`."""

    name: str
    mean: float
    interval: tuple[float, float]
    difference: float  # from the best system
    p_values: dict[str, float]  # against each better system, or for an epoch against the best
    holm_p_values: dict[str, float]  # those that the table shows, corrected for their number
    means: dict[Measure, float]
    deviations: dict[Measure, float] | None  # over the seeds
    runs: int
    steps: list[int]
    signs: dict[str, float]  # the share of predictions with each sign of failure


@dataclass(frozen=True)
class Ranking:
    measure: Measure
    confidence: float
    examples: int
    signature: str
    systems: list[Standing]  # best first, or for a curve in the order of training
    best: str
    is_curve: bool

    def is_significant(self, holm_p_value: float) -> bool:
        return holm_p_value < 1 - self.confidence


def rank_systems(
    systems: Sequence[System], measure: Measure, confidence: float, is_curve: bool = False
) -> Ranking:
    values = _paired_values(systems, measure)
    mean = {name: float(rows.mean()) for name, rows in values.items()}
    best, *others = names = sorted(values, key=lambda name: -mean[name])
    against_best = [(best, name) for name in others]
    pairs = against_best if is_curve else list(combinations(names, 2))
    p_values = {(a, b): _p_value(values[b], values[a]) for a, b in pairs}
    shown = pairs if len(names) <= _MOST_FOR_ALL_PAIRS else against_best
    corrected = dict(zip(shown, holm([p_values[pair] for pair in shown]), strict=True))
    everything = [scores for system in systems for scores in system.runs]
    measures = [  # a measure by an NLI model is left out unless all runs used the same model
        m
        for m in measures_of(everything[0])
        if not any(differences(everything[0].signature, s.signature, m) for s in everything)
    ]

    def standing(system: System) -> Standing:
        name, runs, steps = system
        means = {m: np.array([scores.mean(m) for scores in runs]) for m in measures}
        shares = list(map(sign_shares, runs))  # each has only the signs that could be checked
        signs = dict.fromkeys(key for own in shares for key in own)
        return Standing(
            name,
            mean[name],
            mean_interval(values[name].mean(0), confidence, seed=0),
            mean[name] - mean[best],
            {better: p for (better, worse), p in p_values.items() if worse == name},
            {better: p for (better, worse), p in corrected.items() if worse == name},
            {m: float(v.mean()) for m, v in means.items()},
            {m: float(v.std(ddof=1)) for m, v in means.items()} if len(runs) > 1 else None,
            len(runs),
            list(steps),
            {key: float(np.mean([own[key] for own in shares if key in own])) for key in signs},
        )

    ordered = systems if is_curve else sorted(systems, key=lambda system: -mean[system.name])
    first = ordered[0].runs[0]
    rows = list(map(standing, ordered))
    return Ranking(measure, confidence, len(first), first.signature, rows, best, is_curve)


def _paired_values(
    systems: Sequence[System], measure: Measure
) -> Mapping[str, NDArray[np.float64]]:
    """Each system's `[runs, examples]`, with the examples in one order."""
    first, values = systems[0], {}
    for name, runs, _ in systems:
        if not all(runs):
            raise ValueError(f"{name} holds no examples")
        try:
            ordered = [in_order_of(first.runs[0], scores, measure) for scores in runs]
        except ValueError as error:
            raise ValueError(f"cannot compare {first.name} (a) with {name} (b): {error}") from None
        values[name] = np.stack([values_of(scores, measure) for scores in ordered])
    return values


def _p_value(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    """The test over examples, or with several seeds on both sides, the larger of two p-values."""
    by_example = paired_p_value(a.mean(0) - b.mean(0))
    if min(len(a), len(b)) < 2:
        return by_example
    return max(by_example, welch_p_value(a.mean(1), b.mean(1)))
