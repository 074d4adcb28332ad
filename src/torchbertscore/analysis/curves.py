"""The plot of several runs' curves. matplotlib is imported only when one is drawn."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbertscore.analysis.ranking import Ranking
from torchbertscore.analysis.tables import Numbers, one_line, title_of
from torchbertscore.io.files import PathLike, write_whole
from torchbertscore.results.figures import font_families, pyplot
from torchbertscore.results.signature import definition

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".pdf", ".svg", ".png")
_MARKERS = "osD^vPX"  # so that the curves differ in print without colour, too
_MOST_MARKERS = 12  # on one curve
_LEGEND_WIDTH = 72  # characters


class Point(NamedTuple):
    step: int
    mean: float
    low: float  # of the interval over the examples
    high: float


def check_can_draw(path: PathLike | None) -> None:
    """Raise now what would otherwise be raised after all the scoring."""
    if path is not None and PurePath(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"cannot plot to {path}; expected a .pdf, .svg or .png file")
    pyplot()


def draw(
    runs: Sequence[tuple[str, list[Point]]],
    ranking: Ranking,
    numbers: Numbers,
    path: PathLike | None,
) -> "Figure":
    """`runs` has each run's points under its row's name, which is "" for the epochs of one run."""
    plt, scale = pyplot(), np.array([1, *[numbers.scale] * 3])
    means = {row.name: row.mean * numbers.scale for row in ranking.systems}
    names = [""] if ranking.is_curve else list(means)
    columns = min(len(names), max(1, _LEGEND_WIDTH // (max(map(len, names)) + 8)))
    labels = [textwrap.fill(one_line(name), _LEGEND_WIDTH) for name in names]
    height = 3.2 + 0.2 * math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    figure: Figure = plt.figure(figsize=(5.5, height), layout="constrained")
    axes, lines, bands = figure.subplots(), [], set()
    for number, name in enumerate(names):
        seeds = [np.array(points) * scale for own, points in runs if own == name]
        if not seeds:
            lines.append(axes.axhline(means[name], color=f"C{number}", linestyle="--"))
            continue
        lines.append(_draw_row(axes, seeds, f"C{number}", _MARKERS[number % len(_MARKERS)]))
        over_examples = f"{100 * ranking.confidence:g}% interval over the examples"
        bands.add("± 1 standard deviation over the seeds" if seeds[1:] else over_examples)
    # Names are the user's text: `$x$` is no formula, and a leading underscore hides nothing.
    legend = axes.legend(
        lines if names[0] else [],
        ["-"] * len(names) if names[0] else [],
        title="Band: " + ",\nor for a single run ".join(sorted(bands, reverse=True)),
        title_fontsize="small",
        fontsize="small",
        ncols=columns,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.17),
        frameon=False,
    )
    style: dict[str, Any] = {"parse_math": False, "usetex": False, "family": font_families()}
    for text, label in zip(legend.get_texts(), labels, strict=False):
        text.set(text=label, **style)
    axes.set_xlabel("Training step")
    axes.set_ylabel(title_of(ranking.measure) + (" (%)" if numbers.percent else ""), usetex=False)
    axes.set_title(_title(ranking), fontsize="medium", **style)
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if path is not None:
        # Many conferences refuse the Type 3 fonts that matplotlib would put into a PDF.
        with plt.rc_context({"pdf.fonttype": 42}), write_whole(path, encoding=None) as file:
            figure.savefig(file, format=PurePath(path).suffix[1:].lower(), dpi=300)
    return figure


def _draw_row(axes: Any, seeds: list[NDArray[np.float64]], colour: str, marker: str) -> Any:
    """Each seed is `[points, 4]`, with the fields of `Point`."""
    steps, mean, low, high = seeds[0].T
    if len(seeds) > 1:
        # The mean of fewer seeds would jump where one stops early, so it ends there.
        steps = np.unique(np.concatenate([seed[:, 0] for seed in seeds]))
        first, last = max(seed[0, 0] for seed in seeds), min(seed[-1, 0] for seed in seeds)
        if (first, last) != (steps[0], steps[-1]):
            for seed in seeds:
                axes.plot(*seed.T[:2], ".-", color=colour, linewidth=0.6, markersize=2, alpha=0.6)
        steps = steps[(first <= steps) & (steps <= last)]
        values = np.stack([np.interp(steps, *seed.T[:2]) for seed in seeds])
        mean, deviation = values.mean(0), values.std(0, ddof=1)
        low, high = mean - deviation, mean + deviation
    if len(steps) == 1:
        axes.vlines(steps, low, high, color=colour, alpha=0.3, linewidth=6)
    axes.fill_between(steps, low, high, color=colour, alpha=0.18, linewidth=0)
    every = 1 + len(steps) // _MOST_MARKERS
    return axes.plot(steps, mean, color=colour, marker=marker, markersize=4, markevery=every)[0]


def _title(ranking: Ranking) -> str:
    fields = definition(ranking.signature)
    rescaled = ", rescaled" if fields.get("baseline", "no") != "no" else ""
    return f"BERTScore with {one_line(fields.get('model', ''))}{rescaled}"
