"""The packed forward: transformers' own model, on `[1, tokens]`, attending within each text."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from torchbertscore.encoder.device import upload
from torchbertscore.encoder.families import Family
from torchbertscore.encoder.packed.attention import Pack, Rule, attend
from torchbertscore.text.tokenizer import Ids

_IMPLEMENTATION = "torchbertscore_packed"

# The current pack. Not every family passes extra arguments down to its attention.
_pack: ContextVar[Pack] = ContextVar("pack")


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
                module.compute_bias = _BiasOfLongest(module.compute_bias)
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
            return hidden_states(self.model, inputs, every_layer)
        finally:
            _pack.reset(token)


def hidden_states(model: Any, inputs: dict[str, Tensor], every_layer: bool) -> list[Tensor]:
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


class _BiasOfLongest:
    """T5's position bias for the longest text, of which each other text's is a corner.

    For the whole pack it would be tokens x tokens.
    """

    def __init__(self, compute_bias: Any) -> None:
        self._compute_bias = compute_bias

    def __call__(self, *_: Any, **__: Any) -> Any:
        longest = _pack.get().lengths[0]
        return self._compute_bias(longest, longest)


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
