"""Fitting an encoder outside the catalog: its best layer, its baseline, and idf weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from torchbertscore.catalog.baselines import write_baselines
from torchbertscore.distributed import Ranks
from torchbertscore.inputs import (
    Examples,
    Label,
    Labels,
    References,
    Texts,
    check_examples,
    check_texts,
)
from torchbertscore.io.files import PathLike
from torchbertscore.io.formats import Record
from torchbertscore.measures import measures_on
from torchbertscore.notices import warn
from torchbertscore.results.figures import pyplot
from torchbertscore.scoring.engine import Engine
from torchbertscore.scoring.keywords import Model, SettingKeywords, settings_among, takes_settings
from torchbertscore.settings import check_count
from torchbertscore.text.idf import IdfTable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["Baseline", "LayerCorrelations", "baseline", "idf", "layer"]

_FEW_PAIRS = 100


@dataclass(frozen=True)
class LayerCorrelations(Record):
    """The result of `layer`.

    Attributes:
        model: The model's name.
        correlations: Pearson's r of F1 with the human scores, for layers 0 (the embeddings) up.
    """

    model: str
    correlations: tuple[float, ...]

    @property
    def best(self) -> int:
        """The layer with the highest correlation: pass it as `num_layers`."""
        return int(np.nanargmax(self.correlations))

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw correlation by layer."""
        axes: Any = ax or pyplot().subplots(figsize=(6.4, 3.6), layout="constrained")[1]
        best = self.correlations[self.best]
        axes.plot(self.correlations, marker="o", markersize=4, color="#2563eb")
        axes.plot(self.best, best, "o", color="#ea580c", label=f"layer {self.best}: r = {best:.4f}")
        axes.set(xlabel="layer", ylabel="Pearson r with human scores")
        axes.set_title(self.model, parse_math=False)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
        axes.legend()
        figure: Figure = axes.figure
        return figure

    def __str__(self) -> str:
        rows = [
            f"{number:5}  {r:9.7f}" + ("  best" if number == self.best else "")
            for number, r in enumerate(self.correlations)
        ]
        return "\n".join(["layer  Pearson r", *rows])


@dataclass(frozen=True, eq=False)
class Baseline(Record):
    """The result of `baseline`.

    Attributes:
        values: `[layers + 1, 3]`: the mean precision, recall and F1 of unrelated texts.
        pairs: How many pairs the means are over.
    """

    values: NDArray[np.float64]
    pairs: int

    def save(self, path: PathLike) -> None:
        """Write the CSV file that `baseline_path` and bert-score read."""
        write_baselines(path, self.values)


@takes_settings(cache_bytes=0)
def layer(
    model: Model,
    preds: Texts,
    target: References,
    human: Iterable[float],
    *,
    groups: Labels | None = None,
    **settings: Unpack[SettingKeywords],
) -> LayerCorrelations:
    """Find the layer whose F1 best agrees with human scores, from one pass over all layers.

    `Settings` describes the other keywords.

    Args:
        model: A hub name or a folder.
        preds: The texts that people scored.
        target: Their references.
        human: A number for each prediction, higher for better.
        groups: A label for each example, such as its language pair. The correlation is taken
            within each group and averaged, as WMT does.
    """
    examples = check_examples(preds, target, groups=groups)
    judged = _check_human(human, len(examples))
    parts = rows_by_group(judged, examples.groups, [f"index {i}" for i in range(len(judged))])
    engine = _every_layer(model, settings)
    f1 = engine.score_layers(examples, Ranks()).values[:, :, 2]
    within = []
    for name, rows in parts.items():
        with np.errstate(invalid="ignore"):
            within.append(np.corrcoef(judged[rows], f1[rows].T)[0, 1:])
        if np.isnan(within[-1]).all():
            raise ValueError(f"all examples in {name} have the same F1, so there is no correlation")
    correlations = np.mean(within, axis=0)
    return LayerCorrelations(str(engine.settings.model), tuple(correlations.tolist()))


@takes_settings(cache_bytes=0)
def baseline(
    model: Model,
    corpus: Texts,
    *,
    pairs: int = 10_000,
    seed: int = 0,
    **settings: Unpack[SettingKeywords],
) -> Baseline:
    """Compute every layer's baseline, from seeded random pairs of a corpus's distinct texts.

    `Settings` describes the other keywords.

    Args:
        model: A hub name or a folder.
        corpus: Texts like those that will be scored. Each is used at most once.
        pairs: The most pairs to draw.
        seed: Picks the pairs, whatever the order of the corpus.
    """
    if settings["rescale_with_baseline"]:
        raise ValueError("a baseline is made of raw scores; drop rescale_with_baseline")
    texts = sorted({text.strip() for text in check_texts(corpus, "corpus")} - {""})
    count = min(check_count("pairs", pairs, least=1), len(texts) // 2)
    if count == 0:
        raise ValueError(f"corpus has {len(texts)} distinct texts; a baseline needs at least 2")
    if count < _FEW_PAIRS:
        warn(f"a baseline from {count} pairs is rough; use {2 * _FEW_PAIRS} texts or more")
    drawn = [texts[row] for row in np.random.default_rng(seed).permutation(len(texts))]
    examples = Examples(drawn[:count], [(text,) for text in drawn[count : 2 * count]])
    found = _every_layer(model, settings).score_layers(examples, Ranks())
    return Baseline(found.values.mean(0), count)


@takes_settings(cache_bytes=0)
def idf(
    model: Model,
    corpus: Texts,
    **settings: Unpack[SettingKeywords],
) -> IdfTable:
    """Count in how many texts of a corpus each token occurs. It loads no weights.

    `Settings` describes the other keywords.

    Args:
        model: A hub name or a folder, whose tokenizer the table is tied to.
        corpus: The texts, usually the references of the training set.
    """
    texts = check_texts(corpus, "corpus")
    if not texts:
        raise ValueError("corpus is empty")
    engine = _every_layer(model, settings)
    frequencies = engine.count(texts)
    return IdfTable(*frequencies, engine.files.vocabulary.fingerprint, engine.name)


def rows_by_group(
    human: Any, groups: Sequence[Label | None] | None, places: Sequence[str]
) -> dict[str, list[int]]:
    """Each group's rows, by its name in messages. `places` says where each example stands."""
    if not places:
        raise ValueError("preds is empty; a correlation needs 3 or more examples")
    unlabelled = "the group with no label" if groups else "the data"
    parts: dict[str, list[int]] = {}
    for row, label in enumerate(groups or [None] * len(places)):
        parts.setdefault(unlabelled if label is None else f"group {label!r}", []).append(row)
    for name, rows in parts.items():
        if len(rows) < 3 or len({human[row] for row in rows}) == 1:
            raise ValueError(
                f"{name} needs 3 or more examples whose human scores differ; it has {len(rows)}, "
                f"the first at {places[rows[0]]}"
            )
    return parts


def _every_layer(model: Model, settings: SettingKeywords) -> Engine:
    """Scores what the model gives when cut after each layer: a final norm applies to all."""
    given = settings_among(model, settings)
    off: dict[str, Any] = {measure.setting: False for measure in measures_on(given)}
    return Engine(replace(given, **off), "normed")


def _check_human(human: Any, count: int) -> NDArray[np.float64]:
    try:
        values = np.array([float(value) for value in human])
    except (TypeError, ValueError) as error:
        raise TypeError(f"human must hold a number for each example: {error}") from None
    if len(values) != count:
        raise ValueError(f"human has {len(values)} scores and preds has {count}")
    for index in np.flatnonzero(~np.isfinite(values)):
        raise ValueError(f"human[{index}] is {values[index]}; expected a finite number")
    return values
