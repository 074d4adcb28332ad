"""Examples with a `source`, its `references` and maybe a `group`, from files or the hub."""

import csv
from pathlib import Path
from typing import Any

import lightning as L
from torch.utils.data import DataLoader, DistributedSampler

from torchbertscore import collate

Example = dict[str, Any]


def from_file(path: str, source: str, target: str, group: str | None = None) -> list[Example]:
    from datasets import Dataset, Features, Value

    suffix = Path(path).suffix.lower()
    if suffix in (".csv", ".tsv"):
        with open(path, encoding="utf-8-sig", newline="") as file:
            line = file.readline()
        separator = max(",\t;", key=line.count)
        header = next(csv.reader([line], delimiter=separator))
        _columns(header, path, source, target, group)
        # Read as text, so that "007" and "N/A" stay what they are.
        text = Features({name: Value("string") for name in header})
        rows = Dataset.from_csv(
            path, features=text, sep=separator, na_filter=False, index_col=False
        )
    elif suffix in (".jsonl", ".json"):
        rows = Dataset.from_json(path)
    elif suffix == ".parquet":
        rows = Dataset.from_parquet(path)
    else:
        raise ValueError(f"{path}: expected a .jsonl, .csv, .tsv or .parquet file")
    return _examples(rows, path, source, target, group)


def from_hub(
    path: str, split: str, source: str, target: str, group: str | None = None, **options: Any
) -> list[Example]:
    from datasets import load_dataset

    return _examples(load_dataset(path, split=split, **options), path, source, target, group)


def _columns(found: list[str], path: str, *wanted: str | None) -> list[str]:
    """The file's own spelling of each wanted column."""
    spelled = {name.strip().lower(): name for name in found}
    for name in filter(None, wanted):
        if name.lower() not in spelled:
            raise ValueError(f"{path} has no column {name!r} in its first row; found {found}")
    return [spelled[name.lower()] for name in filter(None, wanted)]


def _examples(rows: Any, path: str, source: str, target: str, group: str | None) -> list[Example]:
    columns = _columns(rows.column_names, path, source, target, group)
    examples = []
    for number, row in enumerate(rows, 1):
        if not any(row.values()):
            continue
        text, targets, *label = (row[column] for column in columns)
        references = targets if isinstance(targets, list) else [targets]
        if not references or not all(isinstance(t, str) for t in [text, *references]):
            raise ValueError(f"{path}, row {number}: {source!r} and {target!r} must hold text")
        grouped = {"group": str(label[0])} if label else {}
        examples.append({"source": text, "references": references, **grouped})
    return examples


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
