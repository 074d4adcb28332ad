"""Our measures beside baselines that need no model: python -m benchmarks agreement [--only NAME...]

Each set is a seeded part of a file, on which nothing was tuned. QAGS is the exception: the weight
in support's formula comes from it, so a cross-validated figure is printed too.
"""

import argparse
import random
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics import CHRF
from scipy.stats import rankdata

from benchmarks.data import DEFAULT_FOLDER, column, read_rows
from torchbertscore import BERTScoreWarning, Scorer, Scores
from torchbertscore.measures.support import OVERLAP_WEIGHT, overlaps
from torchbertscore.text.prose import phrases_of, share_in, words_of

Rows = list[dict[str, Any]]
Array = NDArray[Any]
Columns = dict[str, Array]
Line = tuple[str, dict[str, str]]

COLUMNS = ("F1", "Checked F1", "Support", "chrF", "Bigram precision", "Length")
FALSEHOODS = ("negation", "number", "name")
WEIGHTS = np.linspace(0, 0.9, 10)


def part(rows: Rows, key: str, share: float = 0.5) -> Rows:
    """The rows of a seeded share of the key's values."""
    values = sorted(set(column(rows, key)))
    kept = set(random.Random(0).sample(values, round(share * len(values))))
    return [row for row in rows if row[key] in kept]


def columns_of(scores: Scores) -> Columns:
    """Bigram precision is against the source where there is one, and chrF against the reference."""
    chrf, references = CHRF(), [texts[0] for texts in scores.references]

    def bigrams(text: str) -> list[tuple[str, ...]]:
        return phrases_of(words_of(text, marks=False), 2)

    pairs = list(zip(scores.predictions, references, scores.sources or references, strict=True))
    values = (
        *(scores.f1, scores.checked_f1, scores.support),
        [chrf.sentence_score(text, [reference]).score for text, reference, _ in pairs],
        [share_in(bigrams(text), set(bigrams(source))) for text, _, source in pairs],
        [len(text) for text in scores.predictions],
    )
    return {name: np.asarray(v) for name, v in zip(COLUMNS, values, strict=True) if v is not None}


def spearman(values: Array, human: Array) -> float:
    """0 where a measure gives all rows one value."""
    return float(np.corrcoef(rankdata(values), rankdata(human))[0, 1]) if np.ptp(values) else 0.0


def members(labels: list[Any]) -> list[Array]:
    return [np.flatnonzero(np.array(labels) == label) for label in sorted(set(labels))]


def with_interval(statistic: Callable[[Array], float], units: int) -> str:
    """The statistic of all units, and half the width of its 95% bootstrap interval."""
    draws = np.random.default_rng(0).integers(units, size=(1000, units))
    low, high = np.quantile(list(map(statistic, draws)), [0.025, 0.975])
    return f"{statistic(np.arange(units)):.2f} ± {(high - low) / 2:.2f}"


def mean(values: Array) -> str:
    return with_interval(lambda drawn: float(values[drawn].mean()), len(values))


def pooled(values: Array, human: Array, inputs: list[Array]) -> str:
    def statistic(drawn: Array) -> float:
        rows = np.concatenate([inputs[k] for k in drawn])
        return spearman(values[rows], human[rows])

    return with_interval(statistic, len(inputs))


def within(values: Array, human: Array, inputs: list[Array]) -> str:
    """The mean over the inputs whose answers the raters told apart."""
    return mean(np.array([spearman(values[k], human[k]) for k in inputs if np.ptp(human[k])]))


def line(title: str, scores: Scores, how: Any, human: list[float], inputs: list[Any]) -> Line:
    found = {k: how(v, np.array(human), members(inputs)) for k, v in columns_of(scores).items()}
    return f"{title} ({len(scores):,})", found


def cross_validated(scores: Scores, rows: Rows) -> float:
    """The sets' mean rho on half of the rows, with the weight that is best on the other half."""
    assert scores.claims and scores.sources
    by_weight = np.empty((len(WEIGHTS), len(rows)))
    for row, (claims, source) in enumerate(zip(scores.claims, scores.sources, strict=True)):
        unshared = 1 - np.array(overlaps(column(claims, "text"), source))
        entailment = column(claims, "support") / (1 - OVERLAP_WEIGHT * unshared)
        by_weight[:, row] = (entailment * (1 - WEIGHTS[:, None] * unshared)).mean(1)
    human, sets = np.array(column(rows, "human")), members(column(rows, "set"))
    rng, held_out = np.random.default_rng(0), []
    for _ in range(100):
        halves = zip(*(np.array_split(rng.permutation(k), 2) for k in sets), strict=True)
        first, second = (
            np.array([np.mean([spearman(v[k], human[k]) for k in half]) for v in by_weight])
            for half in halves
        )
        held_out += [second[first.argmax()], first[second.argmax()]]
    return float(np.mean(held_out))


class Benchmark:
    """Each public method gives the lines of one data set."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args

    def _read(self, name: str, limit: int | None = None) -> Rows:
        return read_rows(self._args.data / f"{name}.jsonl", limit)

    def _score(self, name: str, preds: list[str], refs: Any, sources: Any = None) -> Scores:
        args = self._args
        if args.keep and (args.keep / f"{name}.jsonl").exists():
            return Scores.load(args.keep / f"{name}.jsonl")
        settings = {"entailment": bool(refs), "support": bool(sources), "encoder_dtype": args.dtype}
        scores = Scorer(args.model, **settings).score(preds, refs or preds, sources=sources)
        if args.keep:
            scores.save(args.keep / f"{name}.jsonl")
        return scores

    def _wins(self, title: str, rows: Rows) -> Line:
        texts = column(rows, "good") + column(rows, "bad")
        found = columns_of(self._score(title, texts, 2 * column(rows, "reference"))).items()
        won = {name: (np.sign(np.subtract(*v.reshape(2, -1))) + 1) / 2 for name, v in found}
        return f"{title}, the right text wins ({len(rows):,})", {k: mean(v) for k, v in won.items()}

    def wmt17(self) -> Iterator[Line]:
        rows = self._read("wmt17-da", 980)
        scores = self._score("WMT17", column(rows, "prediction"), column(rows, "reference"))
        yield line("WMT17", scores, pooled, column(rows, "human"), column(rows, "reference"))

    def ted(self) -> Iterator[Line]:
        rows = part(self._read("wmt21-ted-mqm"), "segment")
        scores = self._score("TED", column(rows, "prediction"), column(rows, "reference"))
        human, inputs = column(rows, "human"), column(rows, "segment")
        yield line("TED, within the input", scores, within, human, inputs)

    def menli(self) -> Iterator[Line]:
        rows = self._read("menli-wmt20")
        yield self._wins("MENLI", [r for r in rows if r["kind"] in FALSEHOODS and r["id"] % 2])

    def demetr(self) -> Iterator[Line]:
        yield self._wins("DEMETR", part(self._read("demetr"), "id", 0.15))

    def summeval(self) -> Iterator[Line]:
        articles = {row["id"]: row["source"] for row in self._read("summeval-articles")}
        rows = part(self._read("summeval"), "id", 0.25)
        own, ids = [row["references"][0] for row in rows], column(rows, "id")
        scores = self._score("SummEval", column(rows, "prediction"), own, [*map(articles.get, ids)])
        consistency, relevance = (
            column(column(rows, "ratings"), aspect) for aspect in ("consistency", "relevance")
        )
        yield line("SummEval consistency, pooled", scores, pooled, consistency, ids)
        yield line("SummEval consistency, within the input", scores, within, consistency, ids)
        yield line("SummEval relevance, within the input", scores, within, relevance, ids)

    def qags(self) -> Iterator[Line]:
        """It has no references, which leaves the measures that need none."""
        rows = self._read("qags")
        articles, human = column(rows, "source"), np.array(column(rows, "human"))
        scores = self._score("QAGS", column(rows, "prediction"), None, articles)
        found = columns_of(scores)
        print(f"support on QAGS, cross-validated: {cross_validated(scores, rows):.3f}")
        del found["F1"], found["chrF"]
        for k in members(column(rows, "set")):
            each = members(list(k))
            cells = {name: pooled(values[k], human[k], each) for name, values in found.items()}
            yield f"QAGS {rows[k[0]]['set']} ({len(k)})", cells


def main() -> None:
    names = [name for name in vars(Benchmark) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="roberta-base")
    parser.add_argument("--encoder-dtype", dest="dtype")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the scores between runs")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    warnings.simplefilter("ignore", BERTScoreWarning)
    print("| Data (rows) |", " | ".join(COLUMNS), "|")
    for name in args.only:
        for title, cells in getattr(Benchmark(args), name)():
            print(f"| {title} |", " | ".join(cells.get(k, "") for k in COLUMNS), "|", flush=True)


if __name__ == "__main__":
    main()
