"""Getting at a data set's rows one at a time, and the same ones whenever they are read."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchbertscore.hf.borrowing import random_state_kept, seed_generators

_LONGEST_STREAM = 1_000_000  # rows. A stream is read to its end, which an endless one never has
_END = object()


class Rows:
    """A data set or a stream, by position. It keeps no row, so media stay where they are.

    A data set that draws random numbers gives the same rows on every rank and at every reading,
    and takes nothing from training's random stream.
    """

    def __init__(self, dataset: Any, name: str) -> None:
        if isinstance(dataset, str | Mapping) or hasattr(dataset, "iloc"):
            raise TypeError(f"{name} is {dataset!r:.60}; expected a data set or a list of dicts")
        self._dataset, self.name = dataset, name
        self.is_stream = is_stream(dataset)
        self._stream: Iterator[Any] = iter(())
        self._position = -1  # of the row that the stream gave last

    def positions(self, most: int | None = None) -> list[int]:
        """Those of all rows, or of a fixed sample of `most` of them."""
        count = self._count_stream() if self.is_stream else len(self._dataset)
        if most is None or most >= count:
            return list(range(count))
        return sorted(random.Random(0).sample(range(count), most))

    def __getitem__(self, position: int) -> Any:
        if type(self._dataset) is list:
            return self._dataset[position]
        with random_state_kept():
            if not self.is_stream:
                seed_generators(position)
                return self._dataset[position]
            if position <= self._position:
                self._position = -1
            while self._position < position:
                if (row := self._next()) is _END:
                    raise ValueError(
                        f"{self.name} ended before row {position}, which it had before; a stream "
                        "must give the same rows each time"
                    )
            return row

    def _next(self) -> Any:
        self._position += 1
        seed_generators(self._position)
        if self._position == 0:
            self._stream = iter(self._dataset)
        return next(self._stream, _END)

    def _count_stream(self) -> int:
        self._position = -1
        with random_state_kept():
            while self._next() is not _END:
                if self._position == _LONGEST_STREAM:
                    raise ValueError(
                        f"{self.name} is a stream of more than {_LONGEST_STREAM:,} rows; pass a "
                        "part of it, such as stream.take(1000)"
                    )
        return self._position


def is_stream(dataset: Any) -> bool:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, torch.utils.data.IterableDataset) or not is_indexed


def content_id(dataset: Any) -> str | None:
    """What identifies the rows of a `datasets.Dataset`. Of other data sets nothing does."""
    fingerprint = getattr(dataset, "_fingerprint", None)
    return fingerprint if fingerprint and dataset.format["type"] != "custom" else None


def with_dropped_rows(dataset: Any, name: str, max_length: int) -> Any:
    """A data set that TRL has prepared, with the rows that it dropped for a long prompt.

    Filtering only hides rows: the table, or the stream below the filter, still has them.
    """

    def was_dropped(row: Mapping[str, Any]) -> bool:
        if "prompt_ids" in row:  # DPOTrainer's
            return len(row["prompt_ids"]) >= max_length
        labels = row.get("labels", ())
        return len(labels) == max_length and max(labels) < 0

    if content_id(dataset) and dataset.data.num_rows > len(dataset):
        whole = type(dataset)(dataset.data, dataset.info)
        columns = [name for name in ("prompt_ids", "labels") if name in whole.column_names]
        dropped = sum(map(was_dropped, whole.select_columns(columns))) if columns else 0
        # If yet more rows are hidden, the user has made a selection of their own.
        return whole if dropped + len(dataset) == len(whole) else dataset
    step = getattr(dataset, "_ex_iterable", None)
    while step is not None and type(step).__name__ != "FilteredExamplesIterable":
        step = getattr(step, "ex_iterable", None)
    if step is not None and any(was_dropped(row) for _, row in step.ex_iterable):
        raise ValueError(
            f"the trainer drops rows of the stream {name} whose prompts fill its max_length of "
            f"{max_length}; raise that, or give attach the stream itself as dataset="
        )
    return dataset
