"""Per-example results, and their file format."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.inputs import Label, label_order
from torchbertscore.io import files
from torchbertscore.io.formats import Record, check_stamp, public, stamp
from torchbertscore.results.statistics import mean_interval
from torchbertscore.settings import MEASURES, Measure, check_choice, check_count

if TYPE_CHECKING:
    import pandas as pd

_VERSION = 2  # 2 added `source`
_TENSORS = {
    "precision": torch.float32,
    "recall": torch.float32,
    "f1": torch.float32,
    "best_reference": torch.int64,
    "is_empty": torch.bool,
    "is_truncated": torch.bool,
}
_LISTS = {
    "id": "ids",
    "group": "groups",
    "source": "sources",
    "prediction": "predictions",
    "references": "references",
}


def host_tensor(values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    """An ordinary CPU tensor, whatever the caller's default device, dtype or inference mode."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device="cpu")


@public
class PairwiseScores(NamedTuple):
    """The result of `Scorer.pairwise`: three `[len(preds), len(target)]` float32 matrices."""

    precision: Tensor
    recall: Tensor
    f1: Tensor


@public
@dataclass(frozen=True, eq=False, repr=False)
class Scores(Record):
    """The score of each example, in input order, or in id order where ids were given.

    Attributes:
        precision: `[examples]`, float32, on the CPU. So are `recall` and `f1`.
        predictions: The texts that were scored.
        references: For each example, the list of its references.
        ids: The examples' ids, or `None`.
        groups: The examples' group labels, or `None`.
        best_reference: For each example, the index of the reference with the highest F1.
        is_empty: For each example, whether its prediction or a reference has no token.
        is_truncated: For each example, whether its prediction or a reference was cut.
        signature: Names everything that can change a score.
        sources: The examples' inputs or prompts, or `None`.
        frequencies: With `idf=True`, the whole run's number of references and each token's
            document frequency, which `Scorer.explain` weighs by. It is not saved in files.
    """

    precision: Tensor
    recall: Tensor
    f1: Tensor
    predictions: list[str]
    references: list[list[str]]
    ids: list[Label] | None
    groups: list[Label | None] | None
    best_reference: Tensor
    is_empty: Tensor
    is_truncated: Tensor
    signature: str
    sources: list[str | None] | None = field(default=None, kw_only=True)
    frequencies: tuple[int, Mapping[int, int]] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.predictions)

    @property
    def empty(self) -> int:
        """How many examples have an empty text."""
        return int(self.is_empty.sum())

    @property
    def truncated(self) -> int:
        """How many examples have a truncated text."""
        return int(self.is_truncated.sum())

    def mean(self, measure: Measure = "f1") -> float:
        """The mean of `"precision"`, `"recall"` or `"f1"`. NaN if there are no examples."""
        values = values_of(self, measure)
        return float(values.mean()) if len(values) else float("nan")

    def interval(
        self, measure: Measure = "f1", confidence: float = 0.95, *, seed: int = 0
    ) -> tuple[float, float]:
        """`(low, high)` for the mean, by a seeded bootstrap over the examples."""
        return mean_interval(values_of(self, measure), confidence, seed)

    def select(self, rows: Iterable[int] | Tensor) -> "Scores":
        """The examples at these positions, in this order, or those where a mask is true."""
        given = np.asarray(rows.tolist() if isinstance(rows, Tensor) else list(rows))
        if given.dtype == bool:
            if given.shape != (len(self),):
                raise ValueError(f"the mask has shape {given.shape}, for {len(self)} examples")
            given = np.flatnonzero(given)
        rows = given.tolist()
        index = host_tensor(rows, torch.int64)
        parts: dict[str, Any] = {name: getattr(self, name)[index] for name in _TENSORS}
        for name in _LISTS.values():
            column = getattr(self, name)
            parts[name] = column and [column[row] for row in rows]
        return replace(self, **parts)

    def worst(self, k: int) -> "Scores":
        """The `k` examples with the lowest F1, lowest first."""
        order = self.f1.argsort(stable=True)
        return self.select(order[: check_count("k", k, least=0)].tolist())

    def by_group(self) -> dict[Label, "Scores"]:
        """The scores of each group, in label order. Examples without a label are left out."""
        rows: dict[Label, list[int]] = {}
        for row, label in enumerate(self.groups or []):
            if label is not None:
                rows.setdefault(label, []).append(row)
        return {label: self.select(rows[label]) for label in sorted(rows, key=label_order)}

    def to_dataframe(self) -> "pd.DataFrame":
        """A pandas data frame with a row for each example."""
        import pandas as pd

        return pd.DataFrame(columns_of(self))

    def save(self, path: files.PathLike) -> None:
        """Write JSONL: a header with the format version and signature, then a line an example."""
        header = {"signature": self.signature, "examples": len(self)}
        with files.write_whole(path) as file:
            file.write(files.json_line(stamp("scores", _VERSION) | header))
            file.writelines(map(files.json_line, rows_of(self)))

    @classmethod
    def load(cls, path: files.PathLike) -> "Scores":
        """Read scores that `save` wrote."""
        lines = (row for _, row in files.json_lines(files.read_text(path), str(path)))
        header = next(lines, {})
        check_stamp(header, "scores", _VERSION, str(path))
        rows = list(lines)
        if len(rows) != header.get("examples"):
            raise ValueError(f"{path} holds {len(rows)} of its {header.get('examples')} examples")
        try:
            parts: dict[str, Any] = {
                name: host_tensor([row[name] for row in rows], dtype)
                for name, dtype in _TENSORS.items()
            }
            for key, name in _LISTS.items():
                absent = key in ("id", "group", "source") and not any(key in row for row in rows)
                parts[name] = None if absent else [row[key] for row in rows]
            if not all(parts[name].isfinite().all() for name in _TENSORS):
                raise ValueError("a score is NaN or infinite")
            return cls(**parts, signature=header["signature"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: a field is missing or wrong: {error}") from None

    def __repr__(self) -> str:
        means = ", ".join(f"{measure}={self.mean(measure):.4f}" for measure in MEASURES)
        counts = "".join(f", {n}={c}" for n in ("empty", "truncated") if (c := getattr(self, n)))
        return f"Scores(examples={len(self)}, {means}{counts})"

    def __str__(self) -> str:
        parts = {"all": self} | {f"  {label}": part for label, part in self.by_group().items()}
        width = max(map(len, parts))
        lines = [f"{'':{width}}  examples  precision     recall         f1"]
        for label, part in parts.items():
            means = "".join(f"{part.mean(measure):11.4f}" for measure in MEASURES)
            lines.append(f"{label:{width}}{len(part):10}{means}")
        counts = f"{self.empty} with an empty text, {self.truncated} with a truncated text"
        return "\n".join([*lines, counts, self.signature])


def values_of(scores: Scores, measure: str) -> NDArray[np.float64]:
    values: Tensor = getattr(scores, check_choice("measure", measure, MEASURES))
    return values.numpy().astype(np.float64)


def columns_of(scores: Scores) -> dict[str, list[Any]]:
    lists = {key: getattr(scores, name) for key, name in _LISTS.items()}
    tensors = {name: getattr(scores, name).tolist() for name in _TENSORS}
    return {key: column for key, column in (lists | tensors).items() if column is not None}


def rows_of(scores: Scores) -> Iterator[dict[str, Any]]:
    columns = columns_of(scores)
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
