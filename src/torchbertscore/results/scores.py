"""Per-example results."""

import html
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.inputs import Label, label_order
from torchbertscore.io import files
from torchbertscore.io.formats import Record
from torchbertscore.measures import EXTRA_MEASURES, ExtraMeasure
from torchbertscore.results.score_file import read_scores, write_scores
from torchbertscore.results.signs import SIGNS, checkable_signs
from torchbertscore.results.statistics import mean_interval
from torchbertscore.settings import MEASURES, Measure, check_choice, check_count
from torchbertscore.text.cells import escaped

if TYPE_CHECKING:
    import pandas as pd

    from torchbertscore.measures.support import Claim

# The columns that are no measure's own, by their names in files and data frames.
_KINDS: dict[str, type] = {
    **dict.fromkeys(("id", "group", "source", "prediction", "references"), list),
    **dict.fromkeys(MEASURES, float),
    "best_reference": int,
    **dict.fromkeys(("is_empty", "is_truncated", "is_unknown"), bool),
}
_FIELDS = {"id": "ids", "group": "groups", "source": "sources", "prediction": "predictions"}
_DTYPES: dict[type, torch.dtype] = {float: torch.float32, int: torch.int64, bool: torch.bool}

_MOST_PRINTED = 10  # with more examples than this, printing shows no text
_MOST_TABULATED = 20  # examples, in a notebook
_MOST_CHARACTERS = 300  # that are shown of a text

# The signs of failure that have been worked out so far. They are in no pickle or file.
_signs: WeakKeyDictionary["Scores", dict[str, Tensor]] = WeakKeyDictionary()


def host_tensor(values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    """An ordinary CPU tensor, whatever the caller's default device, dtype or inference mode."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device="cpu")


class PairwiseScores(NamedTuple):
    """The result of `Scorer.pairwise`: three `[len(preds), len(target)]` float32 matrices."""

    precision: Tensor
    recall: Tensor
    f1: Tensor


class _ExtraColumns(Record):
    """For type checkers: the attributes that `Scores` looks up in `extra`."""

    checked_f1: Tensor | None
    entailment: Tensor | None
    contradiction: Tensor | None
    is_contradicted: Tensor | None
    is_pair_cut: Tensor | None
    support: Tensor | None
    claims: "list[list[Claim]] | None"


@dataclass(frozen=True, eq=False, repr=False)
class Scores(_ExtraColumns):
    """The score of each example, in input order. A metric that was given ids uses id order.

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
            characters unknown to the model. `None` for scores that 0.1.0 made.
        scored_lengths: For each text that was cut, how many of its characters were scored.
        warnings: What the whole run warned of, also where an earlier run had already shown it.
        frequencies: With `idf=True`, the whole run's number of references and each token's
            document frequency, which `Scorer.explain` weighs by. It is not saved in files.
        all_fit: Whether it is known that no text of the whole run was over `max_length`. Such
            scores can be compared with those of any `long_text`.
        index: The index of the pandas Series that held the predictions. It is not saved in files.
        extra: The columns that a setting adds, by name. Each is an attribute too, as follows.
        checked_f1: With the setting `entailment`: from 0 to 1, rescaled F1 corrected by an NLI
            model. Without the setting, this and the next four are `None`.
        entailment: The probability that the prediction and its best reference entail each other,
            as the mean of both directions.
        contradiction: The smaller of both directions' probabilities of a contradiction.
        is_contradicted: For each example, whether its `contradiction` is over one half.
        is_pair_cut: For each example, whether the NLI model read only the start of the two texts,
            as it does with `long_text="truncate"` if they are too long together.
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
    _: KW_ONLY
    sources: list[str | None] | None = None
    is_unknown: Tensor | None = None
    scored_lengths: Mapping[str, int] | None = None
    warnings: tuple[str, ...] = ()
    frequencies: tuple[int, Mapping[int, int]] | None = None
    all_fit: bool = False
    index: "pd.Index | None" = None
    extra: Mapping[str, Any] = field(default_factory=dict)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            for measure in EXTRA_MEASURES.values():
                if name in measure.columns:
                    return self.extra.get(name)
                if name in measure.derived:
                    return measure.derived[name](self) if measure.name in self.extra else None
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _restore_values(self, values: dict[str, Any]) -> None:
        older = {name: values.pop(name, None) for name in _extra_kinds()}  # 0.2.0 had fields
        vars(self).update({"extra": {k: v for k, v in older.items() if v is not None}} | values)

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
        chosen, index = given.tolist(), given.astype(np.intp)

        def part(column: Any) -> Any:
            if isinstance(column, Tensor):  # NumPy indexes a short array several times as fast
                return torch.from_numpy(column.numpy()[index])
            return column and [column[row] for row in chosen]

        with torch.inference_mode(False):
            own = {name: part(getattr(self, name)) for name in map(_field, _KINDS)}
            own["index"] = None if self.index is None else self.index.take(index)
            selected = replace(self, **own, extra={k: part(v) for k, v in self.extra.items()})
            if self in _signs:
                _signs[selected] = {name: part(mask) for name, mask in _signs[self].items()}
        return selected

    def worst(self, k: int, measure: Measure = "f1") -> "Scores":
        """The `k` examples with the lowest score, lowest first."""
        order = values_of(self, measure).argsort(kind="stable")
        return self.select(order[: check_count("k", k, least=0)].tolist())

    def by_group(self) -> dict[Label, "Scores"]:
        """The scores of each group, in label order. Examples without a label are left out."""
        return {label: self.select(rows) for label, rows in rows_by_group(self).items()}

    def to_dataframe(self) -> "pd.DataFrame":
        """A pandas data frame with a row for each example, and the predictions' index if any."""
        import pandas as pd

        return pd.DataFrame(columns_of(self), index=self.index)

    def save(self, path: files.PathLike) -> None:
        """Write JSONL: a header with the format version and signature, then a line an example.

        A name that ends in `.gz` gives a compressed file.
        """
        header: dict[str, Any] = {"signature": self.signature, "all_fit": self.all_fit}
        header |= {"warnings": self.warnings} if self.warnings else {}
        write_scores(path, columns_of(self), header, self.scored_lengths)

    @classmethod
    def load(cls, path: files.PathLike) -> "Scores":
        """Read scores that `save` wrote."""
        columns, fields = read_scores(path, _KINDS | _extra_kinds())
        own = {_field(name): _column(columns.get(name), kind) for name, kind in _KINDS.items()}
        return cls(**own, **fields, extra=extra_columns(columns))

    def __repr__(self) -> str:
        return "\n".join([self._headline(), *self._example_lines()])

    def _headline(self) -> str:
        means = ", ".join(f"{measure}={self.mean(measure):.4f}" for measure in measures_of(self))
        counts = "".join(f", {n}={c}" for n in ("empty", "truncated") if (c := getattr(self, n)))
        return f"Scores(examples={len(self)}, {means}{counts})"

    def __str__(self) -> str:
        parts = {"all": self} | {
            f"  {escaped(str(label))}": part for label, part in self.by_group().items()
        }
        width = max(map(len, parts))
        measures = measures_of(self)
        lines = [f"{'':{width}}  examples" + "".join(f"{measure:>11}" for measure in measures)]
        for label, part in parts.items():
            means = "".join(f"{part.mean(measure):11.4f}" for measure in measures)
            lines.append(f"{label:{width}}{len(part):10}{means}")
        counts = f"{self.empty} with an empty text, {self.truncated} with a truncated text"
        for name, mask in _shares_of(self).items():
            counts += f", {int(mask.sum())} {name}"
        return "\n".join([*lines, counts, self.signature, *self._example_lines()])

    def _example_lines(self) -> Iterator[str]:
        for row in range(len(self)) if len(self) <= _MOST_PRINTED else ():
            cells = self._cells(row)
            texts = {name: cells.pop(name) for name in ("prediction", "reference")}
            yield "  " + ", ".join(f"{name} {escaped(cell)}" for name, cell in cells.items())
            yield from (f"    {name + ':':12}{text!r}" for name, text in texts.items())

    def _cells(self, row: int) -> dict[str, str]:
        """What is shown of an example. Its reference is the best one."""
        labels = {"id": self.ids, "group": self.groups}
        cells = {name: str(column[row]) for name, column in labels.items() if column}
        reference = self.references[row][int(self.best_reference[row])]
        for name, text in {"prediction": self.predictions[row], "reference": reference}.items():
            cells[name] = text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "..."
        return cells | {name: f"{getattr(self, name)[row]:.4f}" for name in measures_of(self)}

    def _repr_html_(self) -> str:
        rows = [self._cells(row) for row in range(min(len(self), _MOST_TABULATED))]
        head = "".join(f"<th>{name}</th>" for row in rows[:1] for name in row)
        cell = '<td dir="auto" style="text-align:start;white-space:pre-wrap">{}</td>'
        lines = ("".join(cell.format(html.escape(text)) for text in row.values()) for row in rows)
        body = "".join(f"<tr>{line}</tr>" for line in lines).encode(errors="replace").decode()
        more = f"<p>and {len(self) - len(rows):,} more</p>" if len(self) > len(rows) else ""
        # The classes keep a notebook from reading `$x$` as a formula.
        table = f'<table class="tex2jax_ignore mathjax_ignore"><tr>{head}</tr>{body}</table>'
        return f"<div><p><b>{self._headline()}</b></p>{table}{more}</div>"


def _field(column: str) -> str:
    return _FIELDS.get(column, column)


def _extra_kinds() -> dict[str, type]:
    return {name: kind for m in EXTRA_MEASURES.values() for name, kind in m.columns.items()}


def _column(values: list[Any] | None, kind: type) -> Any:
    return values if values is None or kind is list else host_tensor(values, _DTYPES[kind])


def extra_columns(columns: Mapping[str, list[Any]]) -> dict[str, Any]:
    """The extra measures' columns among these, as `Scores.extra` holds them."""
    return {k: _column(columns[k], kind) for k, kind in _extra_kinds().items() if k in columns}


def extra_measures_of(scores: Scores) -> list[ExtraMeasure]:
    return [measure for name, measure in EXTRA_MEASURES.items() if name in scores.extra]


def measures_of(scores: Scores) -> list[Measure]:
    """The names of the measures that these scores hold."""
    return [*MEASURES, *(cast(Measure, measure.name) for measure in extra_measures_of(scores))]


def _shares_of(scores: Scores) -> dict[str, Tensor]:
    shares = (measure.shares.items() for measure in extra_measures_of(scores))
    return {name: getattr(scores, mask) for own in shares for name, mask in own}


def means_of(scores: Scores) -> dict[str, float]:
    """Each measure's mean, then the shares of examples that the extra measures count."""
    means = {str(measure): scores.mean(measure) for measure in measures_of(scores)}
    return means | {name: float(mask.double().mean()) for name, mask in _shares_of(scores).items()}


def sign_shares(scores: Scores) -> dict[str, float]:
    """By its key in logs, the share of examples with each sign that could be checked."""
    names = checkable_signs(scores.references, scores.sources)
    return {SIGNS[name].key: int(getattr(scores, name).sum()) / len(scores) for name in names}


def length_ratio(scores: Scores) -> float:
    """The predictions' characters over the references', of which each example gives its mean."""
    expected = sum(sum(map(len, texts)) / len(texts) for texts in scores.references)
    return sum(map(len, scores.predictions)) / max(expected, 1)


def values_of(scores: Scores, measure: str) -> NDArray[np.float64]:
    if measure not in (present := measures_of(scores)):
        if extra := EXTRA_MEASURES.get(str(measure)):
            raise ValueError(
                f"these scores have no {measure}; it needs the setting {extra.setting}=True"
            )
        check_choice("measure", measure, present)
    values: Tensor = getattr(scores, measure)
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


def columns_of(scores: Scores) -> dict[str, list[Any]]:
    """The columns that it has, as lists: text first, then scores, and flags last."""
    kinds = _KINDS | _extra_kinds()
    names = sorted(kinds, key=lambda name: [list, float, int, bool].index(kinds[name]))
    columns = {name: getattr(scores, _field(name)) for name in names}
    present = {name: column for name, column in columns.items() if column is not None}
    return {k: v.tolist() if isinstance(v, Tensor) else v for k, v in present.items()}
