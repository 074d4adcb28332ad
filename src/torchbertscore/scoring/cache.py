"""What a scorer keeps between calls: references' tokens and embeddings, and pairs' scores."""

import math
import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

from torchbertscore.encoder import Span, join
from torchbertscore.text.tokenizer import Tokens

# What stands for the tokens' weights, a prediction, and a reference.
PairKey = tuple[Hashable, str, str]

_ENTRY_BYTES = 300  # the Python objects around an entry
_PARTS = 32  # of the budget. Each of the two stores of scores has one, and references the rest


class ReferenceCache:
    """References' tokens and embeddings, and recent pairs' scores, up to a budget of bytes.

    References fill their part and then stop. Every epoch passes over the same ones, and evicting
    the least recently used would never hit once a pass is larger than the cache. Pairs go out of
    date as the model learns, so there the least recently used make way.
    """

    def __init__(self, budget: int, on_host: bool) -> None:
        self.budget = budget
        self.tokens: dict[str, Tokens] = {}
        self.spans: dict[str, Span] = {}
        self.lock = threading.RLock()
        self._on_host = on_host
        self._whole_budget = budget
        self._reference_bytes = 0
        # Limited blocks have their own store, so training steps never evict validation's pairs.
        self._scores, self._limited_scores = _RecentScores(), _RecentScores()

    @property
    def used(self) -> int:
        return self._reference_bytes + self._scores.used + self._limited_scores.used

    @property
    def _room(self) -> int:
        """The bytes that more references may take."""
        return self.budget - 2 * (self.budget // _PARTS) - self._reference_bytes

    @contextmanager
    def limited(self, fraction: float) -> Iterator[None]:
        """Within the block, fill no more than this fraction of the budget."""
        with self.lock:
            budget, self.budget = self.budget, int(fraction * self.budget)
            try:
                yield
            finally:
                self.budget = budget

    def keep_tokens(self, texts: Mapping[str, Tokens]) -> None:
        with self.lock:
            room = left = self._room
            for text, tokens in texts.items():
                size = sys.getsizeof(text) + tokens.ids.nbytes + _ENTRY_BYTES
                if size <= left and text not in self.tokens:
                    self.tokens[text] = tokens
                    left -= size
            self._reference_bytes += room - left

    def keep_spans(self, texts: Mapping[str, Span]) -> None:
        new = {text: span for text, span in texts.items() if text not in self.spans}
        while new and (kept := self._keep_in_one_slab(new)):
            new = {text: span for text, span in new.items() if text not in kept}

    def _keep_in_one_slab(self, texts: dict[str, Span]) -> dict[str, Span]:
        """Copy as many of these as fit. The copy frees their neighbours."""
        first = next(iter(texts.values())).slab
        token_bytes = first.nbytes // len(first)
        sizes = [span.length * token_bytes for span in texts.values()]
        room = left = self._room
        is_pinned = self._on_host and first.is_cuda
        if is_pinned:  # it comes in powers of two, so fill one such block nearly to its end
            wanted = min(room - _ENTRY_BYTES * len(texts), max(1.25 * sum(sizes), 2 * sizes[0]))
            left = 2 ** int(math.log2(max(1, wanted)))
        kept = {}
        for (text, span), size in zip(texts.items(), sizes, strict=True):
            if size <= left and size + _ENTRY_BYTES <= room:
                kept[text] = span
                left, room = left - size, room - size - _ENTRY_BYTES
        if kept:
            slab, starts = join(list(kept.values()), first.device)
            if self._on_host:  # a pinned copy is complete only in the order of the stream
                slab = slab.to("cpu", non_blocking=is_pinned)
            for (text, span), start in zip(kept.items(), starts.tolist(), strict=True):
                self.spans[text] = Span(slab, start, span.length)
            taken = 1 << (slab.nbytes - 1).bit_length() if is_pinned else slab.nbytes
            self._reference_bytes += taken + _ENTRY_BYTES * len(kept)
        return kept

    def find_scores(self, keys: list[PairKey]) -> list[bytes | None]:
        with self.lock:
            first, second = self._scores.entries.get, self._limited_scores.entries.get
            return [first(key) or second(key) for key in keys]

    def keep_scores(self, scores: Mapping[PairKey, bytes]) -> None:
        """Keep these as the most recent. If they do not all fit, the last ones stay."""
        with self.lock:
            store = self._scores if self.budget == self._whole_budget else self._limited_scores
            store.keep(scores, self.budget // _PARTS)


class _RecentScores:
    def __init__(self) -> None:
        self.entries: OrderedDict[PairKey, bytes] = OrderedDict()
        self.used = 0

    def keep(self, scores: Mapping[PairKey, bytes], budget: int) -> None:
        entries = self.entries
        for key, value in scores.items():
            if key in entries:
                entries.move_to_end(key)
            elif (size := _size(key, value)) <= budget:
                entries[key] = value
                self.used += size
                while self.used > budget:
                    self.used -= _size(*entries.popitem(last=False))


def _size(key: PairKey, value: bytes) -> int:
    """From lengths, since `getsizeof` of a string can grow once a library has read it as UTF-8."""
    _, pred, ref = key
    per_character = 1 if pred.isascii() and ref.isascii() else 4
    return per_character * (len(pred) + len(ref)) + len(value) + _ENTRY_BYTES + 100
