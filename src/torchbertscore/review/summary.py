"""What is known of one evaluation: its figures, and how it stands to the best epoch."""

from dataclasses import dataclass
from typing import Any

from torchbertscore.analysis.comparison import paired_test
from torchbertscore.io.formats import digest
from torchbertscore.results.scores import (
    Scores,
    group_means,
    length_ratio,
    means_of,
    measures_of,
    sign_shares,
    values_of,
)
from torchbertscore.results.signature import definition, differences
from torchbertscore.review.runs import Moment
from torchbertscore.scorer import Scorer

BestEpoch = dict[str, Any]  # as checkpoints hold it: see `stored_epoch`


@dataclass(frozen=True)
class Review:
    """What a `Reviewer` found in one evaluation of one metric on one data set."""

    scorer: Scorer
    scores: Scores  # in an order that is the same every epoch
    as_given: Scores  # in the metric's own order
    prefix: str
    suffix: str  # names the dataloader, if there are several
    aliases: tuple[str, ...]
    when: Moment
    figures: dict[str, float]  # by name, such as "f1_low"
    rival: BestEpoch | None  # the best earlier epoch, if it can be compared
    best: BestEpoch | None  # the best epoch, now that this one is known

    def key(self, name: str) -> str:
        return f"{self.prefix}{name}{self.suffix}"

    @property
    def values(self) -> dict[str, float]:
        """The scalars to log, by key, such as "eval_bertscore_f1_low"."""
        return {self.key(name): value for name, value in self.figures.items()}


def stored_epoch(scores: Scores, epoch: float) -> BestEpoch:
    """Enough to test a later epoch against this one, and no text."""
    return {
        "epoch": epoch,
        "digest": _digest(scores.signature, scores),
        "signature": scores.signature,
        "f1": scores.f1.clone(),
    }


def is_comparable(scores: Scores, earlier: BestEpoch) -> bool:
    """Whether a stored epoch is of the same examples, model and settings."""
    # 0.1.0 stored no signature, and by default it cut long texts.
    as_cut = scores.signature.replace("long_text:window", "long_text:truncate")
    signatures = [earlier["signature"]] if "signature" in earlier else [scores.signature, as_cut]
    return any(
        not differences(signature, scores) and earlier["digest"] == _digest(signature, scores)
        for signature in signatures
    )


def _digest(signature: str, scores: Scores) -> str:
    return digest([definition(signature), scores.references])


def figures_of(scores: Scores, rival: BestEpoch | None, confidence: float) -> dict[str, float]:
    """The scalars to log, by their names without the prefix and the suffix."""
    found, measures = means_of(scores), measures_of(scores)
    for name in measures[2:]:  # all but precision and recall
        found[f"{name}_low"], found[f"{name}_high"] = scores.interval(name, confidence)
    found["empty"], found["truncated"] = scores.empty, scores.truncated
    found |= {"length_ratio": length_ratio(scores)} | sign_shares(scores)
    for measure in measures:
        found |= {f"{measure}/{k}": mean for k, mean in group_means(scores, measure).items()}
    if rival is not None:
        test = paired_test(values_of(scores, "f1") - rival["f1"].numpy(), confidence)
        found["f1_vs_best"], found["f1_vs_best_p"] = test.difference, test.p_value
        found["f1_vs_best_low"], found["f1_vs_best_high"] = test.interval
    return {name: float(value) for name, value in found.items()}
