import pytest
import torch
import transformers as hf

from tests import trainers
from tests.support import ROOT, SMALL, assert_close, corpus, run, torchrun
from tests.trainers import COUNT, LABELS, SOURCES, dataset, decode, encode, generated
from torchbertscore import BERTScore, BERTScoreWarning
from torchbertscore.hf import ComputeMetrics

REFERENCES = corpus(COUNT)[1]


def attach(trainer, metric=None, **options):
    metric = BERTScore(SMALL) if metric is None else metric
    trainer.compute_metrics = ComputeMetrics(trainer, metric, decode_with=decode, **options)
    return metric


@pytest.mark.parametrize(
    ("options", "references"),
    [
        ({}, None),
        ({}, REFERENCES),
        ({"batch_eval_metrics": True}, None),
        ({"batch_eval_metrics": True}, REFERENCES),
        ({"eval_do_concat_batches": False}, None),
        ({"dataloader_drop_last": True}, REFERENCES),
    ],
)
def test_every_evaluation_gives_the_scorers_value(scorer, tmp_path, options, references):
    trainer = trainers.seq2seq_trainer(tmp_path, **options)
    metric = attach(trainer, references=references, sources=SOURCES)
    count = 8 if "dataloader_drop_last" in options else COUNT
    expected = scorer.score(generated(trainer.model)[:count], (references or LABELS)[:count])
    assert len(set(expected.predictions)) > 3
    for _ in range(2):
        assert_close(trainer.evaluate()["eval_bertscore_recall"], expected.mean("recall"))
        assert_close(metric.scores(), expected)
    assert metric.scores().sources == SOURCES[:count]


def test_training_can_watch_one_measure(scorer, tmp_path):
    trainer = trainers.seq2seq_trainer(tmp_path, eval_strategy="epoch", num_train_epochs=2)
    attach(trainer, BERTScore(SMALL, measure="f1", prefix="bs_"))
    trainer.train()
    curve = [row["eval_bs_f1"] for row in trainer.state.log_history if "eval_bs_f1" in row]
    assert len(curve) == 2
    assert_close(curve[-1], scorer.score(generated(trainer.model.eval()), LABELS).mean())


def test_a_stream_is_counted_by_its_references(scorer, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(dataset() + dataset()[:1])  # as if padded for two ranks

    trainer = trainers.seq2seq_trainer(tmp_path)
    metric = attach(trainer, references=REFERENCES)
    trainer.evaluate(Stream())
    assert_close(metric.scores(), scorer.score(generated(trainer.model), REFERENCES))


def test_an_interrupted_evaluation_leaves_nothing_behind(scorer, tmp_path):
    trainer = trainers.seq2seq_trainer(tmp_path, batch_eval_metrics=True)
    metric = attach(trainer)
    with pytest.raises(KeyError):
        trainer.evaluate([*dataset()[::-1], {"input_ids": [2]}])
    trainer.evaluate()
    assert_close(metric.scores(), scorer.score(generated(trainer.model), LABELS))


@pytest.mark.parametrize("preprocess", [None, lambda logits, labels: logits.argmax(-1)])
def test_a_causal_models_logits_count_where_there_is_a_label(tmp_path, preprocess):
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=len(trainers.VOCABULARY), n_embd=16, n_layer=1, n_head=2)
    model, rows, expected = hf.GPT2LMHeadModel(config).eval(), [], []
    for prompt, answer in zip(map(encode, SOURCES), map(encode, LABELS), strict=True):
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
        steps = (model(torch.tensor([prompt + answer[:k]])) for k in range(len(answer)))
        expected.append(decode([step.logits[0, -1].argmax() for step in steps]))
    trainer = hf.Trainer(
        model,
        trainers.arguments(tmp_path),
        data_collator=trainers.pad,
        preprocess_logits_for_metrics=preprocess,
    )
    metric = attach(trainer)
    with pytest.warns(BERTScoreWarning, match="does not measure generated text"):
        trainer.evaluate(rows)
    assert metric.scores().predictions == expected
    assert metric.scores().references == [[label] for label in LABELS]


def test_an_encoder_decoders_logits_are_not_shifted(tmp_path):
    model, expected = trainers.t5(), []
    for row in dataset():
        expected.append(decode(model(**trainers.pad([row])).logits[0].argmax(-1)))
    trainer = hf.Trainer(model, trainers.arguments(tmp_path), data_collator=trainers.pad)
    metric = attach(trainer)
    with pytest.warns(BERTScoreWarning, match="gave logits"):
        trainer.evaluate(dataset())
    assert metric.scores().predictions == expected


def test_references_are_refused_for_another_data_set(tmp_path):
    trainer = trainers.seq2seq_trainer(tmp_path)
    attach(trainer, references=REFERENCES)
    trainer.evaluate()
    with pytest.raises(ValueError, match="references has 11 entries, and the data set has 5"):
        trainer.predict(dataset()[:5])
    with pytest.raises(ValueError, match="first used with other labels"):
        trainer.predict(dataset(LABELS[::-1]))


def test_a_bad_set_up_fails_before_training(tmp_path):
    trainer, metric = trainers.seq2seq_trainer(tmp_path), BERTScore(SMALL)
    with pytest.raises(TypeError, match="make the Trainer first"):
        ComputeMetrics(metric, metric)
    with pytest.raises(ValueError, match="no processing_class"):
        ComputeMetrics(trainer, metric)
    with pytest.raises(TypeError, match=r"references\[1\] is None"):
        attach(trainer, references=["a", None])
    trainer.args.train_sampling_strategy = "group_by_length"
    with pytest.raises(ValueError, match="reorders the evaluation set"):
        attach(trainer, references=REFERENCES)


@pytest.mark.stacks
def test_two_ranks_give_the_one_process_value_on_an_uneven_set(tmp_path):
    out = run(*torchrun(2), ROOT / "tests" / "programs" / "trainer_ranks.py", tmp_path)
    assert out.count("of 2 agrees") == 2
