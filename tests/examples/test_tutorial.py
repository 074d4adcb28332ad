"""The tutorial's own files and commands, with a tiny model in place of t5-small."""

import re
import shlex

import pytest

from tests.examples.test_finetune import tiny_t5
from tests.support import ROOT, SMALL, assert_close, curve, read_wandb, run, sentences
from torchbertscore import Scores

pytestmark = pytest.mark.slow
PAGE = (ROOT / "docs" / "tutorial.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE)


def test_both_habits_give_the_curve_the_best_checkpoint_and_the_worst_examples(tmp_path):
    (config,), (table,), (program, by_hand) = blocks("yaml"), blocks("csv"), blocks("py")
    rows = "".join(f"{a},{b}\n" for a, b in zip(sentences(9, 0), sentences(9, 1), strict=True))
    for name, text in {"config.yaml": config, "train.csv": table + rows, "dev.csv": table}.items():
        (tmp_path / name).write_text(text)
    overrides = [f"model={tiny_t5(tmp_path / 't5')}", f"metric.model={SMALL}", "epochs=2"]
    method = "".join(f"    {line}\n" for line in by_hand.splitlines())
    computing = re.sub(r" *self.log_dict\(self.bertscore\).*\n", f"\n{method}", program)
    assert computing != program
    lines = "".join(blocks("bash")).splitlines()
    train, sweep = (shlex.split(line)[1:] for line in lines if line.startswith("python"))
    report, compare = (shlex.split(line) for line in lines if line.startswith("torchbertscore"))

    (tmp_path / "train.py").write_text(program)
    out = run(*train, *overrides, cwd=tmp_path)
    assert "first/best.ckpt" in out and "Aromi is by the river." in out
    logged = [f1 for _, f1 in curve(read_wandb(tmp_path / "first")["history"], "val/bertscore_f1")]
    saved = sorted((tmp_path / "first").glob("scores/run-1/validation-*"))
    assert_close(logged, [Scores.load(path).mean() for path in saved])
    assert "epoch 1" in run("-m", *report, cwd=tmp_path) and (tmp_path / "report.html").exists()

    (tmp_path / "train.py").write_text(computing)
    run(*sweep, *overrides, cwd=tmp_path)
    run(*train[:1], "hydra.run.dir=again", *overrides, cwd=tmp_path)
    again = curve(read_wandb(tmp_path / "again")["history"], "val/bertscore_f1")
    assert_close([f1 for _, f1 in again], logged)
    assert re.findall(r"(?m)^lr=", run("-m", *compare, cwd=tmp_path)) == ["lr="] * 2
