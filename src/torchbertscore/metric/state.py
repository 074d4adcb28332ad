"""The stored form of a batch, and an index of a metric's batches.

A batch is a uint8 tensor of JSON, since tensors are what torchmetrics and checkpoints can hold.
"""

import json
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from torchbertscore.inputs import Examples
from torchbertscore.io.formats import check_stamp, stamp
from torchbertscore.metric.loops import Place, Tag
from torchbertscore.metric.loops import Sharding as Sharding  # old pickles look for it here

_VERSION = 3  # 2 added `sources`, and all of the origin but `loader`; 3 added `keeps_order`


@dataclass(frozen=True)
class Batch:
    examples: Examples
    place: Place
    rank: int | None = None  # that made the update, under torch.distributed
    ranks: int = 1
    restored: bool = False  # from a checkpoint or a pickle

    @property
    def tag(self) -> Tag:
        return Tag(self.place.loader, self.place.run, self.restored)

    def encode(self) -> Tensor:
        sharding = self.place.sharding and vars(self.place.sharding)
        content = {
            **stamp("batch", _VERSION),
            **vars(self.place),
            "sharding": sharding,
            "rank": self.rank,
            "ranks": self.ranks,
            "restored": self.restored,
            **vars(self.examples),
        }
        return as_tensor(json.dumps(content).encode("ascii"))

    @classmethod
    def decode(cls, stored: Tensor | bytes) -> "Batch":
        try:
            content = json.loads(stored if isinstance(stored, bytes) else as_bytes(stored))
        except (ValueError, AttributeError):
            content = {}
        check_stamp(content, "batch", _VERSION, "the metric's state")
        get = content.get
        references = [tuple(texts) for texts in content["references"]]
        examples = Examples(get("predictions"), references, *map(get, ("ids", "groups", "sources")))
        sharding = get("sharding") and Sharding(**content["sharding"])
        place = Place(get("loader"), get("run"), get("step"), get("size"), sharding)
        return cls(examples, place, get("rank"), get("ranks", 1), get("restored", False))


def as_bytes(batch: Tensor) -> bytes:
    return batch.cpu().numpy().tobytes()


def as_tensor(batch: bytes) -> Tensor:
    return torch.frombuffer(bytearray(batch), dtype=torch.uint8)


class BatchIndex:
    """A list of batches by tag, so that a validation never reads the batches of training."""

    def __init__(self, batches: list[Tensor]) -> None:
        self._batches = batches
        self._by_tag: dict[Tag, list[Tensor]] = {}
        for batch in batches:
            self._by_tag.setdefault(Batch.decode(batch).tag, []).append(batch)

    def is_of(self, batches: list[Tensor]) -> bool:
        """torchmetrics may replace or empty the list behind our back."""
        return batches is self._batches and len(batches) == sum(map(len, self._by_tag.values()))

    @property
    def tags(self) -> set[Tag]:
        return set(self._by_tag)

    def append(self, batch: Tensor, tag: Tag) -> None:
        self._batches.append(batch)
        self._by_tag.setdefault(tag, []).append(batch)

    def select(self, tags: Set[Tag]) -> list[Tensor]:
        return _joined(part for tag, part in self._by_tag.items() if tag in tags)

    def remove(self, is_over: Callable[[Tag], bool]) -> int:
        gone = _joined(self._by_tag.pop(tag) for tag in list(self._by_tag) if is_over(tag))
        ids, start = set(map(id, gone)), len(self._batches) - len(gone)
        if not ids.issuperset(map(id, self._batches[start:])):  # they are not the latest
            start = 0
        self._batches[start:] = [batch for batch in self._batches[start:] if id(batch) not in ids]
        return len(gone)


def _joined(parts: Iterable[list[Tensor]]) -> list[Tensor]:
    return list(chain.from_iterable(parts))
