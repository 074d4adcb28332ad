"""BERTScore for transformers' `Trainer` and `Seq2SeqTrainer`."""

from torchbertscore.hf.trainer import ComputeMetrics

__all__ = ["ComputeMetrics"]
