"""Several systems, or the epochs of one run, with their means and the tests between them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbertscore.analysis.comparison import in_order_of, paired_p_value
from torchbertscore.io.formats import digest
from torchbertscore.results.scores import Scores, measures_of, sign_shares, values_of
from torchbertscore.results.signature import definition, differences
from torchbertscore.results.statistics import holm, mean_interval, welch_p_value
from torchbertscore.settings import Measure

# Beyond this, a table tests only against the best: all pairs would be too wide to read, and
# Holm's correction would leave few of them significant.
_MOST_FOR_ALL_PAIRS = 8


class System(NamedTuple):
    name: str
    runs: list[Scores]  # several are seeds
    steps: list[int]  # the training step of each, if they come from run folders


@dataclass(frozen=True)
class Standing:
    """One row of a ranking. Its fields, like `Ranking`'s, are the keys of `compare --json`."""

    name: str
    mean: float
    interval: tuple[float, float]  # over the examples, and over the seeds if there are several
    difference: float  # from the row `against`, or else from the best
    p_values: dict[str, float]  # against that row, or in a plain ranking against each better one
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
    systems: list[Standing]  # best first, but in the given order for a curve and with `against`
    best: str
    is_curve: bool
    against: str | None  # the baseline's name
    split: str | None = None  # "validation" or "test", where that is known
    picked_with: Sequence[str] = ()  # the encoders by whose scores runs' best epochs were picked
    short_signature: str = ""

    def is_significant(self, holm_p_value: float) -> bool:
        return holm_p_value < 1 - self.confidence


def rank_systems(
    systems: Sequence[System],
    measure: Measure,
    confidence: float,
    is_curve: bool = False,
    against: str | None = None,
) -> Ranking:
    paired = paired_runs(systems, lambda a, b: in_order_of(a, b, measure))
    # [seeds, examples] for each system
    values = {name: np.stack([values_of(s, measure) for s in paired[name]]) for name in paired}
    mean = {name: float(rows.mean()) for name, rows in values.items()}
    names = sorted(values, key=lambda name: -mean[name])
    against = against and find_name(against, values, "against")
    baseline = against or names[0]
    with_baseline = [(baseline, name) for name in names if name != baseline]
    pairs = with_baseline if is_curve or against else list(combinations(names, 2))
    p_values = {(a, b): _p_value(values[b], values[a]) for a, b in pairs}
    shown = pairs if len(names) <= _MOST_FOR_ALL_PAIRS else with_baseline
    corrected = dict(zip(shown, holm([p_values[pair] for pair in shown]), strict=True))
    everything = [scores for system in systems for scores in system.runs]
    measures = [  # a measure by an NLI model is left out unless all runs used the same model
        m
        for m in measures_of(everything[0])
        if not any(differences(everything[0], s, m) for s in everything)
    ]

    def standing(system: System) -> Standing:
        name, runs, steps = system
        means = {m: np.array([scores.mean(m) for scores in runs]) for m in measures}
        shares = list(map(sign_shares, runs))  # each has only the signs that could be checked
        signs = dict.fromkeys(key for own in shares for key in own)
        return Standing(
            name=name,
            mean=mean[name],
            interval=_interval(values[name], confidence),
            difference=mean[name] - mean[baseline],
            p_values={rival: p for (rival, own), p in p_values.items() if own == name},
            holm_p_values={rival: p for (rival, own), p in corrected.items() if own == name},
            means={m: float(v.mean()) for m, v in means.items()},
            deviations={m: float(v.std(ddof=1)) for m, v in means.items()} if runs[1:] else None,
            runs=len(runs),
            steps=steps,
            signs={k: float(np.mean([own[k] for own in shares if k in own])) for k in signs},
        )

    ordered = systems if is_curve or against else sorted(systems, key=lambda s: -mean[s.name])
    first = ordered[0].runs[0]
    return Ranking(
        measure=measure,
        confidence=confidence,
        examples=len(first),
        signature=first.signature,
        systems=list(map(standing, ordered)),
        best=names[0],
        is_curve=is_curve,
        against=against,
        short_signature=_shortened(first.signature),
    )


def paired_runs(
    systems: Sequence[System], pair: Callable[[Scores, Scores], Scores]
) -> dict[str, list[Scores]]:
    """Each system's seeds, which `pair` puts into the order of the first system's examples."""
    first, paired = systems[0], {}
    for name, runs, _ in systems:
        if not all(runs):
            raise ValueError(f"{name} holds no examples")
        try:
            paired[name] = [pair(first.runs[0], scores) for scores in runs]
        except ValueError as error:
            raise ValueError(f"cannot compare {first.name} (a) with {name} (b): {error}") from None
    return paired


def each_run(systems: Iterable[System]) -> dict[str, Scores]:
    """The seeds of each system, one by one."""
    return {
        f"{name} (run {number})" if len(runs) > 1 else name: scores
        for name, runs, _ in systems
        for number, scores in enumerate(runs, 1)
    }


def find_name(wanted: str, names: Iterable[str], argument: str) -> str:
    """A whole name, or parts that only one name has: "epoch 3" or "3" for "epoch 3, step 40"."""
    known = list(dict.fromkeys(names))
    if wanted in known:
        return wanted
    parts = _parts(f"epoch {wanted}" if re.fullmatch(r"[\d.]+", wanted) else wanted)
    found = [name for name in known if parts == _parts(name)]
    found = found or [name for name in known if parts <= _parts(name)]
    if len(found) != 1:
        raise ValueError(
            f"{wanted!r} does not name one system or epoch; {argument} takes these: "
            + ", ".join(map(repr, found or known))
        )
    return found[0]


def _parts(name: str) -> set[str]:
    """With each number in one spelling, since Hydra saves the override lr=3e-4 as lr=0.0003."""
    number = r"(?<==)[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
    return {re.sub(number, lambda found: str(float(found[0])), part) for part in name.split(", ")}


def _interval(values: NDArray[np.float64], confidence: float) -> tuple[float, float]:
    """For the mean of `[seeds, examples]`.

    The luck of the examples and that of the seeds are independent. So the bootstrap's margin and
    the margin of Student's t over the seeds add up as squares.
    """
    from scipy import stats

    low, high = mean_interval(values.mean(0), confidence, seed=0)
    if len(values) == 1:
        return low, high
    mean = values.mean()
    margin = stats.t.ppf((1 + confidence) / 2, len(values) - 1) * stats.sem(values.mean(1))
    return float(mean - np.hypot(mean - low, margin)), float(mean + np.hypot(high - mean, margin))


def _p_value(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    """The test over the examples, or with seeds the larger of that and a t-test over them."""
    by_example = paired_p_value(a.mean(0) - b.mean(0))
    if len(a) == len(b) == 1:
        return by_example
    # A single run, repeated, has no variance. Welch's test is then the one-sample t-test.
    means = (rows.mean(1) if len(rows) > 1 else rows.mean(1).repeat(2) for rows in (a, b))
    return max(by_example, welch_p_value(*means))


def _shortened(signature: str) -> str:
    """What a reader looks for, and a digest of the whole signature."""
    fields = definition(signature)
    parts = [
        fields.get("model", "").rpartition("/")[2],
        f"L{fields.get('layer')}",
        "no-idf" if fields.get("idf", "no") == "no" else "idf",
        "raw" if fields.get("baseline", "no") == "no" else "rescaled",
        digest(signature)[:8],
    ]
    return ":".join(parts)
