"""Named columns from CSV, TSV and JSONL text, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from torchbertscore.io.files import json_lines, parse_json

_SEPARATORS = ",\t;|"
_HEADER_SEARCH_ROWS = 30

Column = Sequence[str]  # the names that one column may have, the preferred first


class MissingColumnError(ValueError):
    pass


@dataclass(frozen=True)
class Row:
    where: str  # "file, line 3"
    cells: list[Any]  # one for each column asked for


def read_table(text: str, name: str, columns: Sequence[Column]) -> list[Row]:
    """The asked columns of each row that is not wholly empty."""
    suffix = PurePath(name).suffix.lower()
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text) and suffix not in (".csv", ".tsv")
    if suffix in (".jsonl", ".ndjson", ".json") or looks_like_json:
        rows = [_json_row(where, row, columns) for where, row in _json_objects(text, name)]
    else:
        with _long_fields():
            rows = _delimited(text, name, columns)
    if not rows:
        raise ValueError(f"{name} has no rows")
    return rows


def number(cell: Any, where: str, column: str) -> float:
    """A finite number, also where a spreadsheet wrote a decimal comma or a typographic minus."""
    spelled = str(cell).strip().replace("\u2212", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", spelled):
        raise ValueError(
            f"{where}: {column} is {cell!r}, where the comma may mark decimals or thousands; "
            "use a decimal point and no thousands separator"
        )
    if not re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?", spelled):
        raise ValueError(f"{where}: {column} is {cell!r}; expected a number")
    return float(spelled.replace(",", "."))


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _find(header: Sequence[str], column: Column, where: str) -> int | None:
    for wanted in column:
        places = [i for i, name in enumerate(header) if name == wanted] or [
            i for i, name in enumerate(header) if _fold(name) == _fold(wanted)
        ]
        if len(places) > 1:
            raise ValueError(f"{where}: {len(places)} columns are named {wanted!r}; rename one")
        if places:
            return places[0]
    return None


def _missing(where: str, column: Column, header: Sequence[str]) -> MissingColumnError:
    found = ", ".join(repr(name[:40]) for name in header[:12]) or "nothing"
    wanted = " or ".join(map(repr, column[:2]))
    return MissingColumnError(f"{where} has no column {wanted}; found {found}")


def _json_objects(text: str, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not text.lstrip().startswith("["):
        yield from json_lines(text, name)
        return
    for index, row in enumerate(parse_json(text, name), 1):
        if not isinstance(row, dict):
            raise ValueError(f"{name}, item {index} is {row!r:.40}; expected a JSON object")
        yield f"{name}, item {index}", row


def _json_row(where: str, row: dict[str, Any], columns: Sequence[Column]) -> Row:
    return Row(where, [_json_cell(where, row, column) for column in columns])


def _json_cell(where: str, row: dict[str, Any], column: Column) -> Any:
    keys = list(row)
    if (place := _find(keys, column, where)) is not None:
        return row[keys[place]]
    outer, _, inner = column[0].partition(".")  # "predictions.system" names a nested field
    if inner and isinstance(row.get(outer), dict):
        return _json_cell(where, row[outer], [inner])
    raise _missing(where, column, keys)


@contextmanager
def _long_fields() -> Iterator[None]:
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _delimited(text: str, name: str, columns: Sequence[Column]) -> list[Row]:
    separator, header_line, header = _find_header(text, name, columns)
    places = [_find(header, column, name) for column in columns]
    width = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    rows = []
    for line, cells in _records(text, name, separator, width):
        if line <= header_line or not any(cell.strip() for cell in cells):
            continue
        where = f"{name}, line {line}"
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"{where} has {len(cells)} fields, and the header has {width}; put text that "
                f"contains {separator!r} or a line break in double quotes"
            )
        if cells[:width] != header[:width]:  # joined files repeat their header
            rows.append(Row(where, [cells[place] for place in places if place is not None]))
    return rows


def _find_header(text: str, name: str, columns: Sequence[Column]) -> tuple[str, int, list[str]]:
    """The separator, line and cells of the first row that names every column."""
    closest: tuple[tuple[int, int], list[str]] = ((0, 0), [])
    for line, content in zip(
        range(1, _HEADER_SEARCH_ROWS + 1), io.StringIO(text, newline=""), strict=False
    ):
        splits = [
            (separator, next(csv.reader([content], delimiter=separator, skipinitialspace=True)))
            for separator in _SEPARATORS
        ]
        for separator, cells in sorted(splits, key=lambda split: -len(split[1])):
            found = sum(_find(cells, column, name) is not None for column in columns)
            if found == len(columns):
                return separator, line, cells
            if (found, line == 1) > closest[0]:
                closest = ((found, line == 1), cells)
    header = closest[1]
    raise _missing(name, next(c for c in columns if _find(header, c, name) is None), header)


def _records(text: str, name: str, separator: str, width: int) -> list[tuple[int, list[str]]]:
    """Each record with the line it starts on."""
    lines = list(io.StringIO(text, newline=""))
    if separator == "\t":
        # Scripts write TSV without quoting, where a quotation mark is part of the text, and
        # spreadsheets write it with. It is the former if a mark stands where no writer puts one.
        plain = [line.rstrip("\r\n").split("\t") for line in lines]
        field = r'(?:"[^"]*(?:""[^"]*)*"|(?:[^"\t\r\n][^\t\r\n]*)?)'
        if not re.fullmatch(rf"(?:{field}[\t\r\n])*+{field}", text):
            return list(enumerate(plain, 1))
        has_bare_mark = any('"' in cell and cell[0] != '"' for row in plain for cell in row)
        if has_bare_mark and all(len(row) == width for row in plain if any(row)):
            return list(enumerate(plain, 1))
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    records, start = [], 1
    try:
        for cells in reader:
            records.append((start, cells))
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {start}: broken quoting ({error}); inside double quotes, write each "
            "quotation mark twice"
        ) from None
    return records
