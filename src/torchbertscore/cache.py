"""The reference cache."""

import sys
from collections.abc import Mapping

from torchbertscore.spans import Span, join, to_host
from torchbertscore.tokens import Tokens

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
        self._on_host = on_host

    def keep_tokens(self, texts: Mapping[str, Tokens], share: float) -> None:
        """Keep what fits in the first `share` of the budget."""
        for text, tokens in texts.items():
            size = sys.getsizeof(text) + tokens.ids.nbytes + _ENTRY_BYTES
            if text not in self.tokens and self.used + size <= share * self.budget:
                self.tokens[text] = tokens
                self.used += size

    def keep_spans(self, texts: Mapping[str, Span], share: float) -> None:
        kept, used = {}, self.used
        for text, span in texts.items():
            size = span.nbytes + _ENTRY_BYTES
            if text not in self.spans and used + size <= share * self.budget:
                kept[text] = span
                used += size
        if kept:
            spans = list(kept.values())
            spans = join(spans, spans[0].slab.device)  # a copy, which frees their neighbours
            slab = to_host(spans[0].slab) if self._on_host else spans[0].slab
            for text, span in zip(kept, spans, strict=True):
                self.spans[text] = Span(slab, span.start, span.length)
            self.used = used
