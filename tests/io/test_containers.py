import datetime
import gzip
import sys
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.internals.files import cells_of, lower_the_unpacking_limit
from torchbertscore import BERTScoreWarning, Scores

HEADER = ["prediction", "reference"]
ROWS = [["007", "N/A"], ['a, "b"\nc', "今天"], ["", "é"]]
SUFFIXES = ["csv", "tsv", "jsonl", "parquet", "xlsx"]


def read(path, columns=HEADER):
    return cells_of(path, columns)


def write(folder, suffix, rows=ROWS):
    frame, path = pd.DataFrame(rows, columns=HEADER), folder / f"t.{suffix}"
    {
        "csv": lambda: frame.to_csv(path),
        "tsv": lambda: frame.to_csv(path, sep="\t"),
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "parquet": lambda: frame.to_parquet(path),
        "xlsx": lambda: frame.to_excel(path),
    }[suffix]()
    return path


def zipped(path):
    target = path.with_name(f"{path.name}.gz")
    target.write_bytes(gzip.compress(path.read_bytes()))
    return target


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
    book.save(folder / "t.xlsx")
    return folder / "t.xlsx"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_format_gives_the_same_rows_also_as_gz(tmp_path, suffix):
    path = write(tmp_path, suffix)
    assert read(path) == read(zipped(path)) == ROWS
    with pytest.raises(ValueError, match=r"has no column 'gold'; found .*'prediction'"):
        read(path, ["prediction", "gold"])


def test_scores_under_a_gz_name_are_gzip_and_plain_text_there_still_opens(tmp_path, scorer):
    scores, path = scorer.score(["a river"], ["今天"]), tmp_path / "scores.jsonl.gz"
    scores.save(path)
    assert Scores.load(path).references == [["今天"]]
    path.write_bytes(gzip.decompress(path.read_bytes()))
    assert Scores.load(path).f1 == scores.f1


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "gz"])
def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, suffix):
    lower_the_unpacking_limit(monkeypatch, 100_000)
    # Parquet stores the repeated text once, and states a size below the limit.
    rows = [["a" * 2000, "b" * 2000 + str(n) if suffix == "xlsx" else "b"] for n in range(60)]
    path = zipped(write(tmp_path, "csv", rows)) if suffix == "gz" else write(tmp_path, suffix, rows)
    assert path.stat().st_size < 20_000
    with pytest.raises(ValueError, match=f"{suffix} unpacks to more than the limit of 100,000"):
        read(path)


@pytest.mark.parametrize(
    "offsets", [None, [0, 9000], range(0, 9001, 3)], ids=["texts", "one list", "lists"]
)
def test_a_small_parquet_file_of_9_gb_is_refused_before_it_is_unpacked(tmp_path, offsets):
    column = pa.DictionaryArray.from_arrays([0] * 9000, ["a" * 1_000_000])
    column = column if offsets is None else pa.ListArray.from_arrays(list(offsets), column)
    pq.write_table(pa.table({"text": column}), tmp_path / "t.parquet", store_schema=False)
    assert (tmp_path / "t.parquet").stat().st_size < 100_000
    pool = pa.default_memory_pool()
    peak = pool.max_memory()
    with pytest.raises(ValueError, match="unpacks to more than the limit of 1,073,741,824 bytes"):
        read(tmp_path / "t.parquet", ["text"])
    assert pool.max_memory() < peak + 2**27


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"row_group_size": 7},
        {"dictionary_pagesize_limit": 1, "write_batch_size": 4},  # the dictionary overflows
        {"use_dictionary": False},
        {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ],
    ids=str,
)
def test_parquet_text_counts_in_full_in_every_encoding(tmp_path, monkeypatch, kind, options):
    rows = [[f"{'a' * 999}{n % 5}", [{"text": "b" * 1000}, {"text": None}]] for n in range(40)]
    schema = {"prediction": kind, "reference": pa.list_(pa.struct({"text": kind}))}
    table = pa.table(list(zip(*rows, strict=True)), schema=pa.schema(schema))
    pq.write_table(table, tmp_path / "t.parquet", **options)
    lower_the_unpacking_limit(monkeypatch, 90_000)
    assert read(tmp_path / "t.parquet") == rows
    lower_the_unpacking_limit(monkeypatch, 80_000)
    with pytest.raises(ValueError, match="unpacks to more"):
        read(tmp_path / "t.parquet")


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "gz"])
def test_a_cut_file_is_named(tmp_path, suffix):
    path = zipped(write(tmp_path, "csv")) if suffix == "gz" else write(tmp_path, suffix)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"{path.name} is (not a readable|a damaged)"):
        read(path)


@pytest.mark.parametrize("extra", ["parquet", "xlsx"])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, extra):
    path = write(tmp_path, extra)
    for package in ("pyarrow", "openpyxl"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"torchbertscore\[{extra}\]"):
        read(path)


def test_nested_parquet_columns(tmp_path):
    rows = [{"out": {"a": "x", "b": "y"}, "refs": ["r", "s"], "image": b"\xff"}]
    pd.DataFrame(rows).to_parquet(tmp_path / "t.parquet")
    found = read(tmp_path / "t.parquet", ["out.b", "Refs", "refs.1"])
    assert found == [["y", ["r", "s"], "s"]]


def test_a_workbook_as_people_keep_it(tmp_path):
    day = datetime.datetime(2024, 3, 4)
    rows = [
        ["Run 2"],
        [],
        [None, " Prediction", "REFERENCE", "=1/0"],
        [None, 42, 3.5],
        [],
        [1, True],
    ]
    rows += [[None, "a_x000D_\nb", day, "#N/A"]]
    path = workbook(tmp_path, notes=[["read me"]], hidden=[HEADER, ["old", "old"]], data=rows)
    assert read(path) == [["42", "3.5"], ["TRUE", ""], ["a\r\nb", day]]


def test_rows_beyond_a_sheets_stated_size_are_read(tmp_path):
    path = workbook(tmp_path, data=[HEADER, ["a", "b"], ["c", "d"]])
    with zipfile.ZipFile(path) as book, zipfile.ZipFile(tmp_path / "u.xlsx", "w") as copy:
        assert b'ref="A1:B3"' in book.read("xl/worksheets/sheet1.xml")
        for name in book.namelist():
            copy.writestr(name, book.read(name).replace(b'ref="A1:B3"', b'ref="A1:B2"'))
    assert read(tmp_path / "u.xlsx") == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize(("cell", "found"), [("=a+b", "a formula"), ("#NAME?", "the error #NAME")])
def test_a_cell_that_lost_its_text_is_an_error(tmp_path, cell, found):
    with pytest.raises(ValueError, match=f"sheet 'data', row 2: reference holds {found}"):
        read(workbook(tmp_path, data=[HEADER, ["a", cell]]))


def test_a_second_sheet_with_the_columns_gives_a_warning(tmp_path):
    path = workbook(tmp_path, dev=[HEADER, ["a", "b"]], test=[HEADER, ["c", "d"]])
    with pytest.warns(BERTScoreWarning, match=r"\['dev', 'test'\].*only the first"):
        assert read(path) == [["a", "b"]]
