import csv
import io
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.internals.files import cells_of, lines_of
from tests.support import SMALL, assert_close, stacked
from torchbertscore import Scorer

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
COLUMNS = ["prediction", "reference"]
cells = st.text("ab \"',;|\t\né今\u2028\\", max_size=8).map(str.strip)
rows = st.lists(st.tuples(cells, cells).filter(any), min_size=1, max_size=4)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
endings = st.sampled_from(["\n", "\r\n", "\r"])


def read(text, name="t.csv"):
    return list(map(tuple, cells_of(name, COLUMNS, text.encode())))


@seeded
@given(st.lists(st.text("a \t\u2028\x0c\x85今"), min_size=1), encodings, endings, st.booleans())
def test_lines_come_back_as_written(lines, encoding, ending, closed):
    text = ending.join(lines) + (ending if closed or not lines[-1] else "")
    assert lines_of(text.encode(encoding)) == lines


@seeded
@given(rows, st.sampled_from(",;\t|"), st.sampled_from([0, 1]), st.booleans(), st.booleans())
def test_delimited_rows_come_back_as_written(rows, separator, quoting, titled, shouting):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, quoting=quoting)
    writer.writerows([["Results, 2nd run"], []] if titled else [])
    writer.writerow(["N", " PREDICTION", "Reference "] if shouting else ["n", *COLUMNS])
    for number, row in enumerate(rows):
        writer.writerows([[number, *row], ["", "", ""]])
    assert read(file.getvalue()) == rows


@seeded
@given(rows, endings, st.booleans())
def test_json_rows_come_back_as_written(rows, ending, escaped):
    lines = (json.dumps({"Prediction": p, "reference": r}, ensure_ascii=escaped) for p, r in rows)
    assert read((2 * ending).join(lines), "standard input") == rows


def test_quotation_marks_in_an_unquoted_tsv_are_text():
    text = 'prediction\treference\n"Stop," he said.\t"Stop.\nGo."\t"Go"\n'
    assert read(text, "t.tsv") == [('"Stop," he said.', '"Stop.'), ('Go."', '"Go"')]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prediction,reference\na, b,c\n", "line 2 has 3 fields"),
        ('prediction,reference\na,b\n"c,d\ne,f\n', "line 3: broken quoting"),
        ("prediction,gold\na,b\n", "no column 'reference'; found 'prediction', 'gold'"),
        ("prediction,reference,reference\na,b,c\n", "2 columns are named"),
        ("prediction,reference\n", "no rows"),
        ('{"prediction": "a", "reference": "b"}\n{"prediction": \n', "line 2 is not JSON"),
        (
            '[{"prediction": "a",\n "reference": b}]',
            "not JSON: Expecting value at line 2, column 15",
        ),
        pytest.param('{"a": ' * 100_000, "input, line 1 nests JSON too deeply", id="deep"),
        pytest.param('{"a": ' + "1" * 5000 + "}", "input, line 1: Exceeds the limit", id="digits"),
        ("prediction,reference\na\rb,c\n", "line 2 has 1 fields"),
    ],
)
def test_a_broken_table_names_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        read(text, "input")


def test_undecodable_bytes_name_their_line():
    with pytest.raises(ValueError, match="f, line 3: byte 0xe9"):
        lines_of("a\r\n\r\ncafé\r\n".encode("latin-1"))
    with pytest.raises(ValueError, match="f, line 2: byte 0xe9"):
        lines_of(b"\xef\xbb\xbfa\n\xe9\n")
    assert lines_of("one\ntwo\n".encode("utf-16-le")) == ["one", "two"]


def test_a_baseline_saved_by_a_spreadsheet_reads_the_same(tmp_path, scorer):
    path = tmp_path / "b.csv"
    path.write_text("My baseline\nlayer;p;r;f\n1;0,5;0,5;0,5\n;;;\n0;0,1;0,2;0,3\n", "utf-16")
    rescaled = Scorer(SMALL, rescale_with_baseline=True, baseline_path=path)
    assert_close(rescaled.score("a", "b"), 2 * stacked(scorer.score("a", "b")) - 1)
    path.write_text("LAYER,P,R,F\n1,83.1,83.2,83.1\n")
    with pytest.raises(ValueError, match=r"line 2.*below 1"):
        Scorer(SMALL, rescale_with_baseline=True, baseline_path=path)


def test_a_failed_write_leaves_the_old_file(tmp_path, scorer, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    scores, path = scorer.score("a", "b"), tmp_path / "out.jsonl"
    path.write_text("old")
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        scores.save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
