"""Examples with a `source`, its `references` and maybe a `group`, from files or the hub."""

from glob import glob
from pathlib import Path
from typing import Any

import lightning as L
from torch.utils.data import DataLoader, DistributedSampler

from torchbertscore import collate, read_examples

Example = dict[str, Any]


def from_file(
    path: str, source: str, target: str, group: str | None = None, encoding: str | None = None
) -> list[Example]:
    """Read any table that `torchbertscore score --data` reads, or all that match a pattern."""
    paths = [path] if Path(path).exists() else sorted(glob(path)) or [path]
    tables = (read_examples(name, source, target, group, encoding=encoding) for name in paths)
    return [example for table in tables for example in table]


def from_hub(
    path: str, split: str, source: str, target: str, group: str | None = None, **options: Any
) -> list[Example]:
    from datasets import load_dataset

    return read_examples(load_dataset(path, split=split, **options), source, target, group)


class TextData(L.LightningDataModule):
    def __init__(
        self,
        train: list[Example],
        validation: list[Example],
        batch_size: int,
        validation_batch_size: int,
    ) -> None:
        super().__init__()
        self.train, self.validation = train, validation
        self.batch_size, self.validation_batch_size = batch_size, validation_batch_size

    def train_dataloader(self) -> DataLoader:
        # Also on one device: its order depends on the epoch alone, so a resumed run repeats it.
        trainer = self.trainer
        sampler = DistributedSampler(self.train, trainer.world_size, trainer.global_rank)
        return DataLoader(self.train, self.batch_size, sampler=sampler, collate_fn=collate)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, self.validation_batch_size, collate_fn=collate)
