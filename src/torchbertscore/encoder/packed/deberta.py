"""DeBERTa, packed. Its attention bypasses transformers' interface, so we run its layers ourselves.

The logit of query i and key j adds q_i . K[i - j] and k_j . Q[i - j], where K and Q project a
table of relative positions (He et al., 2021). They do not depend on the text, so they are
projected once at load, and only the rows within a text's reach are multiplied.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchbertscore.encoder.device import upload
from torchbertscore.encoder.packed.attention import Pack, Rule, attend
from torchbertscore.encoder.precision.linear import Linear
from torchbertscore.text.tokenizer import Ids


class PackedDeberta(nn.Module):
    """Takes over a `DebertaModel` or a `DebertaV2Model`."""

    rows: Tensor  # [limit, limit]: the table's row for query i and key j

    def __init__(self, model: Any, limit: int) -> None:
        super().__init__()
        _fuse_norms(model)
        encoder = model.encoder
        table = encoder.get_rel_embedding()  # [2 * span, width]
        distances = encoder.get_rel_pos(torch.empty(1, limit, 1)).reshape(limit, limit)
        rows = (distances + len(table) // 2).clamp(0, len(table) - 1)
        self.register_buffer("rows", rows)
        self._reach = list(zip(rows[0].tolist(), rows[:, 0].tolist(), strict=True))
        self.embeddings = model.embeddings
        self.conv = getattr(encoder, "conv", None)
        self.layers = nn.ModuleList(_Layer(layer, table) for layer in encoder.layer)

    def forward(self, ids: Ids, pack: Pack, every_layer: bool) -> list[Tensor]:
        """Hidden states `[1, tokens, width]`: the last, or all of them."""
        inputs = {"input_ids": ids, "position_ids": pack.steps}
        states = [self.embeddings(**{k: upload(v[None], pack.device) for k, v in inputs.items()})]
        for index, layer in enumerate(self.layers):
            hidden = layer(states[-1], pack, self._rows_for)
            if index == 0 and self.conv is not None:
                hidden = self._convolve(states[-1], hidden, pack)
            states = [*states, hidden] if every_layer else [hidden]
        return states

    def _rows_for(self, length: int) -> tuple[slice, Tensor]:
        """The part of the table that a text reaches, and each pair's row within that part."""
        low, high = self._reach[length - 1]
        return slice(low, high + 1), self.rows[:length, :length] - low

    def _convolve(self, embedded: Tensor, hidden: Tensor, pack: Pack) -> Tensor:
        """The convolution beside the first layer, which must not reach into the next text."""
        assert self.conv is not None
        parts = []
        for tokens, length in pack.runs:
            run = [x[0, tokens].unflatten(0, (-1, length)) for x in (embedded, hidden)]
            parts.append(self.conv(*run, run[0].new_ones(run[0].shape[:2])).flatten(0, 1))
        return torch.cat(parts)[None]


class _Layer(nn.Module):
    position_keys: Tensor | None  # [heads, 2 * span, head width], scaled
    position_queries: Tensor | None

    def __init__(self, layer: Any, table: Tensor) -> None:
        super().__init__()
        attention = layer.attention.self
        self._heads: int = attention.num_attention_heads
        terms = attention.pos_att_type
        self._scale = (attention.attention_head_size * (1 + len(terms))) ** -0.5
        self.qkv = _fused_projection(attention)
        shared = getattr(attention, "share_att_key", False)
        for name, term, choices in (
            ("position_keys", "c2p", ["key_proj"] if shared else ["pos_key_proj", "pos_proj"]),
            (
                "position_queries",
                "p2c",
                ["query_proj"] if shared else ["pos_query_proj", "pos_q_proj"],
            ),
        ):
            projected = None
            if term in terms:
                project = next(getattr(attention, c) for c in choices if hasattr(attention, c))
                by_head = project(table).unflatten(1, (self._heads, -1)).transpose(0, 1)
                projected = (by_head * self._scale).contiguous()
            self.register_buffer(name, projected)
        self.attention_output = layer.attention.output
        self.intermediate = layer.intermediate
        self.output = layer.output
        del layer.attention.self  # its weights were copied

    def forward(self, hidden: Tensor, pack: Pack, rows_for: Any) -> Tensor:
        def bias(q: Tensor, k: Tensor) -> Tensor:
            part, rows = rows_for(q.shape[2])
            total = q.new_zeros((), dtype=torch.float32)
            if self.position_keys is not None:
                total = total + _relative(q, self.position_keys[:, part], rows)
            if self.position_queries is not None:
                total = total + _relative(k, self.position_queries[:, part], rows.T).mT
            return total

        q, k, v = self.qkv(hidden[0]).unflatten(1, (3, self._heads, -1)).unbind(1)
        context = attend(q, k, v, pack, Rule(self._scale, bias=bias)).flatten(1)[None]
        hidden = self.attention_output(context, hidden)
        result: Tensor = self.output(self.intermediate(hidden), hidden)
        return result


def _relative(x: Tensor, table: Tensor, rows: Tensor) -> Tensor:
    """`x[b, h, i] . table[h, rows[i, j]]`, as `[texts, heads, length, length]`."""
    products = torch.einsum("bhid,hrd->bhir", x, table.to(x.dtype))
    return products.gather(-1, rows.expand(*x.shape[:2], -1, -1))


def _fused_projection(attention: Any) -> Linear:
    """One linear layer that gives all queries, then all keys, then all values."""
    if hasattr(attention, "in_proj"):  # the first DeBERTa interleaves them by head
        by_head = attention.in_proj.weight.unflatten(0, (attention.num_attention_heads, 3, -1))
        weight = by_head.transpose(0, 1).flatten(0, 2)
        bias = torch.cat([attention.q_bias, torch.zeros_like(attention.q_bias), attention.v_bias])
    else:
        parts = (attention.query_proj, attention.key_proj, attention.value_proj)
        weight, bias = torch.cat([p.weight for p in parts]), torch.cat([p.bias for p in parts])
    return Linear(weight, bias)


def _fuse_norms(model: nn.Module) -> None:
    """The first DeBERTa spells its layer norm out in seven operations."""
    for name, old in list(model.named_modules()):
        if type(old).__name__ == "DebertaLayerNorm":
            spelled: Any = old
            norm = nn.LayerNorm(len(spelled.weight), spelled.variance_epsilon)
            norm.weight, norm.bias = spelled.weight, spelled.bias
            model.set_submodule(name, norm)
