"""The one way in which the benchmarks take times and compare them."""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

import torch


class Timed(NamedTuple):
    seconds: list[float]  # of each run
    result: Any  # of the last


def clock() -> float:
    """Seconds. On one CPU thread it is CPU time, so that a busy machine matters less."""
    is_single = torch.get_num_threads() == 1 and not torch.cuda.is_initialized()
    return time.process_time() if is_single else time.perf_counter()


def by_turns(contenders: Mapping[str, Callable[[int], Any]], runs: int) -> dict[str, Timed]:
    """Each run calls every contender with the run's number, so that all meet the same machine."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    results = {}
    for run in range(runs):
        for name, work in contenders.items():
            gc.collect()  # a full collection takes as long as an epoch on a GPU
            start = clock()
            results[name] = work(run)
            seconds[name].append(clock() - start)
    return {name: Timed(seconds[name], results[name]) for name in contenders}


def show(work: str, ours: Sequence[float], theirs: Sequence[float], note: str = "") -> None:
    """Print how many times as fast we were: the median of the runs, and their range."""
    gains = sorted(other / own for own, other in zip(ours, theirs, strict=True))
    ratio = f"{median(gains):5.2f} ({gains[0]:.2f} to {gains[-1]:.2f})"
    times = f"{median(ours):.3f} s against {median(theirs):.3f} s"
    print(f"{ratio}  {work}: {times}{note and '; '}{note}", flush=True)
