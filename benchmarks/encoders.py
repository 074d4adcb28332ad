"""The table for choosing an encoder: python -m benchmarks.encoders MODEL..."""

import argparse
import time
from pathlib import Path

import numpy as np

from benchmarks.data import DEFAULT_FOLDER, column, mean_pearson, read_rows
from torchbertscore import Scorer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--pairs", type=int, default=420, help="a sample of WMT17")
    parser.add_argument("--articles", type=int, default=8, help="the first of SummEval")
    args = parser.parse_args()
    news = read_rows(args.data / "wmt17-da.jsonl", args.pairs)
    summaries = read_rows(args.data / "summeval.jsonl")
    articles = list(dict.fromkeys(column(summaries, "id")))[: args.articles]
    summaries = [row for row in summaries if row["id"] in articles]
    print("| model | layer | pairs a second | WMT17 r | SummEval r (relevance) |")
    for model in args.models:
        scorer = Scorer(model, cache_bytes=0)
        scorer.score("loads the model", "before the timing")
        start = time.perf_counter()
        f1 = scorer.score(column(news, "prediction"), column(news, "reference")).f1
        rate = len(news) / (time.perf_counter() - start)
        own = [row["references"][0] for row in summaries]  # the article's own summary
        relevance = [row["ratings"]["relevance"] for row in summaries]
        r = np.corrcoef(scorer.score(column(summaries, "prediction"), own).f1, relevance)[0, 1]
        figures = f"{rate:.0f} | {mean_pearson(f1, news):.3f} | {r:.3f}"
        print(f"| {model} | {scorer.settings.num_layers} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
