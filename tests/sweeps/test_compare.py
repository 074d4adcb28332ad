"""`compare` on saved scores and run folders, and its tables."""

import csv
import io
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from tests.internals import paper
from tests.support import SMALL
from torchbertscore import compare

AWKWARD = ["a_b & 50%", "=1|*x* <b>\n[c]", r"[#$\{~^}--é]"]


@pytest.fixture
def save_run(scorer, made):
    return lambda folder, *means: paper.save_run(folder, scorer, list(map(made, means)))


def test_json_keeps_its_released_keys_and_adds_holms_correction(cli, three):
    result = json.loads(cli("c b a --json"))
    assert {"measure", "confidence", "examples", "signature", "systems"} <= set(result)
    a, b, c = result["systems"]
    assert {"name", "mean", "interval", "difference", "p_values"} <= set(a)
    raw = [compare(three[x], three[y]).p_value for x, y in ((1, 0), (2, 0), (2, 1))]
    assert [b["p_values"]["a"], *c["p_values"].values()] == raw
    assert raw[0] > 3 * raw[1] == 3 * raw[2]
    holm = [raw[0], 3 * raw[1], 3 * raw[1]]
    assert [b["holm_p_values"]["a"], *c["holm_p_values"].values()] == holm
    lines = cli("c b a").splitlines()
    assert "*" not in lines[2] and "-0.1000*" in lines[3]
    assert "Holm's correction for 3 tests" in " ".join(lines)


def test_one_run_gives_its_curve_and_a_coloured_report(cli, save_run):
    save_run("run", 0.6, 0.8, 0.7)
    rows = cli("run --report page.html").splitlines()[1:4]
    assert [row.split("  ")[0] for row in rows] == [f"epoch {k}, step {k + 1}0" for k in range(3)]
    assert "best" in rows[1] and [row.count("#") for row in rows] in ([1, 24, 12], [1, 24, 13])
    assert "Hover for the best match" in Path("page.html").read_text("utf-8")
    index = Path("run/run-1/run.json")
    index.write_text(index.read_text().replace('"model": "', '"model": "./gone/'))
    cli("run --report page.html")
    assert "are not coloured" in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("flags", "before", "after"),
    [
        ("", 1, 3),
        ("--between 0 2", 0, 2),
        ("--between 'step 30' 'epoch 0, step 10'", 2, 0),
    ],
)
def test_regressions_are_the_largest_losses(cli, save_run, made, flags, before, after):
    means = 0.78, 0.8, 0.77, 0.79
    save_run("run", *means)
    was, now = (made(means[k]) for k in (before, after))
    gaps = now.f1 - was.f1
    rows = gaps.argsort()[:3].tolist()
    found = json.loads(cli("run --regressions 3 --json", *shlex.split(flags)))["regressions"]
    assert [example["number"] - 1 for example in found["examples"]] == rows
    assert found["before"].startswith(f"epoch {before},") and found["worse"] == (gaps < 0).sum()
    out = cli("run --regressions 3", *shlex.split(flags))
    row = rows[0]
    assert f"example {row + 1}: {was.f1[row]:.4f} to {now.f1[row]:.4f} ({gaps[row]:+.4f})" in out
    assert out.count("  before  ") == 3 and f"reference  {now.references[row][0]}\n" in out


def test_regressions_pair_examples_by_id_and_print_no_control_character(cli, scorer):
    refs = ["a river", "the bridge", "nine apples"]
    scorer.score(refs, refs, ids=["x", "y", "z"]).select([2, 0, 1]).save("a")
    scorer.score([refs[0], "\x1b[2J\ngreen", refs[2]], refs, ids=["x", "y", "z"]).save("b")
    out = cli("a b --regressions 5").partition("From a to b, F1 fell on 1 of 3 examples.\n\nid y")
    assert out[2].endswith("  before     the bridge\n  after      \\x1b[2J\\ngreen\n")


def test_a_run_that_ends_at_its_best_has_no_regressions(cli, save_run):
    save_run("run", 0.6, 0.7)
    assert "No regressions: both sides are epoch 1, step 20" in cli("run --regressions 3")


def test_runs_that_share_a_name_are_seeds(cli, save_run):
    steady, lucky = [0.70, 0.71, 0.72], [0.60, 0.95]
    for mean in steady:
        save_run("steady", mean, 0.5)
    for folder, mean in zip("xy", lucky, strict=True):
        save_run(folder, 0.5, mean)
    line = "x steady y --names lucky steady lucky"
    first, second = json.loads(cli(f"{line} --json"))["systems"]
    assert (first["name"], first["steps"], second["steps"]) == ("lucky", [20, 20], [10, 10, 10])
    assert (second["mean"], second["deviations"]["f1"]) == pytest.approx((0.71, 0.01), abs=1e-6)
    welch = stats.ttest_ind(steady, lucky, equal_var=False).pvalue
    assert second["p_values"]["lucky"] == pytest.approx(welch, abs=1e-4)  # no star for one seed
    assert f"0.7750 ± {np.std(lucky, ddof=1):.4f}" in cli(f"{line} --report page.html")
    assert "steady (run 3)" in Path("page.html").read_text("utf-8")
    assert len(json.loads(cli("steady --json"))["systems"]) == 3  # unless they are named


def test_names_stay_text_in_markdown_and_csv(cli, three):
    lines = cli("a b c --format markdown --names", *AWKWARD).splitlines()
    assert lines[2].startswith(r"| a\_b \& 50% |") and "**0.8000**" in lines[2]
    assert lines[3].startswith(r"| =1\|\*x\* \<b\> \[c\] |") and lines[4].endswith(r"-0.1000\* |")
    rows = list(csv.DictReader(io.StringIO(cli("a b c --format csv --names", *AWKWARD))))
    assert [row["system"] for row in rows] == [AWKWARD[0], f"'{AWKWARD[1]}", AWKWARD[2]]
    assert [row["significant"] for row in rows] == ["False", "False", "True"]
    assert float(rows[2]["recall"]) == pytest.approx(three[2].mean("recall"), abs=1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a", "two or more"),
        ("none a", "none holds no examples"),
        ("empty", "empty holds no run"),
        ("a b --names one", "needs one for each of: a, b"),
        ("run run/run-1", "given twice"),
        ("a b --between a c", "'c' does not name one system or epoch; --between takes these: 'a'"),
        ("a b --measure support", "no support"),
        ("newer", "upgrade torchbertscore"),
        ("damaged", "run.json is damaged"),
    ],
)
def test_errors_name_the_cause(cli, three, save_run, line, message):
    Path("empty").mkdir()
    three[0].select([]).save("none")
    for name, change in {"run": {}, "newer": {"version": 99}, "damaged": {"scores": [1]}}.items():
        save_run(name, 0.5)
        index = Path(name, "run-1", "run.json")
        index.write_text(json.dumps(json.loads(index.read_text()) | change))
    assert message in cli(line, status=1)


def test_run_folders_of_version_1_open_and_cannot_switch_on_remote_code(cli, made, capsys):
    made(0.5).save("validation-step-2.jsonl")
    Path("run.json").write_text(
        '{"format": "torchbertscore.run", "version": 1, "id": "0", "best": {}, "settings": {"f1": '
        f'{{"model": "{SMALL}", "trust_remote_code": true}}}}, "scores": [{{"file": '
        '"validation-step-2.jsonl", "key": "f1", "stage": "fit", "step": 2, "epoch": 0, '
        '"examples": "e", "means": {"f1": 0.5}}]}'
    )
    assert json.loads(cli(". --json"))["systems"][0]["mean"] == pytest.approx(0.5)
    assert paper.main(["compare", ".", "--idf"]) == 0
    announced = capsys.readouterr().err
    assert "idf=True" in announced and "trust_remote_code" not in announced
