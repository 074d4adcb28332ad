"""The speed, error and memory of each dtype that the device has a kernel for."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from torchbertscore.cli.check.checks import PREDICTIONS, REFERENCES, plain
from torchbertscore.distributed import Ranks
from torchbertscore.encoder import BOUNDS, CPU, has_kernel
from torchbertscore.inputs import Examples
from torchbertscore.scoring.engine import Engine

# A sample ends at this many characters, so that a large file takes no longer than a small one.
_CHARACTERS_ON_A_CPU, _CHARACTERS_ON_A_GPU = 4_000, 200_000


@dataclass(frozen=True)
class Measurement:
    dtype: str
    pairs: int
    pairs_per_second: float
    largest_error: float  # of a raw F1, against float32 on the same device
    bound: float
    peak_bytes: int | None
    faults: list[str]

    @property
    def keeps_bound(self) -> bool:
        return not self.faults and self.largest_error <= self.bound


def measure_dtypes(engine: Engine, texts: Examples | None, in_use: str) -> list[Measurement]:
    """`engine` only lends its settings. Loaded weights of its own would count in a CPU's peak."""
    device = engine.device
    examples = _sample(texts, _CHARACTERS_ON_A_CPU if device == CPU else _CHARACTERS_ON_A_GPU)
    pairs = sum(map(len, examples.references))
    found: list[Measurement] = []
    exact = np.empty(0)  # float32's F1
    for dtype in ("float32", *(name for name in BOUNDS if has_kernel(name, device))):
        gc.collect()
        with _peak_memory(device) as peak:
            try:
                f1, seconds, faults = _timed(plain(engine, encoder_dtype=dtype), examples)
            except (RuntimeError, ValueError) as error:
                if dtype in ("float32", in_use):
                    raise
                found.append(Measurement(dtype, pairs, 0.0, 0.0, BOUNDS[dtype], None, [str(error)]))
                continue
            exact = exact if found else f1
            gap, bound = float(np.abs(f1 - exact).max()), BOUNDS.get(dtype, 0.0)
            found.append(Measurement(dtype, pairs, pairs / seconds, gap, bound, peak(), faults))
    return found


def advice(measurements: list[Measurement]) -> dict[str, str]:
    """The fastest dtype that is as good as exact, and the fastest that keeps its own bound."""
    usable = [m for m in measurements if m.keeps_bound] or measurements[:1]
    usable.sort(key=lambda m: -m.pairs_per_second)
    exact = next((m for m in usable if m.bound <= BOUNDS["float16"]), measurements[0])
    return {"exact": exact.dtype, "fastest": usable[0].dtype}


def _timed(engine: Engine, examples: Examples) -> tuple[NDArray[np.float64], float, list[str]]:
    with engine.keep_weights():
        warm_up = Examples(PREDICTIONS[:1], [(REFERENCES[0],)])
        engine.score_layers(warm_up, Ranks())  # loads and uploads the weights
        seconds = float("inf")
        for _ in range(2):  # the first run also prepares the kernels for its shapes
            start = time.perf_counter()
            f1 = engine.score_layers(examples, Ranks()).values[:, -1, 2]
            seconds = min(seconds, time.perf_counter() - start)
    return f1, seconds, engine.embedder.encoder.faults


def _sample(texts: Examples | None, characters: int) -> Examples:
    """Seeded random examples of the user's, or else our own, numbered so that none repeats."""
    rows: list[tuple[str, tuple[str, ...]]]
    if texts is None:
        own = list(zip(PREDICTIONS, REFERENCES, strict=True)) * 200
        rows = [(f"{k}. {pred}", (f"{k}. {ref}",)) for k, (pred, ref) in enumerate(own)]
    else:
        rows = list(zip(texts.predictions, texts.references, strict=True))
    predictions, references = [], []
    for row in np.random.default_rng(0).permutation(len(rows)):
        prediction, its_references = rows[row]
        predictions.append(prediction)
        references.append(its_references)
        characters -= len(prediction) + sum(map(len, its_references))
        if characters <= 0:
            break
    return Examples(predictions, references)


@contextmanager
def _peak_memory(device: torch.device) -> Iterator[Callable[[], int | None]]:
    """Gives a reader of the most bytes in use within the block. It resets the process's record.

    On a CPU these are the bytes of the whole process, which only Linux can tell.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_allocated(device)
    elif device.type == "mps":  # it keeps no record, but holds on to what it has once taken
        yield torch.mps.driver_allocated_memory
    else:
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            yield lambda: None
        else:
            status = Path("/proc/self/status")
            yield lambda: 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
