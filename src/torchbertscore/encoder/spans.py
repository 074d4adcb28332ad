"""Texts' embeddings as rows of shared tensors (slabs)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.encoder.device import send, upload

_MOST_SLICES = 16  # for each slab. With more, one gather of its rows is quicker


class Span(NamedTuple):
    """One text's unit-length embeddings: rows `start` to `start + length` of a slab."""

    slab: Tensor  # [tokens, layers, width], float32
    start: int
    length: int

    @property
    def rows(self) -> Tensor:
        return self.slab[self.start : self.start + self.length]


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
