"""Which texts share a forward pass, and where in a shared tensor (a slab) their embeddings lie."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.encoder.device import send, upload
from torchbertscore.text.tokenizer import Ids

MAX_PADDING = 0.1  # of a padded batch
_MOST_SLICES = 16  # for each slab. With more, one gather of its rows is quicker


class Span(NamedTuple):
    """One text's unit-length embeddings: rows `start` to `start + length` of a slab."""

    slab: Tensor  # [tokens, layers, width], float32
    start: int
    length: int

    @property
    def rows(self) -> Tensor:
        return self.slab[self.start : self.start + self.length]


def packs(lengths: Sequence[int], batch_tokens: int) -> Iterator[list[int]]:
    """Positions, longest first, in packs of about equal size within the budget."""
    left = sum(lengths)
    order = _longest_first(lengths)
    start = 0
    while start < len(order):
        even_size = left / -(-left // batch_tokens)
        stop, size = start + 1, lengths[order[start]]
        while stop < len(order) and size < even_size:
            if size + lengths[order[stop]] > batch_tokens:
                break
            size += lengths[order[stop]]
            stop += 1
        yield order[start:stop]
        start, left = stop, left - size


def padded_batches(
    lengths: Sequence[int], batch_tokens: int, padding: float = 1.0, shortest: int = 1
) -> Iterator[list[int]]:
    """Positions, longest first, in batches of which at most the fraction `padding` is padding.

    `shortest` is the length that the model itself pads every text to.
    """
    batch: list[int] = []
    real = 0
    for index in _longest_first(lengths):
        if batch:
            rows, longest = len(batch) + 1, lengths[batch[0]]
            too_large = rows * max(longest, shortest) > batch_tokens
            if too_large or real + lengths[index] < (1 - padding) * rows * longest:
                yield batch
                batch, real = [], 0
        batch.append(index)
        real += lengths[index]
    if batch:
        yield batch


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)


def in_batches(
    texts: Sequence[Ids], batches: Iterator[list[int]], run: Callable[[list[Ids]], list[Span]]
) -> list[Span]:
    spans: dict[int, Span] = {}
    for batch in batches:
        spans.update(zip(batch, run([texts[index] for index in batch]), strict=True))
    return [spans[index] for index in range(len(texts))]


def pad(texts: Sequence[Ids], pad_id: int, device: torch.device) -> dict[str, Tensor]:
    lengths = np.array([len(text) for text in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = np.concatenate(texts)
    return {
        "input_ids": upload(ids, device),
        "attention_mask": upload(mask.astype(np.int64), device),
    }


def unpad(states: Sequence[Tensor], texts: Sequence[Ids]) -> list[Span]:
    longest = max(map(len, texts))
    slab = unit_slab([state[:, :longest] for state in states])
    return [Span(slab, row * longest, len(text)) for row, text in enumerate(texts)]


def unit_slab(states: Sequence[Tensor]) -> Tensor:
    """From a `[texts, length, width]` for each layer to `[tokens, layers, width]` of length 1."""
    stacked = states[0][:, :, None] if len(states) == 1 else torch.stack(list(states), 2)
    return F.normalize(stacked.flatten(0, 1).float(), dim=-1)


def join(spans: Sequence[Span], device: torch.device) -> tuple[Tensor, NDArray[np.int64]]:
    """The same embeddings in one new slab on `device`, and each span's start in it."""
    slabs, old_starts, old_lengths = zip(*spans, strict=True)
    numbers: dict[int, int] = {}
    owners = np.array([numbers.setdefault(id(slab), len(numbers)) for slab in slabs])
    order = np.lexsort((old_starts, owners))
    starts, lengths = np.array(old_starts)[order], np.array(old_lengths)[order]
    stops, places = starts + lengths, lengths.cumsum() - lengths
    # Neighbours in a slab move in one copy.
    is_apart = (np.diff(owners[order]) != 0) | (starts[1:] != stops[:-1])
    first, last = np.append(True, is_apart), np.append(is_apart, True)
    distinct = list({id(slab): slab for slab in slabs}.values())
    if first.sum() > _MOST_SLICES * len(distinct) and all(s.device == device for s in distinct):
        rows = upload(np.repeat(starts - places, lengths) + np.arange(lengths.sum()), device)
        counts = np.bincount(owners[order], lengths).astype(np.int64).tolist()
        parts = [s.index_select(0, r) for s, r in zip(distinct, rows.split(counts), strict=True)]
    else:
        runs = zip(order[first].tolist(), starts[first].tolist(), stops[last].tolist(), strict=True)
        parts = [send(slabs[k][start:stop], device) for k, start, stop in runs]
    return torch.cat(parts), places[order.argsort()]
