"""transformers' own model on a pack: either padded, or on `[1, tokens]` with our attention."""

from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchbertscore.encoder.batching import pad
from torchbertscore.encoder.device import upload
from torchbertscore.encoder.families import Family
from torchbertscore.encoder.linear import InPlaceGelu, is_gelu
from torchbertscore.encoder.packed.attention import Pack, Rule, attend
from torchbertscore.text.tokenizer import Ids

_IMPLEMENTATION = "torchbertscore_packed"

# The current pack. Not every family passes extra arguments down to its attention.
_pack: ContextVar[Pack] = ContextVar("pack")


class PaddedModel(nn.Module):
    """Runs a model as it is, on a padded batch."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.padding = 0.0  # the fraction of a batch that may be padding
        # Longformer and LED pad each text to this length themselves.
        self.shortest = int(np.max(getattr(model.config, "attention_window", 1)))

    def forward(self, ids: Ids, pack: Pack, every_layer: bool) -> list[Tensor]:
        """Hidden states `[1, tokens, width]`, without the padding: the last, or all of them."""
        ends, longest = pack.offsets[1:-1], pack.lengths[0]
        pad_id = getattr(self.model.config, "pad_token_id", None) or 0
        inputs = pad(np.split(ids, ends), pad_id, pack.device)
        if pack.types is not None:
            inputs["token_type_ids"] = pad(np.split(pack.types, ends), 0, pack.device)["input_ids"]
        real = np.flatnonzero(np.arange(longest) < np.array(pack.lengths)[:, None])
        rows, states = upload(real, pack.device), _hidden_states(self.model, inputs, every_layer)
        return [state[:, :longest].flatten(0, 1).index_select(0, rows)[None] for state in states]


class PackedModel(nn.Module):
    """Takes a model over, so that it can no longer run on ordinary batches."""

    def __init__(self, model: Any, family: Family) -> None:
        from transformers import AttentionInterface

        super().__init__()
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        for module in model.modules():
            if hasattr(module, "config"):
                module.config.update({"_attn_implementation": _IMPLEMENTATION})
            if getattr(module, "has_relative_attention_bias", False):
                module.compute_bias = partial(_bias_of_longest, module.compute_bias)
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if is_gelu(module):
                model.set_submodule(name, InPlaceGelu())
        # A pack has no padding, and looking for some would wait for the device.
        model.warn_if_padding_and_no_attention_mask = lambda *_: None
        if family.packing == "table":
            model.embed_positions = _PositionTable(model.embed_positions)
        self.model = model
        self._family = family
        self._skipped_id = model.config.pad_token_id if family.roberta_positions else None

    def forward(self, ids: Ids, pack: Pack, every_layer: bool) -> list[Tensor]:
        """Hidden states `[1, tokens, width]`: the last, or all of them."""
        inputs = {"input_ids": upload(ids[None], pack.device)}
        if self._family.packing == "positions":
            positions = pack.positions(ids, self._skipped_id)
            inputs["position_ids"] = upload(positions[None], pack.device)
        # transformers 4 would take them from a buffer that is only as long as one text.
        if hasattr(getattr(self.model, "embeddings", None), "token_type_ids"):
            inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
        if pack.types is not None:
            inputs["token_type_ids"] = upload(pack.types[None], pack.device)
        token = _pack.set(pack)
        try:
            return _hidden_states(self.model, inputs, every_layer)
        finally:
            _pack.reset(token)


def _hidden_states(model: Any, inputs: dict[str, Tensor], every_layer: bool) -> list[Tensor]:
    output = model(**inputs, output_hidden_states=every_layer, return_dict=True)
    earlier = (output.hidden_states or ())[:-1] if every_layer else ()
    return [*earlier, output.last_hidden_state]


def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head width]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    def bias(q: Tensor, k: Tensor) -> Tensor:
        assert position_bias is not None
        return position_bias[..., : q.shape[2], : k.shape[2]]

    rule = Rule(
        scale=scaling,
        causal=bool(getattr(module, "is_causal", False)),
        reach=None if sliding_window is None else sliding_window - 1,
        bias=None if position_bias is None else bias,
    )
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return attend(q, k, v, _pack.get(), rule)[None], None


def _bias_of_longest(compute_bias: Any, *_: Any, **__: Any) -> Any:
    """T5's position bias for the longest text, of which each other text's is a corner.

    For the whole pack it would be tokens x tokens.
    """
    longest = _pack.get().lengths[0]
    return compute_bias(longest, longest)


class _PositionTable(nn.Module):
    """BART's kind of position embedding, which takes no positions from its caller."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.weight = table.weight
        self._offset: int = getattr(table, "offset", 0)

    def forward(self, *_: Any, **__: Any) -> Tensor:
        pack = _pack.get()
        rows: Tensor = self.weight[upload(pack.steps + self._offset, pack.device)]
        return rows
