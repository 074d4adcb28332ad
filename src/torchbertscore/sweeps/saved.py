"""The saved scores behind a table, and scoring their texts again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from torchbertscore.analysis.comparison import in_fixed_order, same_examples
from torchbertscore.analysis.ranking import System, paired_runs
from torchbertscore.analysis.systems import as_seeds
from torchbertscore.measures import measures_on
from torchbertscore.notices import progress_bar, warn
from torchbertscore.results.scores import Scores
from torchbertscore.results.signature import definition, differences
from torchbertscore.scorer import Scorer
from torchbertscore.sweeps.sources import Source, find_sources


@dataclass(frozen=True)
class Saved:
    sources: list[Source]
    scores: dict[str, Scores]  # by path
    is_curve: bool  # the rows are the epochs of one run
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
        sources, is_curve = find_sources(paths, names, measure, key, test)
        scores = {source.address.path: Scores.load(source.address) for source in sources}
        picked = (scores[source.address.path] for source in sources if source.is_picked)
        encoders = dict.fromkeys(definition(s.signature).get("model", "") for s in picked)
        return cls(sources, scores, is_curve, list(encoders))

    @property
    def settings(self) -> dict[str, Any] | None:
        """The first run's own."""
        return next((source.settings for source in self.sources if source.settings), None)

    @property
    def is_shuffled(self) -> bool:
        """Whether runs with no ids had their examples in several orders. Their texts pair them."""
        first, *others = every = list(self.scores.values())
        if all(scores.ids for scores in every) or not any(s.entry for s in self.sources):
            return False
        if all(s.sources for s in every) and any(s.sources != first.sources for s in others):
            return True
        return any(scores.references != first.references for scores in others)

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
