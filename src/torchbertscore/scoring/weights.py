"""TEMPORARY: old names."""

from torchbertscore.scoring.matching import *  # noqa: F403
