"""From a new process to its first score, in CPU seconds: python -m benchmarks.start MODEL..."""

import argparse
import subprocess
import sys
from statistics import median

PROGRAMS = {
    "Scorer": "from torchbertscore import Scorer; score = Scorer(model, device='cpu').score",
    "BERTScore": "from torchbertscore import BERTScore; score = BERTScore(model)",
    "bert-score": "import bert_score; score = bert_score.BERTScorer(model, device='cpu').score",
}
FRAME = """
import os, sys, time
model = sys.argv[1]
{}
score(["The ferry was late."], ["The boat did not leave on time."])
print(time.process_time(), flush=True)
os._exit(0)
"""


def seconds(program: str, model: str) -> float:
    command = [sys.executable, "-c", FRAME.format(program), model]
    return float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    for model in args.models:
        runs = [{k: seconds(p, model) for k, p in PROGRAMS.items()} for _ in range(args.runs)]
        figures = (f"{name} {median(run[name] for run in runs):.1f}" for name in PROGRAMS)
        print(f"{model}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
