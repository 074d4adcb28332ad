"""A tokenizer, an encoder and a reference cache, working together on one device."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch

from torchbertscore.cache import ReferenceCache
from torchbertscore.encoder.isolation import isolated
from torchbertscore.encoder.running import Embeds, release_memory
from torchbertscore.spans import Span
from torchbertscore.tokens import Tokenizes, Tokens
from torchbertscore.windows import split_windows

T = TypeVar("T")

_SMALLEST_PACK = 16


def default_batch_tokens(device: torch.device) -> int:
    return 2048 if device.type == "cpu" else 16384


@dataclass
class Engine:
    tokenizer: Tokenizes
    load_encoder: Callable[[], Embeds]
    cache: ReferenceCache
    batch_tokens: int
    offload: bool

    @cached_property
    def encoder(self) -> Embeds:
        return self.load_encoder()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The encoder on its device, apart from the trainer's settings."""
        batch_tokens = self.batch_tokens
        try:
            with isolated(self.encoder.device), self.encoder.resident(self.offload):
                yield
        finally:
            self.batch_tokens = batch_tokens  # the next call may find more memory free

    def tokenize(self, texts: Iterable[str], known: Mapping[str, Tokens]) -> dict[str, Tokens]:
        """Each distinct text's tokens. Those in `known` or the cache are not made again."""
        found = {text: known.get(text) or self.cache.tokens.get(text) for text in texts}
        missing = [text for text, tokens in found.items() if tokens is None]
        made = dict(zip(missing, self.tokenizer(missing), strict=True)) if missing else {}
        return {text: tokens or made[text] for text, tokens in found.items()}

    def embed(self, texts: Mapping[str, Tokens], known: Mapping[str, Span]) -> list[Span]:
        """Each text's embeddings. Those in `known` or the cache are not made again."""
        missing = [text for text in texts if text not in known and text not in self.cache.spans]
        made = dict(zip(missing, self._embed([texts[text] for text in missing]), strict=True))
        spans = ChainMap(made, self.cache.spans, dict(known))
        return [spans[text] for text in texts]

    def _embed(self, texts: Sequence[Tokens]) -> list[Span]:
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

    def patiently(self, work: Callable[[], T]) -> T:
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
