"""One contender in its own process. It answers requests, a line of JSON each, until stdin ends."""

import gc
import json
import resource
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Score = Callable[..., list[float]]


def clock() -> float:
    """Seconds. On one CPU thread it is CPU time, so that a busy machine matters less."""
    is_single = torch.get_num_threads() == 1 and not torch.cuda.is_available()
    return time.process_time() if is_single else time.perf_counter()


def ours(model: str, layers: int, device: str, **settings: Any) -> Score:
    from torchbertscore import BERTScore

    metric = BERTScore(model, num_layers=layers, **settings).to(device)

    def score(preds: list[str], refs: list[Any], mode: str = "compute") -> list[float]:
        nonlocal metric
        if mode == "forget":  # a new metric has an empty cache, and shares the old one's encoder
            new = BERTScore(model, num_layers=layers, **settings).to(device)
            new(["takes over"], ["the encoder"])
            metric = new
            return []
        if mode == "pairwise":
            return metric.scorer.pairwise(preds, refs).f1.flatten().tolist()
        metric.reset()
        step = metric if mode == "forward" else metric.update
        means = [step(preds[i : i + 32], refs[i : i + 32]) for i in range(0, len(preds), 32)]
        if mode == "forward":
            return [float(mean["bertscore_f1"]) for mean in means]
        return [] if mode == "update" else metric.scores().f1.tolist()

    score.dtype = metric.scorer.signature.partition("dtype:")[2].partition("|")[0]
    return score


def bert_score(model: str, layers: int, device: str) -> Score:
    from bert_score import BERTScorer

    scorer = BERTScorer(model, layers, device=device)

    def score(preds: list[str], refs: list[Any], mode: str = "compute") -> list[float]:
        if mode == "forward":
            batches = ((preds[i : i + 32], refs[i : i + 32]) for i in range(0, len(preds), 32))
            return [float(scorer.score(*batch)[2].mean()) for batch in batches]
        if mode == "pairwise":
            preds, refs = [pred for pred in preds for _ in refs], refs * len(preds)
        return scorer.score(preds, refs)[2].tolist()

    return score


def torchmetrics(model: str, layers: int, device: str) -> Score:
    from torchmetrics.text import BERTScore
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def tokenize(texts: list[str], max_length: int) -> Any:
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        return tokenizer(texts, max_length=max_length, **options)

    # Given by name, the model would load again inside every compute.
    loaded = AutoModel.from_pretrained(model).to(device)
    metric = BERTScore(model=loaded, user_tokenizer=tokenize, num_layers=layers, device=device)

    def score(preds: list[str], refs: list[Any]) -> list[float]:
        metric.reset()
        metric.update(preds, refs)
        return metric.compute()["f1"].tolist()

    return score


def memory() -> dict[str, float]:
    """In MiB."""
    if sys.platform == "linux":  # where `ru_maxrss` starts at the size of the parent process
        found = {
            "peak": int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
        }
    else:
        found = {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}
    if torch.cuda.is_initialized():
        found["gpu_peak"] = torch.cuda.max_memory_allocated() / 2**20
    return found


def main() -> None:
    warnings.simplefilter("ignore")
    answers, sys.stdout = sys.stdout, sys.stderr
    setup = json.loads(sys.stdin.readline())
    torch.set_num_threads(setup.pop("threads"))
    if group := setup.pop("group", None):
        torch.distributed.init_process_group("gloo", **group)
    contenders = {"ours": ours, "bert-score": bert_score, "torchmetrics": torchmetrics}
    score = contenders[setup.pop("name")](**setup)
    score(["loads the model", "and warms it up"], ["before any timing", "begins"])
    print(json.dumps({"dtype": getattr(score, "dtype", "float32")}), file=answers, flush=True)
    for request in map(json.loads, sys.stdin):
        gc.collect()  # a full collection takes as long as an epoch on a GPU
        start = clock()
        answer = {"f1": score(**request), "seconds": clock() - start} | memory()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
