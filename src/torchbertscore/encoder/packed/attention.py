"""Attention within each text of a pack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.encoder import kernels
from torchbertscore.encoder.batching import padded_batches
from torchbertscore.encoder.device import upload
from torchbertscore.encoder.plan import Attention

_PADDING = 0.5  # only q, k and v are padded, so fewer and larger calls win
_MOST_TEXTS = 65_535  # the side of a CUDA grid


@dataclass(frozen=True)
class Pack:
    """Texts laid end to end, longest first."""

    lengths: Sequence[int]
    device: torch.device
    attention: Attention = "by length"
    types: NDArray[np.int64] | None = None  # each token's type, unless all are 0

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        return np.cumsum([0, *self.lengths])

    @cached_property
    def steps(self) -> NDArray[np.int64]:
        """Each token's place in its own text."""
        return np.arange(self.offsets[-1]) - np.repeat(self.offsets[:-1], self.lengths)

    def positions(self, ids: NDArray[np.int64], pad_id: int | None) -> NDArray[np.int64]:
        """Position ids. With `pad_id` they are RoBERTa's, which start after it and skip it."""
        if pad_id is None:
            return self.steps
        counted = np.concatenate([[0], np.cumsum(ids != pad_id)])
        places = counted[1:] - np.repeat(counted[self.offsets[:-1]], self.lengths)
        return np.where(ids != pad_id, places + pad_id, pad_id)

    @cached_property
    def runs(self) -> list[tuple[slice, int]]:
        """The tokens and the length of each run of equally long texts."""
        runs, start = [], 0
        for length, texts in groupby(self.lengths):
            stop = start + length * len(list(texts))
            runs.append((slice(start, stop), length))
            start = stop
        return runs

    @cached_property
    def boundaries(self) -> Tensor:
        return upload(self.offsets.astype(np.int32), self.device)

    @cached_property
    def paddings(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each batch of similar lengths: the tokens to take, which are real, and where."""
        batches = []
        for texts in padded_batches(self.lengths, 2 * int(self.offsets[-1]), _PADDING):
            lengths = np.array([self.lengths[text] for text in texts])[:, None]
            steps = np.arange(lengths[0, 0])
            # A text is padded with its own last token, so an overflow never reaches another.
            tokens = self.offsets[texts][:, None] + np.minimum(steps, lengths - 1)
            arrays = (tokens, steps < lengths, np.flatnonzero(steps < lengths))
            take, real, keep = (upload(array, self.device) for array in arrays)
            batches.append((take, real, keep))
        return batches


@dataclass(frozen=True)
class Rule:
    """How a layer attends."""

    scale: float | None = None
    causal: bool = False
    reach: int | None = None  # the furthest token attended to, on either side
    bias: Callable[[Tensor, Tensor], Tensor] | None = None  # from q and k, added to the logits


def attend(q: Tensor, k: Tensor, v: Tensor, pack: Pack, rule: Rule) -> Tensor:
    """All are `[tokens, heads, head width]`. Any rows after the pack's end give zeros."""
    dtype = torch.float32 if pack.attention == "by length" else v.dtype
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    # The variable-length kernels take no bias, and in float32 no reach.
    fits = rule.bias is None and (rule.reach is None or dtype != torch.float32)
    if fits and pack.attention == "variable-length" and len(pack.lengths) <= _MOST_TEXTS:
        return by_varlen(q, k, v, pack, rule)
    parts = []
    if pack.attention == "by length":  # one call for each run of equal lengths, on views
        for tokens, length in pack.runs:
            run = [x[tokens].unflatten(0, (-1, length)) for x in (q, k, v)]
            parts.append(_batched(run, None, rule))
    else:  # a few calls on padded copies, for devices where starting a kernel is slow
        for take, real, keep in pack.paddings:
            parts.append(_batched([x[take] for x in (q, k, v)], real, rule).index_select(0, keep))
    if len(v) > pack.offsets[-1]:
        parts.append(torch.zeros_like(v[pack.offsets[-1] :]))
    return torch.cat(parts)


def by_varlen(q: Tensor, k: Tensor, v: Tensor, pack: Pack, rule: Rule) -> Tensor:
    """One call of a variable-length CUDA kernel."""
    ends, longest = pack.boundaries, pack.lengths[0]
    if q.dtype == torch.float32:
        return kernels.varlen_attention(q, k, v, ends, longest, rule.causal, rule.scale)

    from torch.nn.attention.varlen import varlen_attn

    reach = -1 if rule.reach is None else rule.reach
    window = (reach, 0 if rule.causal else reach)
    result = varlen_attn(
        q, k, v, ends, ends, longest, longest, scale=rule.scale, window_size=window
    )
    assert isinstance(result, Tensor)
    return result


def _batched(qkv: Sequence[Tensor], real: Tensor | None, rule: Rule) -> Tensor:
    """From three of `[texts, length, heads, head width]` to `[texts * length, heads, ...]`."""
    q, k, v = (x.transpose(1, 2) for x in qkv)
    length = q.shape[2]
    allowed = None if real is None else real[:, None, None, :]
    reach = length if rule.reach is None else rule.reach
    if rule.causal or reach < length - 1:
        near = torch.ones(length, length, dtype=torch.bool, device=q.device)
        near = near.tril(0 if rule.causal else reach).triu(-reach)
        if allowed is not None:  # a padded row keeps itself, so that no row is wholly masked
            near = near & allowed | torch.eye(length, dtype=torch.bool, device=q.device)
        allowed = near
    mask = allowed
    if rule.bias is not None:
        mask = rule.bias(q, k).to(q.dtype).contiguous()
        if allowed is not None:
            mask = torch.where(allowed, mask, -torch.inf)
    result = F.scaled_dot_product_attention(q, k, v, mask, scale=rule.scale)
    return result.transpose(1, 2).flatten(0, 1)
