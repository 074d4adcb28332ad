import pytest
import torch
import transformers as hf

import torchbertscore.hf
from tests import trainers
from tests.support import SMALL, SMALL_NLI, assert_close, corpus
from tests.trainers import COUNT, LABELS, SOURCES, dataset, decode, generated
from torchbertscore import BERTScore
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


def test_both_adapters_log_every_measure_under_its_own_key(tmp_path):
    settings = {"entailment": SMALL_NLI, "support": SMALL_NLI}
    trainer = trainers.seq2seq_trainer(tmp_path)
    direct = BERTScore(SMALL, **settings)
    direct.update(generated(trainer.model)[:4], LABELS[:4], sources=SOURCES[:4])
    expected = direct.compute()
    assert len(expected) == len({float(mean) for mean in expected.values()}) == 6

    attach(trainer, BERTScore(SMALL, **settings), sources=SOURCES[:4])
    by_compute_metrics = trainer.evaluate(dataset()[:4])
    trainer.compute_metrics, trainer.processing_class = None, trainers.tokenizer()
    torchbertscore.hf.attach(trainer, BERTScore(SMALL, **settings))
    by_attach = trainer.evaluate(dataset()[:4])
    for key, mean in expected.items():
        assert_close(by_compute_metrics[f"eval_{key}"], mean)
        assert_close(by_attach[f"eval_{key}"], mean)


def test_a_stream_must_have_as_many_examples_as_references(scorer, tmp_path):
    trainer = trainers.seq2seq_trainer(tmp_path)
    metric = attach(trainer, references=REFERENCES)
    trainer.evaluate(trainers.Stream(dataset()))
    assert_close(metric.scores(), scorer.score(generated(trainer.model), REFERENCES))
    for rows in (dataset()[1:], dataset()[:1] + dataset()):
        with pytest.raises(ValueError, match=f"gave {len(rows)} predictions for 11 examples"):
            trainer.evaluate(trainers.Stream(rows))


@pytest.mark.parametrize(
    "options", [{}, {"batch_eval_metrics": True}, {"eval_do_concat_batches": False}]
)
def test_of_several_returned_sequences_the_top_beam_is_scored(tmp_path, options):
    trainer = trainers.seq2seq_trainer(tmp_path, **options)
    best = generated(trainer.model, num_beams=2)
    metric = attach(trainer, references=best)
    found = trainer.evaluate(num_beams=2, num_return_sequences=2)["eval_bertscore_f1"]
    assert metric.scores().predictions == best
    assert_close(found, 1.0)


def test_rows_that_are_not_examples_are_refused(tmp_path):
    trainer = trainers.seq2seq_trainer(tmp_path, remove_unused_columns=False)
    attach(trainer)
    trainer.data_collator = lambda rows: trainers.pad(rows + rows)  # as DPO's does
    with pytest.raises(ValueError, match="gave 22 predictions for 11 examples"):
        trainer.evaluate()
    trainer.data_collator = lambda rows: trainers.pad(rows[:3])
    with pytest.raises(ValueError, match="gave 9 predictions for 11 examples"):
        trainer.evaluate()


def test_references_are_refused_for_a_dataloader_that_shuffles(tmp_path):
    trainer = trainers.seq2seq_trainer(tmp_path)
    trainer._get_eval_sampler = torch.utils.data.RandomSampler
    attach(trainer, references=REFERENCES)
    with pytest.raises(ValueError, match="the dataloader reorders"):
        trainer.evaluate()


def test_a_decoder_that_returns_its_input_is_refused(tmp_path):
    class OwnStep(hf.Seq2SeqTrainer):
        def prediction_step(self, *args, **kwargs):
            return super().prediction_step(*args, **kwargs)

    arguments = trainers.arguments(tmp_path, predict_with_generate=True, generation_max_length=24)
    for kind in (hf.Seq2SeqTrainer, OwnStep):
        with pytest.raises(ValueError, match=r"holds its input too.*hf\.attach"):
            attach(kind(trainers.llama(), arguments))


def test_a_feature_extractor_is_refused_at_once(tmp_path):
    trainer, extractor = trainers.seq2seq_trainer(tmp_path), hf.Wav2Vec2FeatureExtractor()
    trainer.processing_class = extractor
    with pytest.raises(ValueError, match=r"Wav2Vec2FeatureExtractor\); pass decode_with="):
        ComputeMetrics(trainer, BERTScore(SMALL))
    with pytest.raises(TypeError, match="decode_with is Wav2Vec2FeatureExtractor"):
        ComputeMetrics(trainer, BERTScore(SMALL), decode_with=extractor)


def test_an_interrupted_evaluation_leaves_nothing_behind(scorer, tmp_path):
    trainer = trainers.seq2seq_trainer(tmp_path, batch_eval_metrics=True)
    metric = attach(trainer)
    with pytest.raises(KeyError):
        trainer.evaluate([*dataset()[::-1], {"input_ids": [2]}])
    trainer.evaluate()
    assert_close(metric.scores(), scorer.score(generated(trainer.model), LABELS))


def test_teacher_forced_tokens_are_refused_in_the_constructor(tmp_path):
    for kind, generates in ((hf.Trainer, False), (hf.Trainer, True), (hf.Seq2SeqTrainer, False)):
        trainer = kind(trainers.t5(), trainers.arguments(tmp_path, predict_with_generate=generates))
        with pytest.raises(ValueError, match=r"scores generated text.*hf\.attach"):
            attach(trainer)
    trainer = trainers.seq2seq_trainer(tmp_path)
    attach(trainer)
    trainer.args.predict_with_generate = False
    with pytest.raises(ValueError, match="scores generated text"):
        trainer.evaluate()


def test_answers_cut_at_the_default_of_20_tokens_are_refused(tmp_path):
    trainer = trainers.seq2seq_trainer(tmp_path, generation_max_length=None)
    with pytest.raises(ValueError, match="default of 20 tokens; set generation_max_length"):
        attach(trainer)
    trainer.model.generation_config.max_new_tokens = 7
    metric = attach(trainer)
    trainer.evaluate()
    trainer.model.generation_config.max_new_tokens = None
    assert metric.scores().predictions == generated(trainer.model)


def test_labels_with_the_unknown_token_need_references(tmp_path):
    trainer, words = trainers.seq2seq_trainer(tmp_path), trainers.tokenizer()
    words.unk_token = "<unk>"
    trainer.model.resize_token_embeddings(len(words))
    trainer.eval_dataset[3]["labels"] = words.encode("the Tokyo")
    with pytest.raises(ValueError, match="labels of row 3 hold the unknown token"):
        ComputeMetrics(trainer, BERTScore(SMALL), decode_with=words)
    metric = BERTScore(SMALL)
    trainer.compute_metrics = ComputeMetrics(trainer, metric, decode_with=words, references=LABELS)
    trainer.evaluate()
    assert metric.scores().references == [[label] for label in LABELS]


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
