"""From saved scores and run folders to the systems of a ranking."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from torchbertscore.analysis.comparison import in_fixed_order
from torchbertscore.analysis.ranking import System
from torchbertscore.io.folders import Address
from torchbertscore.notices import Once, warn
from torchbertscore.results.scores import Scores
from torchbertscore.results.signature import differences
from torchbertscore.results.signs import SIGNS
from torchbertscore.review.runs import Entry, Run, load_scores, runs_under
from torchbertscore.scorer import Scorer

_RARE = 0.01  # signs mark up to this share of good predictions by mistake


@dataclass(frozen=True)
class Saved:
    systems: list[System]
    is_curve: bool = False  # the systems are the epochs of one run
    settings: dict[str, Any] | None = None  # a run's own

    def scorer(self) -> Scorer | None:
        """The run's scorer, if this machine has its encoder. Nothing is downloaded."""
        if self.settings is None:
            return None
        try:
            scorer = Scorer(**self.settings, local_files_only=True)
            if unlike := differences(self.systems[0].runs[0].signature, scorer.signature):
                raise ValueError("; ".join(unlike))
        except (OSError, TypeError, ValueError) as error:
            warn(f"the examples are not coloured, since the run's encoder is not at hand: {error}")
            return None
        return scorer


def load_saved(
    paths: Sequence[str], names: Mapping[str, str], measure: str, key: str | None
) -> Saved:
    """One run alone gives its epochs. Otherwise each run gives its best, and a file its scores."""
    addresses = {path: Address.of(path) for path in paths}
    runs = {path: runs_under(found) for path, found in addresses.items() if found.is_folder()}
    once, settings = Once(), None
    if len(paths) == 1 and len(runs.get(paths[0], ())) == 1:
        (run,) = runs[paths[0]]
        key = _key_in(run, key, once)
        curve = run.curve(key)
        if left_out := sum(
            e.key == key and e not in curve and (e.stage == "fit" or _differs(e, curve[0]))
            for e in run.entries
        ):
            warn(
                f"{left_out} validations had other examples, were made again or are of another "
                "branch, and are left out; run.json lists their files"
            )
        named = zip(_names_of(curve), curve, strict=True)
        epochs = [System(name, [run.load(entry)], [entry.step]) for name, entry in named]
        return Saved(_in_one_order(epochs), True, run.settings.get(key))
    systems, seen = [], set()
    for path in paths:
        if path not in runs:
            systems.append(System(names.get(path, path), [load_scores(addresses[path])]))
        for run in runs.get(path, ()):
            if run.folder.path in seen:
                raise ValueError(f"the run in {run.folder} is given twice")
            seen.add(run.folder.path)
            best = run.best(_key_in(run, key, once), measure)
            name = names.get(path, path if len(runs[path]) == 1 else str(run.folder))
            systems.append(System(name, [run.load(best)], [best.step]))
            settings = settings or run.settings.get(best.key)
    return Saved(_as_seeds(_in_one_order(systems) if runs else systems), False, settings)


def named_systems(scores: Mapping[str, Scores], names: Mapping[str, str]) -> list[System]:
    return _as_seeds(System(names.get(key, key), [value]) for key, value in scores.items())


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


def _as_seeds(systems: Iterable[System]) -> list[System]:
    """Join the systems that share a name."""
    joined: dict[str, System] = {}
    for name, runs, steps in systems:
        earlier = joined.get(name, System(name, []))
        joined[name] = System(name, [*earlier.runs, *runs], [*earlier.steps, *steps])
    return list(joined.values())


def _in_one_order(systems: list[System]) -> list[System]:
    """Pair the examples of a shuffled dataloader, which gave no ids, by their texts."""
    runs = [system.runs[0] for system in systems]
    if any(s.ids for s in runs) or all(
        (s.references, s.sources) == (runs[0].references, runs[0].sources) for s in runs
    ):
        return systems
    return [System(name, [in_fixed_order(scores)], steps) for name, (scores,), steps in systems]


def _key_in(run: Run, key: str | None, once: Once) -> str:
    if key is None:
        key, *others = run.keys()
        if others:
            once.warn("keys", f"this shows {key}; --key picks another: {', '.join(others)}")
        return key
    keys = {entry.key: entry.key for entry in run.entries}
    known = {alias: entry.key for entry in run.entries[::-1] for alias in entry.aliases} | keys
    if key not in known:
        raise ValueError(f"--key is {key!r}, and {run.folder} holds {', '.join(keys)}")
    return known[key]


def _differs(entry: Entry, shown: Entry) -> bool:
    return entry.examples != shown.examples and (entry.stage == "test") == (shown.stage == "test")


def _names_of(curve: Sequence[Entry]) -> list[str]:
    """A distinct name for each: its epoch and step, or else its checkpoint."""
    names, seen = [], Counter[str]()
    files = Counter(PurePath(path).name for path in {e.checkpoint for e in curve} if path)
    for entry in curve:
        name = f"step {entry.step}"
        if entry.stage == "fit":
            name = f"epoch {entry.epoch:g}, {name}"
        elif entry.checkpoint:
            name = PurePath(entry.checkpoint).name
            name = name if files[name] == 1 else entry.checkpoint
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names
