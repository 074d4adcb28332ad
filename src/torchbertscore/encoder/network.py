"""A loaded model: running it over many texts, and moving its weights to the device and back."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat

import numpy as np
import torch
from torch import Tensor, nn

from torchbertscore.encoder.batching import Span, packs, padded_batches, unit_slab
from torchbertscore.encoder.device import pinned, release_memory, send, upload
from torchbertscore.encoder.model_files import ModelFiles
from torchbertscore.encoder.packed.attention import Pack
from torchbertscore.encoder.packed.model import PaddedModel
from torchbertscore.encoder.plan import Plan
from torchbertscore.text.tokenizer import SECOND_TYPE, Ids

# On a CPU, larger packs are no faster, and their intermediate results overflow its caches.
_NUMBERS_PER_THREAD = 1024 * 768  # in a hidden state


class Network:
    """The weights behind an `Encoder`. Being no `nn.Module` hides them from trainers."""

    def __init__(
        self,
        model: nn.Module,  # from a pack's ids to its hidden states
        files: ModelFiles,
        every_layer: bool,
        causal: bool,
        final_norm: nn.Module | None = None,  # for the layers before the last
    ) -> None:
        self.model, self.files, self.final_norm = model, files, final_norm
        self.every_layer, self.causal = every_layer, causal
        self.plan = Plan()  # on the CPU, until it is converted
        self.head: nn.Module | None = None  # with one, a text's span is one row of its output
        self._host: list[tuple[Tensor, Tensor]] = []  # each weight, and its values on the host
        self._on_device = False
        self._lock = threading.RLock()

    def embed(self, texts: Sequence[Ids], batch_tokens: int) -> list[Span]:
        lengths = [len(text) for text in texts]
        spans: dict[int, Span] = {}
        for batch in self._batches(lengths, batch_tokens):
            ids, types = self._ids_and_types([texts[index] for index in batch])
            pack = Pack([lengths[i] for i in batch], self.plan.device, self.plan.attention, types)
            found = self._spans(self.model(ids, pack, self.every_layer), pack)
            spans.update(zip(batch, found, strict=True))
        return [spans[index] for index in range(len(texts))]

    def _batches(self, lengths: list[int], batch_tokens: int) -> Iterator[list[int]]:
        if isinstance(self.model, PaddedModel):
            return padded_batches(lengths, batch_tokens, self.model.padding, self.model.shortest)
        if not self.plan.is_accelerated:
            width = getattr(self.files.config, "hidden_size", 1)
            batch_tokens = min(batch_tokens, _NUMBERS_PER_THREAD * torch.get_num_threads() // width)
        return packs(lengths, batch_tokens)

    def _ids_and_types(self, texts: list[Ids]) -> tuple[Ids, Ids | None]:
        ids, types = np.concatenate(texts), None
        if ids.max() >= SECOND_TYPE:
            types, ids = np.divmod(ids, SECOND_TYPE)
        # On a GPU, such an id would end the process's use of it, training included.
        if ids.max() >= self.files.known_ids:
            raise ValueError(
                f"a text has the token {self.files.vocabulary.name(int(ids.max()))!r}, whose id "
                f"{ids.max()} is beyond the {self.files.known_ids} embeddings of the model in "
                f"{self.files.folder}; remove it from the text, or resize_token_embeddings()"
            )
        return ids, types

    def _spans(self, states: list[Tensor], pack: Pack) -> list[Span]:
        """From the hidden states, which are `[1, tokens, width]` each, to each text's span."""
        if self.head is not None:
            first = states[-1][0, upload(pack.offsets[:-1], pack.device)]
            slab = self.head(first[:, None])[:, None]
            return [Span(slab, row, 1) for row in range(len(slab))]
        if self.final_norm is not None:
            states = [*map(self.final_norm, states[:-1]), states[-1]]
        return list(map(Span, repeat(unit_slab(states)), pack.offsets.tolist(), pack.lengths))

    @contextmanager
    def resident(self, offload: bool) -> Iterator[None]:
        """Have the weights on the device, and with `offload` take them off afterwards."""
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
            tensors += self.head.parameters() if self.head else ()
            for tensor in tensors:  # one at a time, so that the host never holds all of them twice
                tensor.data = pinned(tensor.data, self.plan.device)
            self._host = [(tensor, tensor.data) for tensor in tensors]
        self._on_device = True
        for tensor, host in self._host:
            tensor.data = send(host, self.plan.device)

    def offload(self) -> None:
        """Free the device's copy of the weights. The host keeps its own all the time."""
        with self._lock:
            if self._on_device:
                for tensor, host in self._host:
                    tensor.data = host
                self._on_device = False
                release_memory(self.plan.device)
