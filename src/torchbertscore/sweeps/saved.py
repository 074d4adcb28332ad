"""The scores behind a table, and scoring their saved texts again."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from torchbertscore.analysis.comparison import in_fixed_order, same_examples
from torchbertscore.analysis.ranking import System, paired_runs
from torchbertscore.measures import measures_on
from torchbertscore.notices import progress_bar, warn
from torchbertscore.results.scores import Scores
from torchbertscore.results.signature import differences
from torchbertscore.scorer import Scorer
from torchbertscore.sweeps.evaluations import Evaluation


@dataclass(frozen=True)
class Saved:
    evaluations: list[Evaluation]
    is_curve: bool = False  # the rows are the epochs of one run
    scorer: Scorer | None = None  # that the user chose, and whose scores these are

    @property
    def settings(self) -> dict[str, Any] | None:
        """The first run's own."""
        return next((e.settings for e in self.evaluations if e.settings), None)

    @property
    def is_shuffled(self) -> bool:
        """Whether runs with no ids had their examples in several orders. Their texts pair them."""
        first, *others = every = [e.scores for e in self.evaluations]
        if all(scores.ids for scores in every) or not any(e.entry for e in self.evaluations):
            return False
        if all(s.sources for s in every) and any(s.sources != first.sources for s in others):
            return True
        return any(scores.references != first.references for scores in others)

    @property
    def systems(self) -> list[System]:
        """Evaluations that share a name are one system's seeds."""
        systems: dict[str, System] = {}
        is_shuffled = self.is_shuffled
        for evaluation in self.evaluations:
            name, scores, entry = evaluation.name, evaluation.scores, evaluation.entry
            system = systems.setdefault(name, System(name, [], []))
            system.runs.append(in_fixed_order(scores, by_id=False) if is_shuffled else scores)
            if entry:
                system.steps.append(entry.step)
        return list(systems.values())

    @property
    def picked_with(self) -> list[str]:
        return list(dict.fromkeys(e.picked_with for e in self.evaluations if e.picked_with))

    @property
    def last_epoch(self) -> str | None:
        """The name of a curve's last row from training. A later row may be of any checkpoint."""
        trained = [e.name for e in self.evaluations if e.entry and e.entry.stage == "fit"]
        return trained[-1] if trained and self.is_curve else None

    @property
    def split(self) -> str | None:
        """Whether all rows are of a validation or of a test, where that is known."""
        stages = {e.entry and e.entry.stage for e in self.evaluations}
        if stages <= {"fit", "validate"}:
            return "validation"
        return "test" if stages == {"test"} else None

    def check_one_scorer(self, measure: str) -> None:
        for a, b in combinations(self.evaluations, 2):
            is_alike = a.scores.signature == b.scores.signature
            if not is_alike and (unlike := differences(a.scores, b.scores, measure)):
                raise ValueError(
                    f"{a.path} and {b.path} were scored with different settings: "
                    f"{'; '.join(unlike)}. To score all of them again with one encoder, pass "
                    "--model, or in Python a scorer"
                )

    def is_scored_by(self, scorer: Scorer) -> bool:
        return all(_would_give(scorer, e.scores) for e in self.evaluations)

    def scored_by(self, scorer: Scorer) -> "Saved":
        """The same texts with that scorer's scores. No file changes."""
        if self.is_scored_by(scorer):
            return replace(self, scorer=scorer)
        paired_runs(self.systems, same_examples)  # refuses other examples before the long work
        evaluations, wanted = [], scorer.settings.progress
        with progress_bar(len(self.evaluations), wanted, "Scoring", "file") as advance:
            for old in self.evaluations:
                evaluations.append(old._replace(scores=_scored_again(old.scores, scorer)))
                advance(1)
        return Saved(evaluations, self.is_curve, scorer)

    def epochs(self) -> Iterator[tuple[Evaluation, int, Scores]]:
        """Each point of each run's curve. They are read one at a time, since there may be many."""
        evaluations = self.evaluations[:1] if self.is_curve else self.evaluations
        loaded = {e.path: e.scores for e in self.evaluations}
        wanted = self.scorer.settings.progress if self.scorer else False
        files = sum(len(e.curve) for e in evaluations)
        with progress_bar(files, wanted, "Curves", "file") as advance:
            for evaluation in evaluations:
                for step, address in evaluation.curve:
                    scores = loaded.get(str(address)) or Scores.load(address)
                    if self.scorer and not _would_give(self.scorer, scores):
                        scores = _scored_again(scores, self.scorer)
                    yield evaluation, step, scores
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


def _would_give(scorer: Scorer, saved: Scores) -> bool:
    signature = scorer.signature
    if scorer.settings.encoder_dtype != "auto":  # the user cares about the last digits
        return saved.signature == signature
    measures = ["f1", *(measure.name for measure in measures_on(scorer.settings))]
    return not any(differences(saved, signature, measure) for measure in measures)


def _scored_again(saved: Scores, scorer: Scorer) -> Scores:
    if saved.signature == scorer.signature:
        return saved
    labels: dict[str, Any] = {"ids": saved.ids, "groups": saved.groups, "sources": saved.sources}
    return scorer.score(saved.predictions, saved.references, **labels)
