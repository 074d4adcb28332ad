"""Scoring any number of pairs in bounded memory: tokenize, embed and match, a step at a time."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from torchbertscore.encoder.device import upload
from torchbertscore.encoder.spans import Span
from torchbertscore.matching.greedy import match_pairs, with_f1
from torchbertscore.matching.weights import Weighting
from torchbertscore.notices import Advance
from torchbertscore.scoring.embedder import Embedder, Flag, Rows
from torchbertscore.text.tokenizer import Tokens

Pair = tuple[str, str]  # a prediction and one reference

_PACKS_PER_STEP = 8  # a step's texts are sorted by length together, and matched together
_SHORT_STEPS = 2  # the first steps on an accelerator have a quarter and a half of the size
_PAIRS_PER_BLOCK = 512  # tokenized at a time
_CHARACTERS_PER_BLOCK = 2**20


def score_pairs(
    embedder: Embedder, pairs: Sequence[Pair], weighting: Weighting, advance: Advance
) -> tuple[NDArray[np.float64], NDArray[np.uint8]]:
    """The raw scores `[pairs, layers, 3]` and the flags of distinct pairs.

    Nothing waits for the device until all of them are under way.
    """
    flags = np.zeros(len(pairs), np.uint8)

    def match(runner: Embedder, rows: Rows) -> NDArray[np.float64]:
        stream = _Stream(runner, [pairs[row] for row in rows.tolist()], weighting)
        while stream.done < len(rows):
            count = runner.retry_on_oom(stream.step)
            advance(count if len(rows) == len(pairs) else 0)  # not for an overflow's retry
        flags[rows] = stream.flags
        return with_f1(stream.matched.cpu().numpy())

    return embedder.retry_on_overflow(len(pairs), match), flags


def blocks_of(pairs: Sequence[Pair], characters: int) -> Iterator[list[Pair]]:
    """Runs of pairs that end once they reach a number of characters, or of pairs."""
    block: list[Pair] = []
    size = 0
    for pair in pairs:
        if len(block) == _PAIRS_PER_BLOCK or size >= characters:
            yield block
            block, size = [], 0
        block.append(pair)
        size += len(pair[0]) + len(pair[1])
    yield block


class _Stream:
    def __init__(self, embedder: Embedder, pairs: Sequence[Pair], weighting: Weighting) -> None:
        encoder = embedder.encoder
        self.done = 0
        self.flags = np.zeros(len(pairs), dtype=np.uint8)
        self.matched = torch.zeros(
            len(pairs), encoder.layers, 2, dtype=torch.float32, device=encoder.device
        )
        self._steps = 0
        self._embedder = embedder
        self._pairs = pairs
        self._weighting = weighting
        self._blocks = _tokenized(embedder, pairs)
        self._tokens: list[tuple[Tokens, Tokens]] = []  # of the pairs from `done` on
        self._last_use = {text: row for row, pair in enumerate(pairs) for text in pair}
        self._held: dict[str, Span] = {}  # for a later step

    @property
    def _budget(self) -> int:
        """The tokens in a step."""
        return _PACKS_PER_STEP * self._embedder.batch_tokens // self._embedder.encoder.layers

    def _plan(self) -> tuple[int, dict[str, Tokens]]:
        """How many pairs fit in the next step, and their distinct texts."""
        texts: dict[str, Tokens] = {}
        count, size, budget = 0, 0, self._budget
        if self._embedder.plan.is_accelerated:  # the device idles until the first step is planned
            budget >>= max(0, _SHORT_STEPS - self._steps)
        while self.done + count < len(self._pairs) and (size < budget or count == 0):
            if count == len(self._tokens):
                self._tokens += next(self._blocks)
            pair = self._pairs[self.done + count]
            for text, tokens in zip(pair, self._tokens[count], strict=True):
                if text not in texts:
                    texts[text] = tokens
                    size += len(tokens.ids)
            count += 1
        return count, texts

    def step(self) -> int:
        """Score the next pairs. If memory runs out, it can be called again."""
        count, texts = self._plan()
        pairs = self._pairs[self.done : self.done + count]
        found = self._embedder.embed(texts, self._weighting, self._held)
        sides = list(chain.from_iterable(pairs))
        flags = np.bitwise_or(*np.array([found.flags[t] for t in sides], np.uint8).reshape(-1, 2).T)
        rows = np.flatnonzero(flags & Flag.EMPTY == 0)
        if found.bank and len(rows):
            preds, refs = np.array([found.numbers.get(t, -1) for t in sides]).reshape(-1, 2)[rows].T
            matched = match_pairs(found.bank, preds, refs, self._embedder.batch_tokens)
            self.matched[upload(self.done + rows, matched.device)] = matched
        self._keep(pairs, texts, found.spans)
        self.flags[self.done : self.done + count] = flags
        del self._tokens[:count]
        self.done += count
        self._steps += 1
        return count

    def _keep(
        self, pairs: Sequence[Pair], texts: dict[str, Tokens], spans: dict[str, Span]
    ) -> None:
        """Cache the references, and hold on to what else a later step needs, within a budget."""
        cache = self._embedder.cache
        cache.keep_tokens({ref: texts[ref] for _, ref in pairs})
        cache.keep_spans({ref: spans[ref] for _, ref in pairs if ref in spans})
        last_use, end = self._last_use, self.done + len(pairs)
        held = {text: span for text, span in self._held.items() if last_use[text] >= end}
        room = self._budget - sum(span.length for span in held.values())
        for text in reversed(spans):  # the latest are the likeliest to come next
            if last_use[text] >= end and text not in held and text not in cache.spans:
                if room <= 0:
                    break
                held[text] = Span(spans[text].rows.clone(), 0, spans[text].length)
                room -= spans[text].length
        self._held = held


def _tokenized(embedder: Embedder, pairs: Sequence[Pair]) -> Iterator[list[tuple[Tokens, Tokens]]]:
    """Blocks of tokenized pairs. An accelerator works on the last step while they are made."""
    recent: dict[str, Tokens] = {}
    for block in blocks_of(pairs, _CHARACTERS_PER_BLOCK):
        recent = embedder.tokenize(chain.from_iterable(block), recent)
        yield [(recent[pred], recent[ref]) for pred, ref in block]
