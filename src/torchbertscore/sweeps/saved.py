"""Choosing and loading the saved scores that stand for each run, and scoring them again."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import PurePath
from typing import Any, NamedTuple

from torchbertscore.analysis.comparison import in_fixed_order, same_examples
from torchbertscore.analysis.ranking import System, paired_runs
from torchbertscore.analysis.systems import as_seeds
from torchbertscore.io.folders import Address
from torchbertscore.measures import measures_on
from torchbertscore.notices import Once, progress_bar, warn
from torchbertscore.results.scores import Scores
from torchbertscore.results.signature import definition, differences
from torchbertscore.review.runs import Entry, Run, runs_under
from torchbertscore.scorer import Scorer
from torchbertscore.sweeps import overrides


class Source(NamedTuple):
    """One file behind a row of the table."""

    name: str  # the row's
    address: Address
    entry: Entry | None = None  # None for a file that was named directly
    curve: Sequence[tuple[int, Address]] = ()  # the step and the file of each of its run's epochs
    is_picked: bool = False  # as the best of several


@dataclass(frozen=True)
class Saved:
    sources: list[Source]
    scores: dict[str, Scores]  # by path
    is_curve: bool  # the rows are the epochs of one run
    settings: dict[str, Any] | None  # the first run's own
    picked_with: list[str]  # the encoders by whose scores the runs' best epochs were picked
    scorer: Scorer | None = None  # that has scored the texts again

    @classmethod
    def load(
        cls,
        paths: Sequence[str],
        names: Mapping[str, str],
        measure: str,
        key: str | None,
        test: bool,
    ) -> "Saved":
        """One run alone gives its epochs. Otherwise a run gives its best, and a file its scores."""
        addresses = {path: Address.of(path) for path in paths}
        runs = {path: runs_under(found) for path, found in addresses.items() if found.is_folder()}
        listed = [(path, run.folder) for path in runs for run in runs[path]]
        for path, count in Counter(folder.path for _, folder in listed).items():
            if count > 1:
                raise ValueError(f"the run in {path} is given twice")
        is_curve = len(paths) == len(listed) == 1
        own_names = iter([] if names or is_curve else overrides.names_of(listed))
        sources, settings, once = [], None, Once()
        for path in paths:
            if path not in runs:
                sources.append(Source(names.get(path, path), addresses[path]))
            for run in runs.get(path, ()):
                shown = _tests_of(run) if test else run
                own_key = _key_in(shown, key, once)
                settings = settings or run.settings.get(own_key)
                curve = _curve_of(run, own_key)
                if is_curve:
                    sources += _epochs_of(shown, own_key, curve)
                else:
                    entry, is_picked = _representative(shown, own_key, measure)
                    name = names[path] if names else next(own_names)
                    sources.append(Source(name, run.folder / entry.file, entry, curve, is_picked))
        scores = {source.address.path: Scores.load(source.address) for source in sources}
        picked = (scores[source.address.path] for source in sources if source.is_picked)
        encoders = dict.fromkeys(definition(s.signature).get("model", "") for s in picked)
        return cls(sources, scores, is_curve, settings, list(encoders))

    @property
    def is_shuffled(self) -> bool:
        """Whether runs with no ids had their examples in several orders. Their texts pair them."""
        first, *others = every = list(self.scores.values())
        if all(scores.ids for scores in every) or not any(s.entry for s in self.sources):
            return False
        return any((s.references, s.sources) != (first.references, first.sources) for s in others)

    @property
    def systems(self) -> list[System]:
        runs = [self.scores[source.address.path] for source in self.sources]
        if self.is_shuffled:
            runs = [in_fixed_order(scores, by_id=False) for scores in runs]
        return as_seeds(
            System(source.name, [scores], [source.entry.step] if source.entry else [])
            for source, scores in zip(self.sources, runs, strict=True)
        )

    @property
    def last_epoch(self) -> str | None:
        """The name of a curve's last row from training. A later row may be of any checkpoint."""
        trained = [s.name for s in self.sources if s.entry and s.entry.stage == "fit"]
        return trained[-1] if trained and self.is_curve else None

    @property
    def split(self) -> str | None:
        """Whether all rows are of a validation or of a test, where that is known."""
        stages = {source.entry and source.entry.stage for source in self.sources}
        if stages <= {"fit", "validate"}:
            return "validation"
        return "test" if stages == {"test"} else None

    def check_one_scorer(self, measure: str) -> None:
        for first, other in combinations(self.sources, 2):
            a, b = self.scores[first.address.path], self.scores[other.address.path]
            if a.signature != b.signature and (unlike := differences(a, b, measure)):
                raise ValueError(
                    f"{first.address} and {other.address} were scored with different settings: "
                    f"{'; '.join(unlike)}. To score all of them again with one encoder, pass "
                    "--model, or in Python a scorer"
                )

    def is_scored_by(self, scorer: Scorer) -> bool:
        """Whether the scorer would give the saved numbers."""
        saved, signature = self.scores.values(), scorer.signature
        if scorer.settings.encoder_dtype != "auto":  # the user cares about the last digits
            return all(scores.signature == signature for scores in saved)
        measures = ["f1", *(measure.name for measure in measures_on(scorer.settings))]
        return not any(differences(scores, signature, m) for scores in saved for m in measures)

    def scored_by(self, scorer: Scorer) -> "Saved":
        """The same texts with that scorer's scores. No file changes."""
        if self.is_scored_by(scorer):
            return self
        paired_runs(self.systems, same_examples)  # refuses other examples before the long work
        scores = {}
        with progress_bar(len(self.scores), scorer.settings.progress, "Scoring", "file") as advance:
            for path, saved in self.scores.items():
                scores[path] = _scored_again(saved, scorer)
                advance(1)
        return replace(self, scores=scores, scorer=scorer)

    def epochs(self) -> Iterator[tuple[Source, int, Scores]]:
        """Each point of each run's curve. They are read one at a time, since there may be many."""
        sources = self.sources[:1] if self.is_curve else self.sources
        wanted = self.scorer.settings.progress if self.scorer else False
        with progress_bar(sum(len(s.curve) for s in sources), wanted, "Curves", "file") as advance:
            for source in sources:
                for step, address in source.curve:
                    scores = self.scores.get(address.path) or Scores.load(address)
                    yield source, step, _scored_again(scores, self.scorer)
                    advance(1)

    def own_scorer(self) -> Scorer | None:
        """The run's scorer, if this machine has its encoder. Nothing is downloaded."""
        if self.settings is None:
            return None
        try:
            scorer = Scorer(**self.settings, local_files_only=True)
            if unlike := differences(self.systems[0].runs[0], scorer.signature):
                raise ValueError("; ".join(unlike))
        except (OSError, TypeError, ValueError) as error:
            warn(f"the examples are not coloured, since the run's encoder is not at hand: {error}")
            return None
        return scorer


def _scored_again(saved: Scores, scorer: Scorer | None) -> Scores:
    if scorer is None or saved.signature == scorer.signature:
        return saved
    labels: dict[str, Any] = {"ids": saved.ids, "groups": saved.groups, "sources": saved.sources}
    return scorer.score(saved.predictions, saved.references, **labels)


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


def _epochs_of(run: Run, key: str, curve: list[tuple[int, Address]]) -> list[Source]:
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
    return [Source(name, run.folder / entry.file, entry, curve) for name, entry in named]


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
