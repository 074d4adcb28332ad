"""The seconds from a new process to its first score: python -m benchmarks.start MODEL..."""

import argparse
import compileall
import subprocess
import sys
import time

import numpy as np

import torchbertscore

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
print(time.time(), time.process_time(), flush=True)
os._exit(0)
"""


def seconds(program: str, model: str) -> tuple[float, float]:
    """By the clock, and of CPU time in all threads."""
    command, start = [sys.executable, "-c", FRAME.format(program), model], time.time()
    end, cpu = subprocess.run(command, capture_output=True, check=True).stdout.split()[-2:]
    return float(end) - start, float(cpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    compileall.compile_dir(torchbertscore.__path__[0], quiet=1)  # as pip has for bert-score
    for model in args.models:
        runs = [{k: seconds(p, model) for k, p in PROGRAMS.items()} for _ in range(args.runs)]
        for name in PROGRAMS:
            wall, cpu = np.median([run[name] for run in runs], axis=0)
            print(f"{model}, {name}: {wall:.1f} s, and {cpu:.1f} s of CPU time", flush=True)


if __name__ == "__main__":
    main()
