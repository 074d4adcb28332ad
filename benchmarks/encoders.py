"""The table and the plot for choosing an encoder: python -m benchmarks encoders MODEL[:DTYPE]..."""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.data import DEFAULT_FOLDER, column, mean_pearson, read_rows
from benchmarks.timing import clock
from torchbertscore import Scorer


def measure(model: str, sets: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """The speed on the first set of pairs, and Pearson's r on each of the others."""
    name, _, dtype = model.partition(":")
    scorer = Scorer(name, encoder_dtype=dtype or "float32", cache_bytes=0)
    scorer.score("loads the model", "before the timing")
    found = {"model": model.rpartition("/")[2], "layer": scorer.settings.num_layers}
    for key, rows in sets.items():
        start = clock()
        f1 = scorer.score(column(rows, "prediction"), column(rows, "reference")).f1
        found[key] = len(rows) / (clock() - start) if key == "speed" else mean_pearson(f1, rows)
    return found


def plot(table: list[dict[str, Any]], key: str, path: Path) -> None:
    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(figsize=(7.6, 3.8), layout="constrained")
    axes.scatter(column(table, "speed"), column(table, key), color="#2563eb")
    place = {"xytext": (6, 0), "textcoords": "offset points", "va": "center", "size": 8}
    for row in table:
        axes.annotate(row["model"].partition("-mnli")[0], (row["speed"], row[key]), **place)
    axes.set(xscale="log", xlabel="pairs a second", ylabel=f"Pearson r on {key.upper()}")
    axes.xaxis.set_major_formatter(ticker.ScalarFormatter())
    axes.margins(0.25, 0.1)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--pairs", type=int, default=200, help="of WMT17, for the speed")
    parser.add_argument("--sets", nargs="*", default=["wmt16", "wmt17"], help="scored whole, for r")
    parser.add_argument("--plot", type=Path, help="r on the last set, against speed")
    args = parser.parse_args()
    sets = {"speed": read_rows(args.data / "wmt17-da.jsonl", args.pairs)}
    sets |= {name: read_rows(args.data / f"{name}-da.jsonl") for name in args.sets}
    table = []
    for model in args.models:
        table.append(measure(model, sets))
        print(json.dumps(table[-1]), flush=True)
    if args.plot:
        plot(table, args.sets[-1], args.plot)


if __name__ == "__main__":
    main()
