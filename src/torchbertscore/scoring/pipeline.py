"""TEMPORARY: old names."""

from torchbertscore.scoring.engine import LayerScores  # noqa: F401
