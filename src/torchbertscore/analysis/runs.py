"""Moved to `torchbertscore.review.runs`."""

from torchbertscore.review.runs import examples_digest as examples_of

__all__ = [
    "Entry",
    "Moment",
    "Run",
    "RunKeeper",
    "Stage",
    "examples_of",
    "load_scores",
    "runs_under",
]
