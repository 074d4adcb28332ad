"""The examples that the report lists, as the plain values that `examples.js` reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchbertscore.results.alignment import shaded_sides
from torchbertscore.results.scores import Scores, values_of
from torchbertscore.scorer import Scorer

# Both count each example once for each system.
MAX_LISTED = 50_000
MAX_COLOURED = 1_000  # each is embedded a second time

# The masks of `Scores` that call a score into doubt, and what the page calls them.
FLAGS = {
    "is_empty": "empty",
    "is_truncated": "truncated",
    "is_unknown": "mostly unknown tokens",
    "is_contradicted": "contradicted",
    "is_pair_cut": "cut for the NLI model",
}


def flags_of(scores: Scores) -> dict[str, NDArray[np.bool_]]:
    return {name: mask.numpy() for name in FLAGS if (mask := getattr(scores, name)) is not None}


def examples_of(
    systems: Sequence[Scores], measures: Sequence[str], measure: str, scorer: Scorer | None
) -> dict[str, Any]:
    """The systems hold the same examples in one order. A text is given by its place in `texts`."""
    order = _by_interest(np.stack([values_of(scores, measure) for scores in systems]))
    rows = np.sort(order[: max(1, MAX_LISTED // len(systems))])
    coloured = order[: MAX_COLOURED // len(systems) if scorer else 0]
    places: dict[str, int] = {}

    def place(text: str) -> int:
        return places.setdefault(text, len(places))

    def system(whole: Scores) -> dict[str, Any]:
        scores = whole.select(rows)
        best = zip(scores.references, scores.best_reference.tolist(), strict=True)
        masks = {FLAGS[name]: mask for name, mask in flags_of(scores).items()}
        masks["repeats itself"] = scores.is_repeating.numpy()
        alignments = scorer.explain(whole.select(coloured)) if scorer and len(coloured) else []
        positions = np.searchsorted(rows, coloured).tolist()
        return {
            "predictions": list(map(place, scores.predictions)),
            "best": [place(texts[k]) for texts, k in best],
            "values": [values_of(scores, name).round(6).tolist() for name in measures],
            "flags": {name: np.flatnonzero(mask).tolist() for name, mask in masks.items()},
            "shades": dict(zip(positions, map(shaded_sides, alignments), strict=True)),
        }

    first = systems[0].select(rows)
    # Some of the systems may have been saved without these.
    sources, groups = (
        next(
            (getattr(s.select(rows), name) for s in systems if getattr(s, name)), [None] * len(rows)
        )
        for name in ("sources", "groups")
    )
    found = {
        "systems": list(map(system, systems)),
        "ids": list(map(str, first.ids or rows + 1)),
        "groups": [None if label is None else str(label) for label in groups],
        "sources": [None if text is None else place(text) for text in sources],
        "references": [list(map(place, texts)) for texts in first.references],
        "total": len(order),
        "coloured": len(coloured),
    }
    lengths = {text: n for scores in systems for text, n in (scores.scored_lengths or {}).items()}
    tails = {places[text]: text[length:] for text, length in lengths.items() if text in places}
    return found | {"texts": list(places), "tails": tails}


def _by_interest(values: NDArray[np.float64]) -> NDArray[np.intp]:
    """The lowest examples, in turns with those on which the systems differ most."""
    keys = [values.min(0), *([-np.ptp(values, axis=0)] if len(values) > 1 else [])]
    ranks = [key.argsort(kind="stable").argsort() for key in keys]
    order: NDArray[np.intp] = np.min(ranks, axis=0).argsort(kind="stable")
    return order
