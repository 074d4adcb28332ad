"""Which saved file stands for each row of a table, and which files make each run's curve."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

from torchbertscore.io.folders import Address
from torchbertscore.notices import Once, warn
from torchbertscore.results.scores import Scores
from torchbertscore.results.signature import definition
from torchbertscore.review.runs import Entry, Run, runs_under
from torchbertscore.sweeps import overrides


class Evaluation(NamedTuple):
    """The scores behind a row, or one of its seeds. Only a run's have the optional fields."""

    name: str  # the row's
    path: str
    scores: Scores
    entry: Entry | None = None
    picked_with: str | None = None  # the encoder by whose scores it was the best of several
    curve: Sequence[tuple[int, Address]] = ()  # the step and the file of each of its run's epochs
    settings: dict[str, Any] | None = None  # its run's own


def find_evaluations(
    paths: Sequence[str], names: Mapping[str, str], measure: str, key: str | None, test: bool
) -> tuple[list[Evaluation], bool]:
    """The evaluations, and whether they are one run's epochs. Of several runs, each one's best."""
    addresses = {path: Address.of(path) for path in paths}
    runs = {path: runs_under(found) for path, found in addresses.items() if found.is_folder()}
    listed = [(path, run.folder) for path in runs for run in runs[path]]
    for path, count in Counter(folder.path for _, folder in listed).items():
        if count > 1:
            raise ValueError(f"the run in {path} is given twice")
    is_curve = len(paths) == len(listed) == 1
    own_names = iter([] if names or is_curve else overrides.names_of(listed))
    evaluations, once = [], Once()
    for path in paths:
        if path not in runs:
            evaluations.append(Evaluation(names.get(path, path), path, Scores.load(path)))
        for run in runs.get(path, ()):
            shown = _tests_of(run) if test else run
            own_key = _key_in(shown, key, once)
            curve, settings = _curve_of(run, own_key), run.settings.get(own_key)
            if is_curve:
                picks = _epochs_of(shown, own_key)
            else:
                name = names[path] if names else next(own_names)
                picks = [(name, *_representative(shown, own_key, measure))]
            for name, entry, is_picked in picks:
                file, scores = str(run.folder / entry.file), run.load(entry)
                encoder = definition(scores.signature).get("model", "") if is_picked else None
                evaluations.append(Evaluation(name, file, scores, entry, encoder, curve, settings))
    return evaluations, is_curve


def _tests_of(run: Run) -> Run:
    if not (tests := [entry for entry in run.entries if entry.stage == "test"]):
        raise ValueError(f"{run.folder} holds no test; run trainer.test with the same callback")
    return replace(run, entries=tests)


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


def _representative(run: Run, key: str, measure: str) -> tuple[Entry, bool]:
    """The best validation or the last test, and whether it was picked from several by its score."""
    curve = run.curve(key)
    if curve[0].stage == "test":
        return [entry for entry in run.entries if entry.key == key][-1], False
    is_saved = all(measure in entry.means for entry in curve)  # or else it is yet to be scored
    candidates = [entry for entry in curve if entry.stage == "fit"] or curve
    return run.best(key, measure if is_saved else "f1"), len(candidates) > 1


def _curve_of(run: Run, key: str) -> list[tuple[int, Address]]:
    """The validations up to the end of training, also where the table shows a test."""
    entries = run.curve(key if key in run.keys() else run.keys()[0])  # noqa: SIM118
    if trained := [entry for entry in entries if entry.stage == "fit"]:
        entries = [entry for entry in entries if entry.step < trained[0].step] + trained
    return list({entry.step: run.folder / entry.file for entry in entries}.items())


def _epochs_of(run: Run, key: str) -> list[tuple[str, Entry, bool]]:
    shown = run.curve(key)
    is_test, examples = shown[0].stage == "test", shown[0].examples
    others = [e for e in run.entries if e.key == key and e not in shown]
    others = [e for e in others if (e.stage == "test") == is_test]
    if left_out := sum(e.stage == "fit" or e.examples != examples for e in others):
        warn(
            f"{left_out} validations had other examples, were made again or are of another "
            "branch, and are left out; run.json lists their files"
        )
    named = zip(_epoch_names(shown), shown, strict=True)
    return [(name, entry, False) for name, entry in named]


def _epoch_names(curve: Sequence[Entry]) -> list[str]:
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
