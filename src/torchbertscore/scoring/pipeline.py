"""The way of the data, from examples to each one's scores, on any number of ranks."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbertscore.distributed import Ranks, share
from torchbertscore.inputs import Examples
from torchbertscore.matching.weights import Frequencies, Weighting, count_documents, weighting_for
from torchbertscore.notices import Once, progress_bar
from torchbertscore.scoring.embedder import Embedder, Flag
from torchbertscore.scoring.stream import Pair, score_pairs

_TEXTS_PER_BLOCK = 1024


class LayerScores(NamedTuple):
    values: NDArray[np.float64]  # [examples, layers, 3]
    best_reference: NDArray[np.int64]  # [examples]
    flags: NDArray[np.uint8]  # [examples]
    frequencies: Frequencies | None = None  # if they were counted from the references


@dataclass(frozen=True)
class Pipeline:
    embedder: Embedder
    layers: int
    weighting: Weighting | None  # None: idf, counted from the references
    progress: bool | None
    once: Once = field(default_factory=Once)

    def score_across(self, examples: Examples, ranks: Ranks) -> LayerScores:
        """Every rank passes the same examples, scores its share, and gets all the raw scores."""
        rows = share(examples.references, ranks.rank, ranks.size)
        mine = examples.select(rows)
        weighting, frequencies = self.weighting, None
        if weighting is None:
            frequencies = self.count(list(chain.from_iterable(mine.references)), ranks)
            weighting = weighting_for(self.embedder.tokenizer, frequencies)

        def work() -> tuple[list[int], LayerScores]:
            self.refuse_long_texts(chain.from_iterable(_named(examples, row) for row in rows))
            return rows, self._best_of_references(mine, weighting, ranks.rank == 0)

        shares = ranks.split(work)
        order = np.argsort(list(chain.from_iterable(taken for taken, _ in shares)))
        values, best, flags = (
            np.concatenate([scores[column] for _, scores in shares])[order] for column in range(3)
        )
        self.warn_of(flags)
        return LayerScores(values, best, flags, frequencies)

    def count(self, texts: Sequence[str], ranks: Ranks) -> Frequencies:
        """Document frequencies over all ranks' `texts`, repeats included."""

        def work() -> Frequencies:
            repeats, counts = Counter(texts), Counter[int]()
            distinct = list(repeats)
            for start in range(0, len(distinct), _TEXTS_PER_BLOCK):
                tokens = self.embedder.tokenize(distinct[start : start + _TEXTS_PER_BLOCK], {})
                self.embedder.cache.keep_tokens(tokens)
                counts.update(count_documents((tokens[text], repeats[text]) for text in tokens))
            return Frequencies(len(texts), counts)

        parts, total = ranks.split(work), Counter[int]()
        for part in parts:
            total.update(part.counts)
        return Frequencies(sum(part.documents for part in parts), dict(total))

    def weighting_among(self, references: Sequence[str]) -> Weighting:
        """The fixed weighting, or with `idf=True` that of these references."""
        tokenizer = self.embedder.tokenizer
        return self.weighting or weighting_for(tokenizer, self.count(references, Ranks()))

    def refuse_long_texts(self, texts: Iterable[tuple[str, int, str]]) -> None:
        """Raise before anything is embedded. `texts` are argument, index and text."""
        cached, tokenizer = self.embedder.cache.tokens, self.embedder.tokenizer
        for argument, index, text in texts:
            if text not in cached and (reason := tokenizer.refusal(text)):
                raise ValueError(f"{argument}[{index}] {reason}")

    def warn_of(self, flags: NDArray[np.uint8], unit: str = "examples") -> None:
        messages = {
            Flag.TRUNCATED: f"were cut at {self.embedder.tokenizer.max_length} tokens, and the "
            "rest is not scored; long_text='window' scores all of it",
            Flag.MOSTLY_UNKNOWN: "consist mostly of tokens unknown to the model. These match each "
            "other, so the scores are too high; use a model for the language",
            Flag.WEIGHTLESS: "have only tokens of weight 0, as when each occurs in every "
            "reference, and were weighted evenly",
        }
        for flag, message in messages.items():
            if count := np.count_nonzero(flags & flag):
                self.once.warn(str(flag.name), f"texts in {count} of {len(flags)} {unit} {message}")

    def _best_of_references(
        self, examples: Examples, weighting: Weighting, may_show_progress: bool
    ) -> LayerScores:
        """Score each distinct pair once, then give each example the best of its references."""
        if not examples:  # a rank with no share never loads the encoder
            nothing = np.zeros(0, np.uint8)
            return LayerScores(np.zeros((0, self.layers, 3)), nothing.astype(np.int64), nothing)
        numbers: dict[Pair, int] = {}
        places = [
            numbers.setdefault((prediction, reference), len(numbers))
            for prediction, references in zip(
                examples.predictions, examples.references, strict=True
            )
            for reference in references
        ]
        with progress_bar(len(numbers), may_show_progress and self.progress) as advance:
            by_pair, flags = score_pairs(self.embedder, list(numbers), weighting, advance)
        counts = np.array([len(references) for references in examples.references])
        starts = counts.cumsum() - counts
        values = by_pair[places]
        by_f1 = np.lexsort((-values[:, -1, 2], np.repeat(starts, counts)))
        return LayerScores(
            np.maximum.reduceat(values, starts),
            by_f1[starts] - starts,
            np.bitwise_or.reduceat(flags[places], starts),
        )


def _named(examples: Examples, row: int) -> Iterable[tuple[str, int, str]]:
    yield "preds", row, examples.predictions[row]
    yield from (("target", row, reference) for reference in examples.references[row])
