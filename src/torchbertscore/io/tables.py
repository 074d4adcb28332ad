"""Named columns from CSV, TSV, JSONL, Parquet and Excel files, as people and programs save them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torchbertscore.io.containers import LostText, parquet_rows, sheets
from torchbertscore.io.files import File, json_lines, parse_json
from torchbertscore.notices import warn

_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITED = (".csv", ".tsv")
_UNREADABLE = (".xls", ".xlsb", ".ods")
BINARY_SUFFIXES = (".parquet", ".xlsx", *_UNREADABLE)
TABLE_SUFFIXES = (*_JSON, *_DELIMITED, *BINARY_SUFFIXES)

_SEPARATORS = ",\t;|"
_HEADER_SEARCH_ROWS = 30

Column = Sequence[str]  # the names that one column may have, the preferred first


class MissingColumnError(ValueError):
    column: Column = ()


@dataclass(frozen=True)
class Row:
    where: str  # "file, line 3"
    cells: list[Any]  # one for each column asked for
    header: Sequence[str] = ()  # all its columns, also those not asked for
    has_lists: bool = False  # the format has a type for lists, as JSON does and CSV does not


def read_table(file: File, columns: Sequence[Column]) -> list[Row]:
    """The asked columns of each row that is not wholly empty."""
    if file.suffix == ".parquet":
        header, records = parquet_rows(file, lambda names: _outer_names(names, columns, file.name))
        rows = [replace(row, header=header) for row in record_rows(records, file.name, columns)]
    elif file.suffix == ".xlsx":
        rows = _workbook(file, columns)
    elif file.suffix in _UNREADABLE:
        raise ValueError(f"cannot read {file.name}; save it as .xlsx or .csv")
    else:
        text = file.text()
        is_json = file.suffix in _JSON or (file.suffix not in _DELIMITED and looks_like_json(text))
        rows = (_json_rows if is_json else _delimited)(text, file.name, columns)
    if not rows:
        raise ValueError(f"{file.name} has no rows")
    return rows


def record_rows(
    records: Iterable[Mapping[str, Any]], name: str, columns: Sequence[Column]
) -> list[Row]:
    """The asked columns of rows that are dicts, such as those of a `datasets.Dataset`."""
    return [_row(f"{name}, row {n}", record, columns) for n, record in enumerate(records, 1)]


def number(cell: Any, where: str, column: str) -> float:
    """A finite number, also where a spreadsheet wrote a decimal comma or a typographic minus."""
    spelled = str(cell).strip().replace("\u2212", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", spelled):
        raise ValueError(
            f"{where}: {column} is {cell!r}, where the comma may mark decimals or thousands; "
            "use a decimal point and no thousands separator"
        )
    if not re.fullmatch(r"[+-]?(\d++[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?", spelled):
        raise ValueError(f"{where}: {column} is {cell!r}; expected a number")
    return float(spelled.replace(",", "."))


def looks_like_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def is_saved_scores(text: str) -> bool:
    """Whether this begins with the header line that `Scores.save` writes."""
    return bool(re.match(r'\s*\{[^\r\n]*"format": ?"torchbertscore\.scores"', text))


def has_column(header: Sequence[str], column: Column) -> bool:
    """Whether the header names the column, or for "outputs.0" the one that it lies in."""
    return bool({*map(_fold, column), _fold(column[0].partition(".")[0])} & {*map(_fold, header)})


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
    error = MissingColumnError(f"{where} has no column {wanted}; found {found}")
    error.column = column
    return error


def _json_rows(text: str, name: str, columns: Sequence[Column]) -> list[Row]:
    """From JSONL, or from one JSON value that holds the whole table."""
    first_line, *rest = re.split(r"[\r\n]", text.strip(), maxsplit=1)
    if first_line.startswith("[") or (rest and not first_line.rstrip().endswith("}")):
        objects = [(name, parse_json(text, name))]
    else:
        objects = list(json_lines(text, name))
    if is_saved_scores(first_line):
        (_, header), *objects = objects
        if len(objects) != header.get("examples"):
            raise ValueError(
                f"{name} holds {len(objects)} of its {header.get('examples')!r} examples"
            )
    elif len(objects) == 1 and (items := _items_of(objects[0][1], name, columns)) is not None:
        objects = [(f"{name}, item {key!r}", item) for key, item in items.items()]
    for where, item in objects:
        if not isinstance(item, dict):
            raise ValueError(f"{where} is {item!r:.40}; expected a JSON object")
    return [_row(where, item, columns) for where, item in objects]


def _items_of(value: Any, name: str, columns: Sequence[Column]) -> dict[Any, Any] | None:
    """The rows of the table that one JSON value holds. None if the value is itself one row."""
    if not isinstance(value, dict):
        return dict(enumerate(value if isinstance(value, list) else [value], 1))
    is_named_here = has_column(list(value), columns[0])
    parts = list(value.values())
    if parts and all(isinstance(p, dict) and p.keys() == parts[0].keys() for p in parts):
        if not is_named_here:  # pandas' layouts: an object for each row, or for each column
            return dict(value)
        return {key: {title: cells[key] for title, cells in value.items()} for key in parts[0]}
    if is_named_here:
        return None
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return dict(enumerate(_under_header(value["columns"], value["data"], name, columns), 1))
    return dict(enumerate(_records_within(value, name, columns), 1)) or None


def _under_header(
    names: list[Any], data: list[Any], name: str, columns: Sequence[Column]
) -> Iterator[dict[str, Any]]:
    """The rows of `{"columns": [...], "data": [...]}`, as W&B and pandas write it."""
    header = list(map(str, names))
    _places(header, name, columns)  # refuses two columns of one name
    for number, cells in enumerate(data, 1):
        if not isinstance(cells, list) or len(cells) != len(header):
            raise ValueError(f"{name}, item {number} is not a list of {len(header)} cells")
        yield dict(zip(header, cells, strict=True))


def _records_within(value: dict[str, Any], name: str, columns: Sequence[Column]) -> list[Any]:
    """The object's one list of records that has the columns, or for the error the closest."""
    lists = {k: v for k, v in value.items() if v and type(v) is list and type(v[0]) is dict}
    found = {k: sum(has_column(list(v[0]), column) for column in columns) for k, v in lists.items()}
    if len(complete := [key for key in lists if found[key] == len(columns)]) > 1:
        raise ValueError(f"{name}: the lists {complete} all have the columns; keep one in the file")
    return lists[max(lists, key=lambda key: (found[key], len(lists[key])))] if lists else []


def _row(where: str, record: Mapping[str, Any], columns: Sequence[Column]) -> Row:
    cells = [_field(where, record, column) for column in columns]
    return Row(where, cells, list(record), has_lists=True)


def _field(where: str, record: Mapping[str, Any], column: Column) -> Any:
    keys = list(record)
    if (place := _find(keys, column, where)) is not None:
        return record[keys[place]]
    outer, _, inner = column[0].partition(".")  # "outputs.system" and "outputs.0" are nested
    nested = record.get(outer)
    if inner and isinstance(nested, list):
        if not inner[0].isdigit() and all(isinstance(item, dict) for item in nested):
            return [_field(f"{where}: {outer}", item, [inner]) for item in nested]
        nested = {str(index): item for index, item in enumerate(nested)}
    if inner and isinstance(nested, dict):
        return _field(f"{where}: {outer}", nested, [inner])
    raise _missing(where, column, keys)


def _outer_names(names: list[str], columns: Sequence[Column], where: str) -> list[str]:
    """The top-level names that hold the asked columns."""
    chosen = []
    for column in columns:
        place = _find(names, [*column, column[0].partition(".")[0]], where)
        if place is None:
            raise _missing(where, column, names)
        chosen.append(names[place])
    return list(dict.fromkeys(chosen))


def _workbook(file: File, columns: Sequence[Column]) -> list[Row]:
    tables, errors = {}, []
    for title, grid in sheets(file).items():
        try:
            tables[title] = _sheet(grid, f"{file.name}, sheet {title!r}", columns)
        except MissingColumnError as error:
            errors.append(error)
    if errors and not tables:
        errors[0].args = (". ".join(map(str, errors[:3])),)
        raise errors[0]
    titles = [title for title, rows in tables.items() if rows]
    if len(titles) > 1:
        warn(f"{file.name}: the sheets {titles} all have the columns, and only the first is read")
    return tables[titles[0]] if titles else []


def _sheet(grid: list[list[Any]], name: str, columns: Sequence[Column]) -> list[Row]:
    top = [list(map(str, cells)) for cells in grid[:_HEADER_SEARCH_ROWS]]
    start = _header_among(top, name, columns)
    places = _places(top[start], name, columns)
    rows = []
    for number, cells in enumerate(grid[start + 1 :], start + 2):
        if not any(str(cell).strip() for cell in cells) or cells == grid[start]:
            continue
        chosen = [cells[place] if place < len(cells) else "" for place in places]
        row = Row(f"{name}, row {number}", chosen, top[start])
        for cell, place in zip(row.cells, places, strict=True):
            if isinstance(cell, LostText):
                raise ValueError(
                    f"{row.where}: {top[start][place]} holds {cell.found}; store it as text"
                )
        rows.append(row)
    return rows


def _places(header: Sequence[str], name: str, columns: Sequence[Column]) -> list[int]:
    """The places of those columns that the header has."""
    return [place for column in columns if (place := _find(header, column, name)) is not None]


def _header_among(rows: Sequence[Sequence[str]], name: str, columns: Sequence[Column]) -> int:
    """The index of the first row that names every column."""
    closest: Sequence[str] = rows[0] if rows else []
    most = 0
    for index, cells in enumerate(rows):
        found = len(_places(cells, name, columns))
        if found == len(columns):
            return index
        if found > most:
            closest, most = cells, found
    raise _missing(name, next(c for c in columns if _find(closest, c, name) is None), closest)


@contextmanager
def _long_fields() -> Iterator[None]:
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


@_long_fields()
def _delimited(text: str, name: str, columns: Sequence[Column]) -> list[Row]:
    separator, header_line, header = _find_header(text, name, columns)
    places = _places(header, name, columns)
    width = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    # Our own CSV files put an apostrophe before text that a spreadsheet would not take for text.
    guard = "'" if {"best_reference", "is_truncated"} <= set(header) else ""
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
            rows.append(Row(where, [cells[place].removeprefix(guard) for place in places], header))
    return rows


def _find_header(text: str, name: str, columns: Sequence[Column]) -> tuple[str, int, list[str]]:
    """The separator, line and cells of the first row that names every column."""
    candidates = []
    for line, content in enumerate(islice(io.StringIO(text, newline=""), _HEADER_SEARCH_ROWS), 1):
        splits = [
            (mark, line, next(csv.reader([content], delimiter=mark, skipinitialspace=True)))
            for mark in _SEPARATORS
        ]
        candidates += sorted(splits, key=lambda split: -len(split[2]))
    return candidates[_header_among([cells for _, _, cells in candidates], name, columns)]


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
