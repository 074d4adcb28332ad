"""From texts to a bank of weighted embeddings, with the retries that this can need."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntFlag
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from torchbertscore.encoder.encoder import Embeds, release_memory
from torchbertscore.encoder.isolation import isolated
from torchbertscore.encoder.spans import Span
from torchbertscore.matching.bank import Bank
from torchbertscore.matching.weights import Weighting, normalized_weights
from torchbertscore.scoring.cache import ReferenceCache
from torchbertscore.text.tokenizer import Tokenizes, Tokens
from torchbertscore.text.windows import split_windows

T = TypeVar("T")
Rows = NDArray[np.intp]

_SMALLEST_PACK = 16


class Flag(IntFlag):
    """What was unusual about a text."""

    EMPTY = 1
    TRUNCATED = 2
    MOSTLY_UNKNOWN = 4
    WEIGHTLESS = 8


class Embedded(NamedTuple):
    bank: Bank | None  # None if every text is empty
    numbers: dict[str, int]  # each text's number in the bank. An empty text has none
    spans: dict[str, Span]
    flags: dict[str, int]


@dataclass
class Embedder:
    """A tokenizer, an encoder and a reference cache, working together on one device."""

    tokenizer: Tokenizes
    load_encoder: Callable[[], Embeds]
    load_float32: Callable[[], Embeds]  # for what overflows a lower dtype
    cache: ReferenceCache
    batch_tokens: int
    offload: bool

    @cached_property
    def encoder(self) -> Embeds:
        return self.load_encoder()

    @property
    def is_loaded(self) -> bool:
        return "encoder" in vars(self)

    @cached_property
    def _in_float32(self) -> "Embedder":
        return replace(self, load_encoder=self.load_float32, cache=ReferenceCache(0, False))

    def tokenize(self, texts: Iterable[str], known: Mapping[str, Tokens]) -> dict[str, Tokens]:
        """Each distinct text's tokens. Those in `known` or the cache are not made again."""
        found = {text: known.get(text) or self.cache.tokens.get(text) for text in texts}
        missing = [text for text, tokens in found.items() if tokens is None]
        made = dict(zip(missing, self.tokenizer(missing), strict=True)) if missing else {}
        return {text: tokens or made[text] for text, tokens in found.items()}

    def embed(
        self, texts: Mapping[str, Tokens], weighting: Weighting, known: Mapping[str, Span]
    ) -> Embedded:
        """Embed and weigh the texts. Spans in `known` or the cache are not made again."""
        flags = {text: _flags_of(tokens) for text, tokens in texts.items()}
        real = {text: tokens for text, tokens in texts.items() if not tokens.empty}
        if not real:
            return Embedded(None, {}, {}, flags)
        missing = [text for text in real if text not in known and text not in self.cache.spans]
        made = dict(zip(missing, self._encode([real[text] for text in missing]), strict=True))
        available = ChainMap(made, self.cache.spans, dict(known))
        spans = {text: available[text] for text in real}
        weights, weightless = normalized_weights(list(real.values()), weighting)
        for text, is_weightless in zip(real, weightless.tolist(), strict=True):
            flags[text] |= Flag.WEIGHTLESS.value * is_weightless
        bank = Bank.of(list(spans.values()), weights, self.encoder.device)
        return Embedded(bank, {text: number for number, text in enumerate(real)}, spans, flags)

    def _encode(self, texts: Sequence[Tokens]) -> list[Span]:
        limit, causal = self.tokenizer.max_length, self.encoder.causal
        split = [split_windows(text, limit, causal) for text in texts]
        inputs = [window.ids for windows in split for window in windows]
        outputs = iter(self.encoder.embed(inputs, self.batch_tokens))
        spans = []
        for windows in split:
            if len(windows) == 1:
                spans.append(next(outputs))
            else:
                slab = torch.cat([next(outputs).rows[w.start : w.stop] for w in windows])
                spans.append(Span(slab, 0, len(slab)))
        return spans

    def retry_on_overflow(
        self, count: int, work: Callable[["Embedder", Rows], NDArray[np.float64]]
    ) -> NDArray[np.float64]:
        """Run `work` on rows 0 to `count`, and again in float32 on those that came out as NaN."""
        values = self.run(work, np.arange(count))
        overflowed = np.flatnonzero(np.isnan(values).any(tuple(range(1, values.ndim))))
        if len(overflowed):
            values[overflowed] = self._in_float32.run(work, overflowed)
        if np.isnan(values).any():
            raise ValueError("the encoder gives NaN even in float32; its weights must be damaged")
        return values

    def run(self, work: Callable[["Embedder", Rows], T], rows: Rows) -> T:
        """Run `work` with the encoder on its device, apart from the trainer's global settings."""
        with self.cache.lock:  # one thread at a time changes the cache and the size of a pack
            batch_tokens = self.batch_tokens
            try:
                with isolated(self.encoder.device), self.encoder.resident(self.offload):
                    return work(self, rows)
            finally:
                self.batch_tokens = batch_tokens  # the next call may find more memory free

    def retry_on_oom(self, work: Callable[[], T]) -> T:
        """Run `work`, and again with half the pack each time that memory runs out."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                signs = ("out of memory", "can't allocate memory")
                is_full = isinstance(error, torch.OutOfMemoryError) or any(
                    sign in str(error) for sign in signs
                )
                if not is_full or self.batch_tokens <= _SMALLEST_PACK:
                    raise
            # Outside the handler, whose traceback still holds the failed pack's tensors.
            self.batch_tokens //= 2
            release_memory(self.encoder.device)


def _flags_of(tokens: Tokens) -> int:
    return (
        Flag.EMPTY * tokens.empty
        | Flag.TRUNCATED * tokens.truncated
        | Flag.MOSTLY_UNKNOWN * tokens.mostly_unknown
    )
