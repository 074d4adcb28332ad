"""`compare_runs`, which does in Python what `torchbertscore compare` does with saved scores."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torchbertscore.analysis import curves, tables
from torchbertscore.analysis.ranking import Standing, find_name, rank_systems
from torchbertscore.io.files import PathLike
from torchbertscore.results.scores import Scores
from torchbertscore.scorer import Scorer
from torchbertscore.settings import Measure, check_choice, check_confidence
from torchbertscore.sweeps.evaluations import find_evaluations
from torchbertscore.sweeps.saved import Saved

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class RunComparison:
    """The result of `compare_runs`. Printing it shows the table.

    Attributes:
        rows: The table's rows. Each has the figures that `compare --json` prints as attributes,
            such as `name`, `mean`, `interval`, `deviations` and `holm_p_values`.
        scores: By a row's name, the `Scores` of each of its seeds.
        signature: Names everything that can change these scores.
        short_signature: The same in a few characters, to cite.
    """

    def __init__(
        self, saved: Saved, measure: Measure, confidence: float, against: str | None
    ) -> None:
        saved.check_one_scorer(measure)
        systems = saved.systems
        ranking = rank_systems(systems, measure, confidence, saved.is_curve, against)
        self._saved = saved
        self.ranking = replace(ranking, split=saved.split, picked_with=saved.picked_with)
        self.rows: list[Standing] = ranking.systems
        self.scores: dict[str, list[Scores]] = {name: runs for name, runs, _ in systems}
        self.signature, self.short_signature = ranking.signature, ranking.short_signature

    def table(
        self, format: str = "text", *, digits: int | None = None, percent: bool = False
    ) -> str:
        """The table with its caption.

        Args:
            format: `"text"`, `"markdown"`, `"latex"` or `"csv"`.
            digits: After the decimal point. Default: 4, or 2 with `percent`. CSV has 7.
            percent: Multiply the scores by 100.
        """
        write = tables.FORMATS[check_choice("format", format, list(tables.FORMATS))]
        return write(self.ranking, tables.Numbers(digits, percent))

    def plot(self, path: PathLike | None = None, *, percent: bool = False) -> "Figure":
        """Draw each row's curve over training, with a band over its seeds or its examples.

        If the table was scored again, so is every validation of the curves. A file of scores is
        drawn as a level line.

        Args:
            path: A `.pdf`, `.svg` or `.png` file to save the figure to.
            percent: Multiply the scores by 100.
        """
        ranking = self.ranking
        curves.check_can_draw(path)
        runs: dict[tuple[str, str], list[curves.Point]] = {}
        for evaluation, step, scores in self._saved.epochs():
            name = "" if ranking.is_curve else evaluation.name
            low, high = scores.interval(ranking.measure, ranking.confidence)
            point = curves.Point(step, scores.mean(ranking.measure), low, high)
            runs.setdefault((name, evaluation.path), []).append(point)
        if not runs:
            raise ValueError("only the folder of a run has a curve to plot, and these are files")
        named = [(name, points) for (name, _), points in runs.items()]
        return curves.draw(named, ranking, tables.Numbers(percent=percent), path)

    def __repr__(self) -> str:
        return self.table()


def compare_runs(
    paths: PathLike | Iterable[PathLike],
    scorer: Scorer | None = None,
    *,
    names: Sequence[str] | None = None,
    against: str | None = None,
    test: bool = False,
    key: str | None = None,
    measure: Measure = "f1",
    confidence: float = 0.95,
) -> RunComparison:
    """Compare saved runs, as `torchbertscore compare` does. No file changes.

    One run gives a row for each epoch. Of several, each is shown at its best validation. The runs
    of a Hydra sweep are named by their overrides, and those that differ only in a seed share a row.

    Args:
        paths: Folders that hold runs at any depth, or files from `Scores.save`.
        scorer: Scores the saved texts again, where its settings differ from the saved ones.
        names: One for each path. Runs that share a name are seeds.
        against: The row to test all others against. The rows then keep the given order.
        test: Show each run's last test in place of its best validation.
        key: Which metric or dataloader of a run, by the logged key of its F1. Default: the first.
        measure: What is ranked, tested and plotted.
        confidence: The level of the intervals and the tests.
    """
    check_confidence(confidence)
    given = [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not given or len(set(given)) < len(given):
        raise ValueError(f"paths is {given}; expected one or more different folders or files")
    if names is not None and (isinstance(names, str) or len(names) != len(given)):
        raise ValueError(f"names is {names!r}; expected a list with one for each of {given}")
    if not isinstance(scorer, Scorer | None):
        raise TypeError(f"scorer is {scorer!r:.60}; expected a Scorer, such as Scorer(lang='en')")
    named = dict(zip(given, map(str, names or []), strict=False))
    saved = Saved(*find_evaluations(given, named, measure, key, test))
    if against is not None:  # before the long work
        find_name(against, [e.name for e in saved.evaluations], "against")
    return RunComparison(saved.scored_by(scorer) if scorer else saved, measure, confidence, against)
