"""The reward's time against bert-score and from threads, and its memory.

python -m benchmarks.reward
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from bert_score import BERTScorer

from benchmarks.data import DEFAULT_FOLDER, read_rows
from torchbertscore import BERTScoreReward

PROMPTS = SAMPLES = 8
Step = tuple[list[str], list[str]]


def steps_of(rows: list[dict[str, Any]]) -> list[Step]:
    """Each prompt has one reference, and eight other people's wordings stand in for samples."""
    wordings = (list(dict.fromkeys(row["references"])) for row in rows)
    groups = [texts for texts in wordings if len(texts) > SAMPLES]
    steps = []
    for start in range(0, len(groups) - PROMPTS + 1, PROMPTS):
        part = groups[start : start + PROMPTS]
        samples = [text for texts in part for text in texts[1 : 1 + SAMPLES]]
        steps.append((samples, [texts[0] for texts in part for _ in range(SAMPLES)]))
    return steps


def speed(model: str, steps: list[Step], clock: Callable[[], float]) -> None:
    # No contender has met a step's references before.
    whole, threaded, fastest = (
        BERTScoreReward(model, encoder_dtype=dtype) for dtype in ("auto", "auto", "fastest")
    )
    theirs = BERTScorer(model, whole.settings.num_layers)
    with ThreadPoolExecutor(16) as pool:
        contenders: dict[str, Callable[..., list[Any]]] = {
            "bert-score": lambda preds, refs: theirs.score(preds, refs)[2].tolist(),
            "one call": lambda preds, refs: whole(preds, reference=refs),
            "16 threads": lambda preds, refs: list(
                pool.map(lambda pred, ref: threaded([pred], reference=[ref])[0], preds, refs)
            ),
            "one call, fastest": lambda preds, refs: fastest(preds, reference=refs),
        }
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for step in steps:
            found = {}
            for name, score in contenders.items():
                start = clock()
                found[name] = torch.tensor(score(*step))
                seconds[name].append(clock() - start)
            torch.testing.assert_close(found["16 threads"], found["one call"], atol=1e-6, rtol=0)
    for name, times in seconds.items():  # the first step loads the models
        base = "one call" if name == "16 threads" else "bert-score"
        ratios = [ours / other for ours, other in zip(times[1:], seconds[base][1:], strict=True)]
        print(
            f"{name}: {statistics.median(times[1:]):.3f} s a step, {statistics.median(ratios):.2f} "
            f"of the time of {base} (from {min(ratios):.2f} to {max(ratios):.2f})"
        )


def memory(model: str, steps: list[Step], count: int, cache_mib: int) -> None:
    reward = BERTScoreReward(model, num_layers=1, cache_bytes=cache_mib * 2**20)
    for number in range(1, count + 1):
        preds, refs = (texts[:: SAMPLES * 2] for texts in steps[number % len(steps)])
        reward([f"{number} {text}" for text in preds], reference=[f"{r} {number}" for r in refs])
        if number % 200 == 0:
            print(f"step {number}: {psutil.Process().memory_info().rss / 2**20:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["speed", "memory"], default="speed")
    parser.add_argument("--model", default="distilbert-base-uncased")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER / "e2e-validation.jsonl")
    parser.add_argument("--steps", type=int, help="default: 7 for speed, 2,000 for memory")
    parser.add_argument("--cache-mib", type=int, default=8, help="for memory")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    steps = steps_of(read_rows(args.data))
    if args.part == "speed":
        clock = time.process_time if args.cpu_time else time.perf_counter
        speed(args.model, steps[: 1 + (args.steps or 7)], clock)
    else:
        memory(args.model, steps, args.steps or 2000, args.cache_mib)


if __name__ == "__main__":
    main()
