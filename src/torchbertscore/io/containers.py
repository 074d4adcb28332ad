"""The rows of Parquet files and Excel workbooks, each read by its own library."""

import io
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from torchbertscore.io.files import File, check_unpacked_size


@dataclass(frozen=True)
class LostText:
    """A workbook's cell that does not hold what was typed. It is an error only if it is used."""

    found: str


def parquet_rows(file: File, choose: Callable[[list[str]], list[str]]) -> list[dict[str, Any]]:
    """The rows, with only the columns that `choose` picks from the file's."""
    _require("pyarrow", "parquet", file)
    import pyarrow.parquet as pq

    with _damaged(file, "Parquet"):
        table = pq.ParquetFile(io.BytesIO(file.data))
    names = choose(table.schema_arrow.names)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    chunks = (group.column(i) for group in groups for i in range(group.num_columns))
    within = tuple(f"{name}." for name in names)
    stated = (
        c.total_uncompressed_size for c in chunks if f"{c.path_in_schema}.".startswith(within)
    )
    check_unpacked_size(sum(stated), file.name)
    # The stated sizes count a repeated value once, so count again while unpacking.
    reader = table.iter_batches(256, columns=names, use_threads=False)
    batches: list[Any] = []
    size = 0
    while True:
        with _damaged(file, "Parquet"):
            if (batch := next(reader, None)) is None:
                return [row for kept in batches for row in kept.to_pylist()]
        batches.append(batch)
        check_unpacked_size(size := size + batch.nbytes, file.name)


def sheets(file: File) -> dict[str, list[list[Any]]]:
    """The rows of each visible sheet, by its title."""
    _require("openpyxl", "xlsx", file)
    from openpyxl import load_workbook

    with _damaged(file, "Excel"):
        parts = zipfile.ZipFile(io.BytesIO(file.data)).infolist()
    check_unpacked_size(sum(part.file_size for part in parts), file.name)
    found = {}
    with _damaged(file, "Excel"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles that it skips
        # A workbook gives either its formulas or their results, and we need both.
        results, formulas = (
            load_workbook(io.BytesIO(file.data), read_only=True, data_only=only).worksheets
            for only in (True, False)
        )
        for sheet, typed in zip(results, formulas, strict=True):
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # some writers state a wrong size, which would cut rows
                typed.reset_dimensions()
                rows = zip(sheet.rows, typed.rows, strict=True)
                found[sheet.title] = [list(map(_cell, *pair)) for pair in rows]
    return found


def _cell(cell: Any, typed: Any) -> Any:
    """The cell's text. A date, or a number with a format such as 50%, stays a value."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return LostText(f"the error {value}")
    if value is None:
        is_uncomputed = typed.data_type == "f" and cell.data_type == "n"
        return LostText("a formula with no saved result") if is_uncomputed else ""
    if isinstance(value, str):
        return unescape(value)  # Excel writes a CR as _x000D_
    if isinstance(value, bool):
        return str(value).upper()
    return str(value) if cell.number_format.lower() in ("general", "@") else value


def _require(package: str, extra: str, file: File) -> None:
    if find_spec(package) is None:
        raise ImportError(
            f"reading {file.name} needs {package}: pip install 'torchbertscore[{extra}]'"
        )


@contextmanager
def _damaged(file: File, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zip, XML, Thrift and each codec raise types of their own
        raise ValueError(f"{file.name} is not a readable {kind} file: {error}") from None
