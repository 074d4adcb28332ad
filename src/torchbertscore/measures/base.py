"""What an extra measure must say about itself, and what it is given to score."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torchbertscore.results.scores import Scores
    from torchbertscore.scoring.embedder import Embedder
    from torchbertscore.scoring.engine import Engine
    from torchbertscore.scoring.nli import NliModel


class Share(NamedTuple):
    """One rank's examples once they have been matched, and the models to score them with."""

    predictions: list[str]
    references: list[str]  # the best one of each example
    sources: list[str]  # empty strings, where none were given
    f1: NDArray[np.float64]  # before rescaling
    unrelated_f1: float | None  # the F1 of unrelated sentences, if the encoder has a baseline
    lang: str | None
    embedder: "Embedder"
    nli_models: Mapping[str, "NliModel"]  # by the setting that names each
    progress: bool | None


class ExtraMeasure:
    """A score from 0 to 1 for each example, higher for better, which a setting turns on."""

    name: ClassVar[str]  # of the measure, and of the column that holds it
    setting: ClassVar[str]
    title: ClassVar[str]
    description: ClassVar[str]  # sentences for a report, the first of which goes on from the title
    columns: ClassVar[Mapping[str, type]]  # what `score` gives: float, bool or list
    signature_fields: ClassVar[tuple[str, ...]] = ()  # these count only where it is compared

    needs_references: ClassVar[bool] = True
    needs_sources: ClassVar[bool] = False
    nli_labels: ClassVar[tuple[str, ...]] = ()  # with any, the setting names an NLI model

    # A mask is a column of bools, or an attribute of `Scores` that `derived` works out.
    derived: ClassVar[Mapping[str, Callable[["Scores"], Any]]] = {}
    shares: ClassVar[Mapping[str, str]] = {}  # the mask whose mean is logged under each name
    flags: ClassVar[Mapping[str, str]] = {}  # a report's label for each mask
    warnings: ClassVar[Mapping[str, str]] = {}  # by column, as in "texts in 2 of 3 examples ..."

    def is_on(self, settings: object) -> bool:
        return bool(getattr(settings, self.setting, False))

    def score(self, share: Share) -> Mapping[str, list[Any]]:
        """Each column, with a value for each example. It may depend on that example alone."""
        raise NotImplementedError

    def signature(self, engine: "Engine") -> dict[str, str]:
        """Fields for the signature, which name everything of its own that can change a score."""
        return {}

    def idle_fields(self, scores: "Scores") -> set[str]:
        """Its fields of the signature that are known to have moved none of these scores."""
        return set()

    def check_encoder(self, engine: "Engine") -> None:
        """Warn or raise if the encoder does not suit the measure."""

    def source_refusal(self, engine: "Engine", source: str) -> str | None:
        """Why this source cannot be scored, if it cannot."""
        return None

    def tables(self, scores: "Scores") -> dict[str, list[int]]:
        """For each table that loggers get, the rows to show, the most telling first."""
        return {}

    def cells(self, scores: "Scores", row: int) -> dict[str, str | float | None]:
        """More cells for an example's row in such a table."""
        return {}

    def sentences(self, scores: "Scores") -> list[list[tuple[float, str, list[str]]]]:
        """For a report: the value, text and evidence of each sentence of each prediction."""
        return []


EXTRA_MEASURES: dict[str, ExtraMeasure] = {}  # by name. The package fills it
_ALWAYS = ("precision", "recall", "f1")


def measure_names() -> tuple[str, ...]:
    return (*_ALWAYS, *EXTRA_MEASURES)


def measures_on(settings: object) -> list[ExtraMeasure]:
    """The extra measures that these settings, or a command's arguments, turn on."""
    return [measure for measure in EXTRA_MEASURES.values() if measure.is_on(settings)]


def mean_names(settings: object) -> tuple[str, ...]:
    """The names of the means that scores with these settings have."""
    measures = measures_on(settings)
    return (*_ALWAYS, *(m.name for m in measures), *(name for m in measures for name in m.shares))
