"""Matching pairs token by token, and keeping the matches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from torchbertscore.alignment import MAX_PLOTTED_TOKENS, Alignment, TokenMatch
from torchbertscore.baselines import rescale
from torchbertscore.engine import Engine
from torchbertscore.matching import best_matches, with_f1
from torchbertscore.pipeline import Pipeline, finite
from torchbertscore.spans import Span
from torchbertscore.stream import Pair
from torchbertscore.tokens import Tokenizer, Tokens
from torchbertscore.weighting import Weighting, normalized_weights

_CHARACTERS_PER_BLOCK = 2**15  # embedded together


@dataclass(frozen=True)
class Aligner:
    pipeline: Pipeline
    tokenizer: Tokenizer
    weighting: Weighting
    baseline: NDArray[np.float64] | None  # [3]
    floor: float

    def align(self, pairs: Sequence[Pair]) -> list[Alignment]:
        found = self._with(self.pipeline.engine, pairs)
        if overflowed := [row for row, alignment in enumerate(found) if np.isnan(alignment.f1)]:
            again = self._with(self.pipeline.exact_engine(), [pairs[row] for row in overflowed])
            finite(np.array([alignment.f1 for alignment in again]))
            for row, alignment in zip(overflowed, again, strict=True):
                found[row] = alignment
        return found

    def _with(self, engine: Engine, pairs: Sequence[Pair]) -> list[Alignment]:
        with engine.running():
            blocks = [engine.patiently(partial(self._block, engine, b)) for b in _blocks(pairs)]
        return list(chain.from_iterable(blocks))

    def _block(self, engine: Engine, pairs: Sequence[Pair]) -> list[Alignment]:
        tokens = engine.tokenize(chain.from_iterable(pairs), {})
        texts = {text: found for text, found in tokens.items() if not found.empty}
        spans = dict(zip(texts, engine.embed(texts, {}), strict=True))
        return [self._pair(engine, pair, tokens, spans) for pair in pairs]

    def _pair(
        self, engine: Engine, pair: Pair, tokens: dict[str, Tokens], spans: dict[str, Span]
    ) -> Alignment:
        found = [(np.zeros(n), np.full(n, -1)) for n in (len(tokens[text].ids) for text in pair)]
        matrix = None
        if all(text in spans for text in pair):
            pred, ref = (spans[text].rows[:, -1].to(engine.encoder.device) for text in pair)
            matches = (
                best_matches(*both, engine.batch_tokens) for both in ((pred, ref), (ref, pred))
            )
            found = [(best.cpu().numpy().clip(-1, 1), at.cpu().numpy()) for best, at in matches]
            if max(len(pred), len(ref)) <= MAX_PLOTTED_TOKENS:
                matrix = self._rescale((pred @ ref.T).cpu().numpy().clip(-1, 1), 2)
        sides, raw = [], []
        for measure, (text, (similarity, match)) in enumerate(zip(pair, found, strict=True)):
            own = tokens[text]
            weights = np.zeros(len(own.ids), dtype=np.float32)
            if not own.empty:
                weights = normalized_weights([own], self.weighting)[0]
            raw.append(weights.astype(np.float64) @ similarity)
            columns = (
                self.tokenizer.spell(text, own),
                match.tolist(),
                self._rescale(similarity, measure).tolist(),
                weights.tolist(),
                [not own.start <= place < own.stop for place in range(len(own.ids))],
            )
            sides.append([TokenMatch(*fields) for fields in zip(*columns, strict=True)])
        precision, recall, f1 = rescale(with_f1(np.array([raw]))[0], self.baseline).tolist()
        return Alignment(sides[0], sides[1], precision, recall, f1, matrix, _floor=self.floor)

    def _rescale(self, values: NDArray[np.floating], measure: int) -> NDArray[np.float64]:
        baseline = None if self.baseline is None else self.baseline[measure]
        return rescale(values.astype(np.float64), baseline)


def _blocks(pairs: Sequence[Pair]) -> Iterator[Sequence[Pair]]:
    start = size = 0
    for stop, (pred, ref) in enumerate(pairs, 1):
        size += len(pred) + len(ref)
        if size >= _CHARACTERS_PER_BLOCK or stop == len(pairs):
            yield pairs[start:stop]
            start, size = stop, 0
