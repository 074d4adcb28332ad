"""Named columns from CSV, TSV, JSONL, Parquet and Excel files, as people and programs save them."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from torchbertscore.io.containers import LostText, parquet_columns, sheets
from torchbertscore.io.files import File, json_lines, parse_json
from torchbertscore.notices import warn

_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITED = (".csv", ".tsv")
_UNREADABLE = (".xls", ".xlsb", ".ods")
BINARY_SUFFIXES = (".parquet", ".xlsx", *_UNREADABLE)
TABLE_SUFFIXES = (*_JSON, *_DELIMITED, *BINARY_SUFFIXES)

_SEPARATORS = ",\t;|"
_HEADER_SEARCH_ROWS = 30

Row = Mapping[str, Any]


class _MissingColumnError(ValueError):
    pass


class Column(NamedTuple):
    names: Sequence[str]  # that it may have, the preferred first. "a.b" and "a.0" are nested
    advice: str = ""  # for the error, if a table lacks it


class Cell(NamedTuple):
    value: Any
    where: str  # "file, line 3"
    column: str
    has_lists: bool = True  # the format has a type for lists, as JSON does and CSV does not

    def __str__(self) -> str:
        return f"{self.where}: {self.column}"


@dataclass(frozen=True)
class Table:
    name: str
    header: Sequence[str]  # of JSON, the first row's keys
    rows: list[tuple[str, Row]]  # each after its place, for messages
    has_lists: bool = True
    read_column: Callable[[str], list[Row]] | None = None  # Parquet's, which is read as needed

    @classmethod
    def of(cls, records: Iterable[Row], name: str, columns: Sequence[Column]) -> "Table":
        """These columns of rows that are dicts. Others may be large, and are not kept."""
        rows: list[tuple[str, Row]] = [
            (where, {column.names[0]: _field(where, row, column) for column in columns})
            for where, row in _numbered(records, name)
        ]
        return cls(name, [], rows)

    def has(self, name: str) -> bool:
        return _has_column(self.header, Column([name]))

    def cells(self, column: Column) -> list[Cell]:
        """The column's cell in each row."""
        rows, key = self.rows, _find(self.header, column.names, self.name)
        if self.read_column:
            outer = key or _find(self.header, [column.names[0].partition(".")[0]], self.name)
            if outer is None:
                raise _missing(self.name, column, self.header)
            rows = list(_numbered(self.read_column(outer), self.name))
        if not rows:
            raise ValueError(f"{self.name} has no rows")
        cells = []
        for where, row in rows:
            value = row[key] if key and key in row else _field(where, row, column)
            cells.append(Cell(value, where, key or column.names[0], self.has_lists))
            if isinstance(value, LostText):
                raise ValueError(f"{cells[-1]} holds {value.found}; store it as text")
        return cells


def read_table(file: File, columns: Sequence[Column]) -> Table:
    """The file's table that has these columns, without its wholly empty rows."""
    if file.suffix == ".parquet":
        header, read_column = parquet_columns(file)
        return Table(file.name, header, [], read_column=read_column)
    if file.suffix == ".xlsx":
        return _workbook(file, columns)
    if file.suffix in _UNREADABLE:
        raise ValueError(f"cannot read {file.name}; save it as .xlsx or .csv")
    text = file.text()
    is_json = file.suffix in _JSON or (file.suffix not in _DELIMITED and looks_like_json(text))
    return (_json_table if is_json else _delimited)(text, file.name, columns)


def number_in(cell: Cell) -> float:
    """A finite number, also where a spreadsheet wrote a decimal comma or a typographic minus."""
    spelled = str(cell.value).strip().replace("\u2212", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", spelled):
        raise ValueError(
            f"{cell} is {cell.value!r}, where the comma may mark decimals or thousands; use a "
            "decimal point and no thousands separator"
        )
    if not re.fullmatch(r"[+-]?(\d++[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?", spelled):
        raise ValueError(f"{cell} is {cell.value!r}; expected a number")
    return float(spelled.replace(",", "."))


def looks_like_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def is_saved_scores(text: str) -> bool:
    """Whether this begins with the header line that `Scores.save` writes."""
    return bool(re.match(r'\s*\{[^\r\n]*"format": ?"torchbertscore\.scores"', text))


def _numbered(records: Iterable[Row], name: str) -> Iterator[tuple[str, Row]]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(records, 1))


def _has_column(header: Sequence[str], column: Column) -> bool:
    """Whether the header names the column, or for "outputs.0" the one that it lies in."""
    names = [*column.names, column.names[0].partition(".")[0]]
    return bool({*map(_fold, names)} & {*map(_fold, header)})


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _find(header: Sequence[str], names: Sequence[str], where: str) -> str | None:
    """The header's spelling of the first of these names that it has."""
    for wanted in names:
        found = [name for name in header if name == wanted]
        found = found or [name for name in header if _fold(name) == _fold(wanted)]
        if len(found) > 1:
            raise ValueError(f"{where}: {len(found)} columns are named {wanted!r}; rename one")
        if found:
            return found[0]
    return None


def _missing(where: str, column: Column, header: Sequence[str]) -> _MissingColumnError:
    found = ", ".join(repr(name[:40]) for name in header[:12]) or "nothing"
    wanted = " or ".join(map(repr, column.names[:2]))
    advice = f". {column.advice}" if column.advice else ""
    return _MissingColumnError(f"{where} has no column {wanted}; found {found}{advice}")


def _field(where: str, row: Row, column: Column) -> Any:
    if (key := _find(list(row), column.names, where)) is not None:
        return row[key]
    outer, _, inner = column.names[0].partition(".")
    nested = row.get(outer)
    if inner and isinstance(nested, list):
        if not inner[0].isdigit() and all(isinstance(item, dict) for item in nested):
            return [_field(f"{where}: {outer}", item, Column([inner])) for item in nested]
        nested = {str(index): item for index, item in enumerate(nested)}
    if inner and isinstance(nested, dict):
        return _field(f"{where}: {outer}", nested, Column([inner]))
    raise _missing(where, column, list(row))


def _json_table(text: str, name: str, columns: Sequence[Column]) -> Table:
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
    return Table(name, list(objects[0][1]) if objects else [], objects)


def _items_of(value: Any, name: str, columns: Sequence[Column]) -> dict[Any, Any] | None:
    """The rows of the table that one JSON value holds. None if the value is itself one row."""
    if not isinstance(value, dict):
        return dict(enumerate(value if isinstance(value, list) else [value], 1))
    is_named_here = _has_column(list(value), columns[0])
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
    _lacking(header, name, columns)  # refuses two columns of one name
    for number, cells in enumerate(data, 1):
        if not isinstance(cells, list) or len(cells) != len(header):
            raise ValueError(f"{name}, item {number} is not a list of {len(header)} cells")
        yield dict(zip(header, cells, strict=True))


def _records_within(value: dict[str, Any], name: str, columns: Sequence[Column]) -> list[Any]:
    """The object's one list of records that has the columns, or for the error the closest."""
    lists = {k: v for k, v in value.items() if v and type(v) is list and type(v[0]) is dict}
    found = {k: sum(_has_column(list(v[0]), c) for c in columns) for k, v in lists.items()}
    if len(complete := [key for key in lists if found[key] == len(columns)]) > 1:
        raise ValueError(f"{name}: the lists {complete} all have the columns; keep one in the file")
    return lists[max(lists, key=lambda key: (found[key], len(lists[key])))] if lists else []


def _workbook(file: File, columns: Sequence[Column]) -> Table:
    tables, errors = {}, []
    for title, grid in sheets(file).items():
        name = f"{file.name}, sheet {title!r}"
        top = [list(map(str, cells)) for cells in grid[:_HEADER_SEARCH_ROWS]]
        try:
            start = _header_among(top, name, columns)
        except _MissingColumnError as error:
            errors.append(str(error))
            continue
        rows = ((f"{name}, row {n}", cells) for n, cells in enumerate(grid[start + 1 :], start + 2))
        tables[title] = _grid(name, top[start], rows)
    if errors and not tables:
        raise ValueError(". ".join(errors[:3]))
    titles = [title for title, table in tables.items() if table.rows]
    if len(titles) > 1:
        warn(f"{file.name}: the sheets {titles} all have the columns, and only the first is read")
    return tables[titles[0]] if titles else Table(file.name, [], [])


def _grid(name: str, header: list[str], rows: Iterable[tuple[str, list[Any]]]) -> Table:
    """From rows of cells. Joined files repeat their header, which is no row."""
    kept: list[tuple[str, Row]] = [
        (where, dict(zip_longest(header, cells[: len(header)], fillvalue="")))
        for where, cells in rows
        if not _is_blank(cells) and cells[: len(header)] != header
    ]
    return Table(name, header, kept, has_lists=False)


def _is_blank(cells: Sequence[Any]) -> bool:
    return not any(str(cell).strip() for cell in cells)


def _lacking(header: Sequence[str], name: str, columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if _find(header, column.names, name) is None]


def _header_among(rows: Sequence[Sequence[str]], name: str, columns: Sequence[Column]) -> int:
    """The index of the first row that names every column."""
    for index, cells in enumerate(rows):
        if not _lacking(cells, name, columns):
            return index
    closest = min(rows, key=lambda cells: len(_lacking(cells, name, columns)), default=())
    raise _missing(name, _lacking(closest, name, columns)[0], closest)


@contextmanager
def _long_fields() -> Iterator[None]:
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


@_long_fields()
def _delimited(text: str, name: str, columns: Sequence[Column]) -> Table:
    separator, header_line, header = _find_header(text, name, columns)
    width = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    # Our own CSV files put an apostrophe before text that a spreadsheet would not take for text.
    guard = "'" if {"best_reference", "is_truncated"} <= set(header) else ""
    rows = []
    for line, cells in _records(text, name, separator, width):
        if line <= header_line or _is_blank(cells):
            continue
        if len(cells) < width or not _is_blank(cells[width:]):
            raise ValueError(
                f"{name}, line {line} has {len(cells)} fields, and the header has {width}; put "
                f"text that contains {separator!r} or a line break in double quotes"
            )
        rows.append((f"{name}, line {line}", [cell.removeprefix(guard) for cell in cells]))
    return _grid(name, header[:width], rows)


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
