"""DeBERTa, packed: the fused BERT layer, with relative positions in its attention.

The logit of query i and key j adds q_i . K[i - j] and k_j . Q[i - j], where K and Q project a
table of relative positions (He et al., 2021). They do not depend on the text, so they are
projected once at load, and only the distances within a text are multiplied.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchbertscore.encoder.families import LayerNames
from torchbertscore.encoder.linear import Linear
from torchbertscore.encoder.packed.attention import Pack, Rule
from torchbertscore.encoder.packed.bert import BertLayer, Read


class DebertaLayer(BertLayer):
    """For a `DebertaModel` or a `DebertaV2Model`."""

    position_keys: Tensor | None  # [heads, 2 * span, head width], scaled
    position_queries: Tensor | None
    rows: Tensor  # [2, distances]: the tables' row for each i - j, falling and rising
    conv: Any  # the convolution beside the first layer of some models

    def _read_attention(self, model: Any, names: LayerNames, read: Read) -> Linear:
        encoder = model.encoder
        self.conv = None if self._index else getattr(encoder, "conv", None)
        attention = encoder.layer[0].attention.self
        if (table := encoder.get_rel_embedding()) is None:  # [2 * span, width]
            raise LookupError("this DeBERTa has no relative positions")

        def own(name: str) -> Tensor:
            return read(f"attention.self.{name}")

        if hasattr(attention, "in_proj"):  # the first DeBERTa interleaves them by head
            by_head = own("in_proj.weight").unflatten(0, (self._heads, 3, -1))
            biases = [query := own("q_bias"), torch.zeros_like(query), own("v_bias")]
            qkv = Linear(by_head.transpose(0, 1).flatten(0, 2), torch.cat(biases))
        else:
            qkv = super()._read_attention(model, names, read)
        assert qkv.bias is not None
        self._scale = (attention.attention_head_size * (1 + len(attention.pos_att_type))) ** -0.5
        for buffer, term, third, choices in (
            ("position_queries", "p2c", 0, ("pos_query_proj", "pos_q_proj")),
            ("position_keys", "c2p", 1, ("pos_key_proj", "pos_proj")),
        ):
            projected = None
            if term in attention.pos_att_type:
                weight, bias = qkv.weight.chunk(3)[third], qkv.bias.chunk(3)[third]
                if name := next((name for name in choices if hasattr(attention, name)), None):
                    has_bias = getattr(attention, name).bias is not None
                    weight = own(f"{name}.weight")
                    bias = own(f"{name}.bias") if has_bias else torch.zeros_like(bias)
                by_head = F.linear(table, weight, bias).unflatten(1, (self._heads, -1))
                projected = (by_head.transpose(0, 1) * self._scale).contiguous()
            self.register_buffer(buffer, projected)
        keys, query = (torch.empty(1, n, 1) for n in (model.config.max_position_embeddings, 1))
        ahead = encoder.get_rel_pos(keys, query).flatten()  # for i - j = 0, -1, -2...
        rising = (torch.cat([ahead.flip(0), -ahead[1:]]) + len(table) // 2).clamp(0, len(table) - 1)
        self.register_buffer("rows", torch.stack([rising.flip(0), rising]))
        return qkv

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        result = super().forward(hidden, pack)
        for tokens, length in pack.runs if self.conv is not None else ():  # no text meets the next
            run = [x[tokens].unflatten(0, (-1, length)) for x in (hidden, result)]
            result[tokens] = self.conv(*run, run[0].new_ones(run[0].shape[:2])).flatten(0, 1)
        return result

    def _attention_rule(self) -> Rule:
        return Rule(self._scale, bias=self._position_bias)

    def _position_bias(self, q: Tensor, k: Tensor) -> Tensor:
        middle, length = self.rows.shape[1] // 2, q.shape[2]
        falling, rising = self.rows[:, middle - length + 1 : middle + length]
        terms = []
        if self.position_keys is not None:
            terms.append(_by_distance(q, self.position_keys.index_select(1, falling)))
        if self.position_queries is not None:
            terms.append(_by_distance(k, self.position_queries.index_select(1, rising)).mT)
        return sum(terms[1:], terms[0]) if terms else q.new_zeros(length, length)


def _by_distance(x: Tensor, table: Tensor) -> Tensor:
    """`x[b, h, i] . table[h, length - 1 - i + j]`, as `[texts, heads, length, length]`."""
    texts, heads, length, _ = x.shape
    products = x.transpose(0, 1).flatten(1, 2) @ table.to(x.dtype).mT  # [heads, tokens, distances]
    # Each row starts one column earlier than the last, which a shorter stride gives with no copy.
    row = 2 * length - 1
    strides = (length * row, texts * length * row, row - 1, 1)
    return products.as_strided((texts, heads, length, length), strides, length - 1)
