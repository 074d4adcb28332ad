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

from torchbertscore.encoder.device import CPU, upload
from torchbertscore.encoder.families import Family, LayerNames
from torchbertscore.encoder.linear import Linear, is_gelu, round_rows
from torchbertscore.encoder.loading import own_copy
from torchbertscore.encoder.packed.attention import Pack, Rule, attend
from torchbertscore.text.tokenizer import Ids

Read = Callable[..., Tensor]  # gives a tensor by its name, or several joined into one


class PackedBert(nn.Module):
    """Takes the embeddings from transformers' model, and starts with no layers."""

    words: Tensor  # [vocabulary, embedding width]

    def __init__(self, model: Any, family: Family) -> None:
        super().__init__()
        embeddings = model.embeddings
        words = embeddings.word_embeddings.weight.data
        # Weights that were trained in float16, as RoBERTa's were, lose nothing in half the memory.
        is_half = all(np.array_equal(part.half().float(), part) for part in words.split(128))
        dtype = torch.float16 if is_half else torch.float32
        self.register_buffer("words", own_copy(words, dtype=dtype))
        self.places = embeddings.position_embeddings
        self.types = getattr(embeddings, "token_type_embeddings", None)
        # Narrow embeddings are widened before the norm in DeBERTa, and after it in ELECTRA.
        before = getattr(embeddings, "embed_proj", None)
        after = getattr(model, "embeddings_project", None)
        self.finish = nn.Sequential(*filter(None, (before, embeddings.LayerNorm, after)))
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
        inputs = np.zeros((3, rows), np.int64)
        inputs[:2, : len(ids)] = ids, pack.positions(ids, self._skipped_id)
        inputs[2, : len(ids)] = 0 if pack.types is None else pack.types
        words, places, types = upload(inputs, pack.device)
        hidden = F.embedding(words, self.words).float()
        if self.types is not None:
            hidden += self.types.weight[0] if pack.types is None else self.types(types)
        if self.places is not None:
            hidden += self.places(places)
        result: Tensor = self.finish(hidden)
        return result


class BertLayer(nn.Module):
    def __init__(self, model: Any, names: LayerNames, read: Read, index: int) -> None:
        """A layer like the first of transformers' `model`. `LookupError` means that it is not."""
        super().__init__()
        self._index = index
        first = model.get_submodule(names.stack)[0]
        unread = dict(first.named_parameters())

        def tensor(*parts: str) -> Tensor:
            stored = [read(f"{names.stack}.{index}.{part}") for part in parts]
            if [found.shape for found in stored] != [unread.pop(part).shape for part in parts]:
                raise LookupError(f"{parts[0]} has another shape than in the first layer")
            return own_copy(*stored)

        def pair(part: str) -> tuple[Tensor, Tensor]:
            return tensor(f"{part}.weight"), tensor(f"{part}.bias")

        self._heads: int = model.config.num_attention_heads
        self._rule = Rule(causal=bool(getattr(model.config, "is_decoder", False)))
        self.qkv = self._read_attention(model, names, tensor)
        self.attention_out = Linear(*pair(names.attention_out))
        self.up, self.down = Linear(*pair(names.up)), Linear(*pair(names.down))
        self.attention_norm, self.output_norm = (
            _AddAndNorm(*pair(part), first.get_submodule(part))
            for part in (names.attention_norm, names.output_norm)
        )
        activation = attrgetter(names.activation)(first)
        self.activation = None if is_gelu(activation) else activation
        if unread:  # such as the slope of a PReLU
            raise LookupError(f"this layer has no place for {min(unread)}")

    def _read_attention(self, model: Any, names: LayerNames, read: Read) -> Linear:
        """One linear layer that gives all queries, then all keys, then all values."""
        parts = (names.query, names.key, names.value)
        weight, bias = (read(*(f"{p}.{kind}" for p in parts)) for kind in ("weight", "bias"))
        return Linear(weight, bias)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        q, k, v = self.qkv(hidden).unflatten(1, (3, self._heads, -1)).unbind(1)
        context = attend(q, k, v, pack, self._attention_rule()).flatten(1)
        hidden = self.attention_norm(self.attention_out(context), hidden)
        if self.activation is None:
            inner = self.up(hidden, gelu=True)
        else:
            inner = self.activation(self.up(hidden))
        result: Tensor = self.output_norm(self.down(inner), hidden)
        return result

    def _attention_rule(self) -> Rule:
        return self._rule


class _AddAndNorm(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, like: Any) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self._eps: float = like.eps if hasattr(like, "eps") else like.variance_epsilon

    def forward(self, update: Tensor, residual: Tensor) -> Tensor:
        """It may overwrite `update`."""
        total = update.add_(residual) if update.dtype == residual.dtype else update + residual
        return F.layer_norm(total, self.weight.shape, self.weight, self.bias, self._eps)
