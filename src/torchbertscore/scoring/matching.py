"""From embeddings to precision and recall: token weights, and greedy matching in bounded blocks."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.encoder import Span, join, padded_batches, upload
from torchbertscore.text.tokenizer import Ids, Tokenizes, Tokens

_SIMILARITIES_PER_TOKEN = 1024  # a block of similarities takes about as much memory as a pack

Weighting = Callable[[Ids], NDArray[np.float64]]


class Frequencies(NamedTuple):
    documents: int
    counts: Mapping[int, int]  # for each token, the documents that contain it

    @classmethod
    def total(cls, parts: Sequence["Frequencies"]) -> "Frequencies":
        counts = sum((Counter(part.counts) for part in parts), Counter[int]())
        return cls(sum(part.documents for part in parts), dict(counts))

    def digest(self) -> bytes:
        table = np.array([(-1, self.documents), *sorted(self.counts.items())], np.int64)
        return hashlib.sha256(table.tobytes()).digest()


def lookup(weights: Mapping[int, float], default: float) -> Weighting:
    known = sorted(weights)
    keys = np.array([*known, np.iinfo(np.int64).max], dtype=np.int64)
    values = np.array([*(weights[key] for key in known), default], dtype=np.float64)

    def weigh(ids: Ids) -> NDArray[np.float64]:
        places = np.searchsorted(keys, ids)
        return np.where(keys[places] == ids, values[places], default)

    return weigh


def weighting_for(tokenizer: Tokenizes, frequencies: Frequencies | None) -> Weighting:
    """1 for each token, or `log((N + 1) / (df + 1))`; and 0 for CLS and SEP."""
    if frequencies is None:
        return lambda ids: np.where(tokenizer.is_marker(ids), 0.0, 1.0)
    total = frequencies.documents + 1
    idf = {token: math.log(total / (count + 1)) for token, count in frequencies.counts.items()}
    rarity = lookup(idf, default=math.log(total))
    return lambda ids: np.where(tokenizer.is_marker(ids), 0.0, rarity(ids))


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
        cls, texts: list[Tokens], spans: list[Span], weighting: Weighting, device: torch.device
    ) -> tuple["Bank", NDArray[np.bool_]]:
        """The bank, in which each text's weights add up to 1; and which texts had no weight.

        Such a text is weighted evenly over its content, where bert-score divides by 0.
        """
        slab, starts = join(spans, device)
        lengths = np.array([span.length for span in spans])
        firsts = lengths.cumsum() - lengths
        weights = weighting(np.concatenate([text.ids for text in texts]))
        weightless = np.add.reduceat(weights, firsts) == 0
        for k in np.flatnonzero(weightless).tolist():
            weights[firsts[k] + texts[k].start : firsts[k] + texts[k].stop] = 1
        weights /= np.repeat(np.add.reduceat(weights, firsts), lengths)
        shares = upload(weights.astype(np.float32), device)
        places = upload(np.stack([starts, firsts, lengths], 1), device)
        return cls(slab, shares, places, starts, lengths), weightless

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
        if len(texts) == 1:
            embeddings, weights = self.text(texts[0])
            return embeddings[None], weights[None]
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
    blocks = list(padded_batches(longer.tolist(), batch_tokens // layers))
    parts = []
    for block in blocks:
        (pred, pred_weights), (ref, ref_weights) = map(bank.padded, (preds[block], refs[block]))
        by_pred, by_ref = _best("bpld,brld->blpr", pred, ref, len(block), batch_tokens)
        precision = (by_pred * pred_weights[:, None]).sum(-1)
        recall = (by_ref * ref_weights[:, None]).sum(-1)
        parts.append(torch.stack([precision, recall], -1))
    return parts[0] if len(preds) == 1 else torch.cat(parts)[_restoring(blocks, bank)]


def match_all(bank: Bank, preds: Ids, refs: Ids, batch_tokens: int) -> Tensor:
    """Precision and recall of every prediction against every reference: `[p, r, layers, 2]`."""
    pred_blocks = list(padded_batches(bank.lengths[preds].tolist(), batch_tokens // 4))
    ref_blocks = list(padded_batches(bank.lengths[refs].tolist(), batch_tokens // 4))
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


def _restoring(blocks: list[list[int]], bank: Bank) -> Tensor:
    return upload(np.argsort(np.concatenate(blocks)), bank.embeddings.device)
