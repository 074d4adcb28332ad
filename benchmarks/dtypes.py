"""Each dtype's error against float32: python -m benchmarks.dtypes MODEL...

Without a dtype's kernel the same rounding is emulated, so this runs on any CPU.
"""

import argparse
import warnings
from itertools import cycle
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.data import DEFAULT_FOLDER, column, mean_pearson, read_rows
from torchbertscore import BERTScoreWarning, Scorer, Settings
from torchbertscore.distributed import Ranks
from torchbertscore.encoder import BOUNDS
from torchbertscore.inputs import check_examples
from torchbertscore.scoring.engine import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER / "wmt16-da.jsonl")
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--dtypes", nargs="+", default=list(BOUNDS))
    parser.add_argument("--words", type=int, nargs="+", help="also cut the pairs to these")
    parser.add_argument("--num-layers", type=int)
    parser.add_argument("--nli", action="store_true", help="the models' probabilities, not F1")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    warnings.simplefilter("ignore", BERTScoreWarning)
    rows = read_rows(args.data, args.pairs)
    sets = {"sentences": [column(rows, "prediction"), column(rows, "reference")]}
    if args.words:
        sets["fragments"] = [
            [" ".join(text.split()[:words]) for text, words in zip(side, cycle(args.words))]
            for side in sets["sentences"]
        ]

    def values(model: str, dtype: str) -> dict[str, Tensor]:
        settings = {"encoder_dtype": dtype, "device": args.device}
        if not args.nli:
            scorer = Scorer(model, num_layers=args.num_layers, **settings)
            return {name: scorer.score(*texts).f1[None] for name, texts in sets.items()}
        engine = Engine(Settings(model, num_layers=0, entailment=model, **settings))
        main, nli = (embedder.encoder for embedder in engine.embedders.values())
        nli.plan = main.plan  # no setting names the NLI model's dtype
        found = {
            name: engine.score(check_examples(*texts), Ranks()) for name, texts in sets.items()
        }
        return {name: torch.stack([s.entailment, s.contradiction]) for name, s in found.items()}

    print("| model | dtype | texts | largest error | shift of the mean | change in r |")
    for model in args.models:
        exact = values(model, "float32")
        for dtype in args.dtypes:
            for name, found in values(model, dtype).items():
                error = found - exact[name]
                change = mean_pearson(found[0], rows) - mean_pearson(exact[name][0], rows)
                figures = f"{error.abs().max():.1e} | {error.mean():+.1e} | {change:+.1e}"
                print(f"| {model} | {dtype} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
