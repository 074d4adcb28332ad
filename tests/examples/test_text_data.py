"""The example's `data=files` reads what the command line reads, and refuses what it refuses."""

import runpy

import pytest

from tests.support import ROOT


@pytest.fixture
def read(tmp_path):
    from_file = runpy.run_path(str(ROOT / "examples" / "text_data.py"))["from_file"]

    def call(name, data, **options):
        (tmp_path / name).write_bytes(data)
        return from_file(str(tmp_path / name), "source", "target", **options)

    return call


def test_quotation_marks_in_an_unquoted_tsv_join_no_rows(read):
    examples = read("t.tsv", b'source\ttarget\n"Go.\ta\nNow.\tb\nRun," I said.\tc\n')
    assert [example["source"] for example in examples] == ['"Go.', "Now.", 'Run," I said.']


def test_a_list_in_a_cell_is_several_references(read):
    data = b"source,target,n\ncaf\xe9,\"['b', 'c']\",1.0\n"
    assert read("t.csv", data, group="n", encoding="cp1252") == [
        {"source": "café", "references": ["b", "c"], "group": "1"}
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [(b"a", "has 1 fields"), (b"a, b,c", "has 3 fields"), (b"\xe9,b", "the argument `encoding`")],
)
def test_a_bad_row_names_its_line(read, row, message):
    with pytest.raises(ValueError, match=f"t.csv, line 3.*{message}"):
        read("t.csv", b"source,target\nx,y\n" + row + b"\n")


def test_a_data_set_is_read_as_a_file_is(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it would count a download
    from_hub = runpy.run_path(str(ROOT / "examples" / "text_data.py"))["from_hub"]
    (path := tmp_path / "t.jsonl").write_text('{"q": ["a", "b"], "answers": {"text": ["c", "d"]}}')
    options = {"data_files": str(path), "cache_dir": str(tmp_path)}
    assert from_hub("json", "train", "q", "answers.text", **options) == [
        {"source": "a\n\nb", "references": ["c", "d"]}
    ]
