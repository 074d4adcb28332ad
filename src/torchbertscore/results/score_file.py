"""The file format of `Scores`: its columns, and how they are written and read."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torchbertscore.io import files
from torchbertscore.io.formats import check_stamp, stamp
from torchbertscore.results.tensors import host_tensor

_VERSION = 2  # 2 added `warnings`, `scored_lengths`, and the optional columns but id and group
TENSORS = {  # each column's dtype. Its field in `Scores` has the same name
    "precision": torch.float32,
    "recall": torch.float32,
    "f1": torch.float32,
    "checked_f1": torch.float32,
    "entailment": torch.float32,
    "contradiction": torch.float32,
    "support": torch.float32,
    "best_reference": torch.int64,
    "is_empty": torch.bool,
    "is_truncated": torch.bool,
    "is_unknown": torch.bool,
    "is_pair_cut": torch.bool,
}
LISTS = {  # each column's field in `Scores`
    "id": "ids",
    "group": "groups",
    "source": "sources",
    "prediction": "predictions",
    "references": "references",
    "claims": "claims",
}
_OPTIONAL = (
    *("id", "group", "source", "is_unknown"),
    *("checked_f1", "entailment", "contradiction", "is_pair_cut", "support", "claims"),
)


def write_scores(
    path: files.PathLike,
    rows: Iterable[dict[str, Any]],
    examples: int,
    signature: str,
    warnings: tuple[str, ...],
    scored_lengths: Mapping[str, int] | None,
) -> None:
    header: dict[str, Any] = {"signature": signature, "examples": examples}
    header |= {"warnings": warnings} if warnings else {}
    with files.write_whole(path) as file:
        file.write(files.json_line(stamp("scores", _VERSION) | header))
        for row in rows:
            if scored_lengths and row["is_truncated"]:
                row["scored_lengths"] = list(map(scored_lengths.get, _texts_in(row)))
            file.write(files.json_line(row))


def read_fields(path: files.PathLike) -> dict[str, Any]:
    """The fields of the `Scores` that a file holds."""
    lines = (row for _, row in files.json_lines(files.read_text(path), str(path)))
    header = next(lines, {})
    check_stamp(header, "scores", _VERSION, str(path))
    rows = list(lines)
    if len(rows) != header.get("examples"):
        raise ValueError(f"{path} holds {len(rows)} of its {header.get('examples')} examples")
    try:
        absent = {key for key in _OPTIONAL if not any(key in row for row in rows)}
        parts: dict[str, Any] = {
            name: host_tensor([row[name] for row in rows], dtype)
            for name, dtype in TENSORS.items()
            if name not in absent
        }
        if not all(tensor.isfinite().all() for tensor in parts.values()):
            raise ValueError("a score is NaN or infinite")
        for key, name in LISTS.items():
            parts[name] = None if key in absent else [row[key] for row in rows]
        for row in rows:
            if type(row["references"]) is not list or set(map(type, _texts_in(row))) != {str}:
                raise TypeError("a prediction or a reference is no text")
        lengths = {
            text: int(length)
            for row in rows
            for text, length in zip(_texts_in(row), row.get("scored_lengths", ()), strict=False)
            if length is not None
        }
        return parts | {
            "signature": header["signature"],
            "scored_lengths": lengths or None,
            "warnings": tuple(header.get("warnings", ())),
        }
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: a field is missing or wrong: {error}") from None


def _texts_in(row: Mapping[str, Any]) -> list[str]:
    return [row["prediction"], *row["references"]]
