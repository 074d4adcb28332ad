"""The examples that the report lists, as the plain values that its scripts read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchbertscore.analysis.comparison import NOISE
from torchbertscore.analysis.ranking import Ranking
from torchbertscore.analysis.report.selection import select
from torchbertscore.measures import EXTRA_MEASURES
from torchbertscore.results.alignment import shaded_sides
from torchbertscore.results.scores import Scores, extra_measures_of, values_of
from torchbertscore.results.signs import SIGNS
from torchbertscore.scorer import Scorer
from torchbertscore.settings import Measure

# The masks of `Scores` that call a score into doubt, and what the page calls them.
_FLAGS = {"is_empty": "empty", "is_truncated": "truncated", "is_unknown": "mostly unknown tokens"}
_WEAK = 0.5  # a sentence with a lower value is unsupported

Mask = NDArray[np.bool_]
Sentence = tuple[float, str, list[str]]  # its value, its text and its evidence


def flags_of(scores: Scores) -> dict[str, Mask]:
    """For each reason to doubt a score, by its label, the examples that it concerns."""
    extras = {mask: label for m in EXTRA_MEASURES.values() for mask, label in m.flags.items()}
    flags = {label: _mask(scores, name) for name, label in (_FLAGS | extras).items()}
    weak = [any(value < _WEAK for value, _, _ in own) for own in _sentences(scores)[1]]
    return flags | {"unsupported sentence": np.array(weak or [False] * len(scores))}


def _mask(scores: Scores, name: str) -> Mask:
    mask = getattr(scores, name, None)
    return np.zeros(len(scores), bool) if mask is None else np.asarray(mask.numpy())


def _sentences(scores: Scores) -> tuple[str | None, list[list[Sentence]]]:
    """The title of the measure that scores sentences, if any, and each prediction's."""
    found = ((measure.title, measure.sentences(scores)) for measure in extra_measures_of(scores))
    return next(((title, sentences) for title, sentences in found if sentences), (None, []))


def listed_examples(
    systems: Sequence[Scores], ranking: Ranking, charted: Sequence[Measure], scorer: Scorer | None
) -> dict[str, Any]:
    """The systems hold the same examples in one order. A text is given by its place in `texts`."""
    measures = list(ranking.systems[0].means)
    values = {m: np.stack([values_of(scores, m) for scores in systems]) for m in measures}
    flags = [flags_of(s) | {v.label: _mask(s, k) for k, v in SIGNS.items()} for s in systems]
    masks = {flag: np.stack([own[flag] for own in flags]) for flag in flags[0]}
    compared = [values[measure] for measure in charted]
    rows, coloured = select(compared, masks.values(), ranking.is_curve)
    listed = [scores.select(rows) for scores in systems]
    places: dict[str, int] = {}

    def place(text: str) -> int:
        return places.setdefault(text, len(places))

    def system(k: int, scores: Scores) -> dict[str, Any]:
        best = zip(scores.references, scores.best_reference.tolist(), strict=True)
        chosen = np.flatnonzero(coloured[k]).tolist()
        alignments = scorer.explain(scores.select(chosen)) if scorer and chosen else []
        return {
            "predictions": list(map(place, scores.predictions)),
            "best": [place(texts[number]) for texts, number in best],
            "values": [values[name][k, rows].round(7).tolist() for name in measures],
            "flags": {flag: np.flatnonzero(mask[k, rows]).tolist() for flag, mask in masks.items()},
            "shades": dict(zip(chosen, map(shaded_sides, alignments), strict=False)),
            "sentences": [
                [(round(value, 7), *map(place, [text, *evidence])) for value, text, evidence in own]
                for own in _sentences(scores)[1]
            ],
            # These two count over all the examples: by flag, and by measure and other system.
            "flagged": {flag: int(mask[k].sum()) for flag, mask in masks.items()},
            "worse": [(v[k] - v < -NOISE).sum(1).tolist() for v in compared],
        }

    # Some of the systems may have been saved without these.
    sources, groups = (
        next(filter(None, (getattr(scores, name) for scores in listed)), [None] * len(rows))
        for name in ("sources", "groups")
    )
    found = {
        "systems": [system(k, scores) for k, scores in enumerate(listed)],
        "ids": list(map(str, listed[0].ids or rows + 1)),
        "groups": [None if label is None else str(label) for label in groups],
        "sources": [None if text is None else place(text) for text in sources],
        "references": [list(map(place, texts)) for texts in listed[0].references],
        "total": len(systems[0]),
        "noise": NOISE,
        "weak": _WEAK,
        "sentenceTitle": _sentences(listed[0])[0],
        "coloured": int(coloured.sum()) if scorer else 0,
    }
    lengths = {text: n for scores in systems for text, n in (scores.scored_lengths or {}).items()}
    tails = {places[text]: text[length:] for text, length in lengths.items() if text in places}
    return found | {"texts": list(places), "tails": tails}
