import inspect
import json
import re
import shutil

import pandas as pd
import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import get_object, instantiate
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from tests.internals.metric import models
from tests.support import ROOT, SMALL, assert_close, curve, read_wandb, run, start, stop
from torchbertscore import Scores, Settings

FINETUNE = ROOT / "examples" / "finetune.py"


@pytest.fixture(autouse=True)
def examples_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def tiny_t5(folder):
    """A narrow T5 with random weights."""
    name = "google-t5/t5-small"
    sizes = {"d_model": 32, "d_ff": 64, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 1}
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(name, **sizes))
    # Padding, the end mark, unknown and a space: a barely trained model would say nothing else.
    model.generation_config.suppress_tokens = [0, 1, 2, 3]
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """Overrides for a run of seconds."""
    folder = tiny_t5(tmp_path_factory.mktemp("model"))
    return [
        *(f"model.name={folder}", "model.max_target_length=12", "model.learning_rate=0.05"),
        *(f"metric.model={SMALL}", "data.train.count=48", "data.validation.count=15"),
        "trainer.accelerator=cpu",
    ]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*/*.yaml")), ids=lambda p: p.stem)
def test_every_config_composes_and_names_real_targets(path):
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        config = compose("finetune", [f"{path.parent.name}={path.stem}"])
    for node in (config.model, config.data, config.data.train, config.trainer, config.logger):
        assert callable(get_object(node._target_))
    settings = Settings(**{k: config.metric[k] for k in inspect.signature(Settings).parameters})
    assert models.find(settings.model or models.model_for(settings.lang))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "tsv", "parquet"])
def test_files_of_each_kind_give_the_same_text(tmp_path, suffix):
    frame = pd.DataFrame({"Source": ["007", 'a, "b"'], "target": ["N/A", "é"]})
    path = tmp_path / f"data.{suffix}"
    {
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "csv": lambda: frame.to_csv(path, index=False, sep=";", encoding="utf-8-sig"),
        "tsv": lambda: frame.to_csv(path, index=False, sep="\t"),
        "parquet": lambda: frame.to_parquet(path),
    }[suffix]()
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        paths = [f"data.{split}.path={path}" for split in ("train", "validation")]
        data = instantiate(compose("finetune", ["data=files", *paths]).data, _convert_="all")
    assert data.validation == [
        {"source": "007", "references": ["N/A"]},
        {"source": 'a, "b"', "references": ["é"]},
    ]


@pytest.mark.slow
def test_multirun_gives_each_job_its_own_run(quick, tmp_path):
    overrides = ["metric.idf=false,true", "trainer.max_epochs=1", f"hydra.sweep.dir={tmp_path}"]
    out = run(FINETUNE, "--multirun", *quick, *overrides, cwd=tmp_path)
    assert out.count("Best checkpoint:") == 2
    for job, idf in (("0", "idf:no"), ("1", "idf:references")):
        assert idf in read_wandb(tmp_path / job)["config"]["val/bertscore_signature"]
        assert f"Report: {tmp_path / job / 'report.html'}" in out
        assert 'id="curve"' in (tmp_path / job / "report.html").read_text("utf-8")


KILLER = """
import os, runpy, signal, sys
sys.path.insert(0, {examples!r})
import seq2seq

step = seq2seq.Seq2Seq.validation_step

def dying(self, *args):
    step(self, *args)
    if self.current_epoch == 2:
        os.killpg(0, signal.SIGKILL)  # this run's own process group: both ranks

seq2seq.Seq2Seq.validation_step = lambda self, batch, batch_idx: dying(self, batch, batch_idx)
runpy.run_path({script!r}, run_name="__main__")
"""


@pytest.mark.slow
def test_two_ranks_log_everything_once_an_epoch_and_a_killed_run_resumes(quick, tmp_path):
    def arguments(name):
        return [
            *quick,
            "trainer=ddp_cpu",
            "trainer.max_epochs=3",
            f"hydra.run.dir={tmp_path / name}",
        ]

    run(FINETUNE, *arguments("whole"), cwd=tmp_path)
    whole = read_wandb(tmp_path / "whole")
    names = ["precision", "recall", "f1", "f1_low", "f1_high", "f1/today", "empty", "truncated"]
    media = ["f1_histogram.bins", "worst.path", "followed.path"]
    for name in names + media:
        assert [step for step, _ in curve(whole["history"], f"val/bertscore_{name}")] == [
            0,
            2,
            5,
            8,
        ]
    tests = ["f1_vs_best", "f1_vs_best_p"]
    assert [step for step, _ in curve(whole["history"], "val/bertscore_f1_vs_best_p")] == [5, 8]
    scores = Scores.load(tmp_path / "whole" / "scores/run-1/validation-step-000009.jsonl")
    assert len(scores) == 15 and scores.mean() > 0
    assert_close(curve(whole["history"], "val/bertscore_f1")[-1][1], scores.mean())
    table = whole["files"] / curve(whole["history"], "val/bertscore_worst.path")[-1][1]
    assert json.loads(table.read_text())["columns"][-1] == "alignment"

    killer = tmp_path / "examples" / "killer.py"
    killer.parent.mkdir()
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    shutil.copy(FINETUNE, killer.parent)
    script = str(killer.parent / "finetune.py")
    killer.write_text(KILLER.format(examples=str(ROOT / "examples"), script=script))
    process = start(
        killer, *arguments("killed"), cwd=tmp_path, env={"PYTHONPATH": str(ROOT / "examples")}
    )
    try:
        assert process.wait(600) == -9, process.stderr.read()
    finally:
        stop(process)
    last = tmp_path / "killed" / "checkpoints" / "last.ckpt"
    out = run(FINETUNE, *arguments("resumed"), f"resume={last}", cwd=tmp_path)
    assert re.findall(r"(?m)^(?:epoch \d, )?step (\d) ", out) == ["0", "3", "6", "9"]
    resumed = read_wandb(tmp_path / "resumed")
    for name in names + tests:
        key = f"val/bertscore_{name}"
        assert_close(curve(resumed["history"], key), curve(whole["history"], key)[-1:])
