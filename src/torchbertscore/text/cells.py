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
from torchbertscore.io.tables import Cell, Column, Table, read_table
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
    columns = [Column([name]) for name in (source, references, group) if name]
    if isinstance(table, str | os.PathLike):
        found = read_table(read_file(table, encoding, "the argument `encoding`"), columns)
    else:
        found = Table.of(table, "the table", columns)
    return [
        {"source": source_in(row[0]), "references": references_in(row[1:2])}
        | ({"group": str(label_in(row[2]))} if group else {})
        for row in zip(*map(found.cells, columns), strict=True)
        if any(cell.value for cell in row)
    ]


def text_in(cell: Cell) -> str:
    """A string or a chat's answer, also as the only item of a list."""
    text = cell.value
    while isinstance(text, list) and len(text) == 1 and not is_chat(text):
        text = text[0]
    if is_chat(text):
        text = answer_text(text, str(cell))
    if not isinstance(text, str):
        found = "null" if text is None else reprlib.repr(text)
        hint = ". NAME.0 names the first item of column NAME" if type(text) is list and text else ""
        raise ValueError(f"{cell} is {found}; expected a string{hint}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{cell} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    return text


def source_in(cell: Cell) -> str:
    """An input, a chat's prompt, or a list of passages, which is one source."""
    source = _with_lists(cell)
    if is_chat(source):
        source = prompt_text(source, str(cell))
    elif isinstance(source, list):
        if any(isinstance(item, dict) for item in source):
            raise ValueError(
                f"{cell} is a list of objects; name the field that holds their text, as in "
                f"{cell.column}.text"
            )
        items = (Cell(item, cell.where, cell.column) for item in source if item is not None)
        source = "\n\n".join(passage for passage in map(source_in, items) if passage.strip())
    return text_in(cell._replace(value=source))


def references_in(cells: Sequence[Cell]) -> list[str]:
    """The references in these cells of a row. Among several, a blank cell is no reference."""
    found: list[Cell] = []
    for cell in cells:
        value = _with_lists(cell)
        if isinstance(value, dict):
            value = list(value.values())
        items = value if isinstance(value, list) and not is_chat(value) else [value]
        found += (cell._replace(value=item) for item in items)
    if not found:
        raise ValueError(f"{cells[0].where}: the list of references is empty")
    filled = [cell for cell in found if cell.value is not None and str(cell.value).strip()]
    return list(map(text_in, filled or found[:1]))


def _with_lists(cell: Cell) -> Any:
    """The cell's value. A format with no type for lists holds one as a string that spells it."""
    return cell.value if cell.has_lists else list_in(cell.value) or cell.value


def list_in(value: Any) -> list[Any] | None:
    """The list that a string spells: as JSON, as Python, or as a NumPy array without commas."""
    text = value.strip() if isinstance(value, str) else ""
    if not re.fullmatch(r"""(?s)\[['"].*['"]\s*\]""", text):
        return None
    with suppress(ValueError, RecursionError):
        return list(json.loads(text))
    quoted = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
    if re.fullmatch(rf"\[(?:(?:{quoted})[,\s]*)+\]", text):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(quoted, text)]
    return None


def label_in(cell: Cell) -> int | str | None:
    """An id or a group, which is the same however the file spells its spaces and accents."""
    if cell.value is None or type(cell.value) is int:
        return cell.value
    label = unicodedata.normalize("NFC", str(cell.value).strip())
    return re.sub(r"^(-?\d+)\.0$", r"\1", label) or None  # pandas writes 3 as 3.0


def escaped(text: str) -> str:
    """For a terminal: one line, in which each control character is spelled out, as in `\\x1b`."""
    controls = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"  # with those that reorder text
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)
