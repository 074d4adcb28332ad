"""checked_f1 beside plain F1: python -m benchmarks.entailment [--only NAME...]

Each set is a seeded part of a file, which the formula was not tuned on.
"""

import argparse
import random
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import DEFAULT_FOLDER, column, mean_pearson, read_rows
from torchbertscore import BERTScoreWarning, Scorer, Scores

Rows = list[dict[str, Any]]
Lines = Iterator[tuple[str, list[float]]]

MEASURES = ("f1", "checked_f1")
FALSEHOODS = ("negation", "number", "name")


def part(rows: Rows, key: str, share: float = 0.5) -> Rows:
    """The rows of a seeded share of the key's values."""
    values = sorted(set(column(rows, key)))
    kept = set(random.Random(0).sample(values, round(share * len(values))))
    return [row for row in rows if row[key] in kept]


def correlation(scorer: Scorer, name: str, rows: Rows) -> Lines:
    scores = scorer.score(column(rows, "prediction"), column(rows, "reference"))
    yield f"{name}, r ({len(rows)})", [mean_pearson(getattr(scores, m), rows) for m in MEASURES]


def wins(scorer: Scorer, name: str, rows: Rows) -> Lines:
    """How often the good text scores above the bad one."""
    texts = column(rows, "good") + column(rows, "bad")
    scores = scorer.score(texts, 2 * column(rows, "reference"))
    won = np.stack([np.greater(*getattr(scores, m).numpy().reshape(2, -1)) for m in MEASURES])
    kinds = np.array(column(rows, "kind"))
    yield f"{name} ({len(rows)})", won.mean(1).tolist()
    for kind in np.unique(kinds):
        yield f"  {kind} ({(kinds == kind).sum()})", won[:, kinds == kind].mean(1).tolist()


def summeval(scorer: Scorer, rows: Rows) -> Lines:
    own = [row["references"][0] for row in rows]  # the article's own summary
    scores: Scores = scorer.score(column(rows, "prediction"), own)
    for aspect in rows[0]["ratings"]:
        human = [row["ratings"][aspect] for row in rows]
        found = [np.corrcoef(getattr(scores, m), human)[0, 1] for m in MEASURES]
        yield f"SummEval {aspect}, r ({len(rows)})", found


def seconds(scorer: Scorer, rows: Rows) -> Lines:
    """A first epoch without the check and with it, by turns: the median of three."""
    both = [Scorer(scorer.settings, cache_bytes=0, **off) for off in ({"entailment": False}, {})]
    times = []
    for each in both * 4:
        start = time.process_time()
        each.score(column(rows, "prediction"), column(rows, "reference"))
        times.append(time.process_time() - start)
    yield f"CPU seconds ({len(rows)})", np.median(np.reshape(times[2:], (3, 2)), 0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="roberta-large")
    parser.add_argument("--nli", default=True)
    parser.add_argument("--encoder-dtype")
    parser.add_argument("--idf", action="store_true")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--only", nargs="+")
    args = parser.parse_args()
    warnings.simplefilter("ignore", BERTScoreWarning)
    scorer = Scorer(args.model, entailment=args.nli, idf=args.idf, encoder_dtype=args.encoder_dtype)

    def read(name: str, limit: int | None = None) -> Rows:
        return read_rows(args.data / f"{name}.jsonl", limit)

    menli = [row for row in read("menli-wmt20") if row["kind"] in FALSEHOODS]
    works = {
        "wmt17": correlation(scorer, "WMT17", read("wmt17-da", 1960)),
        "menli": wins(scorer, "MENLI, odd ids", [row for row in menli if row["id"] % 2]),
        "demetr": wins(scorer, "DEMETR", part(read("demetr"), "id")),
        "ted": correlation(scorer, "TED", part(read("wmt21-ted-mqm"), "segment")),
        "summeval": summeval(scorer, part(read("summeval"), "id", 0.25)),
        "time": seconds(scorer, read("wmt17-da", 40)),
    }
    print("| set (rows) | F1 | checked F1 |")
    for name in args.only or works:
        for label, (plain, checked) in works[name]:
            print(f"| {label} | {plain:.3f} | {checked:.3f} |", flush=True)


if __name__ == "__main__":
    main()
