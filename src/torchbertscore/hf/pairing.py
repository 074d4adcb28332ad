"""Telling which example each row of a Trainer's predictions belongs to."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbertscore.hf.borrowing import random_state_kept

Row = tuple[Tensor, Tensor]  # predicted ids and labels

_USE_ATTACH = "To score generated answers, use torchbertscore.hf.attach(trainer)"


@dataclass(frozen=True)
class Collation:
    """What a dataloader does to its examples. The defaults are for one that can't be asked."""

    is_padding_free: bool = False  # a batch is one row, with the examples end to end
    revealing_input: Tensor | None = None  # the first example's, if it holds its labels

    @classmethod
    def of(cls, loader: Any) -> "Collation":
        """Collate the first example twice, and look."""
        try:
            with random_state_kept():
                is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
                example = next(iter(loader.dataset)) if is_stream else loader.dataset[0]
                batch = loader.collate_fn([copy.deepcopy(example) for _ in range(2)])
            inputs = torch.as_tensor(batch["input_ids"])
            labels = torch.as_tensor(batch.get("labels", inputs))
            is_real = torch.as_tensor(batch.get("attention_mask", inputs >= 0)).bool()
            first = inputs[0][is_real[0]]
        except Exception:  # not text, or a loader of the user's own. The counts are still checked
            return cls()
        if isinstance(example, Mapping) and "seq_lengths" in example:
            raise ValueError(
                "the evaluation set is packed, so each of its rows holds several examples; set "
                "eval_packing=False"
            )
        if len(labels) > 2:
            raise ValueError(
                f"the collator makes {len(labels)} rows of 2 examples, so the predictions do not "
                f"line up with the examples. {_USE_ATTACH}"
            )
        holds_labels = inputs.shape == labels.shape and _agree(inputs[0], labels[0])
        return cls(len(labels) == 1, first if holds_labels else None)

    def refuse_leak(self, rows: list[Row]) -> None:
        """A decoder-only model returns its input, so a leak shows in what it generated.

        A trainer's own `prediction_step` may have taken the labels out of the input.
        """
        if (given := self.revealing_input) is None:
            return
        windows = (ids.unfold(0, len(given), 1) for ids, _ in rows if len(ids) >= len(given))
        if self.is_padding_free or any((window == given).all(1).any() for window in windows):
            raise ValueError(
                "predict_with_generate gave a decoder-only model inputs that hold the labels, so "
                f"each prediction holds its own reference. {_USE_ATTACH} in place of ComputeMetrics"
            )


def _agree(ids: Tensor, labels: Tensor) -> bool:
    """Whether there are labels, and `ids` has each of them at the same position."""
    is_label = labels >= 0
    return len(ids) == len(labels) and bool(is_label.any() and (ids == labels)[is_label].all())


def first_sequences(predicted: Tensor, labels: Tensor) -> Tensor:
    """One row for each label. With `num_return_sequences`, an example's best beam comes first."""
    each, rest = divmod(len(predicted), len(labels))
    if rest or not each:
        raise ValueError(
            f"the Trainer gave {len(predicted)} predictions for {len(labels)} rows of labels, so "
            "they do not line up with the examples"
        )
    return predicted[::each]


def split_padding_free(rows: list[Row], dataset: Any) -> Iterator[Row]:
    """Cut rows at the lengths of the data set's examples, and check each piece against its own."""
    if not hasattr(dataset, "__len__"):
        raise ValueError(
            "a padding-free collator joins examples, and a stream does not tell where; use a "
            "collator that pads"
        )
    number = 0
    for predicted, labels in rows:
        start = 0
        while number < len(dataset) and (labels[start:] >= 0).any():
            with random_state_kept():
                ids = torch.as_tensor(dataset[number]["input_ids"])
            piece = slice(start, start + len(ids))
            if not _agree(ids, labels[piece]):
                raise ValueError(
                    f"a padding-free collator joins examples, and example {number} is not where "
                    "the data set's order and lengths put it; use a collator that pads"
                )
            yield predicted[piece], labels[piece]
            start, number = piece.stop, number + 1


def keeps_order(loader: Any) -> bool:
    """Whether the examples come in the data set's order, as far as the dataloader tells."""
    if not getattr(loader, "in_order", True) and loader.num_workers > 1:
        return False
    batches = getattr(loader, "batch_sampler", None)
    batches = getattr(batches, "batch_sampler", batches)  # inside Accelerate's share of a rank
    sampler: Iterable[int] = getattr(batches, "sampler", ())
    if not hasattr(sampler, "__len__"):  # a stream
        return True
    with random_state_kept():
        return all(position == index for position, index in enumerate(sampler))
