import re

import pytest

from tests.support import ROOT, run, torchrun

EXAMPLES = ROOT / "examples"


def f1_in(out):
    return float(re.search(r"F1: (\S+)", out)[1])


def test_decoder_only_leaves_the_prompt_out(tmp_path):
    out = run(EXAMPLES / "decoder_only.py", cwd=tmp_path)
    assert 0.3 < f1_in(out) < 1
    assert not re.search(r"Worst: ['\"]town:", out)


@pytest.mark.parametrize(
    ("launcher", "script", "expected"),
    [([], "hf_trainer.py", ""), (torchrun(2), "plain_loop.py", "on 7 examples")],
    ids=["hf_trainer", "plain_loop"],
)
def test_other_trainers(tmp_path, launcher, script, expected):
    out = run(*launcher, EXAMPLES / script, cwd=tmp_path)
    assert 0.3 < f1_in(out) < 1 and expected in out


def test_mbr_chooses_the_sample_of_highest_utility():
    *ranked, chosen = run(EXAMPLES / "mbr.py").splitlines()
    assert len(ranked) == 12 and chosen.removeprefix("Chosen: ") == ranked[0].split("  ", 1)[1]
