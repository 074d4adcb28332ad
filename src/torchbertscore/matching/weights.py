"""TEMPORARY: old names."""

from torchbertscore.scoring.weights import *  # noqa: F403
