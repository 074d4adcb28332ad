import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests import trainers
from tests.support import ROOT, SMALL, assert_close, corpus, folder_of, read_wandb, run, torchrun
from tests.trainers import (
    ANSWERS,
    COUNT,
    LABELS,
    PROMPTS,
    ROWS,
    SOURCES,
    causal_trainer,
    chat_dataset,
    one_at_a_time,
    trl_trainer,
)
from torchbertscore import BERTScore, BERTScoreWarning, Scores
from torchbertscore.hf import ComputeMetrics, attach

KEY = "eval_bertscore_f1"
TRAINING = {"per_device_train_batch_size": 4, "eval_strategy": "steps", "eval_steps": 2}
TEXTS = [{"prompt": s, "completion": f" {a}"} for s, a in zip(SOURCES, LABELS, strict=True)]
CHATS = [{"messages": p + a} for p, a in zip(PROMPTS, ANSWERS, strict=True)]

pytestmark = pytest.mark.filterwarnings("ignore:.*(begin with their prompt|empty)")


def attached(trainer, **options):
    return attach(trainer, BERTScore(SMALL), **{"max_new_tokens": 6} | options)


def curve(trainer, key=KEY):
    return {row["step"]: row[key] for row in trainer.state.log_history if key in row}


def stripped(scores):
    return [text.strip() for (text,) in scores.references]


@pytest.mark.parametrize(
    ("dataset", "prompts"),
    [
        (None, PROMPTS),
        (ROWS, PROMPTS),
        ([row | {"reference": "page 7"} for row in CHATS], PROMPTS),
        (TEXTS, SOURCES),
        (trainers.Stream(ROWS), PROMPTS),
        ([{"prompt": row["prompt"], "chosen": row["completion"]} for row in ROWS], PROMPTS),
        ([{"prompt": "a title", "chosen": row["messages"]} for row in CHATS], PROMPTS),
        ([row | ids for row, ids in zip(TEXTS, chat_dataset(), strict=True)], PROMPTS),
        (
            [
                {
                    "input_ids": [0, *row["input_ids"], 0],
                    "labels": [-100, *row["labels"], -100],
                    "attention_mask": [0, *[1] * len(row["labels"]), 0],
                }
                for row in chat_dataset()
            ],
            PROMPTS,
        ),
    ],
    ids=["ids", "rows", "chats", "texts", "stream", "chosen", "whole", "own template", "padded"],
)
def test_each_format_gives_the_scorers_value_on_answers_to_the_prompts_alone(
    scorer, tmp_path, dataset, prompts
):
    trainer = causal_trainer(tmp_path)
    metric = attached(trainer, dataset=dataset)
    expected = scorer.score(one_at_a_time(trainer.model, prompts), LABELS)
    found = trainer.evaluate()
    assert metric.scores().predictions == expected.predictions
    assert stripped(metric.scores()) == LABELS and metric.scores().sources == SOURCES
    assert_close(found[KEY], expected.mean())
    assert found[f"{KEY}_low"] < found[KEY] < found[f"{KEY}_high"]
    assert curve(trainer) == {0: found[KEY]}


def test_seq2seq_trainers_own_options_hold_and_references_may_be_several(scorer, tmp_path):
    trainer = trainers.seq2seq_trainer(tmp_path, generation_num_beams=2)
    trainer.processing_class = trainers.tokenizer()
    answers, references = trainers.generated(trainer.model, num_beams=2), corpus(COUNT)[1]
    attach(trainer, BERTScore(SMALL))
    assert_close(trainer.evaluate()[KEY], scorer.score(answers, LABELS).mean())
    rows = [{"prompt": s, "references": r} for s, r in zip(SOURCES, references, strict=True)]
    attach(trainer, BERTScore(SMALL), dataset=rows)  # it takes the place of the first
    assert_close(trainer.evaluate()[KEY], scorer.score(answers, references).mean())
    assert KEY.replace("eval", "test") not in trainer.predict(trainers.dataset()).metrics


def test_each_set_has_its_keys(scorer, tmp_path):
    trainer = causal_trainer(tmp_path, None, {"a": chat_dataset()[:4], "b": chat_dataset()})
    attached(trainer, dataset={"b": ROWS[4:]})
    f1 = scorer.score(one_at_a_time(trainer.model), LABELS).f1
    found = trainer.evaluate() | trainer.evaluate(chat_dataset()[2:], metric_key_prefix="test")
    other = causal_trainer(tmp_path)
    attached(other, dataset={"c": ROWS[:1], "d": CHATS})
    found |= other.evaluate()
    parts = {"eval_a": f1[:4], "eval_b": f1[4:], "test": f1[2:], "eval_c": f1[:1], "eval_d": f1}
    for prefix, part in parts.items():
        assert_close(found[f"{prefix}_bertscore_f1"], part.mean())
    unreadable = [{"input_ids": [2, 3], "labels": [2, 3]}]
    with pytest.warns(BERTScoreWarning, match="this evaluation has no BERTScore"):
        assert KEY not in other.evaluate(unreadable)


def test_a_long_chat_is_answered_at_its_last_turn_with_the_rows_template_options(tmp_path):
    trainer, earlier = causal_trainer(tmp_path), CHATS[1]["messages"]
    trainer.processing_class.chat_template = "{{ mood }} " + trainers.TEMPLATE
    rows = [
        {"messages": earlier + row["messages"], "chat_template_kwargs": {"mood": "slowly"}}
        for row in CHATS
    ]
    rows[0]["messages"][-1] = {"role": "assistant", "content": f"<think>so</think>{LABELS[0]}"}
    metric = attached(trainer, dataset=rows)
    trainer.evaluate()
    render = trainers.tokenizer().apply_chat_template
    texts = [render(earlier + p, add_generation_prompt=True, tokenize=False) for p in PROMPTS]
    expected = one_at_a_time(trainer.model, [f"slowly {text}" for text in texts])
    assert metric.scores().predictions == expected != one_at_a_time(trainer.model, texts)
    assert stripped(metric.scores()) == LABELS


def test_max_examples_takes_the_same_ones_every_time(tmp_path):
    chosen = []
    for seed in (1, 2):
        trainer = causal_trainer(tmp_path, seed=seed)
        metric = attached(trainer, max_examples=4)
        for _ in range(2):
            trainer.evaluate()
            chosen.append(metric.scores().ids)
            assert stripped(metric.scores()) == [LABELS[row] for row in chosen[-1]]
    assert chosen == [chosen[0]] * 4 and len(set(chosen[0])) == 4


def test_by_default_an_answer_far_longer_than_its_reference_is_scored_whole(scorer, tmp_path):
    prompts, answers = ["the river", "a bridge"], ["nine", " ".join(["north song"] * 50)]
    wholes = [[*trainers.encode(f"{p} {a}"), 1] for p, a in zip(prompts, answers, strict=True)]
    trainer, rows = causal_trainer(tmp_path), [{"prompt": p, "reference": "nine"} for p in prompts]
    metric = attach(
        trainer, BERTScore(SMALL), dataset=rows, logits_processor=trainers.reciting(wholes)
    )
    found = trainer.evaluate()
    assert metric.scores().predictions == answers and found["eval_bertscore_cut"] == 0
    assert_close(found[KEY], scorer.score(answers, ["nine"] * 2).mean())


def test_training_is_the_same_bit_for_bit_with_dropout_and_sampling(tmp_path):
    weights = []
    for wanted in (False, True):
        trainer = causal_trainer(tmp_path, max_steps=5, gradient_checkpointing=True, **TRAINING)
        if wanted:
            attached(trainer, do_sample=True)
        trainer.train()
        weights.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()))
    assert torch.equal(*weights) and len(set(curve(trainer).values())) == 3
    assert not torch.equal(weights[0][:99], next(trainers.llama().parameters()).flatten()[:99])


def test_the_best_model_and_early_stopping_go_by_it(tmp_path):
    watching = {"metric_for_best_model": "bertscore_f1", "load_best_model_at_end": True}
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 99}
    trainer = causal_trainer(tmp_path, **watching | saving | TRAINING)
    trainer.add_callback(hf.EarlyStoppingCallback(1))
    attached(trainer)
    trainer.train()
    *rising, last = curve(trainer).values()
    assert trainer.state.global_step < 99 and rising == sorted(rising) and last <= rising[-1]
    assert trainer.state.best_metric == rising[-1] == trainer.evaluate()[KEY]


@pytest.mark.parametrize("restore", [False, True])
def test_a_resumed_run_goes_on_with_the_same_best_and_folder(tmp_path, restore):
    def train(name, checkpoint=None):
        options = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6} | TRAINING
        trainer = causal_trainer(
            tmp_path / name, restore_callback_states_from_checkpoint=restore, **options
        )
        # No cache: a warm one changes the encoder's batches, and on some CPUs the last bit.
        metric = BERTScore(SMALL, cache_bytes=0)
        attach(trainer, metric, max_new_tokens=6, save_dir=tmp_path / "scores")
        trainer.train(checkpoint)
        return trainer

    whole = train("whole")
    resumed = train("resumed", str(tmp_path / "whole" / "checkpoint-4"))
    f1, gaps = curve(whole), curve(resumed, f"{KEY}_vs_best")
    assert curve(resumed) == f1 and gaps == curve(whole, f"{KEY}_vs_best")
    assert_close(gaps[6], f1[6] - max(f1[2], f1[4]))
    (folder,) = (tmp_path / "scores").iterdir()
    assert len(list(folder.glob("*.jsonl"))) == 4
    assert_close(Scores.load(next(folder.glob("*-000002*.jsonl"))).mean(), f1[2])
    if restore:
        out = run("-m", "torchbertscore", "compare", tmp_path / "scores")
        assert all(f"{value:.4f}" in out for value in f1.values()), out


def test_wandb_and_tensorboard_get_curves_and_tables(tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    wandb.teardown()  # an earlier test's session has read the environment
    trainer = causal_trainer(tmp_path, max_steps=4, report_to=["wandb", "tensorboard"], **TRAINING)
    metric = attached(trainer, worst=5)
    try:
        f1 = {0: trainer.evaluate()[KEY]}  # before either logger has started
        trainer.train()
    finally:
        wandb.finish()
        wandb.teardown()
    f1 |= curve(trainer)
    found = read_wandb(tmp_path)
    rows = [row for row in found["history"] if "eval/bertscore_f1" in row]
    assert {row["train/global_step"]: row["eval/bertscore_f1"] for row in rows} == f1
    tables = [found["files"] / row["eval/bertscore_worst.path"] for row in rows]
    table = json.loads(tables[-1].read_text("utf-8"))
    worst = dict(zip(table["columns"], table["data"][0], strict=True))
    assert worst["source"] == metric.scores().worst(1).sources[0] and worst["alignment"]
    assert found["config"]["eval/bertscore_signature"] == metric.scorer.signature
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.step for event in board.Scalars("eval/bertscore_f1")] == list(f1)
    assert [e.step for e in board.Tensors("eval/bertscore_worst/text_summary")] == list(f1)


def test_by_default_no_logger_and_no_checkpoint_gets_a_word_of_the_data(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    wandb.teardown()
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2} | TRAINING
    trainer = causal_trainer(tmp_path, report_to=["wandb", "tensorboard"], **options)
    rows = [
        {"prompt": f"{source} quokka", "completion": f"{label} zymurgy"}
        for source, label in zip(SOURCES, LABELS, strict=True)
    ]
    metric = attached(trainer, dataset=rows)
    try:
        trainer.train()
    finally:
        wandb.finish()
        wandb.teardown()
    assert any("eval/bertscore_f1" in row for row in read_wandb(tmp_path)["history"])
    assert (tmp_path / "checkpoint-4" / "trainer_state.json").exists()
    # The saved tokenizer holds each word of the answers, so those are looked for whole.
    answers = [answer for answer in metric.scores().predictions if len(answer.split()) > 2]
    assert answers
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        content = path.read_bytes()
        assert not [text for text in ("quokka", "zymurgy", *answers) if text.encode() in content]


def packed(rows):
    return [{key: [token for row in rows for token in row[key]] for key in rows[0]}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (packed(chat_dataset()), "several answers, as in a packed set"),
        ([{"input_ids": [2, 3, 4]}], "no labels"),
        ([{"input_ids": [2, 3, 4], "labels": [2, 3, 4]}], "no masked prompt"),
        ([{"input_ids": [2, 3, 4], "labels": [-100, 3, 4]}], "no masked prompt"),
        ([{"input_ids": [2, 3, 4], "labels": [-100] * 3}], "no masked prompt"),
        ([{"input_ids": [2, 3, 4], "labels": [-100, -100, 1]}], "differ from its input_ids"),
        ([TEXTS[0] | {"prompt": "a a a", "input_ids": [2, 3], "labels": [2, 3]}], "no masked"),
        ([{"text": "a river"}], r"columns \['text'\]"),
        ([{"messages": ANSWERS[0]}], "no prompt and answer"),
        ([("a", "b")], "no dict"),
    ],
)
def test_a_set_whose_answers_cannot_be_told_apart_is_refused_at_once(tmp_path, rows, message):
    with pytest.raises(ValueError, match=rf"eval_dataset\[0\] .*{message}.*dataset="):
        attached(causal_trainer(tmp_path, None, rows))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"processing_class": None}, {}, "processing_class=tokenizer"),
        ({"eval_dataset": None}, {}, "no eval_dataset"),
        ({"eval_dataset": []}, {}, "has no rows"),
        ({"eval_dataset": {"a": ROWS}}, {"dataset": ROWS}, "dataset must be a dict"),
        ({"model": torch.nn.Linear(1, 1)}, {}, "cannot generate"),
        ({}, {"dataset": "squad"}, "expected a data set"),
        ({}, {"dataset": [{"messages": PROMPTS[0]}]}, "no assistant message"),
        (
            {},
            {"dataset": [ROWS[0] | {"images": ["a.png"]}]},
            r"dataset\[0\] has an image that can't",
        ),
        ({}, {"dataset": [ROWS[0] | {"audio": [0.0]}]}, "only an encoder-decoder"),
        ({}, {"lang": "de"}, "pass it to your BERTScore"),
        ({}, {"dataset": [{"prompt": "a " * 3000, "completion": "a"}]}, "no room for an answer"),
        ({}, {"max_examples": 0}, "max_examples is 0"),
        ({}, {"num_beam": 2}, "did you mean 'num_beams'"),
        ({}, {"do_sample": True, "temperature": 0.0}, "temperature"),
    ],
)
def test_a_bad_set_up_fails_in_attach_and_changes_nothing(tmp_path, changes, options, message):
    trainer = causal_trainer(tmp_path)
    vars(trainer).update(changes)
    with pytest.raises((TypeError, ValueError), match=message):
        attached(trainer, **options)
    assert "evaluation_loop" not in vars(trainer)


def test_every_logged_key_may_pick_the_best_model(tmp_path):
    trainer = causal_trainer(tmp_path)
    attach(trainer, BERTScore(SMALL), max_new_tokens=2)
    keys = [key for key in trainer.evaluate() if "bertscore" in key]
    assert {"eval_bertscore_repeating", "eval_bertscore_length_ratio"} < set(keys)
    for key in keys:
        trainer.args.metric_for_best_model = key
        attach(trainer, BERTScore(SMALL), max_new_tokens=2)


def test_wrong_keys_and_a_broken_encoder_fail_in_attach(tmp_path):
    with pytest.raises(ValueError, match=rf"'bertscore_F1'; expected one of .*'{KEY}'"):
        attached(causal_trainer(tmp_path, metric_for_best_model="bertscore_F1"))
    trainer = trainers.seq2seq_trainer(tmp_path, max_steps=1)
    trainer.processing_class = trainers.tokenizer()
    trainer.compute_metrics = ComputeMetrics(trainer, BERTScore(SMALL))
    with pytest.raises(ValueError, match="logs the same keys"):
        attached(trainer)
    trainer.compute_metrics = None
    attached(trainer)
    with pytest.warns(BERTScoreWarning, match="eval_strategy is 'no'"):
        trainer.train()
    encoder = shutil.copytree(folder_of(SMALL), tmp_path / "encoder")
    metric = BERTScore(encoder, num_layers=1)
    shutil.rmtree(encoder)
    with pytest.raises((OSError, ValueError), match="encoder"):
        attach(trainer, metric)


def preferences(rows, rejected):
    return [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": rejected} for r in rows]


@pytest.mark.stacks
@pytest.mark.parametrize(
    ("kind", "rows", "prompts", "options"),
    [
        ("SFT", ROWS, PROMPTS, {}),
        ("SFT", CHATS, PROMPTS, {}),
        ("SFT", TEXTS, SOURCES, {}),
        ("SFT", TEXTS, SOURCES, {"completion_only_loss": False}),
        ("SFT", ROWS, PROMPTS, {"packing": True, "eval_packing": False}),
        ("DPO", preferences(ROWS, [{"role": "assistant", "content": "of"}]), PROMPTS, {}),
        ("DPO", preferences(TEXTS, " of"), SOURCES, {}),
    ],
)
def test_trls_trainers_log_the_scorers_value_and_train_as_without_it(
    scorer, tmp_path, kind, rows, prompts, options
):
    plain = trl_trainer(kind, tmp_path, rows, **options)
    plain.train()
    trainer = trl_trainer(kind, tmp_path, rows, **options)
    metric = attached(trainer)
    trainer.train()
    assert all(map(torch.equal, plain.model.parameters(), trainer.model.parameters()))
    expected = scorer.score(one_at_a_time(trainer.model, prompts), LABELS)
    assert stripped(metric.scores()) == LABELS
    assert_close(curve(trainer)[2], expected.mean())
    test = trainer.evaluate({"x": trainer.eval_dataset.from_list(rows[:3])})
    assert_close(test["eval_x_bertscore_f1"], expected.f1[:3].mean())


@pytest.mark.stacks
@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
@pytest.mark.parametrize("rows", [ROWS, CHATS], ids=["completions", "chats"])
def test_trls_packed_set_is_refused_until_dataset_is_given(scorer, tmp_path, rows, strategy):
    trainer = trl_trainer("SFT", tmp_path, rows, packing=True, packing_strategy=strategy)
    with pytest.raises(ValueError, match="dataset="):
        attached(trainer)
    attached(trainer, dataset=rows)
    assert_close(trainer.evaluate()[KEY], scorer.score(one_at_a_time(trainer.model), LABELS).mean())


@pytest.mark.stacks
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_the_one_process_value(tmp_path, ranks):
    out = run(*torchrun(ranks), ROOT / "tests" / "programs" / "trainer_ranks.py", tmp_path)
    assert out.count(f"of {ranks} agrees") == ranks


@pytest.mark.stacks
def test_fsdp_and_zero3_give_that_value_and_whole_checkpoints(tmp_path):
    program = ROOT / "tests" / "programs" / "sharded_trainers.py"
    out = run(*torchrun(2), program, tmp_path, env={"DS_ACCELERATOR": "cpu"})
    assert out.count("of 2 agrees") == 2
