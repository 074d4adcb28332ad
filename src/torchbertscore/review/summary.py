"""The figures that sum up one run's scores, for any trainer to log."""

from dataclasses import dataclass
from typing import Any

from torchbertscore.analysis.comparison import in_fixed_order, paired_test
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
from torchbertscore.scorer import Scorer


@dataclass(frozen=True)
class Summary:
    scorer: Scorer
    scores: Scores  # in an order that is the same every epoch
    prefix: str
    suffix: str  # names the dataloader, if there are several
    as_given: Scores  # in the metric's own order

    @classmethod
    def of(cls, scorer: Scorer, scores: Scores, prefix: str, suffix: str) -> "Summary":
        return cls(scorer, in_fixed_order(scores), prefix, suffix, scores)

    def key(self, name: str) -> str:
        return f"{self.prefix}{name}{self.suffix}"

    def record(self, epoch: float) -> dict[str, Any]:
        """Enough to test a later epoch against this one, and no text."""
        scores = self.scores
        identity = digest([definition(scores.signature), scores.references])
        return {
            "epoch": epoch,
            "digest": identity,
            "signature": scores.signature,
            "f1": scores.f1.clone(),
        }

    def pairs_with(self, record: dict[str, Any]) -> bool:
        """Whether a record is of the same examples, model and settings."""
        signature = self.scores.signature
        is_alike = not differences(record.get("signature", signature), signature)
        return is_alike and record["digest"] == self.record(0)["digest"]

    def scalars(self, best: dict[str, Any] | None, confidence: float) -> dict[str, float]:
        """By name, without the prefix and the suffix. `best` is an earlier run's `record`."""
        scores = self.scores
        found, measures = means_of(scores), measures_of(scores)
        for name in measures[2:]:  # all but precision and recall
            found[f"{name}_low"], found[f"{name}_high"] = scores.interval(name, confidence)
        found["empty"], found["truncated"] = scores.empty, scores.truncated
        found |= {"length_ratio": length_ratio(scores)} | sign_shares(scores)
        for measure in measures:
            found |= {f"{measure}/{k}": mean for k, mean in group_means(scores, measure).items()}
        if best is not None:
            gaps = values_of(scores, "f1") - best["f1"].cpu().numpy()
            test = paired_test(gaps, confidence)
            found["f1_vs_best"], found["f1_vs_best_p"] = test.difference, test.p_value
            found["f1_vs_best_low"], found["f1_vs_best_high"] = test.interval
        return {name: float(value) for name, value in found.items()}

    def followed(self, count: int) -> Scores:
        """Examples spread evenly over the set: the same ones every epoch, and after a resume."""
        total = len(self.scores)
        count = min(count, total)
        return self.scores.select([(2 * k + 1) * total // (2 * count) for k in range(count)])
