"""`Seq2SeqTrainer` on 11 examples and two ranks. Run by tests/hf/test_trainer.py."""

import sys

import torch.distributed as dist

from tests.support import SMALL, assert_close, corpus
from tests.trainers import COUNT, LABELS, decode, generated, seq2seq_trainer
from torchbertscore import BERTScore, Scorer
from torchbertscore.hf import ComputeMetrics

for references in (None, corpus(COUNT)[1]):
    for in_batches in (False, True):
        trainer = seq2seq_trainer(sys.argv[1], batch_eval_metrics=in_batches)
        metric = BERTScore(SMALL)
        trainer.compute_metrics = ComputeMetrics(
            trainer, metric, references=references, decode_with=decode
        )
        found = trainer.evaluate()["eval_bertscore_f1"]
        expected = Scorer(SMALL).score(generated(trainer.model), references or LABELS)
        assert_close(metric.scores(), expected)
        assert_close(found, expected.mean())
        # Each rank has embedded its own share of the references, and no more.
        embedded = len(metric.scorer.active_pipeline.embedder.cache.spans)
        assert 0 < embedded < len({text for texts in expected.references for text in texts})
print(f"rank {dist.get_rank()} of {dist.get_world_size()} agrees")
dist.destroy_process_group()
