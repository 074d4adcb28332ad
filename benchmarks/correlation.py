"""Agreement with human judgement, through the metric: python -m benchmarks.correlation MODEL..."""

import argparse
import time
from pathlib import Path
from typing import Any

from benchmarks.data import DEFAULT_FOLDER, column, mean_pearson, read_rows
from torchbertscore import BERTScore


def correlation(model: str, rows: list[dict[str, Any]], **settings: Any) -> float:
    metric = BERTScore(model, **settings)
    for start in range(0, len(rows), 64):
        batch = rows[start : start + 64]
        metric.update(column(batch, "prediction"), column(batch, "reference"))
    metric.compute()
    return mean_pearson(metric.scores().f1, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER / "wmt16-da.jsonl")
    parser.add_argument("--num-layers", type=int)
    parser.add_argument("--encoder-dtype")
    parser.add_argument("--device")
    args = parser.parse_args()
    rows = read_rows(args.data)
    settings = {name: getattr(args, name) for name in ("num_layers", "encoder_dtype", "device")}
    for model in args.models:
        start = time.perf_counter()
        r = correlation(model, rows, **settings)
        print(f"{model}: mean r {r:.7f} ({time.perf_counter() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
