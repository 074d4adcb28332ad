"""What support costs, beside NLI on the whole article: python -m benchmarks support

Each epoch has another system's summaries of the same SummEval articles. The same NLI model, in the
same forward, then reads each sentence against the whole article, or the start that fits its limit.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import torch

from benchmarks.data import DEFAULT_FOLDER, column, read_rows
from benchmarks.timing import clock
from torchbertscore import BERTScoreWarning, Scorer, Settings
from torchbertscore.scorer import scorer_of
from torchbertscore.scoring.engine import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="roberta-large")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--articles", type=int, default=8)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", BERTScoreWarning)
    articles = read_rows(args.data / "summeval-articles.jsonl", args.articles)
    summaries = read_rows(args.data / "summeval.jsonl")
    own = [[row for row in summaries if row["id"] == article["id"]] for article in articles]
    sources, references = column(articles, "source"), [rows[0]["references"][0] for rows in own]
    engine = Engine(Settings(args.model, support=True, device="cpu", long_text="truncate"))
    plain, scorer = Scorer(args.model, device="cpu"), scorer_of(engine)
    engine.load()

    def seconds(function: Any, *given: Any, **named: Any) -> tuple[float, Any]:
        start = clock()
        result = function(*given, **named)
        return clock() - start, result

    for epoch in (1, 2):
        preds = [rows[(epoch + 2 * k) % len(rows)]["prediction"] for k, rows in enumerate(own)]
        without, _ = seconds(plain.score, preds, references)
        total, scores = seconds(scorer.score, preds, references, sources=sources)
        print(f"epoch {epoch}: F1 takes {without:.1f} s, and support adds {total - without:.1f} s")
    claims = zip(sources, scores.claims, strict=True)
    pairs = [(source, claim["text"]) for source, found in claims for claim in found]
    whole, (_, was_cut) = seconds(engine.nli_models["support"].read, pairs, False)
    print(f"{len(pairs)} sentences against whole articles ({was_cut.sum()} cut): {whole:.1f} s")
    print(f"support costs {(total - without) / whole:.2f} of that in epoch 2")


if __name__ == "__main__":
    main()
