"""Greedy matching of unit-length embeddings, in blocks of bounded size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.encoder import Span, join, upload
from torchbertscore.text.tokenizer import Ids

_SIMILARITIES_PER_TOKEN = 1024  # a block of similarities takes about as much memory as a pack


@dataclass(frozen=True)
class Bank:
    """Some texts' embeddings and weights, ready to be matched by the texts' numbers."""

    embeddings: Tensor  # [tokens, layers, width]
    weights: Tensor  # [tokens], text after text
    places: Tensor  # [texts, 3]: first embedding, first weight, length
    starts: Ids  # [texts], on the host
    lengths: Ids  # [texts], on the host

    @classmethod
    def of(
        cls, spans: Sequence[Span], weights: NDArray[np.float32], device: torch.device
    ) -> "Bank":
        slab, starts = join(spans, device)
        lengths = np.array([span.length for span in spans])
        places = np.stack([starts, lengths.cumsum() - lengths, lengths], 1)
        return cls(slab, upload(weights, device), upload(places, device), starts, lengths)

    def text(self, number: int) -> tuple[Tensor, Tensor]:
        """One text's embeddings `[tokens, layers, width]` and weights `[tokens]`."""
        length, first_weight = int(self.lengths[number]), int(self.lengths[:number].sum())
        embeddings = self.embeddings.narrow(0, int(self.starts[number]), length)
        return embeddings, self.weights.narrow(0, first_weight, length)

    def padded(self, texts: Ids) -> tuple[Tensor, Tensor]:
        """Embeddings `[texts, longest, layers, width]` and weights `[texts, longest]`.

        A text is padded with its own last token at weight 0. A repeat changes no maximum, so
        padding never competes and needs no mask.
        """
        device = self.embeddings.device
        rows, weights, lengths = self.places[upload(texts, device), :, None].unbind(1)
        steps = torch.arange(int(self.lengths[texts].max()), device=device)
        within = torch.minimum(steps, lengths - 1)
        embeddings = self.embeddings.index_select(0, (rows + within).flatten())
        return (
            embeddings.unflatten(0, within.shape),
            self.weights[weights + within] * (steps < lengths),
        )


def match_pairs(bank: Bank, preds: Ids, refs: Ids, batch_tokens: int) -> Tensor:
    """Precision and recall of `preds[i]` against `refs[i]`: `[pairs, layers, 2]`."""
    layers = bank.embeddings.shape[1]
    longer = np.maximum(bank.lengths[preds], bank.lengths[refs])
    blocks = list(_blocks(longer, batch_tokens // layers))
    parts = []
    for block in blocks:
        (pred, pred_weights), (ref, ref_weights) = map(bank.padded, (preds[block], refs[block]))
        by_pred, by_ref = _best("bpld,brld->blpr", pred, ref, len(block), batch_tokens)
        precision = (by_pred * pred_weights[:, None]).sum(-1)
        recall = (by_ref * ref_weights[:, None]).sum(-1)
        parts.append(torch.stack([precision, recall], -1))
    return torch.cat(parts)[_restoring(blocks, bank)]


def match_all(bank: Bank, preds: Ids, refs: Ids, batch_tokens: int) -> Tensor:
    """Precision and recall of every prediction against every reference: `[p, r, layers, 2]`."""
    pred_blocks = list(_blocks(bank.lengths[preds], batch_tokens // 4))
    ref_blocks = list(_blocks(bank.lengths[refs], batch_tokens // 4))
    columns = []
    for ref_block in ref_blocks:
        ref, ref_weights = bank.padded(refs[ref_block])
        parts = []
        for pred_block in pred_blocks:
            pred, pred_weights = bank.padded(preds[pred_block])
            pairs = len(pred_block) * len(ref_block)
            by_pred, by_ref = _best("apld,brld->ablpr", pred, ref, pairs, batch_tokens)
            precision = (by_pred * pred_weights[:, None, None]).sum(-1)
            recall = (by_ref * ref_weights[None, :, None]).sum(-1)
            parts.append(torch.stack([precision, recall], -1))
        columns.append(torch.cat(parts))
    return torch.cat(columns, 1)[_restoring(pred_blocks, bank)][:, _restoring(ref_blocks, bank)]


def best_matches(text: Tensor, other: Tensor, batch_tokens: int) -> tuple[Tensor, Tensor]:
    """For each row of `text` `[tokens, width]`, its best cosine in `other` and where it is."""
    rows = max(1, batch_tokens * _SIMILARITIES_PER_TOKEN // len(other))
    found = [(block @ other.T).max(1) for block in text.split(rows)]
    return torch.cat([best.values for best in found]), torch.cat([best.indices for best in found])


def with_f1(matched: NDArray[np.floating]) -> NDArray[np.float64]:
    """`[..., 2]` to `[..., 3]`. Rounding never takes a score past 1. NaN stays NaN."""
    precision, recall = np.moveaxis(matched.astype(np.float64).clip(-1, 1), -1, 0)
    total = precision + recall
    f1 = np.divide(2 * precision * recall, total, out=np.zeros_like(total), where=total != 0)
    return np.stack([precision, recall, f1.clip(-1, 1)], -1)


def _best(
    equation: str, pred: Tensor, ref: Tensor, pairs: int, batch_tokens: int
) -> tuple[Tensor, Tensor]:
    """The best cosine of each prediction token and of each reference token, a few rows a time."""
    row_size = pairs * ref.shape[1] * ref.shape[2]
    by_pred: list[Tensor] = []
    by_ref = None
    for rows in pred.split(max(1, batch_tokens * _SIMILARITIES_PER_TOKEN // row_size), dim=1):
        similarity = torch.einsum(equation, rows, ref)  # [..., rows, reference tokens]
        by_pred.append(similarity.amax(-1))
        best = similarity.amax(-2)
        by_ref = best if by_ref is None else torch.maximum(by_ref, best)
    assert by_ref is not None
    return torch.cat(by_pred, -1), by_ref


def _blocks(lengths: Ids, budget: int) -> Iterator[Ids]:
    """Positions, longest first, in blocks that fill at most `budget` tokens once padded."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        size = max(1, budget // int(lengths[order[0]]))
        yield order[:size]
        order = order[size:]


def _restoring(blocks: Sequence[Ids], bank: Bank) -> Tensor:
    return upload(np.argsort(np.concatenate(blocks)), bank.embeddings.device)
