"""Per-example results."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.inputs import Label, label_order
from torchbertscore.io import files
from torchbertscore.io.formats import Record, public
from torchbertscore.results.score_file import LISTS, TENSORS, read_fields, write_scores
from torchbertscore.results.signs import SIGNS
from torchbertscore.results.statistics import mean_interval
from torchbertscore.results.tensors import host_tensor
from torchbertscore.settings import ALL_MEASURES, NEEDS, Measure, check_choice, check_count

if TYPE_CHECKING:
    import pandas as pd

CHECK_MEANS = ("checked_f1", "contradicted")  # what the setting `entailment` adds to `means_of`

# The signs of failure that have been worked out so far. They are in no pickle or file.
_signs: WeakKeyDictionary["Scores", dict[str, Tensor]] = WeakKeyDictionary()


class Claim(TypedDict):
    """A sentence of a prediction."""

    text: str
    evidence: list[str]  # sentences of the source, in its order
    support: float


@public
class PairwiseScores(NamedTuple):
    """The result of `Scorer.pairwise`: three `[len(preds), len(target)]` float32 matrices."""

    precision: Tensor
    recall: Tensor
    f1: Tensor


@public
@dataclass(frozen=True, eq=False, repr=False)
class Scores(Record):
    """The score of each example, in input order, or in id order where ids were given.

    Attributes:
        precision: `[examples]`, float32, on the CPU. So are `recall` and `f1`.
        predictions: The texts that were scored.
        references: For each example, the list of its references.
        ids: The examples' ids, or `None`.
        groups: The examples' group labels, or `None`.
        best_reference: For each example, the index of the reference with the highest F1.
        is_empty: For each example, whether its prediction or a reference has no token.
        is_truncated: For each example, whether its prediction or a reference was cut.
        signature: Names everything that can change a score.
        sources: The examples' inputs or prompts, or `None`.
        is_unknown: For each example, whether its prediction or a reference consists mostly of
            tokens unknown to the model. `None` for scores that 0.1.0 made.
        scored_lengths: For each text that was cut, how many of its characters were scored.
        warnings: What the whole run warned of, also where an earlier run had already shown it.
        frequencies: With `idf=True`, the whole run's number of references and each token's
            document frequency, which `Scorer.explain` weighs by. It is not saved in files.
        checked_f1: With the setting `entailment`: from 0 to 1, rescaled F1 corrected by an NLI
            model. Without the setting, this and the next three are `None`.
        entailment: The probability that the prediction and its best reference entail each other,
            as the mean of both directions.
        contradiction: The smaller of both directions' probabilities of a contradiction.
        is_pair_cut: For each example, whether the NLI model read only the start of the two texts.
        support: With the setting `support`: from 0 to 1, how far the source supports the
            prediction. Without the setting, this and `claims` are `None`.
        claims: For each example, a dict for each sentence of its prediction: its `text`, its
            `evidence` in the source, and its `support`, whose mean is the example's.
    """

    precision: Tensor
    recall: Tensor
    f1: Tensor
    predictions: list[str]
    references: list[list[str]]
    ids: list[Label] | None
    groups: list[Label | None] | None
    best_reference: Tensor
    is_empty: Tensor
    is_truncated: Tensor
    signature: str
    sources: list[str | None] | None = field(default=None, kw_only=True)
    is_unknown: Tensor | None = field(default=None, kw_only=True)
    scored_lengths: Mapping[str, int] | None = field(default=None, kw_only=True)
    warnings: tuple[str, ...] = field(default=(), kw_only=True)
    frequencies: tuple[int, Mapping[int, int]] | None = field(default=None, kw_only=True)
    checked_f1: Tensor | None = field(default=None, kw_only=True)
    entailment: Tensor | None = field(default=None, kw_only=True)
    contradiction: Tensor | None = field(default=None, kw_only=True)
    is_pair_cut: Tensor | None = field(default=None, kw_only=True)
    support: Tensor | None = field(default=None, kw_only=True)
    claims: list[list[Claim]] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.predictions)

    @property
    def empty(self) -> int:
        """How many examples have an empty text."""
        return int(self.is_empty.sum())

    @property
    def truncated(self) -> int:
        """How many examples have a truncated text."""
        return int(self.is_truncated.sum())

    @property
    def is_contradicted(self) -> Tensor | None:
        """For each example, whether its `contradiction` is over one half."""
        return None if self.contradiction is None else self.contradiction > 0.5

    @property
    def is_repeating(self) -> Tensor:
        """For each example, whether its prediction loops, where its references do not."""
        return self._sign("is_repeating")

    @property
    def is_copy(self) -> Tensor:
        """For each example, whether its prediction is mostly its source, where no reference is."""
        return self._sign("is_copy")

    @property
    def is_off_target(self) -> Tensor:
        """For each example, whether its prediction is clearly not in its references' language."""
        return self._sign("is_off_target")

    def _sign(self, name: str) -> Tensor:
        known = _signs.setdefault(self, {})
        if name not in known:
            texts = self.predictions, self.references, self.sources or [None] * len(self)
            known[name] = host_tensor(list(map(SIGNS[name].test, *texts)), torch.bool)
        return known[name]

    def mean(self, measure: Measure = "f1") -> float:
        """The mean of one measure. NaN if there are no examples."""
        values = values_of(self, measure)
        return float(values.sum() / len(values)) if len(values) else float("nan")

    def interval(
        self, measure: Measure = "f1", confidence: float = 0.95, *, seed: int = 0
    ) -> tuple[float, float]:
        """`(low, high)` for the mean, by a seeded bootstrap over the examples."""
        return mean_interval(values_of(self, measure), confidence, seed)

    def select(self, rows: Iterable[int] | Tensor) -> "Scores":
        """The examples at these positions, in this order, or those where a mask is true."""
        given = np.asarray(rows.tolist() if isinstance(rows, Tensor) else list(rows))
        if given.dtype == bool:
            if given.shape != (len(self),):
                raise ValueError(f"the mask has shape {given.shape}, for {len(self)} examples")
            given = np.flatnonzero(given)
        return self._parts([given.tolist()])[0]

    def _parts(self, selections: Iterable[list[int]]) -> list["Scores"]:
        # NumPy indexes a short array several times as fast as torch does.
        arrays = {name: tensor.numpy() for name, tensor in _tensors_of(self).items()}
        lists = {name: getattr(self, name) for name in LISTS.values() if getattr(self, name)}
        signs = {name: mask.numpy() for name, mask in _signs.get(self, {}).items()}
        parts = []
        values: dict[str, Any]
        with torch.inference_mode(False):
            for rows in selections:
                values = vars(self) | {k: [v[row] for row in rows] for k, v in lists.items()}
                index = np.array(rows, np.intp)
                values |= {name: torch.from_numpy(array[index]) for name, array in arrays.items()}
                parts.append(type(self)(**values))
                if signs:
                    _signs[parts[-1]] = {k: torch.from_numpy(v[index]) for k, v in signs.items()}
        return parts

    def worst(self, k: int, measure: Measure = "f1") -> "Scores":
        """The `k` examples with the lowest score, lowest first."""
        order = values_of(self, measure).argsort(kind="stable")
        return self.select(order[: check_count("k", k, least=0)].tolist())

    def by_group(self) -> dict[Label, "Scores"]:
        """The scores of each group, in label order. Examples without a label are left out."""
        rows = rows_by_group(self)
        return dict(zip(rows, self._parts(rows.values()), strict=True))

    def to_dataframe(self) -> "pd.DataFrame":
        """A pandas data frame with a row for each example."""
        import pandas as pd

        return pd.DataFrame(columns_of(self))

    def save(self, path: files.PathLike) -> None:
        """Write JSONL: a header with the format version and signature, then a line an example."""
        write_scores(
            path, rows_of(self), len(self), self.signature, self.warnings, self.scored_lengths
        )

    @classmethod
    def load(cls, path: files.PathLike) -> "Scores":
        """Read scores that `save` wrote."""
        return cls(**read_fields(path))

    def __repr__(self) -> str:
        means = ", ".join(f"{measure}={self.mean(measure):.4f}" for measure in measures_of(self))
        counts = "".join(f", {n}={c}" for n in ("empty", "truncated") if (c := getattr(self, n)))
        return f"Scores(examples={len(self)}, {means}{counts})"

    def __str__(self) -> str:
        parts = {"all": self} | {f"  {label}": part for label, part in self.by_group().items()}
        width = max(map(len, parts))
        measures = measures_of(self)
        lines = [f"{'':{width}}  examples" + "".join(f"{measure:>11}" for measure in measures)]
        for label, part in parts.items():
            means = "".join(f"{part.mean(measure):11.4f}" for measure in measures)
            lines.append(f"{label:{width}}{len(part):10}{means}")
        counts = f"{self.empty} with an empty text, {self.truncated} with a truncated text"
        if (contradicted := self.is_contradicted) is not None:
            counts += f", {int(contradicted.sum())} that contradict their reference"
        return "\n".join([*lines, counts, self.signature])


def measures_of(scores: Scores) -> list[Measure]:
    """The measures that these scores hold."""
    return [measure for measure in ALL_MEASURES if getattr(scores, measure) is not None]


def means_of(scores: Scores) -> dict[str, float]:
    """Each measure's mean, and where that was checked, the share that is contradicted."""
    means = {str(measure): scores.mean(measure) for measure in measures_of(scores)}
    if (contradicted := scores.is_contradicted) is not None:
        means["contradicted"] = float(contradicted.double().mean())
    return means


def sign_shares(scores: Scores) -> dict[str, float]:
    """The share of examples with each sign of failure, by its key in logs."""
    return {s.key: int(getattr(scores, k).sum()) / max(1, len(scores)) for k, s in SIGNS.items()}


def length_ratio(scores: Scores) -> float:
    """The predictions' characters over the references', of which each example gives its mean."""
    expected = sum(sum(map(len, texts)) / len(texts) for texts in scores.references)
    return sum(map(len, scores.predictions)) / max(expected, 1)


def values_of(scores: Scores, measure: str) -> NDArray[np.float64]:
    if isinstance(measure, str) and measure in NEEDS and getattr(scores, measure) is None:
        raise ValueError(
            f"these scores have no {measure}; it needs the setting {NEEDS[measure]}=True"
        )
    values: Tensor = getattr(scores, check_choice("measure", measure, measures_of(scores)))
    return values.numpy().astype(np.float64)


def rows_by_group(scores: Scores) -> dict[Label, list[int]]:
    rows: dict[Label, list[int]] = {}
    for row, label in enumerate(scores.groups or []):
        if label is not None:
            rows.setdefault(label, []).append(row)
    return {label: rows[label] for label in sorted(rows, key=label_order)}


def group_means(scores: Scores, measure: str) -> dict[Label, float]:
    """Each group's mean, at less cost than by way of `by_group`."""
    values = values_of(scores, measure).tolist()
    groups = rows_by_group(scores).items()
    return {label: sum(values[row] for row in rows) / len(rows) for label, rows in groups}


def _tensors_of(scores: Scores) -> dict[str, Tensor]:
    return {name: tensor for name in TENSORS if (tensor := getattr(scores, name)) is not None}


def columns_of(scores: Scores) -> dict[str, list[Any]]:
    lists = {key: getattr(scores, name) for key, name in LISTS.items()}
    tensors = {name: tensor.tolist() for name, tensor in _tensors_of(scores).items()}
    return {key: column for key, column in (lists | tensors).items() if column is not None}


def rows_of(scores: Scores) -> Iterator[dict[str, Any]]:
    columns = columns_of(scores)
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
