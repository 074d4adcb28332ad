"""Our speed and memory, against bert-score's. `python -m benchmarks` runs these by name."""

import argparse
import multiprocessing
import os
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks import offline
from benchmarks.data import column, rows_of
from benchmarks.timing import Timed, by_turns, show
from torchbertscore import BERTScore, BERTScoreReward, Scorer

WARM_UP = ["loads the model", "and warms it up"], ["before any timing", "begins"]
ALL_PAIRS = 3360  # of WMT16
SAMPLES = 8  # of each prompt, for the reward


@dataclass(frozen=True)
class Setup:
    model: str
    layers: int
    data: Path | None  # None: made-up text
    folder: Path  # for temporary files
    args: argparse.Namespace

    def pairs(self, count: int | None = None) -> tuple[list[str], list[str]]:
        rows = self.rows("wmt16-da", count or self.args.pairs)
        return column(rows, "prediction"), column(rows, "reference")

    def rows(self, name: str, count: int | None) -> list[dict[str, Any]]:
        return rows_of(name, self.data, count, self.args.random_weights)

    def ours(self, kind: Callable[..., Any], **settings: Any) -> Any:
        return kind(self.model, num_layers=self.layers, device=self.args.device, **settings)

    def theirs(self) -> Callable[..., torch.Tensor]:
        """bert-score's F1 for some predictions and references."""
        from bert_score import BERTScorer

        scorer = BERTScorer(self.model, self.layers, device=self.args.device)
        scorer.score(*WARM_UP)
        return lambda preds, refs: scorer.score(preds, refs)[2]

    def metric(self, **settings: Any) -> BERTScore:
        """It cuts a long text, as bert-score does."""
        metric = self.ours(BERTScore, long_text="truncate", **settings)
        epoch(metric, *WARM_UP)
        return metric


def set_up(args: argparse.Namespace, folder: Path) -> Setup:
    torch.set_num_threads(args.threads)
    data = args.data if args.data.is_dir() and not args.random_weights else None
    if args.random_weights:
        model, layers = str(folder), offline.random_model(args.model, folder)
    else:
        model = args.model
        layers = Scorer(model, num_layers=args.num_layers).settings.num_layers
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line[13:] for line in lines if line.startswith("model name")), platform.processor())
    print(
        f"{args.model} on {args.device}; {cpu}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{args.threads} threads; {'public data' if data else 'made-up text'}",
        flush=True,
    )
    return Setup(model, layers, data, folder, args)


def epoch(metric: BERTScore, preds: list[str], refs: list[Any]) -> torch.Tensor:
    metric.reset()
    for start in range(0, len(preds), 32):
        metric.update(preds[start : start + 32], refs[start : start + 32])
    return metric.scores().f1


def reworded(texts: list[str], seed: int) -> list[str]:
    """New predictions of the same lengths."""
    rng = np.random.default_rng(seed)
    return [" ".join(rng.permutation(text.split())) for text in texts]


def against(work: str, ours: Timed, theirs: Timed) -> None:
    error = np.abs(np.subtract(ours.result, theirs.result).tolist()).max()
    show(work, ours.seconds, theirs.seconds, f"F1 within {error:.1e}")


def epochs(setup: Setup) -> None:
    """A later epoch has new predictions for the same references. bert-score keeps nothing."""
    (preds, refs), runs, theirs = setup.pairs(), setup.args.runs, setup.theirs()
    fresh = [setup.metric() for _ in range(runs)]  # each has an empty cache
    fastest = setup.metric(encoder_dtype="fastest")
    epoch(fastest, preds, refs)
    later = [reworded(preds, run) for run in range(runs)]
    contenders = {
        "first": lambda run: epoch(fresh[run], preds, refs),
        "theirs": lambda run: theirs(later[run], refs),
        "later": lambda run: epoch(fresh[run], later[run], refs),
        "fastest": lambda run: epoch(fastest, later[run], refs),
    }
    found = by_turns(contenders, runs)
    # bert-score pads a sample more than it does the whole data set, which would flatter us.
    scale = padding_of(setup, *setup.pairs(ALL_PAIRS)) / padding_of(setup, preds, refs)
    print(f"bert-score's time is multiplied by {scale:.2f}, for its padding on {ALL_PAIRS} pairs")
    other = Timed([scale * seconds for seconds in found["theirs"].seconds], found["theirs"].result)
    work = f"over bert-score, {len(preds)} pairs"
    show(f"first epoch {work}", found["first"].seconds, other.seconds)
    against(f"later epoch {work}", found["later"], other)
    against(f"later epoch in fastest ({dtype_of(fastest.scorer)}) {work}", found["fastest"], other)


def padding_of(setup: Setup, preds: list[str], refs: list[str]) -> float:
    """bert-score's padded tokens over the real ones. It sorts by words, and takes 64 a batch."""
    from transformers import AutoTokenizer

    texts = sorted(dict.fromkeys(refs + preds), key=lambda text: -len(text.split(" ")))
    lengths = list(map(len, AutoTokenizer.from_pretrained(setup.model)(texts).input_ids))
    batches = [lengths[start : start + 64] for start in range(0, len(lengths), 64)]
    return sum(len(batch) * max(batch) for batch in batches) / sum(lengths)


def dtype_of(scorer: Scorer) -> str:
    return scorer.signature.partition("dtype:")[2].partition("|")[0]


def references(setup: Setup) -> None:
    refs = column(setup.rows("e2e-validation", setup.args.pairs // 4), "references")
    preds = [reworded([texts[0] for texts in refs], run) for run in range(setup.args.runs + 1)]
    metric, theirs = setup.metric(), setup.theirs()
    epoch(metric, preds.pop(), refs)
    contenders = {
        "ours": lambda run: epoch(metric, preds[run], refs),
        "theirs": lambda run: theirs(preds[run], refs),
    }
    found = by_turns(contenders, setup.args.runs)
    against(f"later epoch over bert-score, {sum(map(len, refs))} references", *found.values())


def pair(setup: Setup) -> None:
    """No contender has met a text before. The first run is left out, since it loads things."""
    from torchbertscore.compat.bert_score import BERTScorer

    count, runs = max(1, setup.args.pairs // 5), setup.args.runs + 1
    pairs = list(zip(*setup.pairs(count * runs), strict=True))
    scorer, rewarder, drop_in = map(setup.ours, (Scorer, BERTScoreReward, BERTScorer))
    calls = {
        "bert-score": setup.theirs(),
        "Scorer": lambda preds, refs: scorer.score(preds, refs).f1,
        "the reward": lambda preds, refs: rewarder(preds, reference=refs),
        "the drop-in": lambda preds, refs: drop_in.score(preds, refs)[2],
    }

    def one_by_one(call: Callable[..., Any], run: int) -> list[float]:
        return [float(call([pred], [ref])[0]) for pred, ref in pairs[run::runs]]

    found = by_turns({name: partial(one_by_one, call) for name, call in calls.items()}, runs)
    theirs, *ours = (Timed(timed.seconds[1:], timed.result) for timed in found.values())
    for name, timed in zip([*calls][1:], ours, strict=True):
        against(f"one pair a call with {name} over bert-score, {count} calls", timed, theirs)


def linear(setup: Setup) -> None:
    """The library takes `F.linear` for every product where torch has no oneDNN."""
    default = setup.ours(Scorer, cache_bytes=0)
    with mock.patch("torch.backends.mkldnn.is_available", return_value=False):
        plain = setup.ours(Scorer, cache_bytes=0)
        plain.score(*WARM_UP)
    preds, refs = setup.pairs(max(1, setup.args.pairs // 8))

    def in_calls(size: int, scorer: Scorer, run: int) -> torch.Tensor:
        calls = (slice(start, start + size) for start in range(0, len(preds), size))
        return torch.cat([scorer.score(preds[call], refs[call]).f1 for call in calls])

    in_calls(1, default, 0)
    for size in (1, len(preds)):
        contenders = {"default": default, "plain": plain}
        work = {name: partial(in_calls, size, scorer) for name, scorer in contenders.items()}
        found = by_turns(work, setup.args.runs)
        against(f"the default kernels over F.linear, {size} pairs at a time", *found.values())


def reward(setup: Setup) -> None:
    """A step has 8 prompts with a reference each, and other wordings stand in for 8 samples."""
    wordings = (list(dict.fromkeys(r["references"])) for r in setup.rows("e2e-validation", None))
    groups = [texts for texts in wordings if len(texts) > SAMPLES]
    steps = [groups[8 * run : 8 * run + 8] for run in range(setup.args.runs + 1)]
    preds = [[text for texts in step for text in texts[1 : 1 + SAMPLES]] for step in steps]
    refs = [[texts[0] for texts in step for _ in range(SAMPLES)] for step in steps]
    whole, threaded = setup.ours(BERTScoreReward), setup.ours(BERTScoreReward)
    theirs = setup.theirs()

    def alone(pred: str, ref: str) -> float:
        return threaded([pred], reference=[ref])[0]

    with ThreadPoolExecutor(16) as pool:
        contenders = {
            "theirs": lambda run: theirs(preds[run], refs[run]).tolist(),
            "whole": lambda run: whole(preds[run], reference=refs[run]),
            "threads": lambda run: list(pool.map(alone, preds[run], refs[run])),
        }
        found = by_turns(contenders, len(steps))
    other, one_call, threads = (Timed(t.seconds[1:], t.result) for t in found.values())
    against("a step's rewards over bert-score", one_call, other)
    against("the same from 16 threads over one call", threads, one_call)


FIRST_SCORES = {
    "bert-score": "from bert_score import BERTScorer as kind",
    "Scorer": "from torchbertscore import Scorer as kind",
    "BERTScore": "from torchbertscore import BERTScore as kind",
}
FIRST_SCORE = """
import os, sys, time
{}
made = kind(sys.argv[1], num_layers=int(sys.argv[2]), device=sys.argv[3])
getattr(made, "score", made)(["The ferry was late."], ["The boat did not leave on time."])
print(time.time(), flush=True)
os._exit(0)
"""


def start(setup: Setup) -> None:
    """By the clock. A first run is left out, so that all contenders find their files cached.

    The later runs are offline, since bert-score would wait for the hub's answers and we would not.
    """

    def seconds(first_line: str, **variables: str) -> float:
        arguments = setup.model, str(setup.layers), setup.args.device
        command = [sys.executable, "-c", FIRST_SCORE.format(first_line), *arguments]
        begun = time.time()
        output = subprocess.check_output(command, env=os.environ | variables)
        return float(output.split()[-1]) - begun

    for first_line in FIRST_SCORES.values():
        seconds(first_line)
    with_no_hub = partial(seconds, HF_HUB_OFFLINE="1")
    runs = [list(map(with_no_hub, FIRST_SCORES.values())) for _ in range(setup.args.runs)]
    theirs, *ours = zip(*runs, strict=True)
    for name, times in zip([*FIRST_SCORES][1:], ours, strict=True):
        show(f"a new process's first score with {name} over bert-score", times, theirs)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_mib() -> float:
    """Of the GPU if this process uses one, and else of the process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    if sys.platform == "linux":  # where `ru_maxrss` starts at the size of the parent process
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def peak_of(setup: Setup, contender: str) -> float:
    if contender == "bert-score":
        setup.theirs()(*setup.pairs())
    else:
        epoch(setup.metric(encoder_dtype=contender, cache_bytes=0), *setup.pairs())
    return peak_mib()


def memory(setup: Setup) -> None:
    peaks = (
        f"{k} {in_new_process(peak_of, setup, k):.0f}" for k in ("bert-score", "auto", "fastest")
    )
    print(f"peak MiB with no cache, {setup.args.pairs} pairs: {', '.join(peaks)}", flush=True)


def growth_of(setup: Setup) -> list[tuple[int, float, float]]:
    """The count, seconds and peak for the sample, and then for ten times as many pairs."""
    metric, found = setup.metric(cache_bytes=0), []
    sample = setup.pairs(2 * setup.args.pairs)
    epoch(metric, *sample)
    for copies in (1, 10):
        preds, refs = ([f"{text} {k}" for k in range(copies) for text in side] for side in sample)
        work = {"ours": lambda _, preds=preds, refs=refs: epoch(metric, preds, refs)}
        found.append((len(preds), by_turns(work, 1)["ours"].seconds[0], peak_mib()))
    return found


def scale(setup: Setup) -> None:
    (few, short, low), (many, long, high) = in_new_process(growth_of, replace(setup, layers=1))
    print(
        f"{few} to {many} pairs, one layer, no cache: {long / short:.1f} times the time, and "
        f"{high / low:.2f} times the peak memory ({low:.0f} to {high:.0f} MiB)",
        flush=True,
    )


def host(setup: Setup) -> None:
    """A GPU waits for this work. With an encoder 16 wide and one layer deep, it is nearly all."""
    from transformers import AutoTokenizer, BertConfig, BertModel

    folder = setup.folder / "narrow"
    tokenizer = AutoTokenizer.from_pretrained(setup.model)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = BertConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **shape)
    BertModel(config).save_pretrained(folder)
    preds, refs = ([f"{t} {k}" for k in range(6) for t in side] for side in setup.pairs(ALL_PAIRS))
    again, narrow = [f"{pred} again" for pred in preds], replace(setup, model=str(folder), layers=1)
    metrics = [narrow.metric() for _ in range(setup.args.runs)]
    contenders = {
        "first epoch": lambda run: epoch(metrics[run], preds, refs),
        "later epoch": lambda run: epoch(metrics[run], again, refs),
    }
    for name, timed in by_turns(contenders, len(metrics)).items():
        micros = 1e6 * median(timed.seconds) / len(preds)
        print(f"{name} of {len(preds)} pairs, update and compute: {micros:.0f} us an example")
