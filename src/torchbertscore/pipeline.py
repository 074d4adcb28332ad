"""The way of the data, from examples to raw scores, on any number of ranks."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbertscore.distributed import Ranks, share
from torchbertscore.engine import Engine
from torchbertscore.inputs import Examples
from torchbertscore.notices import Once
from torchbertscore.progress import progress_bar
from torchbertscore.stream import Flag, Pair, PairScores, score_pairs
from torchbertscore.weighting import Frequencies, Weighting, count_documents, weighting_for

_TEXTS_PER_BLOCK = 1024


class RawScores(NamedTuple):
    values: NDArray[np.float64]  # [examples, layers, 3]
    best_reference: NDArray[np.int64]  # [examples]
    flags: NDArray[np.uint8]  # [examples]
    frequencies: Frequencies | None = None  # if they were counted from the references


@dataclass(frozen=True)
class Pipeline:
    engine: Engine
    exact_engine: Callable[[], Engine]  # in float32, for what overflowed
    layers: int
    weighting: Weighting | None  # None: idf, counted from the references
    progress: bool | None

    def run(self, examples: Examples, ranks: Ranks, cache_share: float = 1.0) -> RawScores:
        """Every rank passes the same examples, scores its share, and gets all the scores."""
        rows = share(examples.references, ranks.rank, ranks.size)
        mine = examples.select(rows)
        weighting, frequencies = self.weighting, None
        if weighting is None:
            frequencies = self.count(list(chain.from_iterable(mine.references)), ranks, cache_share)
            weighting = weighting_for(self.engine.tokenizer, frequencies)
        progress = self.progress if ranks.rank == 0 else False

        def work() -> tuple[list[int], RawScores]:
            named = chain.from_iterable(_named(examples, row) for row in rows)
            refuse_long_texts(self.engine, named)
            return rows, self._score(mine, weighting, cache_share, progress)

        shares = ranks.split(work)
        order = np.argsort(list(chain.from_iterable(taken for taken, _ in shares)))
        values, best, flags = (
            np.concatenate([scores[field] for _, scores in shares])[order] for field in range(3)
        )
        return RawScores(values, best, flags, frequencies)

    def count(self, texts: Sequence[str], ranks: Ranks, cache_share: float = 1.0) -> Frequencies:
        """Document frequencies over all ranks' `texts`, repeats included."""

        def work() -> Frequencies:
            repeats, counts = Counter(texts), Counter[int]()
            distinct = list(repeats)
            for start in range(0, len(distinct), _TEXTS_PER_BLOCK):
                tokens = self.engine.tokenize(distinct[start : start + _TEXTS_PER_BLOCK], {})
                self.engine.cache.keep_tokens(tokens, cache_share)
                counts.update(count_documents((tokens[text], repeats[text]) for text in tokens))
            return Frequencies(len(texts), counts)

        parts, total = ranks.split(work), Counter[int]()
        for part in parts:
            total.update(part.counts)
        return Frequencies(sum(part.documents for part in parts), dict(total))

    def _score(
        self, examples: Examples, weighting: Weighting, cache_share: float, progress: bool | None
    ) -> RawScores:
        """Score each distinct pair once, then give each example the best of its references."""
        if not examples:  # a rank with no share never loads the encoder
            return RawScores(np.zeros((0, self.layers, 3)), np.zeros(0, int), np.zeros(0, np.uint8))
        numbers: dict[Pair, int] = {}
        places = [
            numbers.setdefault((prediction, reference), len(numbers))
            for prediction, references in zip(
                examples.predictions, examples.references, strict=True
            )
            for reference in references
        ]
        scores = self._score_pairs(list(numbers), weighting, cache_share, progress)
        counts = np.array([len(references) for references in examples.references])
        starts = counts.cumsum() - counts
        values = scores.values[places]
        by_f1 = np.lexsort((-values[:, -1, 2], np.repeat(starts, counts)))
        return RawScores(
            np.maximum.reduceat(values, starts),
            by_f1[starts] - starts,
            np.bitwise_or.reduceat(scores.flags[places], starts),
        )

    def _score_pairs(
        self, pairs: list[Pair], weighting: Weighting, cache_share: float, progress: bool | None
    ) -> PairScores:
        with progress_bar(len(pairs), progress) as advance:
            scores = score_pairs(self.engine, pairs, weighting, cache_share, advance)
        overflowed = np.flatnonzero(np.isnan(scores.values).any((1, 2)))
        if len(overflowed):
            again = [pairs[row] for row in overflowed]
            redone = score_pairs(self.exact_engine(), again, weighting, 0.0, lambda done: None)
            scores.values[overflowed] = finite(redone.values)
        return scores


def finite(values: NDArray[np.float64]) -> NDArray[np.float64]:
    if np.isnan(values).any():
        raise ValueError("the encoder gives NaN even in float32, so its weights must be damaged")
    return values


def _named(examples: Examples, row: int) -> Iterable[tuple[str, int, str]]:
    yield "preds", row, examples.predictions[row]
    yield from (("target", row, reference) for reference in examples.references[row])


def refuse_long_texts(engine: Engine, texts: Iterable[tuple[str, int, str]]) -> None:
    """Raise before anything is embedded. `texts` are argument, index and text."""
    for argument, index, text in texts:
        if text not in engine.cache.tokens and (reason := engine.tokenizer.refusal(text)):
            raise ValueError(f"{argument}[{index}] {reason}")


def warn_of(flags: NDArray[np.uint8], max_length: int, once: Once, unit: str = "examples") -> None:
    messages = {
        Flag.TRUNCATED: f"were cut at {max_length} tokens, and the rest is not scored; "
        "long_text='window' scores all of it",
        Flag.MOSTLY_UNKNOWN: "consist mostly of tokens unknown to the model. These match each "
        "other, so the scores are too high; use a model for the language",
        Flag.WEIGHTLESS: "have only tokens of weight 0, as when each occurs in every reference, "
        "and were weighted evenly",
    }
    for flag, message in messages.items():
        if count := np.count_nonzero(flags & flag):
            once.warn(str(flag.name), f"texts in {count} of {len(flags)} {unit} {message}")
