"""What a table's cell stands for: a text, a list of references or a label."""

import ast
import json
import os
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torchbertscore.io.files import MAX_CHARACTERS, PathLike, read_file
from torchbertscore.io.tables import Row, read_table, record_rows
from torchbertscore.text.chat import answer_text, is_chat, prompt_text


def read_examples(
    table: PathLike | Iterable[Mapping[str, Any]],
    source: str,
    references: str,
    group: str | None = None,
    *,
    encoding: str | None = None,
) -> list[dict[str, Any]]:
    """Read a data set as the command line reads tables, with a dict for each row.

    Each dict has the `source`, a list of `references`, and if it was asked for the `group`. A
    list of them is a data set for a `DataLoader` with `collate`. Empty rows are left out.

    Args:
        table: A JSONL, JSON, CSV, TSV, Parquet or `.xlsx` file, or rows that are dicts, such as
            a `datasets.Dataset`.
        source: The column of the inputs. `a.b` names a nested field.
        references: The column that holds a reference, or a list of them.
        group: A column of labels.
        encoding: Of the file. Default: UTF-8, UTF-16 or UTF-32.
    """
    columns = [[name] for name in (source, references, group) if name]
    if isinstance(table, str | os.PathLike):
        rows = read_table(read_file(table, encoding, "the argument `encoding`"), columns)
    else:
        rows = record_rows(table, "the table", columns)
    return [
        {
            "source": source_in(_with_lists(row.cells[0], row), row.where, source),
            "references": references_in(row.cells[1:2], row),
        }
        | ({"group": str(label_in(row.cells[2]))} if group else {})
        for row in rows
        if any(row.cells)
    ]


def text_in(cell: Any, where: str, column: str) -> str:
    """A string or a chat's answer, also as the only item of a list."""
    while isinstance(cell, list) and len(cell) == 1 and not is_chat(cell):
        cell = cell[0]
    if is_chat(cell):
        cell = answer_text(cell, f"{where}: {column}")
    if not isinstance(cell, str):
        found = "null" if cell is None else reprlib.repr(cell)
        hint = ". NAME.0 names the first item of column NAME" if type(cell) is list and cell else ""
        raise ValueError(f"{where}: {column} is {found}; expected a string{hint}")
    if len(cell) > MAX_CHARACTERS:
        raise ValueError(
            f"{where}: {column} has {len(cell):,} characters; the limit is {MAX_CHARACTERS:,}"
        )
    return cell


def source_in(cell: Any, where: str, column: str) -> str:
    """An input, a chat's prompt, or a list of passages, which is one source."""
    if is_chat(cell):
        cell = prompt_text(cell, f"{where}: {column}")
    elif isinstance(cell, list):
        if any(isinstance(item, dict) for item in cell):
            raise ValueError(
                f"{where}: {column} is a list of objects; name the field that holds their text, "
                f"as in {column}.text"
            )
        passages = (source_in(item, where, column) for item in cell if item is not None)
        cell = "\n\n".join(passage for passage in passages if passage.strip())
    return text_in(cell, where, column)


def references_in(cells: Sequence[Any], row: Row) -> list[str]:
    """The references in these cells of a row. Among several, a blank cell is no reference."""
    found: list[Any] = []
    for cell in cells:
        cell = _with_lists(cell, row)
        if isinstance(cell, dict):
            cell = list(cell.values())
        found += cell if isinstance(cell, list) and not is_chat(cell) else [cell]
    if len(found) > 1:
        found = [c for c in found if c is not None and str(c).strip()] or found[:1]
    if not found:
        raise ValueError(f"{row.where}: the list of references is empty")
    return [text_in(cell, row.where, "a reference") for cell in found]


def _with_lists(cell: Any, row: Row) -> Any:
    return cell if row.has_lists else list_in(cell) or cell


def list_in(cell: Any) -> list[Any] | None:
    """The list that a string spells: as JSON, as Python, or as a NumPy array without commas."""
    if not isinstance(cell, str) or not re.fullmatch(
        r"""(?s)\[['"].*['"]\s*\]""", cell := cell.strip()
    ):
        return None
    with suppress(ValueError, RecursionError):
        return list(json.loads(cell))
    quoted = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
    if re.fullmatch(rf"\[(?:(?:{quoted})[,\s]*)+\]", cell):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(text) for text in re.findall(quoted, cell)]
    return None


def label_in(cell: Any) -> int | str | None:
    """An id or a group, which is the same however the file spells its spaces and accents."""
    if cell is None or type(cell) is int:
        return cell
    label = unicodedata.normalize("NFC", str(cell).strip())
    return re.sub(r"^(-?\d+)\.0$", r"\1", label) or None  # pandas writes 3 as 3.0


def escaped(text: str) -> str:
    """For a terminal: one line, in which each control character is spelled out, as in `\\x1b`."""
    controls = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"  # with those that reorder text
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)
