"""Us, bert-score and torchmetrics, by turns, each in a process: python -m benchmarks.speed

A later epoch has new predictions for the same references. bert-score keeps nothing between
calls, so it runs once on each data set, between our first epoch and our later one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from benchmarks import offline
from benchmarks.data import DEFAULT_FOLDER, column, read_rows
from torchbertscore import Scorer

WORKS = ("epochs", "references", "forward", "fastest", "pairwise", "ranks", "scale", "steady")


class Worker:
    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process

    def send(self, **request: Any) -> None:
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def receive(self) -> dict[str, Any]:
        return json.loads(self.process.stdout.readline() or sys.exit("a contender failed"))

    def ask(self, **request: Any) -> dict[str, Any]:
        self.send(**request)
        return self.receive()


class Benchmark:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        if args.random_weights:
            self.model, self.layers = str(folder), offline.random_model(args.model, folder)
            self.news = offline.random_rows(args.pairs or 3360, references=1)
            self.e2e = offline.random_rows(args.rows or 547, references=9)
        else:
            self.model = args.model
            self.layers = Scorer(args.model, num_layers=args.num_layers).settings.num_layers
            self.news = read_rows(args.data / "wmt16-da.jsonl", args.pairs)
            self.e2e = read_rows(args.data / "e2e-validation.jsonl", args.rows)
        self.preds, self.refs = column(self.news, "prediction"), column(self.news, "reference")

    @contextmanager
    def worker(self, name: str, wait: bool = True, **overrides: Any) -> Iterator[Worker]:
        args = self.args
        setup = {"model": self.model, "layers": self.layers, "device": args.device}
        setup |= {"name": name, "threads": args.threads} | overrides
        if name == "ours" and args.batch_tokens:
            setup["batch_tokens"] = args.batch_tokens
        python = args.bert_score_python if name == "bert-score" else sys.executable
        threads = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(setup["threads"]))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [python, "-m", "benchmarks.worker"]
        with subprocess.Popen(command, env=os.environ | threads, **pipes) as process:
            worker = Worker(process)
            worker.send(**setup)
            worker.dtype = worker.receive()["dtype"] if wait else None
            yield worker

    def epochs(self) -> None:
        later = reworded(self.preds, 1)
        width = AutoConfig.from_pretrained(self.model).hidden_size
        with self.worker("ours") as us, self.worker("bert-score") as them:
            bare = {"width": width, "device": self.args.device, "dtype": us.dtype}
            rate = us.ask(**bare)["rate"]
            first = us.ask(preds=self.preds, refs=self.refs)
            theirs = them.ask(preds=later, refs=self.refs)
            second = us.ask(preds=later, refs=self.refs)
            rate = max(rate, us.ask(**bare)["rate"])
            stored = us.ask(preds=later, refs=self.refs, mode="update")
        distinct = list({*self.preds, *self.refs})
        tokens = sum(map(len, AutoTokenizer.from_pretrained(self.model)(distinct).input_ids))
        share = 24 * width**2 * self.layers * tokens / first["seconds"] / rate
        note = f"{us.dtype}, {share:.0%} of the bare {rate / 1e9:.0f} GFLOP/s"
        report(f"{len(later)} pairs, first epoch ({note})", first, theirs, agree=False)
        report("the same, later epoch", second, theirs)
        print(f"update: {1e6 * stored['seconds'] / len(later):.1f} us an example")
        if not self.args.skip_torchmetrics:
            with self.worker("torchmetrics") as other:
                report("torchmetrics in our place", other.ask(preds=later, refs=self.refs), theirs)

    def references(self) -> None:
        refs = column(self.e2e, "references")
        firsts = [texts[0] for texts in refs]
        with self.worker("ours") as us, self.worker("bert-score") as them:
            us.ask(preds=reworded(firsts, 1), refs=refs)
            later = {"preds": reworded(firsts, 2), "refs": refs}
            theirs = them.ask(**later)
            report(f"{sum(map(len, refs))} references, later epoch", us.ask(**later), theirs)

    def forward(self) -> None:
        work = {"preds": self.preds[:640], "refs": self.refs[:640], "mode": "forward"}
        with self.worker("ours") as us, self.worker("bert-score") as them:
            report(f"forward, {len(work['refs'])} pairs by 32", us.ask(**work), them.ask(**work))

    def fastest(self) -> None:
        later = {"preds": reworded(self.preds, 1), "refs": self.refs}
        with self.worker("ours", encoder_dtype="fastest") as us:
            if us.dtype == "float32":
                print("fastest: float32, for lack of faster hardware")
                return
            us.ask(preds=self.preds, refs=self.refs)
            with self.worker("bert-score") as them:
                report(f"fastest ({us.dtype}), later epoch", us.ask(**later), them.ask(**later))

    def pairwise(self) -> None:
        work = {"preds": self.preds[:64], "refs": self.refs[:64]}
        with self.worker("ours", cache_bytes=0) as us, self.worker("bert-score") as them:
            us.ask(**work)
            paired, crossed = us.ask(**work), us.ask(**work, mode="pairwise")
            note = f"{crossed['seconds'] / paired['seconds']:.2f} times our 64 pairs"
            report(f"pairwise, 64 by 64 ({note})", crossed, them.ask(**work, mode="pairwise"))

    def ranks(self) -> None:
        preds, refs, seconds = self.preds[:640], self.refs[:640], {}
        for size in (1, 2):
            with ExitStack() as stack:
                group = {"init_method": f"file://{self.folder}/{size}", "world_size": size}
                workers = [
                    stack.enter_context(
                        self.worker("ours", False, threads=1, group=group | {"rank": r})
                    )
                    for r in range(size)
                ]
                for worker in workers:
                    worker.receive()
                for rank, worker in enumerate(workers):
                    worker.send(preds=preds[rank::size], refs=refs[rank::size])
                seconds[size] = max(worker.receive()["seconds"] for worker in workers)
        print(
            f"2 ranks against 1, a thread each, {len(preds)} pairs: {seconds[2]:.1f} s against "
            f"{seconds[1]:.1f} s, {seconds[1] / seconds[2]:.2f}x"
        )

    def scale(self) -> None:
        runs = []
        for copies in (1, 10):
            preds, refs = (
                [f"{text} {copy}" for copy in range(copies) for text in side]
                for side in (self.preds, self.refs)
            )
            with self.worker("ours", layers=1, cache_bytes=0) as us:
                runs.append(us.ask(preds=preds, refs=refs))
        print(
            f"{len(self.preds)} to {len(preds)} examples, one layer, no cache: "
            f"{runs[1]['seconds'] / runs[0]['seconds']:.1f}x the time, "
            f"peak {runs[0]['peak']:.0f} to {runs[1]['peak']:.0f} MiB"
        )

    def steady(self) -> None:
        preds, refs = self.preds[:200], self.refs[:200]
        with self.worker("ours", layers=1) as us:
            peaks = [us.ask(preds=reworded(preds, k), refs=refs)["peak"] for k in range(50)]
        shown = ", ".join(f"{peaks[k - 1]:.0f} after {k}" for k in (1, 2, 10, 25, 50))
        print(f"50 epochs of {len(preds)} pairs, one layer, peak MiB: {shown}")


def reworded(texts: list[str], seed: int) -> list[str]:
    """New predictions of the same lengths."""
    rng = np.random.default_rng(seed)
    return [" ".join(rng.permutation(text.split())) for text in texts]


def report(work: str, ours: dict[str, Any], theirs: dict[str, Any], agree: bool = True) -> None:
    line = (
        f"{work}: {ours['seconds']:.2f} s against {theirs['seconds']:.2f} s, "
        f"{theirs['seconds'] / ours['seconds']:.2f}x; "
        f"peak {ours['peak']:.0f} against {theirs['peak']:.0f} MiB"
    )
    if "gpu_peak" in ours:
        line += f", on the GPU {ours['gpu_peak']:.0f} against {theirs['gpu_peak']:.0f}"
    if agree:
        line += f"; F1 within {np.abs(np.subtract(ours['f1'], theirs['f1'])).max():.1e}"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert-base-uncased")
    parser.add_argument("--num-layers", type=int, help="for a model outside the catalog")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--batch-tokens", type=int)
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--pairs", type=int, help="a sample of WMT16")
    parser.add_argument("--rows", type=int, help="a sample of E2E")
    parser.add_argument("--random-weights", action="store_true", help="needs no network or data")
    parser.add_argument("--skip-torchmetrics", action="store_true", help="it needs about 10 GiB")
    parser.add_argument("--bert-score-python", default=sys.executable, help="another environment")
    args = parser.parse_args()
    print(f"{args.model} on {args.device}, {args.threads} threads, against bert-score", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(args, Path(folder))
        for work in args.only:
            getattr(benchmark, work)()
            sys.stdout.flush()


if __name__ == "__main__":
    main()
