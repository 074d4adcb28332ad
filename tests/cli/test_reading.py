"""From a table to each system's examples. No encoder takes part."""

import json
from pathlib import Path

import pandas as pd
import pytest

from torchbertscore.cli.arguments import build_parser
from torchbertscore.cli.preflight import checked_texts
from torchbertscore.cli.reading import Texts

ROWS = pd.DataFrame({"prediction": list("abcdefghijkl"), "reference": list("lkjihgfedcba")})
LONG = [
    {"id": 2, "system": "x", "prediction": "x2", "reference": "two", "q": "2?"},
    {"id": 1, "system": "y", "prediction": "y1", "reference": "one", "q": "1?"},
    {"id": 1, "system": "x", "prediction": "x1", "reference": "one", "q": "1?"},
    {"id": 2, "system": "y", "prediction": "y2", "reference": "two", "q": "2?"},
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(line):
    return checked_texts(build_parser().parse_args(line.split()))


def write(rows):
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", [None, "index", "records"])
@pytest.mark.parametrize("count", [1, 12])
def test_pandas_json_is_read_as_rows(orient, indent, count):
    rows = ROWS[:count]
    rows.to_json("t.json", orient=orient, indent=indent)
    expected = Texts(list(rows.prediction), [[text] for text in rows.reference])
    assert read("score --data t.json") == {"t": expected}


def test_pandas_json_is_not_ranked_as_systems():
    ROWS.to_json("t.json")
    with pytest.raises(ValueError, match="two or more different systems"):
        read("compare --data t.json")


def test_an_object_of_predictions_beside_one_reference_holds_systems():
    write([{"prediction": {"x": "a", "y": "b"}, "reference": "c"}])
    assert read("compare --data t.jsonl") == {
        "x": (Texts(["a"], [["c"]])),
        "y": Texts(["b"], [["c"]]),
    }


def test_a_row_with_two_readings_is_refused():
    write([{"prediction": {"0": "a", "1": "b"}, "reference": {"0": "b", "1": "a"}}] * 2)
    with pytest.raises(ValueError, match="line 1: the prediction and the reference both have the"):
        read("compare --data t.jsonl")
    pd.DataFrame({"prediction": ['["a", "b"]'], "reference": ['["a", "b"]']}).to_csv("t.csv")
    with pytest.raises(ValueError, match="line 2: the prediction and the reference both spell a"):
        read("score --data t.csv")


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_a_row_for_each_example_and_system_is_paired_by_id(suffix):
    getattr(pd.DataFrame(LONG), f"to_{suffix}")(f"t.{suffix}")
    line = f"compare --data t.{suffix} --system_column system --id_column id --source_column q"
    assert read(line) == {
        name: Texts([f"{name}2", f"{name}1"], [["two"], ["one"]], [2, 1], None, ["2?", "1?"])
        for name in "xy"
    }


def test_without_ids_such_rows_are_paired_by_their_order():
    write(sorted(LONG, key=lambda row: row["id"]))
    assert read("compare --data t.jsonl --system_column system") == {
        name: Texts([f"{name}1", f"{name}2"], [["one"], ["two"]]) for name in "xy"
    }


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (LONG, "", "line 2 and t.jsonl, line 1 stand for the same example.*--id_column"),
        (LONG[:3], "--id_column id", "line 1: y has no row for this example.*'x', 'y'"),
        (LONG + LONG[:1], "--id_column id", "line 5: x has a second row for id 2"),
        ([*LONG, LONG[0] | {"system": ""}], "", "line 5: the system is empty"),
        (LONG, "--pred_column prediction q", "needs one prediction a row"),
    ],
)
def test_rows_that_cannot_be_paired_are_refused(rows, flags, message):
    write(rows)
    with pytest.raises(ValueError, match=message):
        read(f"compare --data t.jsonl --system_column system {flags}")
