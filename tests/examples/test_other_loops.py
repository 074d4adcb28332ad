import json
import re
import runpy

import pytest
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from tests.support import DISTILBERT, ROOT, assert_close, read_wandb, run, torchrun
from torchbertscore import Scorer, Scores

EXAMPLES = ROOT / "examples"
make_examples = runpy.run_path(str(EXAMPLES / "weather.py"))["make_examples"]


def f1_in(out):
    return float(re.search(r"F1: (\S+)", out)[1])


@pytest.mark.stacks
def test_the_sft_examples_curve_rises_and_is_that_of_its_saved_answers(tmp_path):
    out = run(EXAMPLES / "sft.py", "--steps", 3, "--every", 3, "--examples", 4, cwd=tmp_path)
    curve = [float(value) for value in re.findall(r"(?m)^step \d+: F1 (\S+)", out)]
    files = sorted((tmp_path / "outputs" / "sft" / "scores").glob("*/*.jsonl"))
    assert len(curve) == len(files) == 2 and curve[0] < curve[1]
    saved = Scores.load(files[-1])
    assert saved.references == [row["references"][:1] for row in make_examples(4, seed=2)]
    assert_close(
        curve[1], Scorer(DISTILBERT).score(saved.predictions, saved.references).mean(), 2e-6
    )
    assert (tmp_path / "outputs" / "sft" / "sft.png").exists()


@pytest.mark.stacks
def test_the_speech_examples_curves_improve(tmp_path):
    out = run(EXAMPLES / "speech.py", "--steps", 4, "--every", 4, "--examples", 2, cwd=tmp_path)
    first, last = re.findall(r"(?m)^step \d+: F1 (\S+), WER (\S+)", out)
    assert float(first[0]) < float(last[0]) and float(first[1]) > float(last[1])


@pytest.mark.stacks
def test_the_chat_examples_table_shows_prompt_answer_and_reference(tmp_path):
    out = run(EXAMPLES / "decoder_only.py", "--examples", 3, cwd=tmp_path)
    (path,) = read_wandb(tmp_path / "outputs")["files"].glob("media/table/**/*worst*.json")
    table = json.loads(path.read_text("utf-8"))
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    references = {example["source"]: example["references"] for example in make_examples(3, seed=2)}
    assert len(rows) == 3
    for row in rows:
        instruction, record = row["source"].split("\n")
        assert instruction.startswith("Write this") and row["reference"] in references[record]
        assert row["prediction"] and not re.search(r"Write this|<\||assistant", row["prediction"])
    answers, shown = ([row[name] for row in rows] for name in ("prediction", "reference"))
    assert_close(f1_in(out), Scorer(DISTILBERT).score(answers, shown).mean(), 2e-6)


@pytest.mark.slow
def test_the_trainer_example_gives_the_one_process_value_on_two_ranks(tmp_path):
    out = run(*torchrun(2), EXAMPLES / "hf_trainer.py", cwd=tmp_path)
    examples = make_examples(11, seed=2)
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    inputs = tokenizer([row["source"] for row in examples], padding=True, return_tensors="pt")
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    preds = tokenizer.batch_decode(
        model.generate(**inputs, max_length=24), skip_special_tokens=True
    )
    expected = Scorer(DISTILBERT).score(preds, [row["references"] for row in examples])
    assert "on 11 examples" in out
    assert_close(f1_in(out), expected.mean(), 2e-6)  # printed with six decimals


@pytest.mark.stacks
def test_grpo_gets_rewards_and_gradients(tmp_path):
    out = run(EXAMPLES / "grpo.py", "--steps", 2, cwd=tmp_path)
    rewards, gradients = (
        [float(value) for value in re.findall(rf"'{name}': '?([-.\de]+)", out)]
        for name in ("rewards/bertscore_f1/mean", "grad_norm")
    )
    assert len(rewards) == len(gradients) == 2
    assert all(0 < reward < 1 for reward in rewards) and min(gradients) > 0
    assert (tmp_path / "outputs" / "grpo" / "reward.png").exists()


@pytest.mark.slow
def test_the_plain_loop_counts_each_example_once(tmp_path):
    out = run(*torchrun(2), EXAMPLES / "plain_loop.py", cwd=tmp_path)
    assert 0.3 < f1_in(out) < 1 and "on 7 examples" in out


@pytest.mark.slow
def test_mbr_chooses_the_sample_of_highest_utility():
    *ranked, chosen = run(EXAMPLES / "mbr.py").splitlines()
    assert len(ranked) == 12 and chosen.removeprefix("Chosen: ") == ranked[0].split("  ", 1)[1]
