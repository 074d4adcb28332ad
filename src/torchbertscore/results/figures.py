"""Figures, and the heat map of a pair. matplotlib is imported only when one is drawn."""

from collections.abc import Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from torchbertscore.io.files import PathLike, write_whole
from torchbertscore.notices import warn

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_NUMBERED = 24  # tokens a side
_MOST_LABELLED = 100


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
        style = {"parse_math": False, "usetex": False, "family": _fonts("".join([*rows, *columns]))}
        axes.set_yticks(range(len(rows)), rows, **style)
        is_wordy = max(map(len, columns)) > 2
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(range(len(columns)), columns, **style, **(slant if is_wordy else {}))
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


def _fonts(text: str) -> list[str]:
    """The default font, then installed ones for the characters that it lacks."""
    from matplotlib import font_manager, rcParams

    def lacking(path: Any, characters: Set[str]) -> set[str]:
        font = font_manager.get_font(path)
        return {c for c in characters if not font.get_char_index(ord(c))}

    families = list(rcParams["font.family"])
    missing = lacking(font_manager.findfont(font_manager.FontProperties()), set(text))
    if missing:
        # Listed afresh, since matplotlib's own list misses fonts installed after its first run.
        paths = font_manager.findSystemFonts()
        for path in sorted(paths, key=lambda p: ("Regular" not in p, "Sans" not in p, p)):
            try:
                if (rest := lacking(path, missing)) != missing:
                    font_manager.fontManager.addfont(path)
                    families.append(font_manager.get_font(path).family_name)
                    missing = rest
            except (OSError, RuntimeError):  # bitmap and broken fonts
                continue
            if not missing:
                break
    if missing:
        warn(f"no installed font has {''.join(sorted(missing))[:10]!r}; install the Noto fonts")
    return families
