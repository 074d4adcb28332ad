"""The reference cache."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torchbertscore.encoder.spans import Span, join, to_host
from torchbertscore.text.tokenizer import Tokens

_ENTRY_BYTES = 300  # the Python objects around an entry


class ReferenceCache:
    """References' tokens and embeddings, up to a budget of bytes.

    It fills and then stops. Every epoch passes over the same references, and evicting the least
    recently used would never hit once a pass is larger than the cache.
    """

    def __init__(self, budget: int, on_host: bool) -> None:
        self.budget = budget
        self.used = 0
        self.tokens: dict[str, Tokens] = {}
        self.spans: dict[str, Span] = {}
        self.lock = threading.RLock()
        self._on_host = on_host

    @contextmanager
    def limited(self, share: float) -> Iterator[None]:
        """Within the block, fill no more than this share of the budget."""
        with self.lock:
            budget, self.budget = self.budget, int(share * self.budget)
            try:
                yield
            finally:
                self.budget = budget

    def keep_tokens(self, texts: Mapping[str, Tokens]) -> None:
        with self.lock:
            for text, tokens in texts.items():
                size = sys.getsizeof(text) + tokens.ids.nbytes + _ENTRY_BYTES
                if text not in self.tokens and self.used + size <= self.budget:
                    self.tokens[text] = tokens
                    self.used += size

    def keep_spans(self, texts: Mapping[str, Span]) -> None:
        kept, used = {}, self.used
        for text, span in texts.items():
            size = span.nbytes + _ENTRY_BYTES
            if text not in self.spans and used + size <= self.budget:
                kept[text] = span
                used += size
        if kept:
            spans = list(kept.values())
            spans = join(spans, spans[0].slab.device)  # a copy, which frees their neighbours
            slab = to_host(spans[0].slab) if self._on_host else spans[0].slab
            for text, span in zip(kept, spans, strict=True):
                self.spans[text] = Span(slab, span.start, span.length)
            self.used = used
