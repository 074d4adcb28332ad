"""From files to each system's examples. No encoder takes part."""

import json
from pathlib import Path

import pandas as pd
import pytest

from tests.internals.files import examples
from tests.internals.files import texts_of as read
from torchbertscore import BERTScoreWarning, read_examples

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


def write(rows, name="t.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", [None, "index", "records", "split", "table"])
@pytest.mark.parametrize("count", [1, 12])
def test_pandas_json_is_read_as_rows(orient, indent, count):
    rows = ROWS[:count]
    rows.to_json("t.json", orient=orient, indent=indent)
    expected = examples(list(rows.prediction), [[text] for text in rows.reference])
    assert read("score --data t.json") == {"t": expected}


def test_pandas_json_is_not_ranked_as_systems():
    ROWS.to_json("t.json")
    with pytest.raises(ValueError, match="two or more different systems"):
        read("compare --data t.json")


def test_an_object_of_predictions_beside_one_reference_holds_systems():
    write([{"prediction": {"x": "a", "y": "b"}, "reference": "c"}])
    assert read("compare --data t.jsonl") == {
        "x": (examples(["a"], [["c"]])),
        "y": examples(["b"], [["c"]]),
    }


def test_a_row_with_two_readings_is_refused():
    write([{"prediction": {"0": "a", "1": "b"}, "reference": {"0": "b", "1": "a"}}] * 2)
    with pytest.raises(ValueError, match="line 1: the prediction and the reference both have the"):
        read("compare --data t.jsonl")
    pd.DataFrame({"prediction": ['["a", "b"]'], "reference": ['["a", "b"]']}).to_csv("t.csv")
    with pytest.raises(ValueError, match=r"line 2: a reference .* spells a list.*--ref_lists"):
        read("score --data t.csv")


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_a_row_for_each_example_and_system_is_paired_by_id(suffix):
    getattr(pd.DataFrame(LONG), f"to_{suffix}")(f"t.{suffix}")
    line = f"compare --data t.{suffix} --system_column system --id_column id --source_column q"
    assert read(line) == {
        name: examples([f"{name}2", f"{name}1"], [["two"], ["one"]], [2, 1], None, ["2?", "1?"])
        for name in "xy"
    }


def test_without_ids_such_rows_are_paired_by_their_order():
    write(sorted(LONG, key=lambda row: row["id"]))
    assert read("compare --data t.jsonl --system_column system") == {
        name: examples([f"{name}1", f"{name}2"], [["one"], ["two"]]) for name in "xy"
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


RESULTS = [{"image_id": 9, "caption": "a cat"}, {"image_id": 71, "caption": "a dog runs"}]
CAPTIONS = [
    {"id": 1, "image_id": 71, "caption": "a dog runs"},
    {"id": 2, "image_id": 9, "caption": "a kitten"},
    {"id": 3, "image_id": 71, "caption": "a puppy"},
]
COCO = "--pred_column caption --ref_column caption --id_column image_id"
JOINED = examples(["a cat", "a dog runs"], [["a kitten"], ["a dog runs", "a puppy"]], [9, 71])


@pytest.fixture
def coco():
    Path("results.json").write_text(json.dumps(RESULTS))
    whole = {"info": {"year": 2014}, "images": [{"id": 71}, {"id": 9}], "annotations": CAPTIONS}
    Path("captions.json").write_text(json.dumps(whole))
    return whole


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",\r\n", ":")}], ids=str)
def test_coco_results_are_joined_with_their_captions(coco, layout):
    Path("captions.json").write_text(json.dumps(coco, **layout), "utf-16")
    assert read(f"score -c results.json -r captions.json {COCO}") == {"results.json": JOINED}


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "json", "parquet", "xlsx"])
def test_two_tables_of_any_formats_are_joined_by_id(suffix):
    write([row | {"image_id": str(row["image_id"])} for row in RESULTS], "c.out")
    method = {"xlsx": "excel"}.get(suffix, suffix.removesuffix(".gz"))
    getattr(pd.DataFrame(CAPTIONS).rename(columns=str.upper), f"to_{method}")(f"r.{suffix}")
    assert read(f"score -c c.out -r r.{suffix} {COCO}") == {"c.out": JOINED}


def test_without_ids_tables_and_lines_are_joined_by_order():
    write([{"prediction": text, "kind": "k", "run_id": 1} for text in "ab"], "c.jsonl")
    write([{"references": [text, "z"], "q": "?", "run_id": 0} for text in "xy"], "r.jsonl")
    Path("lines.txt").write_text("['p']\n\n\n")
    assert read("score -c c.jsonl -r r.jsonl lines.txt --group_column kind --source_column q") == {
        "c.jsonl": examples(
            ["a", "b"], [["x", "z", "['p']"], ["y", "z", ""]], None, [*"kk"], [*"??"]
        )
    }
    found = read("compare -c c.jsonl lines.txt -r r.jsonl")
    assert [texts.predictions for texts in found.values()] == [["a", "b"], ["['p']", ""]]


def test_lines_follow_the_order_in_which_the_references_ids_first_appear(coco):
    Path("c.txt").write_text("a dog runs\na cat\n")
    found = read("score -c c.txt -r captions.json --ref_column caption --id_column image_id")
    assert found == {"c.txt": JOINED.select([1, 0])}


def test_predictions_for_some_of_the_ids_are_scored_with_a_warning(coco):
    write(RESULTS[1:])
    with pytest.warns(BERTScoreWarning, match="for 1 of the 2 ids in captions.json"):
        assert read(f"score -c t.jsonl -r captions.json {COCO}") == {"t.jsonl": JOINED.select([1])}


def test_the_systems_in_a_table_of_predictions_are_joined_too():
    write([{key: row[key] for key in ("id", "system", "prediction")} for row in LONG])
    write([{"id": 1, "reference": "one"}, {"id": 2, "reference": "two"}], "r.jsonl")
    assert read("compare -c t.jsonl -r r.jsonl --system_column system --id_column id") == {
        name: examples([f"{name}2", f"{name}1"], [["two"], ["one"]], [2, 1]) for name in "xy"
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-c results.json -r captions.json", "'caption'. Name it with --pred_column.*--id_column"),
        (
            "-c results.json -r captions.json --pred_column caption",
            "captions.json, item 1 has no column 'reference'.*'caption'. Name it with --ref_column",
        ),
        (
            "-c results.json -r captions.json --pred_column caption --ref_column caption",
            "results.json has 2 rows and captions.json has 3 rows; .* --id_column",
        ),
        (
            "-c results.json -r two.jsonl --pred_column caption --ref_column caption",
            "do not list 'image_id' in the same order; .* --id_column",
        ),
        (
            f"-c results.json -r one.jsonl {COCO}",
            "item 1: one.jsonl has no reference for the id '9'",
        ),
        (f"-c results.json -r two.jsonl {COCO} --group_column g", "has the --group_column 'g'"),
        (f"-c results.json -r splits.json {COCO}", r"the lists \['val', 'test'\] all have"),
        ("-c hyps_v2 -r refs_v2", "cannot read hyps_v2"),
        ("-c hyps -r références", "there is no file hyps. To score single words"),
        ("--data ragged.json", "item 2 is not a list of 2 cells"),
        ("--data generate.out", "generate.out is a log of fairseq-generate.*grep"),
        ("-c generate.out -r generate.out", "is a log of fairseq-generate"),
        ("-c bpe.txt -r ok.txt", "1 of the 2 predictions of bpe.txt are still split .*s/@@ //g"),
        ("-c ok.txt -r pieces.txt", "2 of the 2 references are still split into subwords"),
        ("--data run/run.json", "stands for a whole run; name one of its .jsonl files"),
    ],
)
def test_files_that_cannot_be_joined_or_scored_are_refused_by_name(coco, line, message):
    write(CAPTIONS[:2], "two.jsonl")
    write(CAPTIONS[:1], "one.jsonl")
    write([{"val": CAPTIONS, "test": CAPTIONS}], "splits.json")
    write([{"columns": ["prediction", "reference"], "data": [["a", "b"], ["c"]]}], "ragged.json")
    Path("generate.out").write_text("INFO | loaded\nS-0\tHund\nT-0\tdog\nH-0\t-0.31\tdog\n")
    Path("bpe.txt").write_text("a pup@@ py runs\na cat\n")
    Path("pieces.txt").write_text("\u2581a \u2581pup py\n\u2581a \u2581cat\n", "utf-8")
    Path("ok.txt").write_text("@@ -1,2 +1,2 @@ def f():\nwrite to a@@b\n")
    with pytest.raises(ValueError, match=message):
        read(f"score {line}")


def test_a_table_that_wandb_logged():
    cells = {"columns": ["step", "Prediction", "references"], "data": [[5, "a", ["b", "c"]]]}
    write([{"_type": "table", **cells, "ncols": 3, "nrows": 1}], "t.table.json")
    assert read("score --data t.table.json") == {"t.table": examples(["a"], [["b", "c"]])}


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_a_list_of_passages_is_one_source(suffix):
    frame = pd.DataFrame({"pred": ["a"], "ref": ["b"], "contexts": [["It rained.", " ", "Then"]]})
    getattr(frame, f"to_{suffix}")(f"t.{suffix}")
    (texts,) = read(f"score --data t.{suffix} --source_column contexts").values()
    assert texts.sources == ["It rained.\n\nThen"]
    assert read_examples(f"t.{suffix}", "contexts", "ref")[0]["source"] == texts.sources[0]


def test_passages_that_are_objects_need_their_field_named():
    write([{"pred": "a", "ref": "b", "ctxs": [{"text": "x", "rank": 1}, {"text": "y", "rank": 2}]}])
    with pytest.raises(ValueError, match=r"a list of objects; .* as in ctxs\.text"):
        read("score --data t.jsonl --source_column ctxs")
    assert read("score --data t.jsonl --source_column ctxs.text")["t"].sources == ["x\n\ny"]


def test_a_json_string_that_spells_a_list_needs_a_flag_and_the_message_names_it():
    target = "['Oslo', 'the city of Oslo']"
    write([{"filtered_resps": ["Oslo"], "target": target}])
    line = "score --data t.jsonl --pred_column filtered_resps"
    with pytest.raises(ValueError, match=r"line 1: .* Pass --ref_lists if .* or --no-ref_lists"):
        read(line)
    for flag, references in (("", ["Oslo", "the city of Oslo"]), ("no-", [target])):
        assert read(f"{line} --{flag}ref_lists") == {
            "filtered_resps": examples(["Oslo"], [references])
        }
