"""The stored form of a batch, and how all ranks' batches become one list of examples.

A batch is a uint8 tensor of JSON, since tensors are what torchmetrics and checkpoints can hold.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchbertscore.inputs import Examples
from torchbertscore.io.formats import check_stamp, stamp

_VERSION = 1

TRAINING = -1

# Which dataloader a batch came from: its index, TRAINING, or None outside a known loop.
Loader = int | None


@dataclass(frozen=True)
class Sharding:
    """How a `DistributedSampler` dealt a dataloader's samples to this rank."""

    rank: int
    replicas: int
    size: int  # of the data set: a sample at this position or beyond is padding
    samples: int  # that this rank gets to see

    def position(self, row: int) -> int:
        return self.rank + row * self.replicas


@dataclass
class Collected:
    """One rank's examples from one dataloader."""

    rows: list[tuple[str, tuple[str, ...], Any, Any]] = field(default_factory=list)
    positions: list[int] | None = None  # in the sampler's order over all ranks
    doubt: str | None = None  # why padding may remain


def encode_batch(examples: Examples, loader: Loader) -> Tensor:
    content = stamp("batch", _VERSION) | {"loader": loader} | vars(examples)
    return torch.frombuffer(bytearray(json.dumps(content), "ascii"), dtype=torch.uint8)


def decode_batch(batch: Tensor) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(batch_bytes(batch))
    except (ValueError, AttributeError):
        content = {}
    check_stamp(content, "batch", _VERSION, "the metric's state")
    return content


def batch_bytes(batch: Tensor) -> bytes:
    return batch.cpu().numpy().tobytes()


def collect(
    batches: Iterable[Tensor], shardings: Mapping[int, Sharding | str]
) -> dict[Loader, Collected]:
    """This rank's examples by dataloader, without the sampler's padding.

    A string in `shardings` says why that dataloader's padding cannot be found.
    """
    found: dict[Loader, Collected] = {}
    for batch in map(decode_batch, batches):
        absent = [None] * len(batch["predictions"])
        found.setdefault(batch["loader"], Collected()).rows += zip(
            batch["predictions"],
            map(tuple, batch["references"]),
            batch["ids"] or absent,
            batch["groups"] or absent,
            strict=True,
        )
    for loader, sharding in shardings.items():
        if loader in found and found[loader].rows[0][2] is None:  # ids make repeats harmless
            _drop_padding(found[loader], sharding, loader)
    return found


def _drop_padding(collected: Collected, sharding: Sharding | str, loader: int) -> None:
    count = len(collected.rows)
    if isinstance(sharding, str):
        collected.doubt = sharding
    elif count == sharding.samples:
        positions = map(sharding.position, range(count))
        collected.positions = [position for position in positions if position < sharding.size]
        del collected.rows[len(collected.positions) :]
    elif loader == TRAINING and count < sharding.samples:
        return  # the epoch is still under way
    elif sharding.position(sharding.samples - 1) >= sharding.size:
        passed = f"{count} examples for {sharding.samples} samples"
        collected.doubt = f"rank {sharding.rank} passed {passed}"


def merge(ranks: Sequence[Mapping[Loader, Collected]], loaders: Sequence[Loader]) -> Examples:
    """The examples of `loaders` on all ranks: in id order, the sampler's order, or by rank."""
    rows: list[Any] = []
    for loader in loaders:
        parts = [rank[loader] for rank in ranks if loader in rank]
        found = [row for part in parts for row in part.rows]
        if all(part.positions is not None for part in parts):
            # Tensor-parallel replicas hold the same positions, and the first counts.
            positions = [position for part in parts for position in part.positions or []]
            first = dict(zip(reversed(positions), reversed(found), strict=True))
            found = [first[position] for position in sorted(first)]
        rows += found
    predictions, references, ids, groups = ([row[k] for row in rows] for k in range(4))
    named = len(ids) - ids.count(None)
    if 0 < named < len(ids):
        raise ValueError(
            f"{named} of {len(ids)} examples came with ids; pass ids in every update, or in none"
        )
    has_groups = any(label is not None for label in groups)
    return Examples(
        predictions, references, ids if named else None, groups if has_groups else None
    ).by_id()
