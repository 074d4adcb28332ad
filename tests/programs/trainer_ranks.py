"""transformers' trainers on 11 examples and several ranks. Run by tests/hf/test_attachment.py."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests import trainers
from tests.internals.core import cache_of
from tests.support import SMALL, assert_close, corpus, end_rank
from tests.trainers import COUNT, LABELS, PROMPTS, causal_trainer, decode, generated, one_at_a_time
from torchbertscore import BERTScore, Scorer, Scores
from torchbertscore.hf import ComputeMetrics, attach, generate

FOLDER, SCORER, REFERENCES = Path(sys.argv[1]), Scorer(SMALL), corpus(COUNT)[1]


def compute_metrics_counts_each_example_once():
    for references, in_batches, rows, sequences in [
        (None, False, trainers.dataset(), 1),
        (None, True, trainers.dataset(), 2),
        (REFERENCES, False, trainers.dataset(), 2),
        (REFERENCES, True, trainers.dataset(), 1),
        (REFERENCES, False, trainers.Stream(trainers.dataset()), 1),
    ]:
        options = {"accelerator_config": {"dispatch_batches": False}}
        trainer = trainers.seq2seq_trainer(FOLDER, batch_eval_metrics=in_batches, **options)
        metric = BERTScore(SMALL)
        trainer.compute_metrics = ComputeMetrics(
            trainer, metric, references=references, decode_with=decode
        )
        found = trainer.evaluate(rows, num_beams=sequences, num_return_sequences=sequences)
        expected = SCORER.score(generated(trainer.model, num_beams=sequences), references or LABELS)
        assert_close(metric.scores(), expected)
        assert_close(found["eval_bertscore_f1"], expected.mean())
        # Each rank has embedded its own share of the references, and no more.
        embedded = len(cache_of(metric).spans)
        assert 0 < embedded < len({text for texts in expected.references for text in texts})


def compute_metrics_refuses_a_stream_that_it_cannot_count():
    trainer = trainers.seq2seq_trainer(FOLDER)
    trainer.eval_dataset = trainers.Stream(trainers.dataset())
    with pytest.raises(ValueError, match=r"has no length.*pass references"):
        ComputeMetrics(trainer, BERTScore(SMALL), decode_with=decode)


def attach_shares_the_work_and_counts_each_example_once():
    for count in (COUNT, 1):  # with 1, a rank has no prompt
        options = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
        trainer = causal_trainer(FOLDER, None, trainers.chat_dataset()[:count], **options)
        saved = FOLDER / f"scores-{count}"
        extra = trainers.extra_metrics()
        metric = attach(
            trainer, BERTScore(SMALL), extra_metrics=extra, max_new_tokens=6, save_dir=saved
        )
        seen = trainers.batches_seen(trainer.model)
        trainer.train()
        assert sum(map(len, seen)) == len(range(count)[dist.get_rank() :: dist.get_world_size()])
        answers = one_at_a_time(trainer.model)
        expected = SCORER.score(answers[:count], LABELS[:count])
        assert metric.scores().predictions == expected.predictions
        assert_close(trainer.state.log_history[0]["eval_bertscore_f1"], expected.mean())
        (path,) = saved.glob("*/*.jsonl")
        if count == COUNT:
            trainers.check_extra_metrics(trainer.state.log_history[0], Scores.load(path))
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    if dist.get_rank() == 0:  # alone, so that any collective would hang
        words = trainers.tokenizer()
        assert generate(trainer.model_wrapped, words, PROMPTS, max_new_tokens=6) == answers


def ranks_with_different_rows_are_refused():
    rows = trainers.chat_dataset()
    for mine, row in (
        ([*rows[:3], rows[3 + dist.get_rank()]], 3),
        (rows[: 5 + dist.get_rank()], 5),
    ):
        with pytest.raises(ValueError, match=rf"eval_dataset\[{row}\] differs between rank 0 and"):
            attach(causal_trainer(FOLDER, None, mine), BERTScore(SMALL))


def training_is_the_same_bit_for_bit():
    models = []
    for wanted in (False, True):
        trainer = causal_trainer(FOLDER, max_steps=3, eval_strategy="steps", eval_steps=1)
        if wanted:
            attach(trainer, BERTScore(SMALL), max_new_tokens=6, do_sample=True)
        trainer.train()
        models.append(trainer.model.parameters())
    assert all(map(torch.equal, *models))


def one_ranks_failure_reaches_all():
    trainer = causal_trainer(FOLDER)
    attach(trainer, BERTScore(SMALL))
    trainers.batches_seen(trainer.model, largest=99 * dist.get_rank())
    with pytest.raises(RuntimeError, match="out of memory"):
        trainer.evaluate()


compute_metrics_counts_each_example_once()
compute_metrics_refuses_a_stream_that_it_cannot_count()
attach_shares_the_work_and_counts_each_example_once()
ranks_with_different_rows_are_refused()
training_is_the_same_bit_for_bit()
one_ranks_failure_reaches_all()
print(f"rank {dist.get_rank()} of {dist.get_world_size()} agrees\n", end="")
end_rank()
