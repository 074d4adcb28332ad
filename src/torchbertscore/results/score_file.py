"""The file format of `Scores`: a header, then a line of JSON for each example."""

import math
from collections.abc import Mapping
from typing import Any

from torchbertscore.io import files
from torchbertscore.io.formats import check_stamp, stamp

# 2 added `warnings`, `scored_lengths`, and the optional columns but id and group.
# 3 added `all_fit`.
_VERSION = 3
_REQUIRED = (
    *("prediction", "references", "precision", "recall", "f1"),
    *("best_reference", "is_empty", "is_truncated"),
)

Columns = Mapping[str, list[Any]]


def write_scores(
    path: files.PathLike,
    columns: Columns,
    header: dict[str, Any],
    scored_lengths: Mapping[str, int] | None,
) -> None:
    with files.write_whole(path) as file:
        count = {"examples": len(columns["f1"])}
        file.write(files.json_line(stamp("scores", _VERSION) | header | count))
        for values in zip(*columns.values(), strict=True):
            row = dict(zip(columns, values, strict=True))
            if scored_lengths and row["is_truncated"]:
                row["scored_lengths"] = list(map(scored_lengths.get, _texts_in(row)))
            file.write(files.json_line(row))


def read_scores(path: files.PathLike, kinds: Mapping[str, type]) -> tuple[Columns, dict[str, Any]]:
    """Those of these columns that the file holds, and the other fields of its `Scores`."""
    lines = (row for _, row in files.json_lines(files.read_text(path), str(path)))
    header = next(lines, {})
    check_stamp(header, "scores", _VERSION, str(path))
    rows = list(lines)
    if len(rows) != header.get("examples"):
        raise ValueError(f"{path} holds {len(rows)} of its {header.get('examples')} examples")
    try:
        present = (name for name in kinds if name in _REQUIRED or any(name in r for r in rows))
        columns = {name: [row[name] for row in rows] for name in present}
        for name, values in columns.items():
            if kinds[name] is not list and not all(map(math.isfinite, values)):
                raise ValueError("a score is NaN or infinite")
        for row in rows:
            if type(row["references"]) is not list or set(map(type, _texts_in(row))) != {str}:
                raise TypeError("a prediction or a reference is no text")
        lengths = {
            text: int(length)
            for row in rows
            for text, length in zip(_texts_in(row), row.get("scored_lengths", ()), strict=False)
            if length is not None
        }
        return columns, {
            "signature": header["signature"],
            "all_fit": header.get("all_fit") is True,
            "scored_lengths": lengths or None,
            "warnings": tuple(header.get("warnings", ())),
        }
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: a field is missing or wrong: {error}") from None


def _texts_in(row: Mapping[str, Any]) -> list[str]:
    return [row["prediction"], *row["references"]]
