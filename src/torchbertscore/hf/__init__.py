"""Generating answers and scoring them, with transformers' and TRL's trainers."""

from torchbertscore.hf.attachment import attach
from torchbertscore.hf.generation import generate
from torchbertscore.hf.trainer import ComputeMetrics

__all__ = ["ComputeMetrics", "attach", "generate"]
