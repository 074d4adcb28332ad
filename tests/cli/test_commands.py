import csv
import gzip
import io
import json
import re
from pathlib import Path

import pandas as pd
import pytest

from tests.internals.files import main
from tests.support import SMALL, assert_close, run, sentences, stacked, torchrun
from tests.tiny import save_tiny_nli
from torchbertscore import IdfTable, Scorer, Scores

PREDS = [*sentences(3, 0), "", "a\tgreen\u2028train", ""]
REFS, OTHERS = sentences(6, 1), sentences(6, 2)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lines in (("c.txt", PREDS), ("r.txt", REFS), ("o.txt", OTHERS)):
        Path(name).write_text("\n".join(lines) + "\n", "utf-8")


@pytest.fixture
def cli(capsys):
    def call(line, *more, status=0):
        capsys.readouterr()  # such as what DeepSpeed prints when a model is saved
        assert main([*line.split(), *more, "-m", SMALL]) == status
        out, err = capsys.readouterr()
        call.err = err
        return err if status else out

    return call


def segments(out):
    return list(zip(*(map(float, line.split("\t")) for line in out.splitlines()[1:]), strict=True))


def test_bert_scores_flags_give_its_format(cli):
    out = cli(
        "score -c c.txt -r r.txt o.txt -s --idf -l 2 -b 8 --nthreads 1 --use_fast_tokenizer -v"
    )
    expected = Scorer(SMALL, num_layers=2, idf=True).score(
        PREDS, list(zip(REFS, OTHERS, strict=True))
    )
    pattern = rf"{SMALL}_L2_idf_version=\S+\(hug_trans=\S+\) P: (\S+) R: (\S+) F1: (\d\.\d{{6}})\n"
    assert_close([float(x) for x in re.match(pattern, out).groups()], stacked(expected).mean(1))
    assert_close(segments(out), expected)


@pytest.mark.parametrize(
    "sentence", ["the river.", "Yes", "今天下雨", "either and/or both", "3.5", "今天下雨。"]
)
def test_literal_sentences(cli, sentence):
    assert cli("score", "-c", sentence, "-r", "no match", sentence).endswith("F1: 1.000000\n")
    assert "taken as sentences" in cli.err


def test_blank_lines_that_end_a_file_are_no_examples(cli):
    expected = cli("score -c c.txt -r r.txt -s")
    for path in map(Path, ("c.txt", "r.txt")):
        path.write_bytes(path.read_bytes() + b"\n \n")
        assert cli("score -c c.txt -r r.txt -s") == expected


def test_labels_spelled_another_way_are_the_same(cli):
    text = "prediction,reference,n,kind\na,b,1.0,caf\xe9\nc,d,2.0,cafe\u0301\n"
    Path("t.csv").write_text(text, "utf-8")
    cli("score --data t.csv --id_column n --group_column kind -o s.jsonl")
    scores = Scores.load("s.jsonl")
    assert (scores.ids, list(scores.by_group())) == ([1, 2], ["caf\xe9"])


@pytest.mark.parametrize("cell", ['["a b", "it\'s"]', "['a b', \"it's\"]", "['a b'\n \"it's\"]"])
def test_a_list_of_references_in_one_cell(cli, cell):
    with open("t.csv", "w", newline="") as file:
        csv.writer(file).writerows([["prediction", "references"], ["a", cell]])
    cli("score --data t.csv -o s.jsonl")
    assert Scores.load("s.jsonl").references == [["a b", "it's"]]


def test_a_job_under_torchrun_can_call_it_alone(cli, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert "F1: 1.000000" in cli("score -c r.txt -r r.txt --alone")


def test_standard_input_and_utf16(cli, monkeypatch):
    expected = cli("score -c c.txt -r r.txt -s")
    data = ("\r\n".join(PREDS) + "\r\n").encode("utf-16")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert cli("score -c - -r r.txt -s") == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("score -c c.txt -r short.txt", "c.txt has 6 lines and short.txt has 1 lines"),
        ("score -c typo.txt -r r.txt", "cannot read typo.txt"),
        ("score -c hyp.de -r ref.de", "cannot read hyp.de"),
        ("score -c out/hyps -r refs", "cannot read out/hyps"),
        ("score -c c.txt -r refs", "cannot read refs"),
        ("score -c latin.txt -r r.txt", "latin.txt, line 2: byte 0xe9"),
        ("score -c c.txt -r r.txt -o none/out.csv", "there is no folder none"),
        ("score -c c.txt -r r.txt --report r.txt", "also an input"),
        ("score -c c.txt -r r.txt -l 9", "has 2 layers"),
        ("score --data null.jsonl", "null.jsonl, line 1: prediction is null"),
        ("score --data latin.txt", "name its encoding with --encoding"),
        ("score -c long.txt -r long.txt", "long.txt, line 2: the text has 1,000,001 characters"),
        ("score --data two.jsonl", "line 1: prediction is ['a', 'b']; expected a string. NAME.0"),
        ("score --data two.jsonl --pred_column prediction.2", "prediction has no column '2'"),
        ("score -c t.xlsx -r r.txt", "t.xlsx is not a readable Excel file"),
        ("score -c c.txt -r r.txt --source_column s", "no table after -c or -r has the --source"),
        ("calibrate layer --data two.csv", "group 'y' needs 3 or more examples whose human"),
        ("calibrate layer --data two.csv", "it has 1, the first at two.csv, line 5"),
        ("calibrate layer --data two.csv --group_column kind", "the group with no label needs"),
        ("score -c c.txt", "give predictions and references"),
        ("compare -c c.txt -r r.txt", "two or more"),
    ],
)
def test_errors_name_the_cause(cli, line, message):
    Path("short.txt").write_text("one")
    Path("latin.txt").write_bytes(b"ok\ncaf\xe9\n")
    Path("null.jsonl").write_text('{"prediction": null, "reference": "a"}')
    Path("long.txt").write_text("a\n" + "b" * 1_000_001)
    Path("two.jsonl").write_text('{"prediction": ["a", "b"], "reference": "a"}')
    Path("two.csv").write_text(
        "pred,ref,human,pair,kind\na,b,1,x,k\na,b,2,x,k\na,b,3,x,k\na,b,4,y,"
    )
    Path("t.xlsx").write_bytes(b"PK")
    err = cli(line, status=1)
    assert message in err and "Traceback" not in err


def test_tables_with_named_columns_ids_and_groups(cli, scorer):
    rows = [
        {"n": 9 - i, "out": p, "A": r, "B": o if i else "", "kind": "xy"[i % 2]}
        for i, (p, r, o) in enumerate(zip(PREDS, REFS, OTHERS, strict=True))
    ]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with open("t.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    flags = "--pred_column out --ref-column a b --id_column n --group_column kind --json -s"
    results = [json.loads(cli(f"score --data {name} {flags}")) for name in ("t.jsonl", "t.csv")]
    assert results[0] == results[1]
    expected = scorer.score(PREDS, [REFS[0], *zip(REFS[1:], OTHERS[1:], strict=True)])
    assert_close([row["f1"] for row in results[0]["segments"]], expected.f1)
    assert_close(results[0]["groups"]["y"]["f1"], expected.f1[1::2].mean())


def saved(cli, line):
    cli(f"score {line} -o saved.jsonl")
    return Scores.load("saved.jsonl")


def write_rows(*rows):
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_a_lone_cr_is_no_line_end_among_lfs(cli):
    Path("c.txt").write_bytes(b"a\rb\nc\nd\n")
    Path("r.gz").write_bytes(gzip.compress(b"e\r\nf\r\ng\rh\r\n"))
    scores = saved(cli, "-c c.txt -r r.gz")
    assert (scores.predictions, scores.references) == (["a\rb", "c", "d"], [["e"], ["f"], ["g\rh"]])
    assert "r.gz, line 3: a CR" in cli.err


def test_json_lines_are_texts_only_in_a_txt_file(cli):
    for name in ("t.jsonl", "t.out", "t.txt"):
        Path(name).write_text('{"text": "a river"}\n')
    for name in ("t.jsonl", "t.out"):
        assert "Name it with --pred_column" in cli(f"score -c {name} -r {name}", status=1)
    assert saved(cli, "-c t.txt -r t.txt").predictions == ['{"text": "a river"}']
    assert "t.txt is a .txt file, so each whole line is a text" in cli.err
    assert saved(cli, "-c t.txt -r t.txt --pred_column text").predictions == ["a river"]


def test_two_tables_are_scored_as_their_joined_rows(cli, scorer):
    write_rows(*({"n": n, "prediction": text} for n, text in enumerate(OTHERS)))
    rows = [(n, texts[n]) for texts in (REFS, OTHERS[::-1]) for n in range(6)][::-1]
    pd.DataFrame(rows, columns=["n", "reference"]).to_csv("r.csv")
    expected = scorer.score(OTHERS, list(zip(REFS, OTHERS[::-1], strict=True)))
    assert_close(saved(cli, "-c t.jsonl -r r.csv --id_column n"), expected)


@pytest.mark.parametrize("name", ["s.jsonl", "s.jsonl.gz"])
def test_saved_scores_are_scored_again_with_all_their_columns(cli, scorer, name):
    texts = PREDS, [[ref, ""] for ref in REFS]
    labels = {"ids": [*"123456"], "groups": [1, None, " a"] * 2, "sources": [None, *OTHERS[1:]]}
    scorer.score(*texts, **labels).save(name)
    assert (Path(name).read_bytes()[:2] == b"\x1f\x8b") == name.endswith(".gz")
    again = saved(cli, f"--data {name} -l 2")
    assert_close(again, Scorer(SMALL, num_layers=2).score(*texts))
    assert (again.predictions, again.references) == texts
    assert {key: getattr(again, key) for key in labels} == labels
    assert saved(cli, f"-c {name} -r o.txt").predictions == PREDS


def test_saved_scores_that_are_damaged_are_refused(cli, scorer):
    scorer.score(PREDS, REFS).save("s.jsonl")
    Path("s.jsonl").write_bytes(b"\n".join(Path("s.jsonl").read_bytes().split(b"\n")[:3]))
    assert "s.jsonl holds 2 of its 6 examples" in cli("score --data s.jsonl", status=1)
    scorer.score("a", "b").save("s.jsonl")
    Path("s.jsonl").write_text(Path("s.jsonl").read_text().replace('"a"', "null"))
    assert "s.jsonl, line 2: prediction is null" in cli("score --data s.jsonl", status=1)


def test_control_characters_in_names_are_escaped(cli):
    name, shown = "a\x1b[2J\x9b\u202eb\r", r"a\x1b[2J\x9b\u202eb"
    rows = [
        {"system": system, "kind": name, "prediction": text, "reference": "a river"}
        for system, text in ((name, ""), ("plain", "a river"))
    ]
    write_rows(*rows)
    line = "--data t.jsonl --group_column kind"
    assert f"\n{shown} (2) P:" in cli(f"score {line}")
    line += " --system_column system"
    outputs = [cli(f"compare {line} --regressions 1"), cli.err]
    assert f"warning: {shown}: 1 of 1 examples" in cli.err
    write_rows(*rows, rows[1])
    outputs.append(cli(f"compare {line}", status=1))
    assert f"{shown} has no row" in outputs[-1]
    assert not re.search("[\x1b\x9b\u202e\r]", "".join(outputs))


def test_an_encoding_can_be_named(cli):
    Path("t.csv").write_text("prediction,reference\nnaïve,“so”\n", "cp1252")
    scores = saved(cli, "--data t.csv --encoding cp1252")
    assert (scores.predictions, scores.references) == (["naïve"], [["“so”"]])


@pytest.mark.parametrize("column", ["answers", "answers.0", "samples.0.1"])
def test_predictions_inside_lists(cli, column):
    write_rows(*({"answers": [p], "samples": [["no", p]], "target": "a"} for p in OTHERS))
    assert saved(cli, f"--data t.jsonl --pred_column {column}").predictions == OTHERS


def test_repeated_ids_give_one_warning_with_both_counts(cli):
    Path("t.csv").write_text("n,x,y,reference\n7,a,b,c\n7,d,e,c\n8,f,g,h\n")
    for command in ("score --pred_column x", "compare --pred_column x y"):
        cli(f"{command} --data t.csv --id_column n")
        assert cli.err.count("only 2 of 3 examples") == 1


def test_sources_follow_their_examples(cli):
    write_rows(*({"n": -i, "q": q, "pred": "a", "ref": "b"} for i, q in enumerate(["Why?", None])))
    assert saved(cli, "--data t.jsonl --id_column n --source_column q").sources == ["Why?", ""]


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_chats_in_cells(cli, name):
    question = {"role": "user", "content": "Where?"}
    answer, first, second = ({"role": "assistant", "content": text} for text in "abc")
    row = {
        "q": [question],
        "pred": [question, answer],
        "ref": [first],
        "more": [[question, second]],
    }
    write_rows(row)
    pd.DataFrame([row]).to_parquet("t.parquet")
    scores = saved(cli, f"--data {name} --ref_column ref more --source_column q")
    assert (scores.sources, scores.predictions, scores.references) == (
        ["Where?"],
        ["a"],
        [["b", "c"]],
    )
    error = cli(f"score --data {name} --pred_column q", status=1)
    assert re.search(f"{name}, (line|row) 1: q is a chat with no assistant message", error)


def test_a_label_that_stdout_cannot_encode_is_escaped(cli, monkeypatch):
    write_rows({"prediction": "a", "reference": "a", "lang": "Čeština"})
    out = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(out, "cp1252"))
    cli("score --data t.jsonl --group_column lang")
    assert "\\u010ceština (1) P: 1.000000" in out.getvalue().decode("cp1252")


def test_flags_reach_the_settings(cli):
    for flags, space in {"--prefix_space": True, "--no-prefix_space": False}.items():
        assert f"_prefix_space={space} " in cli(f"score -c c.txt -r r.txt {flags}")
    for command in ("score -c c.txt", "compare -c c.txt o.txt", "show -c a"):
        error = cli(f"{command} -r r.txt --cache_dir empty --local-files-only", status=1)
        assert "empty" in error and SMALL in error


def test_a_long_text_is_scored_whole_by_default(cli):
    start = "the river " * 300
    line = "score", "-c", start + "bridge " * 99, "-r", start + "apples " * 99
    assert re.search(r"_long_text=window P: .* F1: 0\.\d+$", cli(*line))
    assert cli(*line, "--long_text", "truncate").endswith("F1: 1.000000\n")


def test_csv_output_keeps_text_as_text(cli):
    texts = ["=1+1", "-ok", "@x", "007", "3/4", "1e5", "TRUE", "March 3", "plain, é", "3 cats"]
    Path("t.txt").write_text("\n".join(texts), "utf-8")
    cli("score -c t.txt -r t.txt -o out.csv")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        found = [row["prediction"] for row in csv.DictReader(file)]
    assert found == [f"'{text}" for text in texts[:8]] + texts[8:]
    cli("score -c t.txt -r t.txt -o out.tsv.gz")
    for name in ("out.csv", "out.tsv.gz"):
        assert saved(cli, f"--data {name}").predictions == texts


@pytest.mark.parametrize("start", ["1.", "", "May", "true", "1. May "])
def test_csv_output_of_a_text_with_a_million_line_ends(cli, start):
    """In quadratic time, each of these would take over an hour."""
    text = start + "\n" * 999_000 + "x"
    write_rows({"prediction": text, "reference": "b"})
    cli("score --data t.jsonl -o out.csv")
    assert f'\n"{text}",' in Path("out.csv").read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("score --data t.jsonl -o x.csv --report x.csv", "x.csv: it is named for two outputs"),
        ("score --data t.jsonl -o x.csv --report run/../X.csv", "named for two outputs"),
        ("score --data t.jsonl -o t.jsonl", "t.jsonl: it is also an input"),
        ("score --data t.jsonl -o link.jsonl", "link.jsonl: it is also an input"),
        ("compare run --report run/run.json", "run.json: it is also an input"),
        ("calibrate idf --corpus c.txt -o c.txt", "also an input"),
        ("calibrate layer --data t.jsonl --plot t.jsonl", "also an input"),
        ("score -c c.txt -r r.txt --support", "name the sources with --source_column"),
        ("compare -c c.txt o.txt -r r.txt --support", "name the sources with --source_column"),
        ("score --data t.jsonl --source_column q --support", "t.jsonl, line 1: q is empty"),
        ("compare -c c.txt o.txt -r r.txt --measure support", "--measure support needs --support"),
        ("compare --support run t.jsonl link.jsonl", "--support took run for its model"),
        ("compare run --regressions 0", "--regressions is 0"),
        ("compare run --regressions 1 --format csv", "printed as text or --json"),
    ],
)
def test_mistakes_are_refused_before_a_model_is_looked_for(capsys, line, message):
    write_rows({"prediction": "a", "reference": "b", "q": " "})
    Path("link.jsonl").symlink_to("t.jsonl")
    Path("run").mkdir()
    Path("run/run.json").touch()
    assert main([*line.split(), "-m", "./absent"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "step"), [("t.jsonl", "json.loads"), ("t.parquet", "pyarrow.parquet.ParquetFile.read")]
)
def test_running_out_of_memory_while_reading_is_named(cli, monkeypatch, name, step):
    write_rows({"prediction": "a", "reference": "b"})
    pd.read_json("t.jsonl", lines=True).to_parquet("t.parquet")
    with monkeypatch.context() as patch:
        patch.setattr(step, lambda *_, **__: bytearray(2**62))
        assert "error: out of memory. Input files" in cli(f"score --data {name}", status=1)


def test_a_json_string_that_spells_a_list_is_one_text(cli):
    write_rows(dict.fromkeys(["prediction", "reference"], '["Paris", "Berlin", "Rome"]'))
    assert cli("score --data t.jsonl").endswith("F1: 1.000000\n")
    assert cli.err == ""


def test_each_sign_of_failure_gets_a_line_that_names_its_system(cli):
    row = {
        "source": "Der Stadtrat hat die alte Brücke am Montag wegen des Hochwassers geschlossen.",
        "reference": "The council closed the old bridge on Monday because of the flood.",
        "sound": "On Monday the flood made the council shut the old bridge.",
        "looping": "The council closed the bridge. " * 6,
        "silent": "",
    }
    write_rows(*[row | {"copying": f"Sure! {row['source']}"}] * 2)
    line = "--data t.jsonl --source_column source --json --pred_column"
    systems = json.loads(cli(f"compare {line} sound looping copying silent"))["systems"]
    assert [text.removeprefix("torchbertscore: warning: ") for text in cli.err.splitlines()] == [
        "looping: 2 of 2 predictions repeat themselves",
        "copying: 2 of 2 predictions are copies of their source",
        "copying: 2 of 2 predictions are in another language than their references",
        "silent: 2 of 2 examples have an empty prediction or reference",
    ]
    signs = {system["name"]: system["signs"] for system in systems}
    assert signs["copying"] == {"repeating": 0, "copies": 1, "off_target": 1}
    assert json.loads(cli(f"score {line} looping"))["signs"] == signs["looping"]
    assert "looping: 2 of 2 predictions repeat themselves" in cli.err
    write_rows(*[row] * 100, row | {"sound": row["looping"]})
    assert json.loads(cli(f"score {line} sound"))["signs"]["repeating"] == 1 / 101
    assert cli.err == ""


def test_a_warning_of_the_scorer_names_each_system_that_it_concerns(cli):
    write_rows({"reference": "a", "x": "a " * 9, "y": "a", "z": "b " * 9})
    cli("compare --data t.jsonl --pred_column x y z --max_length 6 --long_text truncate")
    assert cli.err.count("were cut") == cli.err.count("warning: x, z: texts in 1 of 1") == 1


@pytest.mark.filterwarnings("ignore:.*begin with their prompt")
def test_support_is_ranked_saved_and_written_to_csv(cli, tmp_path):
    nli, sources = save_tiny_nli("roberta", tmp_path / "nli"), sentences(6, 3)
    scorer = Scorer(SMALL, support=nli)
    x, y = (scorer.score(preds, REFS, sources=sources) for preds in (PREDS, sources))
    write_rows(*({"x": p, "y": s, "ref": r} for p, s, r in zip(PREDS, sources, REFS, strict=True)))
    line = f"--data t.jsonl --source_column y --support {nli} --pred_column"
    best, other = json.loads(cli(f"compare {line} x y --measure support --json"))["systems"]
    assert_close([best["mean"], other["mean"]], [y.mean("support"), x.mean("support")])
    for name in "xy":
        assert " support: 0." in cli(f"score {line} {name} -o {name}.jsonl")
    out = cli("compare x.jsonl y.jsonl --measure support --regressions 1")
    assert "interval of support" in out and "From y.jsonl to x.jsonl, support fell" in out
    cli(f"score {line} x -o x.csv")
    with open("x.csv", encoding="utf-8-sig", newline="") as file:
        claims = [json.loads(row["claims"]) for row in csv.DictReader(file)]
    assert claims == Scores.load("x.jsonl").claims and set(map(len, claims)) >= {0, 1}


def test_compare_from_text_equals_compare_from_saved_scores(cli):
    for name in "cr":
        cli(f"score -c {name}.txt -r r.txt -o {name}.jsonl")
    fresh = json.loads(cli("compare -c c.txt r.txt -r r.txt --json"))["systems"]
    saved = json.loads(cli("compare c.jsonl r.jsonl --json"))["systems"]
    assert [row["name"] for row in fresh] == ["r.txt", "c.txt"]
    assert fresh[1]["difference"] == pytest.approx(Scores.load("c.jsonl").mean() - 1, abs=1e-6)
    assert fresh[1]["p_values"]["r.txt"] == saved[1]["p_values"]["r.jsonl"] < 0.05
    assert "p vs r.jsonl" in cli("compare c.jsonl r.jsonl --report page.html")
    assert "<h2>Ranking</h2>" in Path("page.html").read_text("utf-8")


def test_show(cli):
    assert "F1: 1.000000" in cli("show -c river -r river -f x.html")
    cli("show", "-c", "a river", "-r", "the bridge")
    assert Path("visualize.png").read_bytes().startswith(b"\x89PNG")


def test_calibrate(cli, scorer):
    human = scorer.score(OTHERS, REFS).f1.tolist()
    rows = (
        {"prediction": o, "reference": r, "human": h}
        for o, r, h in zip(OTHERS, REFS, human, strict=True)
    )
    Path("judged.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "Best: --num_layers 1, r = 1.0000000" in cli("calibrate layer --data judged.jsonl")
    assert Path("layers.png").is_file()
    cli("calibrate idf --corpus judged.jsonl -o idf.json")
    assert IdfTable.load("idf.json").documents == 6
    texts = "score -c o.txt -r r.txt -s"
    assert cli(f"{texts} --idf_table idf.json") == cli(f"{texts} --idf")
    cli("calibrate baseline --corpus r.txt --output b.csv")
    assert "-custom-rescaled" in cli(f"{texts} --rescale_with_baseline --baseline_path b.csv")


@pytest.mark.slow
def test_torchrun_splits_the_work_and_prints_once(cli):
    line = "score -c c.txt -r r.txt -s --idf"
    out = run(*torchrun(2), "-m", "torchbertscore", "--", *line.split(), "--model", SMALL)
    assert_close(segments(out), segments(cli(line)), 2e-6)  # each is rounded to six places


def test_help_and_file_errors_import_no_torch():
    code = (
        "import sys; from torchbertscore.cli.main import main;"
        "main('score -c no.txt -r r.txt'.split()); print('torch' in sys.modules)"
    )
    assert run("-c", code) == "False\n"
