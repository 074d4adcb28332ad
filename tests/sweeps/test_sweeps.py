"""From a sweep to a paper: names, scoring again, seeds, captions and plots."""

import csv
import io
import json
import re
import uuid
from pathlib import Path

import fsspec
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats
from transformers import TrainerCallback

from tests.internals.paper import save_run
from tests.support import DISTILBERT, SMALL, assert_close, sentences
from tests.trainers import causal_trainer
from torchbertscore import BERTScore, Scorer, Scores, compare, compare_runs
from torchbertscore.hf import attach

REFS = sentences(12, 0)


@pytest.fixture(autouse=True)
def no_open_figures():
    yield
    plt.close("all")


@pytest.fixture
def job(scorer, made):
    """Saves a run as a Hydra job with these overrides would."""

    def save(folder, overrides, *means, **others):
        with fsspec.open(f"{folder}/.hydra/overrides.yaml", "w") as file:
            json.dump(overrides.split(), file)
        later = {stage: list(map(made, values)) for stage, values in others.items()}
        save_run(f"{folder}/scores", scorer, list(map(made, means or [0.5])), **later)

    return save


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_hydra_sweep_becomes_a_table_and_a_plot_with_another_encoder(cli, sweep):
    before = contents(sweep)
    flags = "--rescale_with_baseline --against model.lr=0.1 --percent --digits 3"
    table = cli(f"{sweep} -m {DISTILBERT} {flags} --format latex --plot curves.pdf")
    assert contents(sweep) == before
    assert Path("curves.pdf").read_bytes().startswith(b"%PDF")
    assert b"/Type3" not in Path("curves.pdf").read_bytes()

    scorer = Scorer(DISTILBERT, lang="en", rescale_with_baseline=True)
    saved = [sorted(sweep.glob(f"{job}/scores/run-1/validation-*.jsonl")) for job in range(4)]
    saved = [list(map(Scores.load, files)) for files in saved]
    anew = [[scorer.score(s.predictions, s.references) for s in run] for run in saved]
    best = [anew[job][np.argmax([s.mean() for s in saved[job]])] for job in range(4)]
    f1 = np.stack([scores.f1.double().numpy() for scores in best]).reshape(2, 2, -1)
    lines = [line for line in table.splitlines() if line.startswith("model.lr")]
    assert [line.split(" & ")[0] for line in lines] == ["model.lr=0.1", "model.lr=0.2"]
    for line, seeds, values in zip(lines, (best[:2], best[2:]), f1, strict=True):
        expected = []
        for measure in ("precision", "recall", "f1"):
            means = [scores.mean(measure) for scores in seeds]
            expected += [np.mean(means), stats.tstd(means)]
        mean, rng = values.mean(), np.random.default_rng(0)
        options = {"n_resamples": 2000, "method": "percentile", "random_state": rng}
        examples = stats.bootstrap((np.sort(values.mean(0)),), np.mean, **options)
        over_seeds = stats.ttest_1samp(means, 0).confidence_interval()
        margins = np.hypot(np.array(examples.confidence_interval) - mean, over_seeds.high - mean)
        expected += [mean - margins[0], mean + margins[1]]
        if "baseline" not in line:
            expected.append(mean - f1[0].mean())
        printed = re.findall(r"-?\d+\.\d{3}", line.replace("$-$", "-"))
        assert_close(list(map(float, printed)), 100 * np.array(expected), 1e-3)
    assert f"16 validation examples, with {DISTILBERT} at layer 5, rescaled" in table
    assert "over 2 seeds" in table and r"picked with google/bert\_uncased" in table

    result = compare_runs(sweep, scorer, against="model.lr=0.1")
    assert result.table("latex", digits=3, percent=True) + "\n" == table
    p_value = max(stats.ttest_ind(*f1.mean(2), equal_var=False).pvalue, 1 / 2001)
    assert result.rows[1].p_values["model.lr=0.1"] == pytest.approx(p_value, abs=2e-3)
    (axes,) = result.plot().axes
    curves = np.array([[scores.mean() for scores in run] for run in anew]).reshape(2, 2, -1)
    for line, band, seeds in zip(axes.lines, axes.collections, curves, strict=True):
        assert_close(line.get_xydata().T, [[2, 4, 6, 8], seeds.mean(0).tolist()])
        top = band.get_paths()[0].vertices[:, 1].max()
        assert top == pytest.approx((seeds.mean(0) + seeds.std(0, ddof=1)).max(), abs=1e-6)


@pytest.mark.parametrize(
    ("jobs", "rows"),
    [
        (["lr=1 seed=1 n=2", "lr=1 seed=2 n=2", "lr=2 seed=1 n=2"], {"lr=1": 2, "lr=2": 1}),
        (["+a=1 data.split_seed=1", "++a=1 data.split_seed=2", "~b"], {"a=1": 2, "~b": 1}),
        (
            ["seed_everything=1", "seed_everything=2", "m=big lr=1"],
            {"defaults": 2, "m=big, lr=1": 1},
        ),
        (["seed=1", "seed=2"], {"s": 2}),
        (["seed_text=a", "seed_text=b"], {"seed_text=a": 1, "seed_text=b": 1}),
        (["lr=1", "lr=1"], {"s/0/scores/run-1": 1, "s/1/scores/run-1": 1}),
    ],
)
def test_rows_are_named_by_the_overrides_that_differ(job, jobs, rows):
    for number, overrides in enumerate(jobs):
        job(f"s/{number}", overrides)
    assert {name: len(seeds) for name, seeds in compare_runs("s").scores.items()} == rows


def test_two_sweeps_of_one_grid_stay_apart_and_given_names_win(job, scorer, made):
    for folder in ("old", "new"):
        for number, overrides in enumerate(["lr=1 seed=1", "lr=1 seed=2", "lr=2 seed=1"]):
            job(f"{folder}/{number}", overrides)
    save_run("plain", scorer, [made(0.5)])
    names = ["old, lr=1", "old, lr=2", "new, lr=1", "new, lr=2", "plain"]
    result = compare_runs(["old", "new", "plain"], against="lr=2, new")
    assert [row.name for row in result.rows] == names and "new, lr=2" in result.rows[0].p_values
    assert list(compare_runs(["old", "new"], names=["x", "y"]).scores) == ["x", "y"]
    assert list(compare_runs(["old/0/scores", "old/2/scores"]).scores) == ["lr=1", "lr=2"]
    Path("old/0/.hydra/overrides.yaml").write_text("- [")
    with pytest.raises(ValueError, match=r"overrides\.yaml is damaged"):
        compare_runs("old")


def test_a_sweep_may_lie_at_a_url(job):
    folder = f"memory://{uuid.uuid4().hex}"
    job(f"{folder}/0", "lr=1", 0.5, 0.6), job(f"{folder}/1", "lr=2", 0.7)
    result = compare_runs(folder)
    assert [(row.name, row.steps) for row in result.rows] == [("lr=2", [10]), ("lr=1", [20])]
    assert len(result.plot().axes[0].lines) == 2


def test_the_interval_and_the_test_allow_for_the_seeds(job):
    seeds = [0.36, 0.56, 0.51]
    for number, mean in enumerate(seeds):
        job(f"s/{number}", f"m=new seed={number}", mean)
    job("s/3", "m=old", 0.42)
    new, _ = compare_runs("s", against="m=old").rows
    test = stats.ttest_1samp(seeds, 0.42)
    assert_close(new.interval, test.confidence_interval(), 1e-3)
    assert new.interval[0] < test.confidence_interval().low < min(seeds)
    assert new.p_values["m=old"] == pytest.approx(test.pvalue, abs=1e-5)


def test_an_override_is_found_as_it_was_typed_though_hydra_respells_its_number(cli, job):
    for folder, overrides in enumerate(["lr=0.0003", "lr=0.001", "lr=0.0003 warmup=100"]):
        job(f"s/{folder}", overrides)
    for typed, row in {"lr=3e-4": "lr=0.0003", "warmup=1e2": "lr=0.0003, warmup=100"}.items():
        assert json.loads(cli(f"s --against {typed} --json"))["against"] == row
    assert "does not name one system" in cli("s --against lr=3e-5", status=1)


def test_against_keeps_the_order_and_digits_and_percent_set_the_numbers(cli, three):
    rows = json.loads(cli("b c a --against c --json"))["systems"]
    assert [(row["name"], list(row["p_values"])) for row in rows] == [
        ("b", ["c"]),
        ("c", []),
        ("a", ["c"]),
    ]
    assert rows[2]["p_values"]["c"] == compare(three[0], three[2]).p_value
    lines = cli("b c a --against c --percent --digits 1 --format markdown").splitlines()
    assert lines[3].endswith("| baseline |") and "| **80.0** |" in lines[4]
    assert lines[4].endswith(r"| +10.0\* |") and "correction for 2 tests" in lines[6]
    table = csv.DictReader(io.StringIO(cli("b c a --against c --percent --digits 0 --format csv")))
    assert [(row["f1"], row["vs_baseline"]) for row in table][1:] == [
        ("70.0", "0.0"),
        ("80.0", "10.0"),
    ]
    cli("b c a --against c --report page.html")


def test_the_caption_is_true_of_validations_tests_and_files(cli, job, three):
    job("s/0", "m=a", 0.5, 0.6, test=[0.9, 0.4]), job("s/1", "m=b", 0.7, 0.6, test=[0.3])
    validation, test = compare_runs("s"), compare_runs("s", test=True)
    assert_close([row.mean for row in validation.rows + test.rows], [0.7, 0.6, 0.4, 0.3])
    texts = (
        validation.table("markdown"),
        cli("s --test --format markdown"),
        cli("a b --format markdown"),
    )
    assert "40 validation examples" in texts[0] and "picked on these same examples" in texts[0]
    assert "40 test examples" in texts[1] and "on 40 examples" in texts[2]
    assert "picked" not in texts[1] + texts[2] and "at layer 1, not rescaled" in texts[1]
    assert re.fullmatch(r"bert_uncased_L-2_H-128_A-2:L1:no-idf:raw:\w{8}", test.short_signature)
    assert_close(test.plot().axes[0].lines[0].get_ydata(), [0.5, 0.6])  # the validations


def test_regressions_take_the_mean_over_the_seeds(cli, job, made):
    means = {"a": [0.70, 0.72, 0.75], "b": [0.6, 0.62]}
    for name, seeds in means.items():
        for seed, mean in enumerate(seeds):
            job(f"s/{name}{seed}", f"m={name} seed={seed}", mean)
    was, now = (np.stack([made(mean).f1.numpy() for mean in seeds]) for seeds in means.values())
    rows = (now.mean(0) - was.mean(0)).argsort()[:2]
    found = json.loads(cli("s --regressions 2 --json"))["regressions"]
    assert (found["before"], found["after"]) == ("m=a", "m=b")
    assert [example["number"] - 1 for example in found["examples"]] == rows.tolist()
    first, scores = found["examples"][0]["before"], was[:, rows[0]]
    assert_close(first["f1"], float(scores.mean()))
    assert first["run"] == 1 + np.abs(scores - scores.mean()).argmin()
    assert f"before     (run {first['run']}) " in cli("s --regressions 1")
    assert "From m=a (run 3) to m=b," in cli("s --between", "m=a (run 3)", "m=b")


@pytest.mark.parametrize("again", [0.8, 0.801])  # sampling gives the best model another score
def test_regressions_go_to_the_last_epoch_also_after_the_best_was_evaluated_again(cli, job, again):
    job("run", "", 0.6, 0.8, 0.7, validate=[again])
    found = json.loads(cli("run --regressions 1 --json --plot curve.svg"))["regressions"]
    assert (found["before"], found["after"]) == ("epoch 1, step 20", "epoch 2, step 30")
    assert_close(compare_runs("run").plot().axes[0].lines[0].get_ydata(), [0.6, 0.8, 0.7])


def test_regressions_after_a_trainer_has_loaded_its_best_model(cli, tmp_path):
    class Diverging(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == state.max_steps:
                model.lm_head.weight.data.neg_()

    options = {"metric_for_best_model": "bertscore_f1", "load_best_model_at_end": True}
    options |= {"eval_strategy": "steps", "save_strategy": "steps", "max_steps": 12}
    trainer = causal_trainer(tmp_path / "out", eval_steps=3, save_steps=3, **options)
    trainer.add_callback(Diverging())
    attach(trainer, BERTScore(SMALL), max_new_tokens=6, save_dir="run")
    trainer.train()
    trainer.evaluate()
    found = json.loads(cli("run --regressions 1 --json").splitlines()[-1])["regressions"]
    best = int(trainer.state.best_model_checkpoint.rpartition("-")[2])
    assert best < 12 and found["worse"] > 0
    assert re.fullmatch(rf"epoch \S+, step {best}", found["before"])
    assert re.fullmatch(r"epoch \S+, step 12", found["after"])


def test_flags_apply_to_a_run_and_two_encoders_become_comparable(cli, scorer):
    preds, deep = [sentences(12, 1), sentences(12, 2)], Scorer(SMALL, num_layers=2)
    labels = {
        "ids": [f"q{k:02}" for k in range(12)],
        "groups": ["a", None] * 6,
        "sources": REFS[::-1],
    }
    save_run("deep", deep, [deep.score(own, REFS, **labels) for own in preds])
    save_run("shallow", scorer, [scorer.score(preds[1], REFS, **labels)])

    def means(line):
        return [row["mean"] for row in json.loads(cli(f"{line} --json"))["systems"]]

    def expected(**settings):
        return [Scorer(SMALL, **settings).score(own, REFS).mean() for own in preds]

    assert_close(means("deep --device cpu"), expected(num_layers=2))
    assert_close(means("deep --idf"), expected(num_layers=2, idf=True))  # the run's own encoder
    assert_close(means(f"deep -m {SMALL}"), expected())
    for line in ("deep shallow", "deep shallow --idf"):
        assert re.search(r"layer is 2 against 1\. To score all .* --model", cli(line, status=1))
    best = int(np.argmax(expected(num_layers=2)))
    assert_close(
        means(f"deep shallow -m {SMALL} --against deep"), [expected()[best], expected()[1]]
    )
    (again,) = compare_runs(["deep", "shallow"], scorer).scores["deep"]
    assert {name: getattr(again, name) for name in labels} == labels


def test_a_curve_is_scored_again_also_where_the_table_needs_no_new_scores(scorer):
    preds, deep = [sentences(12, 1), sentences(12, 2)], Scorer(SMALL, num_layers=2)
    save_run("run", deep, [deep.score(own, REFS) for own in preds], test=[scorer.score(REFS, REFS)])
    (line, *_) = compare_runs("run", scorer, test=True).plot().axes[0].lines
    assert_close(line.get_ydata(), [scorer.score(own, REFS).mean() for own in preds])


def test_a_shuffled_run_is_paired_by_its_texts_and_says_so(cli, scorer):
    worse = ["green apples", *REFS[1:]]
    save_run("run", scorer, [scorer.score(REFS, REFS), scorer.score(worse[::-1], REFS[::-1])])
    out = cli("run --regressions 5 --idf")
    assert "fell on 1 of 12 examples" in out and "not the data set's rows" in out


def test_a_file_with_no_sources_pairs_with_a_run_by_position_where_references_repeat(cli, scorer):
    preds, refs = sentences(12, 1), [REFS[0]] * 12
    save_run("run", scorer, [scorer.score(preds, refs, sources=REFS)])
    scorer.score(preds, refs).save("file")
    assert "fell on 0 of 12" in cli("run file --between run file")


def test_saved_scores_with_the_same_settings_are_not_scored_again(cli, three):
    rows = json.loads(cli(f"a c -m {SMALL} --json"))["systems"]
    assert_close([row["mean"] for row in rows], [0.8, 0.7])  # which no encoder would give


def test_the_plot_has_a_band_over_the_examples_a_level_for_a_file_and_plain_names(job, made, three):
    job("one", "", 0.5, 0.6)
    job("two/0", "seed=0", 0.3, 0.5, 0.9), job("two/1", "seed=1", 0.4, 0.6)
    names = ["_one $x", "two", "file"]
    result = compare_runs(["one", "two", "c"], names=names, against="file")
    (axes,) = result.plot("curves.PNG", percent=True).axes
    assert Path("curves.PNG").read_bytes().startswith(b"\x89PNG")
    assert [text.get_text() for text in axes.get_legend().get_texts()] == names
    one, stopped_late, _, two, level = (line.get_ydata() for line in axes.lines)
    assert_close([*one, *two, *level], [50, 60, 35, 55, 70, 70], 1e-4)
    assert len(stopped_late) == 3
    top = axes.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(100 * made(0.6).interval()[1])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a b --against z", "--against takes these: 'a', 'b'"),
        ("a b --plot x.pdf", "give their folders"),
        ("run --plot x.jpg", "expected a .pdf, .svg or .png"),
        ("run --test", "holds no test"),
        ("a b --idf", "--idf needs --model too"),
        ("a b --digits -1", "digits is -1"),
        ("a b --json --percent", "leave out --digits and --percent"),
        ("-c x y -r z --plot x.pdf", "need the folders of runs"),
        (f"a other -m {SMALL} --idf", "different references at example 0"),
    ],
)
def test_mistakes_are_refused_before_any_scoring(cli, job, three, scorer, embedded, line, message):
    job("run", "")
    scorer.score(sentences(40, 0), sentences(40, 2)).save("other")
    embedded.clear()
    assert message in cli(line, status=1) and not embedded


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"paths": []}, "one or more different"),
        ({"paths": ["a", "b"], "names": "xy"}, "one for each"),
        ({"paths": ["a", "b"], "scorer": "roberta-large"}, "expected a Scorer"),
        ({"paths": ["a", "b"], "measure": "f2"}, "measure is 'f2'"),
    ],
)
def test_python_refuses_wrong_arguments(three, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare_runs(**arguments)
