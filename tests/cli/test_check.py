import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.internals.core import after_matching
from tests.internals.encoder import KNOWN_ANSWERS, run_command
from tests.support import DISTILBERT, SMALL, folder_of, run, torchrun
from tests.tiny import save_tiny, save_tiny_nli
from torchbertscore.compat import bert_score


@pytest.fixture
def check(capsys):
    def call(*arguments):
        capsys.readouterr()  # saving a model may print
        status = run_command(["check", "--json", *map(str, arguments)])
        call.out = capsys.readouterr().out
        report = json.loads(call.out)
        assert status == (0 if report["ok"] else 1)
        return report, {found["name"]: found for found in report["ranks"][0]["checks"]}

    return call


def test_it_prints_each_choice_with_its_reason_and_what_to_choose(capsys):
    assert run_command(["check", "-m", SMALL, "--idf", "--device", "cpu"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert f"torch {torch.__version__}" in out and "device cpu the setting names it" in out
    assert "ok known answers 0.0e+00 from float32 on the CPU" in out
    assert "Choose encoder_dtype='float32'" in out and out.endswith("All checks passed.")


def test_the_json_has_the_figures_and_none_of_the_users_text(check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c.txt").write_text("<|zebra|> " + "zebra " * 600 + "\nzebra two\n")
    Path("r.txt").write_text("zebra one\nzebra three\n")
    report, found = check("-m", SMALL, "-c", "c.txt", "-r", "r.txt", "--long_text", "error")
    assert report["ok"] and "zebra" not in check.out
    assert report["dtypes"][0]["pairs"] == 2 and report["dtypes"][0]["pairs_per_second"] > 0
    assert found["cached equals cold"]["figures"]["error"] < 1e-6


@pytest.mark.parametrize("shift", [0, 1e-4])
@pytest.mark.slow
def test_a_default_encoder_must_give_the_stored_scores(check, monkeypatch, shift):
    """The CPU agrees with itself even so, which is why the answers are stored."""
    after_matching(monkeypatch, lambda matched: matched + shift)
    report, found = check("-m", DISTILBERT, "-c", "a river", "-r", "a bridge")
    assert "bert-score's scores" in found["known answers"]["detail"]
    assert report["ok"] == found["known answers"]["ok"] == (shift == 0)


@pytest.mark.parametrize(
    ("model", "known_as", "layer", "ok"),
    [(SMALL, SMALL, 1, True), ("tiny", SMALL, 1, False), ("tiny", DISTILBERT, 5, False)],
    ids=["a copy", "against the original", "against stored answers"],
)
def test_known_as_fails_with_other_weights(check, tmp_path, model, known_as, layer, ok):
    if model == "tiny":
        save_tiny("bert", tmp_path, num_hidden_layers=6)
    else:
        shutil.copytree(folder_of(model), tmp_path, dirs_exist_ok=True)
    report, found = check("-m", tmp_path, "--known_as", known_as, "-c", "a river", "-r", "a song")
    assert f"|layer:{layer}|" in report["ranks"][0]["signature"]
    assert report["ok"] == found["known as"]["ok"] == ok


@pytest.mark.parametrize("is_in_the_catalog", [True, False])
def test_an_english_encoder_fails_on_russian_files(check, tmp_path, is_in_the_catalog):
    save_tiny("bert", tmp_path / "tiny")
    lines = ["Паром опоздал на целый час из-за шторма.", "Совет решил закрыть старый мост зимой."]
    (path := tmp_path / "ru.txt").write_text("\n".join(lines), "utf-8")
    model = SMALL if is_in_the_catalog else tmp_path / "tiny"
    report, found = check("-m", model, "-c", path, "-r", path)
    assert not report["ok"] and [k for k, v in found.items() if v["ok"] is False] == ["language"]
    assert "Паром" not in json.dumps(report, ensure_ascii=False)


def test_a_support_model_is_checked_and_needs_no_sources(check, tmp_path):
    nli = save_tiny_nli("roberta", tmp_path)
    report, found = check("-m", SMALL, "--support", nli, "-c", "a river", "-r", "a bridge")
    assert report["ok"] and found["support model"]["ok"] and found["entailment model"]["ok"] is None
    assert "support" in report["ranks"][0] and "entailment" not in report["ranks"][0]


def test_the_stored_scores_are_at_the_catalogs_layers():
    for key in KNOWN_ANSWERS["scores"]:
        name = key.partition(",")[0]
        assert key == f"{name}, layer {bert_score.utils.model2layers[name]}"


def test_a_model_that_does_not_load_is_a_failed_check(check, tmp_path):
    report, found = check("-m", tmp_path)
    assert not report["ok"] and "has no config.json" in found["runs as planned"]["detail"]


@pytest.mark.slow
def test_two_ranks_give_the_one_process_number():
    report = json.loads(
        run(*torchrun(2), "-m", "torchbertscore", "--", "check", "-m", SMALL, "--json")
    )
    found = [{c["name"]: c["ok"] for c in rank["checks"]} for rank in report["ranks"]]
    assert report["ok"] and [results["2 ranks"] for results in found] == [True, True]
