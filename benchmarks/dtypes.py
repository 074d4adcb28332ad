"""Each dtype's error against float32: python -m benchmarks.dtypes MODEL...

Without a dtype's kernel the same rounding is emulated, so this runs on any CPU.
"""

import argparse
import warnings
from itertools import cycle
from pathlib import Path

from benchmarks.data import DEFAULT_FOLDER, column, mean_pearson, read_rows
from torchbertscore import BERTScoreWarning, Scorer
from torchbertscore.encoder.precision.dtypes import BOUNDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER / "wmt16-da.jsonl")
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--dtypes", nargs="+", default=list(BOUNDS))
    parser.add_argument("--words", type=int, nargs="+", help="cut the pairs to these, by turns")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    warnings.simplefilter("ignore", BERTScoreWarning)
    rows = read_rows(args.data, args.pairs)
    texts = [column(rows, "prediction"), column(rows, "reference")]
    if args.words:
        texts = [
            [" ".join(text.split()[:words]) for text, words in zip(side, cycle(args.words))]
            for side in texts
        ]
    print("| model | dtype | largest F1 error | shift of the mean | change in r |")
    for model in args.models:
        exact = Scorer(model, encoder_dtype="float32", device=args.device).score(*texts).f1
        for dtype in args.dtypes:
            f1 = Scorer(model, encoder_dtype=dtype, device=args.device).score(*texts).f1
            error, change = f1 - exact, mean_pearson(f1, rows) - mean_pearson(exact, rows)
            figures = f"{error.abs().max():.1e} | {error.mean():+.1e} | {change:+.1e}"
            print(f"| {model} | {dtype} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
