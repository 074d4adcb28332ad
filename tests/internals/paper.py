"""Saving and reviewing evaluations with no trainer, and the command line in this process."""

from torchbertscore.cli.main import main
from torchbertscore.review import dashboards
from torchbertscore.review.reviewer import Reviewer
from torchbertscore.review.runs import Moment

__all__ = ["Moment", "Reviewer", "dashboards", "main", "save_run"]


def save_run(folder, scorer, epochs, **others):
    """A run with a validation every ten steps, and then `validate=` or `test=` scores."""
    reviewer = Reviewer(save_dir=folder)
    for epoch, scores in enumerate(epochs):
        reviewer.save(reviewer.review(scores, scorer, Moment("fit", 10 * (epoch + 1), epoch)))
    for stage, later in others.items():
        for scores in later:
            reviewer.save(reviewer.review(scores, scorer, Moment(stage, 10 * len(epochs), 0)))
