"""Which token matched which: the explanation of one score."""

import html
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbertscore.io.formats import Record, public
from torchbertscore.results.figures import draw_heatmap

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PLOTTED_TOKENS = 1024

_COLOURS = ("234,88,12", "37,99,235")  # orange and blue, which colour-blind readers can tell apart

Shade = tuple[str, float, str]  # a token, the opacity of its colour, and its match in words


@public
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


@public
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
        return draw_heatmap(
            self.similarities[np.ix_(list(rows), list(columns))],
            [token.token for token in rows.values()],
            [token.token for token in columns.values()],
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
        return (
            '<div style="font-family:system-ui,sans-serif;line-height:1.7">'
            f"<div><b>{self._headline()}</b></div>{warnings}"
            f"<div {note}>Prediction (orange: not in the reference)</div><div>{prediction}</div>"
            f"<div {note}>Reference (blue: missed by the prediction)</div><div>{reference}</div>"
            "</div>"
        )

    def _repr_html_(self) -> str:
        return self.to_html()

    def _headline(self) -> str:
        return f"F1 {self.f1:.3f} · precision {self.precision:.3f} · recall {self.recall:.3f}"


def _content(side: list[TokenMatch]) -> dict[int, TokenMatch]:
    return {place: token for place, token in enumerate(side) if not token.special}


def scored_length(text: str, tokens: Iterable[str]) -> int:
    """How many characters of `text` its first tokens stand for.

    Tokenizers change spaces and accents, so only the other characters are counted off.
    """

    def counts(character: str) -> bool:
        return unicodedata.category(character)[0] not in "CMZ"

    places = (place for place, character in enumerate(text) if counts(character))
    return next(islice(places, sum(map(counts, "".join(tokens))), None), len(text))


def shaded_sides(alignment: Alignment) -> tuple[list[Shade], list[Shade]]:
    """The prediction's and the reference's tokens, each the darker the worse its match is."""

    def shade(token: TokenMatch, other: list[TokenMatch]) -> Shade:
        strength = min(1.0, max(0.0, (1 - token.similarity) / (1 - alignment.floor)))
        match = other[token.match].token.strip() if token.match >= 0 else "nothing"
        return token.token, round(0.7 * strength**1.5, 2), f"{token.similarity:.3f} with {match}"

    return (
        [shade(token, alignment.reference) for token in _content(alignment.prediction).values()],
        [shade(token, alignment.prediction) for token in _content(alignment.reference).values()],
    )


def _coloured(side: list[Shade], colour: str, unscored: str) -> str:
    parts: list[str] = []
    for token, opacity, title in side:
        word = token.lstrip()
        if token != word and parts:
            parts.append(" ")
        if word:
            parts.append(
                f'<span style="background:rgba({colour},{opacity})" '
                f'title="{html.escape(title)}">{html.escape(word)}</span>'
            )
    if unscored:
        parts.append(f' <span style="opacity:.6"><i>Not scored:</i> {html.escape(unscored)}</span>')
    return f'<span dir="auto">{"".join(parts)}</span>' if parts else "<i>(empty)</i>"
