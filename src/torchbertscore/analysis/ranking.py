"""Several systems in one table, each tested against every other."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

from torchbertscore.analysis.comparison import compare
from torchbertscore.results.scores import Scores


@dataclass(frozen=True)
class Standing:
    name: str
    mean: float
    interval: tuple[float, float]
    difference: float  # from the best system
    p_values: dict[str, float]  # against each better system


@dataclass(frozen=True)
class Ranking:
    measure: str
    confidence: float
    examples: int
    signature: str
    systems: list[Standing]  # best first


def rank_systems(systems: Mapping[str, Scores], measure: str, confidence: float) -> Ranking:
    names = sorted(systems, key=lambda name: -systems[name].mean(measure))
    p_values: dict[str, dict[str, float]] = {name: {} for name in names}
    for better, worse in combinations(names, 2):
        try:
            test = compare(systems[worse], systems[better], measure, confidence)
        except ValueError as error:
            raise ValueError(f"cannot compare {worse} (a) with {better} (b): {error}") from None
        p_values[worse][better] = test.p_value
    best = systems[names[0]]
    standings = [
        Standing(
            name,
            systems[name].mean(measure),
            systems[name].interval(measure, confidence),
            systems[name].mean(measure) - best.mean(measure),
            p_values[name],
        )
        for name in names
    ]
    return Ranking(measure, confidence, len(best), best.signature, standings)


def as_cells(ranking: Ranking) -> list[list[str]]:
    """The table, header first."""
    rivals = [row.name for row in ranking.systems[:-1]]
    interval = f"{100 * ranking.confidence:g}% interval"
    table = [["system", ranking.measure, interval, "vs best", *(f"p vs {n}" for n in rivals)]]
    for place, row in enumerate(ranking.systems):
        low, high = row.interval
        table.append(
            [
                row.name,
                f"{row.mean:.4f}",
                f"{low:.4f} to {high:.4f}",
                f"{row.difference:+.4f}" if place else "",
                *(f"{row.p_values[n]:.4f}" if n in row.p_values else "" for n in rivals),
            ]
        )
    return table


def as_text(ranking: Ranking) -> str:
    table = as_cells(ranking)
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in table
    ]
    note = (
        f"{ranking.examples} examples. Paired, two-sided p-values, not adjusted for their number."
    )
    return "\n".join([*lines, "", note, ranking.signature])
