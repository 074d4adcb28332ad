"""Moved to `torchbertscore.review.runs`."""

from torchbertscore.review.runs import Stage as Stage
