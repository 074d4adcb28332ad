"""Several systems' scores by name: joining seeds, and collecting their warnings."""

from collections.abc import Iterable, Mapping

from torchbertscore.analysis.ranking import System
from torchbertscore.results.scores import Scores
from torchbertscore.results.signs import SIGNS

_RARE = 0.01  # signs mark up to this share of good predictions by mistake


def each_run(systems: Iterable[System]) -> dict[str, Scores]:
    """The seeds of each system, one by one."""
    return {
        f"{name} (run {number})" if len(runs) > 1 else name: scores
        for name, runs, _ in systems
        for number, scores in enumerate(runs, 1)
    }


def warnings_of(systems: Mapping[str, Scores]) -> dict[str, list[str]]:
    """What scoring warned of, and each sign of failure that is not rare, with whom it concerns."""
    found: dict[str, list[str]] = {}
    for name, scores in systems.items():
        messages, total = list(scores.warnings), len(scores)
        if scores.empty:
            messages.append(
                f"{scores.empty} of {total} examples have an empty prediction or reference"
            )
        if scores.truncated and not scores.warnings:  # 0.1.0 saved no warnings
            messages.append(f"texts in {scores.truncated} of {total} examples were cut short")
        for attribute, sign in SIGNS.items():
            if (count := int(getattr(scores, attribute).sum())) > _RARE * total:
                messages.append(f"{count} of {total} predictions {sign.clause}")
        for message in messages:
            found.setdefault(message, []).append(name)
    return found


def as_seeds(systems: Iterable[System]) -> list[System]:
    """Join the systems that share a name."""
    joined: dict[str, System] = {}
    for name, runs, steps in systems:
        earlier = joined.get(name, System(name, []))
        joined[name] = System(name, [*earlier.runs, *runs], [*earlier.steps, *steps])
    return list(joined.values())
