"""Embeddings as stretches of shared tensors, and moving them without waiting for the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Span(NamedTuple):
    """One text's unit-length embeddings: rows `start` to `start + length` of a slab."""

    slab: Tensor  # [tokens, layers, width], float32
    start: int
    length: int

    @property
    def rows(self) -> Tensor:
        return self.slab[self.start : self.start + self.length]

    @property
    def nbytes(self) -> int:
        return self.length * self.slab.shape[1] * self.slab.shape[2] * self.slab.element_size()


def join(spans: Sequence[Span], device: torch.device) -> list[Span]:
    """The same embeddings in one new slab on `device`. Neighbours in a slab move in one copy."""
    slabs: dict[int, int] = {}
    places = [(slabs.setdefault(id(span.slab), len(slabs)), span.start) for span in spans]
    runs: list[Span] = []
    starts, total = [0] * len(spans), 0
    for index in sorted(range(len(spans)), key=places.__getitem__):
        span = spans[index]
        starts[index], total = total, total + span.length
        if runs and runs[-1].slab is span.slab and runs[-1].start + runs[-1].length == span.start:
            runs[-1] = Span(span.slab, runs[-1].start, runs[-1].length + span.length)
        else:
            runs.append(span)
    slab = torch.cat([run.rows.to(device, non_blocking=device.type == "cuda") for run in runs])
    return [Span(slab, start, span.length) for start, span in zip(starts, spans, strict=True)]


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_host(tensor: Tensor) -> Tensor:
    """A host copy. From CUDA it is pinned, and complete only in the order of the stream."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)
