"""Which token matched which: the explanation of one score."""

import html
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbertscore.io.formats import Record
from torchbertscore.results.figures import draw_heatmap

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PLOTTED_TOKENS = 1024

_COLOURS = ("234,88,12", "37,99,235")  # orange and blue, which colour-blind readers can tell apart

_UNDERLINE = "text-decoration:underline dotted 2px"
_LEGEND = (
    f'<span style="{_UNDERLINE}">Dotted</span> tokens are unknown to the model, and match each '
    "other whatever they say."
)

# A token, the opacity of its colour, its match in words, and whether it is unknown.
Shade = tuple[str, float, str, bool]


class TokenMatch(NamedTuple):
    """A token and its best match on the other side.

    Attributes:
        token: The text that the token stands for, with the space before it.
        match: The position of its best match among the other side's tokens.
        similarity: Their cosine, rescaled if the score is.
        weight: Its share of the score. A side's weights add up to 1.
        special: Whether the tokenizer added it, as it does CLS and SEP.
    """

    token: str
    match: int
    similarity: float
    weight: float
    special: bool


@dataclass(frozen=True, eq=False)
class Alignment(Record):
    """The result of `Scorer.align`. In a notebook it shows as coloured text.

    `precision` is the sum of `weight * similarity` over `prediction`, and `recall` is the same
    over `reference`. If either side is empty, every `match` is -1.

    Attributes:
        prediction: A `TokenMatch` for each token of the prediction.
        reference: The same for the reference.
        precision: The pair's score, as `Scorer.score` gives it. So are `recall` and `f1`.
        similarities: `[prediction tokens, reference tokens]`, rescaled as F1 is. `None` if a side
            is empty or has over 1,024 tokens.
        floor: About the similarity of unrelated tokens, at which the colour is strongest.
        unscored: The ends of the prediction and of the reference that were cut off.
        unknown: For the prediction and for the reference, the positions of the tokens that the
            model does not know. To the model these are all one token, so they match each other.
        warnings: What `align` warned of, also where an earlier call had already shown it.
    """

    prediction: list[TokenMatch] = field(repr=False)
    reference: list[TokenMatch] = field(repr=False)
    precision: float
    recall: float
    f1: float
    similarities: NDArray[np.float64] | None = field(repr=False)
    floor: float = field(default=0.0, repr=False, kw_only=True)
    unscored: tuple[str, str] = field(default=("", ""), repr=False, kw_only=True)
    unknown: tuple[tuple[int, ...], ...] = field(default=((), ()), repr=False, kw_only=True)
    warnings: tuple[str, ...] = field(default=(), repr=False, kw_only=True)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the similarities as a heat map, with each token's best match marked."""
        if self.similarities is None:
            raise ValueError(
                f"a heat map needs 1 to {MAX_PLOTTED_TOKENS:,} tokens on each side, and these "
                f"texts have {len(_content(self.prediction))} and {len(_content(self.reference))}"
            )
        rows, columns = _content(self.prediction), _content(self.reference)
        best = [(row, token.match) for row, token in rows.items()]
        best += [(token.match, column) for column, token in columns.items()]
        top, left = min(rows), min(columns)
        row_labels, column_labels = (
            ["(unknown)" if is_unknown else token for token, _, _, is_unknown in side]
            for side in shaded_sides(self)
        )
        return draw_heatmap(
            self.similarities[np.ix_(list(rows), list(columns))],
            row_labels,
            column_labels,
            {(r - top, c - left) for r, c in best if r in rows and c in columns},
            self._headline(),
            ax,
        )

    def to_html(self) -> str:
        """Both texts, coloured by what the prediction made up and what it missed."""
        prediction, reference = map(_coloured, shaded_sides(self), _COLOURS, self.unscored)
        warnings = "".join(
            f'<div role="alert" style="border-left:4px solid #d97706;padding-left:.6em">'
            f"Warning: {html.escape(message)}</div>"
            for message in self.warnings
        )
        note = 'style="opacity:.7;font-size:.85em"'
        legend = f"<div {note}>{_LEGEND}</div>" if any(self.unknown) else ""
        return (
            '<div style="font-family:system-ui,sans-serif;line-height:1.7;overflow-wrap:anywhere">'
            f"<div><b>{self._headline()}</b></div>{warnings}"
            f"<div {note}>Prediction (orange: not in the reference)</div><div>{prediction}</div>"
            f"<div {note}>Reference (blue: missed by the prediction)</div><div>{reference}</div>"
            f"{legend}</div>"
        )

    def _repr_html_(self) -> str:
        return self.to_html()

    def _headline(self) -> str:
        return f"F1 {self.f1:.3f} · precision {self.precision:.3f} · recall {self.recall:.3f}"


def _content(side: list[TokenMatch]) -> dict[int, TokenMatch]:
    return {place: token for place, token in enumerate(side) if not token.special}


def shaded_sides(alignment: Alignment) -> list[list[Shade]]:
    """The prediction's and the reference's tokens, each the darker the worse its match is."""

    def shade(token: TokenMatch, other: list[TokenMatch], is_unknown: bool) -> Shade:
        strength = min(1.0, max(0.0, (1 - token.similarity) / (1 - alignment.floor)))
        match = other[token.match].token.strip() if token.match >= 0 else "nothing"
        title = f"{token.similarity:.3f} with {match}"
        if is_unknown:
            title += ", but unknown to the model"
        return token.token, round(0.7 * strength**1.5, 2), title, is_unknown

    sides, unknown = (alignment.prediction, alignment.reference), map(set, alignment.unknown)
    return [
        [shade(token, other, place in places) for place, token in _content(side).items()]
        for side, other, places in zip(sides, sides[::-1], unknown, strict=True)
    ]


def _coloured(side: list[Shade], colour: str, unscored: str) -> str:
    parts: list[str] = []
    for token, opacity, title, is_unknown in side:
        word = token.lstrip()
        if parts:
            parts.append(token.removesuffix(word))
        if word:
            style = f"background:rgba({colour},{opacity});{_UNDERLINE if is_unknown else ''}"
            parts.append(
                f'<span style="{style}" title="{html.escape(title)}">{html.escape(word)}</span>'
            )
    if unscored:
        parts.append(f' <span style="opacity:.6"><i>Not scored:</i> {html.escape(unscored)}</span>')
    text = "".join(parts) or "<i>(empty)</i>"
    return f'<span dir="auto" style="white-space:pre-wrap">{text}</span>'
