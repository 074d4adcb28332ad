"""CSV and TSV files in which text stays text."""

import csv
import json
import re
from collections.abc import Iterable
from typing import IO, Any

from torchbertscore.io.files import PathLike, write_whole
from torchbertscore.results.scores import Scores, columns_of

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
# The repeats are possessive, so that a long text takes linear time.
_NOT_TEXT = re.compile(
    r"""[\t\r'] | \s*+[=+\-@\uff1d\uff0b\uff0d\uff20] | \s*+(true|false|\#n/a)\s*+$
    | [\s$\u20ac\u00a3(.]*+\d[\d\s.,:/%()e+-]*+([ap]m)?\s*+$
    | [\d\s,./-]*+(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}
      [\s,./-]*+\d[\d\s,./-]*+$""",
    re.IGNORECASE | re.VERBOSE,
)


def write_spreadsheet(path: PathLike, scores: Scores, separator: str) -> None:
    columns = columns_of(scores)
    # With a byte-order mark, by which Excel knows UTF-8.
    with write_whole(path, "utf-8-sig") as file:
        write_rows(file, [columns, *zip(*columns.values(), strict=True)], delimiter=separator)


def write_rows(file: IO[str], rows: Iterable[Iterable[Any]], **dialect: Any) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, **dialect)
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        is_single = len(value) == 1 and not isinstance(value[0], dict)  # records are always JSON
        value = value[0] if is_single else json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return f"'{value}" if _NOT_TEXT.match(value) else value
    return round(value, 7) if isinstance(value, float) else value
