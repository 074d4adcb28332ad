"""Figures, and the heat map of a pair. matplotlib is imported only when one is drawn."""

from collections.abc import Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from torchbertscore.io.files import PathLike, write_whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_NUMBERED = 24  # tokens a side
_MOST_LABELLED = 100
# For the scripts that matplotlib's own font lacks, on Linux, macOS and Windows.
_FALLBACK_FONTS = (
    *(f"Noto Sans {script}" for script in ("CJK SC", "CJK JP", "Devanagari", "Bengali", "Thai")),
    *("WenQuanYi Zen Hei", "Hiragino Sans", "Arial Unicode MS"),
    *("Microsoft YaHei", "Yu Gothic", "Malgun Gothic", "Nirmala UI", "Leelawadee UI"),
)


def pyplot() -> Any:
    try:
        from matplotlib import pyplot as plt
    except ImportError as error:
        raise ImportError("plots need matplotlib, which the `plot` extra installs") from error
    return plt


def save_figure(figure: "Figure", path: PathLike) -> None:
    with write_whole(path, encoding=None) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower() or "png", dpi=120)


def draw_heatmap(
    values: NDArray[np.float64],
    rows: Sequence[str],
    columns: Sequence[str],
    marked: Set[tuple[int, int]],
    title: str,
    ax: "Axes | None",
) -> "Figure":
    plt = pyplot()
    longest = max(values.shape)
    axes: Any = ax
    if axes is None:
        cell = 0.45 if longest <= _MOST_NUMBERED else min(0.2, 18 / longest)
        size = (max(5.5, 2.4 + cell * len(columns)), max(3.0, 1.8 + cell * len(rows)))
        axes = plt.subplots(figsize=size, layout="constrained")[1]
    # Most cells are mismatches, and a few far below the rest would wash out the matches.
    low = min(float(np.quantile(values, 0.3)), 0.9)
    image = axes.imshow(values, cmap="Blues", vmin=low, vmax=1, aspect="auto")
    axes.figure.colorbar(image, ax=axes, label="similarity", extend="min", fraction=0.04, pad=0.02)
    axes.set(title=title, xlabel="Reference", ylabel="Prediction")
    axes.grid(False)
    if longest <= _MOST_LABELLED:
        rows, columns = ([_label(token) for token in side] for side in (rows, columns))
        # Tokens are the user's text: `$x$` is no formula.
        style = {"parse_math": False, "usetex": False, "family": font_families()}
        axes.set_yticks(range(len(rows)), rows, **style)
        widest = max(map(len, columns))
        slanted = widest > 1 and len(columns) <= _MOST_NUMBERED
        if slanted:
            style |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        elif widest > 1:
            style |= {"rotation": 90}
        axes.set_xticks(range(len(columns)), columns, **style)
        _shrink_labels(axes, slanted)
        for row, column in marked:
            corner = (column - 0.5, row - 0.5)
            axes.add_patch(plt.Rectangle(corner, 1, 1, fill=False, color="#ea580c", linewidth=1.5))
    if longest <= _MOST_NUMBERED:
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if value > low + 0.6 * (1 - low) else "#1f2937"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", size=8, color=colour)
    figure: Figure = axes.figure
    return figure


def _label(token: str) -> str:
    return "".join(c for c in token.strip() if c.isprintable())[:24] or "…"


def font_families() -> list[str]:
    """The default font, then the installed ones that matplotlib may fall back on."""
    from matplotlib import font_manager, rcParams

    # matplotlib lists the fonts on its first run, and would miss those installed later.
    listed = {font.fname for font in font_manager.fontManager.ttflist}
    for path in set(font_manager.findSystemFonts()) - listed:
        with suppress(OSError, RuntimeError):  # bitmap and broken fonts
            font_manager.fontManager.addfont(path)
    installed = set(font_manager.get_font_names())
    return [*rcParams["font.family"], *(name for name in _FALLBACK_FONTS if name in installed)]


def _shrink_labels(axes: "Axes", slanted: bool) -> None:
    """Make the tokens' labels small enough for their rows and columns."""
    axes.figure.canvas.figure.draw_without_rendering()  # settles the layout
    box, points = axes.get_window_extent(), 72 / axes.figure.dpi
    width = box.width * (0.7 if slanted else 1)
    for labels, room in ((axes.get_xticklabels(), width), (axes.get_yticklabels(), box.height)):
        for label in labels:
            label.set_fontsize(min(float(label.get_fontsize()), 0.8 * room * points / len(labels)))
