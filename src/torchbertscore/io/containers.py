"""The rows of Parquet files and Excel workbooks, each read by its own library."""

import io
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

from torchbertscore.io.files import MAX_UNPACKED_BYTES, File, check_unpacked_size

_BYTES_PER_VALUE = 50  # what Python needs for a value beside its text, at the least


@dataclass(frozen=True)
class LostText:
    """A workbook's cell that does not hold what was typed. It is an error only if it is used."""

    found: str


def parquet_columns(file: File) -> tuple[list[str], Callable[[str], list[Any]]]:
    """The names of the columns, and a function that gives the rows with only the named one."""
    _require("pyarrow", "parquet", file)
    import pyarrow.parquet as pq

    with _damaged(file, "Parquet"):
        table = pq.ParquetFile(io.BytesIO(file.data))
    size = 0  # of all the columns that are read

    @cache
    def read_column(name: str) -> list[Any]:
        nonlocal size
        for part in _unpacked_sizes(file, table.metadata, name):
            check_unpacked_size(size := size + part, file.name)
        with _damaged(file, "Parquet"):
            return list(table.read([name], use_threads=False).to_pylist())

    return table.schema_arrow.names, read_column


def _unpacked_sizes(file: File, metadata: Any, name: str) -> Iterator[int]:
    """The bytes that this column will take, in parts, found without holding them all."""
    import pyarrow.parquet as pq

    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        for chunk in map(group.column, range(group.num_columns)):
            path, stated = chunk.path_in_schema, chunk.total_uncompressed_size
            if not f"{path}.".startswith(f"{name}."):
                continue
            yield stated + _BYTES_PER_VALUE * chunk.num_values
            if chunk.physical_type != "BYTE_ARRAY":
                continue
            # The stated size counts a repeated text, or a shared prefix, only once. So measure the
            # texts: as indices into their dictionary, or else a few rows at a time.
            has_deltas = any("DELTA" in name for name in chunk.encodings)  # these have no indices
            indexed = [path] if chunk.has_dictionary_page and not has_deltas else []
            rows = group.num_rows if indexed else MAX_UNPACKED_BYTES // 8 // max(stated, 1)
            with _damaged(file, "Parquet"):
                table = pq.ParquetFile(
                    io.BytesIO(file.data), metadata=metadata, read_dictionary=indexed
                )
                batches = table.iter_batches(max(rows, 1), [number], [path], use_threads=False)
                yield -stated  # the measured size takes its place
                yield from (_text_bytes(batch.column(0)) for batch in batches)


def _text_bytes(array: Any) -> int:
    import pyarrow as pa
    import pyarrow.compute as pc

    while array.type.num_fields:
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    if not pa.types.is_dictionary(array.type):
        return int(array.nbytes)
    return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0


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
    except MemoryError:
        raise
    except Exception as error:  # zip, XML, Thrift and each codec raise types of their own
        raise ValueError(f"{file.name} is not a readable {kind} file: {error}") from None
