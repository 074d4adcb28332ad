"""From texts to embeddings on one device, with the retries that this can need."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.encoder import Encoder, Span, is_out_of_memory, join, release_memory
from torchbertscore.notices import Once, progress_bar
from torchbertscore.scoring.cache import ReferenceCache
from torchbertscore.text.tokenizer import Ids, Tokenizes, Tokens, split_windows

T = TypeVar("T")

_SMALLEST_PACK = 16


@dataclass(frozen=True)
class Embedder:
    """A tokenizer, an encoder and a reference cache, working together on one device."""

    tokenizer: Tokenizes
    encoder: Encoder
    cache: ReferenceCache
    batch_tokens: int
    once: Once
    may_use_cpu: bool = True  # if the device is full. Otherwise `run` raises

    def run(
        self,
        job: Callable[[Self, list[T]], Iterable[Tensor | NDArray[np.float64]]],
        items: Sequence[T],
        progress: bool | None = False,
    ) -> NDArray[np.float64]:
        """Run a job with the encoder on its device, and return a row of values for each item.

        The job yields the rows of the next few items at a time. When memory runs out, it goes on
        with half the pack, and as a last resort starts again on the CPU. Items whose rows hold a
        NaN have overflowed, and are run again in float32.
        """
        if not items:
            return np.empty(0)
        embedder, rows, values = self, np.arange(len(items)), np.empty(0)
        parts: list[Tensor] = []
        # One thread at a time changes the cache.
        with self.cache.lock, progress_bar(len(items), progress) as advance:
            while len(rows):
                encoder, has_started = embedder.encoder, False
                try:
                    with encoder.running():
                        has_started = True
                        left = rows[sum(map(len, parts)) :].tolist()
                        for part in job(embedder, [items[row] for row in left]):
                            parts.append(
                                part if isinstance(part, Tensor) else torch.from_numpy(part)
                            )
                            advance(0 if len(values) else len(part))
                        found = torch.cat(parts).cpu().numpy().astype(np.float64)
                        parts = []
                        del part  # so that offloading leaves nothing on the device
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    if has_started and embedder.batch_tokens > _SMALLEST_PACK:
                        embedder = replace(embedder, batch_tokens=embedder.batch_tokens // 2)
                    elif encoder.on_cpu() is not encoder and self.may_use_cpu:
                        embedder, parts = self._with(encoder.on_cpu()), []
                        self._warn_of_full_device()
                    else:
                        raise
                else:
                    values = values if len(values) else found
                    values[rows] = found
                    rows = rows[np.isnan(found).reshape(len(rows), -1).any(1)]
                    if len(rows) and encoder.in_float32() is encoder:
                        raise ValueError(
                            "the encoder gives NaN even in float32; its weights must be damaged"
                        )
                    embedder = self._with(encoder.in_float32()) if len(rows) else self
                    continue
                release_memory(encoder.device)  # out here, since the error's frames held tensors
        self.warn_of_faults()
        return values

    def _with(self, fallback: Encoder) -> Self:
        """It gets no cache, since ours may hold an overflow, or lie on the full device."""
        return replace(self, encoder=fallback, cache=ReferenceCache(0, on_host=False))

    def load(self) -> None:
        """Load the encoder and prove it on its device, without leaving anything there."""
        try:
            self.encoder.load()
        except RuntimeError as error:
            # A full device is left for `run`, which may find more room or another rank.
            if not (is_out_of_memory(error) and self.encoder.plan.is_accelerated):
                raise
        self.warn_of_faults()

    def warn_of_faults(self) -> None:
        if (plan := self.encoder.plan).faults:
            message = (
                f"{self.encoder.name} failed its check at load: {'; then '.join(plan.faults)}. It "
                f"has stepped down to {plan.summary}, which is right but slower. "
                "`torchbertscore check` gives the details for a bug report"
            )
            self.once.warn(message, message)

    def _warn_of_full_device(self) -> None:
        self.once.warn(
            f"{self.encoder.name} is full",
            f"{self.encoder.name} does not fit into the free memory of {self.encoder.device}, so "
            "it runs on the CPU until it does. The scores are right, but take far longer. Free "
            "some memory, take a smaller model, or name another GPU as device",
        )

    def tokenize(self, texts: Iterable[str], known: Mapping[str, Tokens]) -> dict[str, Tokens]:
        """Each distinct text's tokens. Those in `known` or the cache are not made again."""
        found = {text: known.get(text) or self.cache.tokens.get(text) for text in texts}
        missing = [text for text, tokens in found.items() if tokens is None]
        made = dict(zip(missing, self.tokenizer(missing), strict=True)) if missing else {}
        return {text: tokens or made[text] for text, tokens in found.items()}

    def embed(self, texts: Mapping[str, Tokens], known: Mapping[str, Span]) -> dict[str, Span]:
        """Each text's embeddings. Those in `known` or the cache are not made again."""
        found = {text: self.cache.spans.get(text) or known.get(text) for text in texts}
        limit = self.tokenizer.max_length
        short = [t for t, span in found.items() if span is None and len(texts[t].ids) <= limit]
        spans = self.encoder.network.embed([texts[text].ids for text in short], self.batch_tokens)
        found.update(zip(short, spans, strict=True))
        return {text: span or self._in_windows(texts[text]) for text, span in found.items()}

    def join(self, spans: Sequence[Span]) -> tuple[Tensor, Ids]:
        """The embeddings in one new slab on the encoder's device, and each span's start in it."""
        return join(spans, self.encoder.device)

    def _in_windows(self, text: Tokens) -> Span:
        """A pack of windows at a time, so that only the rows that are used stay in memory."""
        limit, slab, filled = self.tokenizer.max_length, None, 0
        windows = split_windows(text, limit, self.encoder.network.causal)
        at_once = max(1, self.batch_tokens // limit)
        for first in range(0, len(windows), at_once):
            some = windows[first : first + at_once]
            spans = self.encoder.network.embed([window.ids for window in some], self.batch_tokens)
            if slab is None:
                slab = spans[0].slab.new_empty(len(text.ids), *spans[0].slab.shape[1:])
            for (_, start, stop), span in zip(some, spans, strict=True):
                slab[filled : filled + stop - start] = span.rows[start:stop]
                filled += stop - start
        assert slab is not None
        return Span(slab, 0, filled)
