"""The steps from examples to each one's scores, on any number of ranks.

Every rank holds all the examples. It scores its share of them, and the ranks then exchange their
results. With `idf=True`, they first add up their counts of tokens in the same way.
"""

import hashlib
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbertscore.distributed import Ranks, share
from torchbertscore.inputs import Examples
from torchbertscore.matching.weights import Frequencies, Weighting, count_documents, weighting_for
from torchbertscore.notices import Once, collected_warnings, progress_bar
from torchbertscore.results.scores import Claim
from torchbertscore.scoring.embedder import Embedder, Flag
from torchbertscore.scoring.entailment import check_pairs
from torchbertscore.scoring.nli import NliModel
from torchbertscore.scoring.stream import Pair, score_pairs
from torchbertscore.scoring.support import Support

_TEXTS_PER_BLOCK = 1024


class LayerScores(NamedTuple):
    values: NDArray[np.float64]  # [examples, layers, 3]
    best_reference: NDArray[np.int64]  # [examples]
    flags: NDArray[np.uint8]  # [examples]
    checks: NDArray[np.float64]  # [examples, 2]: entailment and contradiction, or 0 if unchecked
    frequencies: Frequencies | None = None  # if they were counted from the references
    dtype: str = ""  # of the ranks' encoders, joined by + where they differ
    claims: list[list[Claim]] | None = None  # with the setting `support`


class _Part(NamedTuple):
    """What one rank found for its share."""

    rows: list[int]
    scores: LayerScores
    warnings: list[str]


@dataclass(frozen=True)
class Pipeline:
    embedder: Embedder
    layers: int
    weighting: Weighting | None  # None: idf, counted from the references
    progress: bool | None
    checker: NliModel | None = None
    support: Support | None = None
    once: Once = field(default_factory=Once)

    @property
    def embedders(self) -> list[Embedder]:
        models = self.checker, self.support and self.support.nli
        return [self.embedder, *(model.embedder for model in models if model)]

    @property
    def dtype(self) -> str:
        """For the signature: the encoder's, then any NLI model's that is neither it nor float32."""
        own, *others = (embedder.plan.dtype for embedder in self.embedders)
        return ",".join([own, *sorted(set(others) - {own, "float32"})])

    def score_across(self, examples: Examples, ranks: Ranks) -> LayerScores:
        """Every rank passes the same examples, scores its share, and gets all the raw scores."""
        rows = share(examples.references, ranks.rank, ranks.size)
        mine = examples.select(rows)
        weighting, frequencies = self.weighting, None
        if weighting is None:
            frequencies = self.count(list(chain.from_iterable(mine.references)), ranks)
            weighting = weighting_for(self.embedder.tokenizer, frequencies)
        # Cached scores hold only for the same token weights, so this is part of their key. A weak
        # reference or a digest tells weightings apart without keeping their tables in memory.
        weights_key = weakref.ref(weighting) if frequencies is None else _digest(frequencies)

        def work() -> _Part:
            self.refuse_long_texts(chain.from_iterable(_named(examples, row) for row in rows))
            progress = ranks.rank == 0 and self.progress
            sourced = self._with_sources(examples, rows)
            with collected_warnings() as warned:
                scores = self._best_of_references(mine, weighting, weights_key, progress)
                self._check_best_references(mine, scores, progress)
                claims = self.support.claims_of(sourced, progress) if self.support else None
                self.embedder.warn_of_faults()  # even if the cache had every pair
            return _Part(rows, scores._replace(claims=claims, dtype=self.dtype), warned)

        parts = ranks.split(work)
        # Users often see only rank 0's output, so each rank repeats the others' warnings.
        for rank, part in enumerate(parts):
            for message in part.warnings:
                if message not in parts[ranks.rank].warnings:
                    self.once.warn(message, f"on rank {rank}, {message}")
        # From the order of the ranks' shares back to that of the examples.
        order = np.argsort(list(chain.from_iterable(part.rows for part in parts)))
        values, best, flags, checks = (
            np.concatenate([part.scores[column] for part in parts])[order] for column in range(4)
        )
        self.warn_of(flags)
        dtype = "+".join(sorted({part.scores.dtype for part in parts if part.rows or not examples}))
        found = LayerScores(values, best, flags, checks, frequencies, dtype)
        claims = list(chain.from_iterable(part.scores.claims or () for part in parts))
        return found._replace(claims=[claims[k] for k in order]) if self.support else found

    def _with_sources(self, examples: Examples, rows: list[int]) -> list[Pair]:
        """With `support`, these rows' predictions and sources. A source that is too long raises."""
        if self.support is None:
            return []
        sources = examples.required_sources()
        for source, row in {sources[row]: row for row in reversed(rows)}.items():
            self.support.refuse_long(source, row)
        return [(examples.predictions[row], sources[row]) for row in rows]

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
            Flag.PAIR_CUT: "were together too long for the NLI model, which read only the start "
            "of each",
        }
        for flag, message in messages.items():
            if count := np.count_nonzero(flags & flag):
                self.once.warn(str(flag.name), f"texts in {count} of {len(flags)} {unit} {message}")

    def _best_of_references(
        self,
        examples: Examples,
        weighting: Weighting,
        weights_key: Hashable,
        progress: bool | None,
    ) -> LayerScores:
        """Score each distinct pair once, then give each example the best of its references."""
        if not examples:  # a rank with no share never loads the encoder
            nothing = np.zeros(0, np.uint8)
            values, checks = np.zeros((0, self.layers, 3)), np.zeros((0, 2))
            return LayerScores(values, nothing.astype(np.int64), nothing, checks)
        numbers: dict[Pair, int] = {}
        places = [
            numbers.setdefault((prediction, reference), len(numbers))
            for prediction, references in zip(
                examples.predictions, examples.references, strict=True
            )
            for reference in references
        ]
        found = self._recall_or_score(list(numbers), weighting, weights_key, progress)
        by_pair, flags = found["values"], found["flags"]
        counts = np.array([len(references) for references in examples.references])
        starts = counts.cumsum() - counts
        values = by_pair[places]
        # The pairs by example, and within each example with the highest F1 first.
        by_f1 = np.lexsort((-values[:, -1, 2], np.repeat(starts, counts)))
        return LayerScores(
            np.maximum.reduceat(values, starts),
            by_f1[starts] - starts,
            np.bitwise_or.reduceat(flags[places], starts),
            np.zeros((len(examples), 2)),
        )

    def _check_best_references(
        self, examples: Examples, scores: LayerScores, progress: bool | None
    ) -> None:
        """Fill in the NLI model's results. Pairs with an empty text, whose F1 is 0, are skipped."""
        rows = np.flatnonzero(scores.values[:, -1, 2])
        if self.checker is None or not len(rows):
            return
        pairs = [
            (examples.predictions[row], examples.references[row][scores.best_reference[row]])
            for row in rows
        ]
        scores.checks[rows], flags = check_pairs(self.checker, pairs, progress)
        scores.flags[rows] |= flags

    def _recall_or_score(
        self,
        pairs: list[Pair],
        weighting: Weighting,
        weights_key: Hashable,
        progress: bool | None,
    ) -> NDArray[np.void]:
        """Each pair's `values` and `flags`: from the cache, if it has them for these weights."""
        cache = self.embedder.cache
        keys = [(weights_key, *pair) for pair in pairs]
        stored = cache.find_scores(keys)
        is_new = np.array([record is None for record in stored])
        # The cache holds each pair's result as the bytes of one such record.
        found = np.empty(
            len(pairs), [("values", np.float64, (self.layers, 3)), ("flags", np.uint8)]
        )
        found[~is_new] = np.frombuffer(b"".join(filter(None, stored)), found.dtype)
        if new := list(compress(pairs, is_new.tolist())):
            with progress_bar(len(new), progress) as advance:
                values, flags = score_pairs(self.embedder, new, weighting, advance)
            found["values"][is_new], found["flags"][is_new] = values, flags
        if cache.budget:
            records = found.view(f"V{found.itemsize}").tolist()
            # The oldest are evicted first. A pair seen twice will likely return, so it goes last.
            order = np.argsort(~is_new, kind="stable").tolist()
            cache.keep_scores({keys[row]: records[row] for row in order})
        return found


def _digest(frequencies: Frequencies) -> bytes:
    table = np.array([(-1, frequencies.documents), *sorted(frequencies.counts.items())], np.int64)
    return hashlib.sha256(table.tobytes()).digest()


def _named(examples: Examples, row: int) -> Iterable[tuple[str, int, str]]:
    yield "preds", row, examples.predictions[row]
    yield from (("target", row, reference) for reference in examples.references[row])
