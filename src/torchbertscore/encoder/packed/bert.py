"""The BERT family, packed, on a fused layer of our own.

Queries, keys and values come from one product, so that a lower dtype converts their input once.
The bias and GELU run inside the products where the kernel allows.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchbertscore.encoder.batching import round_rows
from torchbertscore.encoder.device import CPU, upload
from torchbertscore.encoder.families import Family, LayerNames
from torchbertscore.encoder.packed.attention import Pack, Rule, attend
from torchbertscore.encoder.precision.activation import is_gelu
from torchbertscore.encoder.precision.linear import Linear
from torchbertscore.text.tokenizer import Ids


class PackedBert(nn.Module):
    """Shares the embeddings of transformers' model, and starts with no layers."""

    words: Tensor  # [vocabulary, embedding width]

    def __init__(self, model: Any, family: Family) -> None:
        super().__init__()
        embeddings = model.embeddings
        words = embeddings.word_embeddings.weight.data
        # Weights that were trained in float16, as RoBERTa's were, lose nothing in half the memory.
        is_half = all(torch.equal(part.half().float(), part) for part in words.split(1024))
        self.register_buffer("words", words.half() if is_half else words)
        self.places = embeddings.position_embeddings
        self.types = getattr(embeddings, "token_type_embeddings", None)
        self.norm = embeddings.LayerNorm
        self.widen = getattr(model, "embeddings_project", nn.Identity())  # the small ELECTRAs'
        self.layers = nn.ModuleList()
        self._skipped_id = model.config.pad_token_id if family.roberta_positions else None

    def forward(self, ids: Ids, pack: Pack, every_layer: bool) -> list[Tensor]:
        """Hidden states `[1, tokens, width]`: the last, or all of them."""
        states = [self.embed(ids, pack)]
        for layer in self.layers:
            hidden = layer(states[-1], pack)
            states = [*states, hidden] if every_layer else [hidden]
        return [hidden[None, : len(ids)] for hidden in states]

    def embed(self, ids: Ids, pack: Pack) -> Tensor:
        """`[rows, width]`. On a CPU a few rows are added here, so that no layer needs to pad."""
        rows = round_rows(len(ids)) if pack.device == CPU else len(ids)
        inputs = np.zeros((2, rows), np.int64)
        inputs[:, : len(ids)] = ids, pack.positions(ids, self._skipped_id)
        words, places = upload(inputs, pack.device)
        hidden = F.embedding(words, self.words).float()
        if self.types is not None:
            hidden += self.types.weight[0]
        hidden += self.places(places)
        result: Tensor = self.widen(self.norm(hidden))
        return result


class BertLayer(nn.Module):
    def __init__(self, model: Any, names: LayerNames, read: Callable[[str], Tensor]) -> None:
        """A layer like the first of transformers' `model`. `read` gives its tensors by name."""
        super().__init__()
        first = model.get_submodule(names.stack)[0]

        def tensor(name: str) -> Tensor:
            found, expected = read(name), first.get_parameter(name)
            if found.shape != expected.shape:
                raise LookupError(f"{name} has another shape than in the first layer")
            return found

        def pair(part: str) -> tuple[Tensor, Tensor]:
            return tensor(f"{part}.weight"), tensor(f"{part}.bias")

        weights, biases = zip(*map(pair, (names.query, names.key, names.value)), strict=True)
        self.qkv = Linear(torch.cat(weights), torch.cat(biases))
        self.attention_out = Linear(*pair(names.attention_out))
        self.up, self.down = Linear(*pair(names.up)), Linear(*pair(names.down))
        self.attention_norm, self.output_norm = (
            _AddAndNorm(*pair(part), first.get_submodule(part).eps)
            for part in (names.attention_norm, names.output_norm)
        )
        activation = attrgetter(names.activation)(first)
        self.activation = None if is_gelu(activation) else activation
        self._heads: int = model.config.num_attention_heads
        self._rule = Rule(causal=bool(getattr(model.config, "is_decoder", False)))

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        q, k, v = self.qkv(hidden).unflatten(1, (3, self._heads, -1)).unbind(1)
        context = attend(q, k, v, pack, self._rule).flatten(1)
        hidden = self.attention_norm(self.attention_out(context), hidden)
        if self.activation is None:
            inner = self.up(hidden, gelu=True)
        else:
            inner = self.activation(self.up(hidden))
        result: Tensor = self.output_norm(self.down(inner), hidden)
        return result


class _AddAndNorm(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, eps: float) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self._eps = eps

    def forward(self, update: Tensor, residual: Tensor) -> Tensor:
        """It may overwrite `update`."""
        total = update.add_(residual) if update.dtype == residual.dtype else update + residual
        return F.layer_norm(total, self.weight.shape, self.weight, self.bias, self._eps)
