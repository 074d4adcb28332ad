"""Agreement with human judgement, through the metric: python -m benchmarks correlation MODEL..."""

import argparse
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.data import DEFAULT_FOLDER, column, mean_pearson, read_rows
from torchbertscore import BERTScore


def correlation(model: str, rows: list[dict[str, Any]], **settings: Any) -> float:
    """Each language pair is computed apart, so that with idf it has its own weights."""
    metric, found = BERTScore(model, **settings), []
    for pair in sorted(set(column(rows, "pair"))):
        mine = [row for row in rows if row["pair"] == pair]
        metric.reset()
        for start in range(0, len(mine), 64):
            batch = mine[start : start + 64]
            metric.update(column(batch, "prediction"), column(batch, "reference"))
        found.append(mean_pearson(metric.scores().f1, mine))
        print(f"{model}, {pair}: r {found[-1]:.7f}", flush=True)
    return fmean(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER / "wmt16-da.jsonl")
    parser.add_argument("--num-layers", type=int)
    parser.add_argument("--encoder-dtype")
    parser.add_argument("--device")
    parser.add_argument("--idf", action="store_true")
    parser.add_argument("--prefix-space", action=argparse.BooleanOptionalAction)
    args = parser.parse_args()
    rows = read_rows(args.data)
    names = ("num_layers", "encoder_dtype", "device", "idf", "prefix_space")
    settings = {name: getattr(args, name) for name in names}
    for model in args.models:
        start = time.perf_counter()
        r = correlation(model, rows, **settings)
        print(f"{model}: mean r {r:.7f} ({time.perf_counter() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
