"""Running a loaded model over many texts, packed or padded."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, repeat
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchbertscore.encoder.batching import packs, padded_batches
from torchbertscore.encoder.device import Plan, pinned, release_memory, send, upload
from torchbertscore.encoder.packed.attention import Pack
from torchbertscore.encoder.packed.model import hidden_states
from torchbertscore.encoder.spans import Span
from torchbertscore.text.tokenizer import SECOND_TYPE, Ids

# On a CPU, larger packs are no faster, and their intermediate results overflow its caches.
_NUMBERS_PER_THREAD = 1024 * 768  # in a hidden state


class Embeds(Protocol):
    """What scoring needs of an encoder."""

    @property
    def device(self) -> torch.device: ...

    @property
    def layers(self) -> int:
        """How many layers' embeddings each token gets."""

    @property
    def causal(self) -> bool: ...

    def embed(self, texts: Sequence[Ids], batch_tokens: int) -> list[Span]: ...

    def resident(self, offload: bool) -> AbstractContextManager[None]:
        """Have the weights on the device, and with `offload` take them off afterwards."""


class Encoder:
    """A model that gives unit-length embeddings. Being no `nn.Module` hides it from trainers."""

    def __init__(
        self,
        model: Any,
        layers: int,
        causal: bool,
        final_norm: nn.Module | None = None,  # for the layers before the last
        packed: bool = False,
    ) -> None:
        self.model = model
        self.packed = packed
        self.padding = 0.0  # if not packed, the fraction of a batch that may be padding
        self.layers = layers
        self.causal = causal
        self.width = 1  # of a hidden state, where it is known
        self.plan = Plan()  # on the CPU, until it is converted
        self.final_norm = final_norm
        self.head: nn.Module | None = None  # with one, a text's span is one row of its output
        self._host: list[tuple[Tensor, Tensor]] = []  # each weight, and its values on the host
        self._on_device = False
        self._lock = threading.RLock()

    @property
    def device(self) -> torch.device:
        return self.plan.device

    def embed(self, texts: Sequence[Ids], batch_tokens: int) -> list[Span]:
        lengths = [len(text) for text in texts]
        if self.packed:
            if not self.plan.is_accelerated:
                most = _NUMBERS_PER_THREAD * torch.get_num_threads() // self.width
                batch_tokens = min(batch_tokens, most)
            return in_batches(texts, packs(lengths, batch_tokens), self._run_packed)
        window = int(np.max(getattr(self.model.config, "attention_window", 1)))  # Longformer, LED
        batches = padded_batches(lengths, batch_tokens, self.padding, window)
        return in_batches(texts, batches, self._run_padded)

    def _run_packed(self, texts: Sequence[Ids]) -> list[Span]:
        ids, types = np.concatenate(texts), None
        if ids.max() >= SECOND_TYPE:
            types, ids = np.divmod(ids, SECOND_TYPE)
        pack = Pack([len(text) for text in texts], self.device, self.plan.attention, types)
        states = self.model(ids, pack, self.layers > 1)
        if self.head is not None:
            return _row_each(self.head(states[-1][0, upload(pack.offsets[:-1], self.device)]))
        slab = unit_slab(self._normed(states))
        return list(map(Span, repeat(slab), pack.offsets.tolist(), pack.lengths))

    def _run_padded(self, texts: Sequence[Ids]) -> list[Span]:
        inputs = pad(texts, getattr(self.model.config, "pad_token_id", None) or 0, self.device)
        if max(text.max() for text in texts) >= SECOND_TYPE:
            ids = inputs["input_ids"]
            inputs |= {"input_ids": ids % SECOND_TYPE, "token_type_ids": ids // SECOND_TYPE}
        states = hidden_states(self.model, inputs, self.layers > 1)
        if self.head is not None:
            return _row_each(self.head(states[-1][:, 0]))
        return unpad(self._normed(states), texts)

    def _normed(self, states: list[Tensor]) -> list[Tensor]:
        if self.final_norm is None:
            return states
        return [*map(self.final_norm, states[:-1]), states[-1]]

    @contextmanager
    def resident(self, offload: bool) -> Iterator[None]:
        # Threads take turns, so that none offloads the weights while another is using them.
        with self._lock:
            must_upload = self.plan.is_accelerated and not self._on_device
            try:
                if must_upload:
                    self._upload()
                    must_upload = False
                yield
            finally:
                if offload or must_upload:  # a failed upload must leave no part there
                    self.offload()

    def _upload(self) -> None:
        if not self._host:
            tensors = list(chain(self.model.parameters(), self.model.buffers()))
            tensors += self.head.buffers() if self.head else ()
            for tensor in tensors:  # one at a time, so that the host never holds all of them twice
                tensor.data = pinned(tensor.data, self.device)
            self._host = [(tensor, tensor.data) for tensor in tensors]
        self._on_device = True
        for tensor, host in self._host:
            tensor.data = send(host, self.device)

    def offload(self) -> None:
        """Free the device's copy of the weights. The host keeps its own all the time."""
        with self._lock:
            if self._on_device:
                for tensor, host in self._host:
                    tensor.data = host
                self._on_device = False
                release_memory(self.device)


def _row_each(rows: Tensor) -> list[Span]:
    slab = rows[:, None]
    return [Span(slab, row, 1) for row in range(len(slab))]


def in_batches(
    texts: Sequence[Ids], batches: Iterator[list[int]], run: Callable[[list[Ids]], list[Span]]
) -> list[Span]:
    spans: dict[int, Span] = {}
    for batch in batches:
        spans.update(zip(batch, run([texts[index] for index in batch]), strict=True))
    return [spans[index] for index in range(len(texts))]


def pad(texts: Sequence[Ids], pad_id: int, device: torch.device) -> dict[str, Tensor]:
    lengths = np.array([len(text) for text in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = np.concatenate(texts)
    return {
        "input_ids": upload(ids, device),
        "attention_mask": upload(mask.astype(np.int64), device),
    }


def unpad(states: Sequence[Tensor], texts: Sequence[Ids]) -> list[Span]:
    longest = max(map(len, texts))
    slab = unit_slab([state[:, :longest] for state in states])
    return [Span(slab, row * longest, len(text)) for row, text in enumerate(texts)]


def unit_slab(states: Sequence[Tensor]) -> Tensor:
    """From a `[texts, length, width]` for each layer to `[tokens, layers, width]` of length 1."""
    stacked = states[0][:, :, None] if len(states) == 1 else torch.stack(list(states), 2)
    return F.normalize(stacked.flatten(0, 1).float(), dim=-1)
