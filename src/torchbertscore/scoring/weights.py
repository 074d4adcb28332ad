"""How much each token counts."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbertscore.text.tokenizer import Ids, Tokenizes, Tokens

Weighting = Callable[[Ids], NDArray[np.float64]]


class Frequencies(NamedTuple):
    documents: int
    counts: Mapping[int, int]  # for each token, the documents that contain it

    @classmethod
    def total(cls, parts: Sequence["Frequencies"]) -> "Frequencies":
        counts = sum((Counter(part.counts) for part in parts), Counter[int]())
        return cls(sum(part.documents for part in parts), dict(counts))

    def digest(self) -> bytes:
        table = np.array([(-1, self.documents), *sorted(self.counts.items())], np.int64)
        return hashlib.sha256(table.tobytes()).digest()


def lookup(weights: Mapping[int, float], default: float) -> Weighting:
    known = sorted(weights)
    keys = np.array([*known, np.iinfo(np.int64).max], dtype=np.int64)
    values = np.array([*(weights[key] for key in known), default], dtype=np.float64)

    def weigh(ids: Ids) -> NDArray[np.float64]:
        places = np.searchsorted(keys, ids)
        return np.where(keys[places] == ids, values[places], default)

    return weigh


def weighting_for(tokenizer: Tokenizes, frequencies: Frequencies | None) -> Weighting:
    """1 for each token, or `log((N + 1) / (df + 1))`; and 0 for CLS and SEP."""
    if frequencies is None:
        return lambda ids: np.where(tokenizer.is_marker(ids), 0.0, 1.0)
    total = frequencies.documents + 1
    idf = {token: math.log(total / (count + 1)) for token, count in frequencies.counts.items()}
    rarity = lookup(idf, default=math.log(total))
    return lambda ids: np.where(tokenizer.is_marker(ids), 0.0, rarity(ids))


def normalized_weights(
    texts: Sequence[Tokens], weighting: Weighting
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """The texts' weights end to end, each text's summing to 1; and which texts had no weight.

    Such a text is weighted evenly over its content, where bert-score divides by 0.
    """
    lengths = np.array([len(text.ids) for text in texts])
    starts = np.cumsum(lengths) - lengths
    weights = weighting(np.concatenate([text.ids for text in texts]))
    weightless = np.add.reduceat(weights, starts) == 0
    for index in np.flatnonzero(weightless).tolist():
        weights[starts[index] + texts[index].start : starts[index] + texts[index].stop] = 1
    weights /= np.repeat(np.add.reduceat(weights, starts), lengths)
    return weights.astype(np.float32), weightless
