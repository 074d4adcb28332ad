"""Scoring any number of pairs in bounded memory: tokenize, embed and match, a step at a time."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntFlag
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.engine import Engine
from torchbertscore.matching import Bank, match_pairs, with_f1
from torchbertscore.progress import Advance
from torchbertscore.spans import Span, upload
from torchbertscore.tokens import Tokens
from torchbertscore.weighting import Weighting, normalized_weights

Pair = tuple[str, str]  # a prediction and one reference

_PACKS_PER_STEP = 8  # a step's texts are sorted by length together, and matched together
_SHORT_STEPS = 2
_PAIRS_PER_BLOCK = 512  # tokenized at a time
_CHARACTERS_PER_BLOCK = 2**20
_TOKENS_PER_BLOCK = 16384  # of sentences, roughly


class Flag(IntFlag):
    """What was unusual about a text."""

    EMPTY = 1
    TRUNCATED = 2
    MOSTLY_UNKNOWN = 4
    WEIGHTLESS = 8


def flags_of(tokens: Tokens) -> int:
    return (
        Flag.EMPTY * tokens.empty
        | Flag.TRUNCATED * tokens.truncated
        | Flag.MOSTLY_UNKNOWN * tokens.mostly_unknown
    )


@dataclass(frozen=True)
class PairScores:
    values: NDArray[np.float64]  # [pairs, layers, 3], raw; NaN after an overflow
    flags: NDArray[np.uint8]  # [pairs]


def score_pairs(
    engine: Engine,
    pairs: Sequence[Pair],
    weighting: Weighting,
    cache_share: float,
    advance: Advance,
) -> PairScores:
    """Score distinct pairs. Nothing waits for the device until all of them are under way."""
    with engine.running(), ThreadPoolExecutor(1, "torchbertscore") as pool:
        stream = _Stream(engine, pairs, weighting, cache_share, pool)
        while stream.done < len(pairs):
            advance(engine.patiently(stream.step))
        return stream.finish()


def _blocks(pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
    block: list[Pair] = []
    size = 0
    for pair in pairs:
        if len(block) == _PAIRS_PER_BLOCK or size >= _CHARACTERS_PER_BLOCK:
            yield block
            block, size = [], 0
        block.append(pair)
        size += len(pair[0]) + len(pair[1])
    yield block


class _Stream:
    def __init__(
        self,
        engine: Engine,
        pairs: Sequence[Pair],
        weighting: Weighting,
        cache_share: float,
        pool: ThreadPoolExecutor,
    ) -> None:
        self.done = 0
        self._steps = 0
        self._engine = engine
        self._pairs = pairs
        self._weighting = weighting
        self._cache_share = cache_share
        self._blocks = self._tokenized_ahead(pool)
        self._tokens: list[tuple[Tokens, Tokens]] = []  # of the pairs from `done` on
        self._uses = Counter(chain.from_iterable(pairs))  # still to come
        self._held: dict[str, Span] = {}  # for a later step
        self._flags = np.zeros(len(pairs), dtype=np.uint8)
        self._matched = torch.zeros(
            len(pairs), engine.encoder.layers, 2, device=engine.encoder.device
        )

    @property
    def _budget(self) -> int:
        return _PACKS_PER_STEP * self._engine.batch_tokens // self._engine.encoder.layers

    def _tokenized_ahead(self, pool: ThreadPoolExecutor) -> Iterator[list[tuple[Tokens, Tokens]]]:
        """Blocks of tokenized pairs. A thread keeps about a step ahead of the encoder."""
        recent: dict[str, Tokens] = {}

        def tokenize(block: list[Pair]) -> list[tuple[Tokens, Tokens]]:
            nonlocal recent
            recent = self._engine.tokenize(chain.from_iterable(block), recent)
            return [(recent[pred], recent[ref]) for pred, ref in block]

        coming: deque[Future[list[tuple[Tokens, Tokens]]]] = deque()
        for block in _blocks(self._pairs):
            coming.append(pool.submit(tokenize, block))
            if len(coming) > max(1, self._budget // _TOKENS_PER_BLOCK):
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()

    def _plan(self) -> tuple[int, dict[str, Tokens]]:
        """How many pairs fit in the next step, and their distinct texts that need embeddings."""
        texts: dict[str, Tokens] = {}
        count, size, budget = 0, 0, self._budget
        if self._engine.encoder.device.type != "cpu":  # it idles until the first step is planned
            budget >>= max(0, _SHORT_STEPS - self._steps)
        while self.done + count < len(self._pairs) and (size < budget or count == 0):
            if count == len(self._tokens):
                self._tokens += next(self._blocks)
            tokens = self._tokens[count]
            if not (tokens[0].empty or tokens[1].empty):
                for text, found in zip(self._pairs[self.done + count], tokens, strict=True):
                    if text not in texts:
                        texts[text] = found
                        size += len(found.ids)
            count += 1
        return count, texts

    def step(self) -> int:
        """Score the next pairs. If memory runs out, it can be called again."""
        count, texts = self._plan()
        pairs, tokens = self._pairs[self.done : self.done + count], self._tokens[:count]
        flags = np.array([flags_of(pred) | flags_of(ref) for pred, ref in tokens], dtype=np.uint8)
        rows = np.flatnonzero(flags & Flag.EMPTY == 0)
        uses = Counter(chain.from_iterable(pairs))
        if len(rows):
            spans = dict(zip(texts, self._engine.embed(texts, self._held), strict=True))
            real = [pairs[row] for row in rows.tolist()]
            matched, weightless = self._match(real, texts, spans)
            self._matched[upload(self.done + rows, matched.device)] = matched
            flags[rows[weightless]] |= Flag.WEIGHTLESS.value
            self._keep(real, texts, spans, uses)
        self._uses.subtract(uses)
        self._flags[self.done : self.done + count] = flags
        del self._tokens[:count]
        self.done += count
        self._steps += 1
        return count

    def _match(
        self, pairs: Sequence[Pair], texts: dict[str, Tokens], spans: dict[str, Span]
    ) -> tuple[Tensor, NDArray[np.bool_]]:
        weights, weightless = normalized_weights(list(texts.values()), self._weighting)
        bank = Bank.of(list(spans.values()), weights, self._engine.encoder.device)
        numbers = {text: number for number, text in enumerate(texts)}
        preds, refs = np.array([(numbers[pred], numbers[ref]) for pred, ref in pairs]).T
        matched = match_pairs(bank, preds, refs, self._engine.batch_tokens)
        return matched, weightless[preds] | weightless[refs]

    def _keep(
        self,
        pairs: Sequence[Pair],
        texts: dict[str, Tokens],
        spans: dict[str, Span],
        uses: Counter[str],
    ) -> None:
        """Cache the references, and hold on to what else a later step needs, within a budget."""
        cache = self._engine.cache
        cache.keep_tokens({ref: texts[ref] for _, ref in pairs}, self._cache_share)
        cache.keep_spans({ref: spans[ref] for _, ref in pairs}, self._cache_share)
        held = {text: span for text, span in self._held.items() if self._uses[text] > uses[text]}
        room = self._budget - sum(span.length for span in held.values())
        for text in reversed(spans):  # the latest are the likeliest to come next
            if self._uses[text] > uses[text] and text not in held and text not in cache.spans:
                if room <= 0:
                    break
                held[text] = Span(spans[text].rows.clone(), 0, spans[text].length)
                room -= spans[text].length
        self._held = held

    def finish(self) -> PairScores:
        matched = self._matched.cpu().numpy()
        del self._matched, self._held  # before the device's memory is handed back
        return PairScores(with_f1(matched), self._flags)
