"""Us, bert-score and torchmetrics, by turns, each in a process: python -m benchmarks.speed

A later epoch has new predictions for the same references. bert-score keeps nothing between
calls, so in each run it scores once, between our first epoch and our later one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import offline
from benchmarks.data import DEFAULT_FOLDER, column, read_rows
from torchbertscore import Scorer

WORKS = (
    *("epochs", "references", "memory", "forward"),
    *("pairwise", "ranks", "scale", "steady", "entailment"),
)

Answer = dict[str, Any]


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
    def worker(
        self, name: str, wait: bool = True, python: str = sys.executable, **overrides: Any
    ) -> Iterator[Worker]:
        args = self.args
        setup = {"model": self.model, "layers": self.layers, "device": args.device}
        setup |= {"name": name, "threads": args.threads} | overrides
        if name == "ours" and args.batch_tokens:
            setup["batch_tokens"] = args.batch_tokens
        python = args.bert_score_python if name == "bert-score" else python
        threads = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(setup["threads"]))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [python, "-m", "benchmarks.worker"]
        with subprocess.Popen(command, env=os.environ | threads, **pipes) as process:
            worker = Worker(process)
            worker.send(**setup)
            worker.dtype = worker.receive()["dtype"] if wait else None
            yield worker

    def entailment(self) -> None:
        half = reworded(self.preds, 1)
        half[::2] = self.preds[::2]
        with self.worker("ours", entailment=True) as us:
            us.ask(preds=["loads the NLI model"], refs=["before any timing"])
            first, later = (us.ask(preds=p, refs=self.refs)["seconds"] for p in (self.preds, half))
        print(f"entailment, half the predictions unchanged: {later / first:.2f} of the first epoch")

    def epochs(self) -> None:
        later = reworded(self.preds, 1)
        half = [(later, reworded(self.preds, 2))[row % 2][row] for row in range(len(later))]
        runs = defaultdict(list)
        with (
            self.worker("ours") as us,
            self.worker("ours", encoder_dtype="fastest") as fastest,
            self.worker("bert-score") as them,
        ):
            fastest.ask(preds=self.preds, refs=self.refs)
            for run in range(self.args.runs):
                us.ask(preds=[], refs=[], mode="forget")
                runs["first"].append(us.ask(preds=self.preds, refs=self.refs))
                runs["theirs"].append(them.ask(preds=later, refs=self.refs))
                runs["later"].append(us.ask(preds=later, refs=self.refs))
                runs["half"].append(us.ask(preds=half, refs=self.refs))
                # New predictions each time, ending with those that bert-score had.
                preds = reworded(self.preds, self.args.runs - run)
                runs["fastest"].append(fastest.ask(preds=preds, refs=self.refs))
            stored = us.ask(preds=later, refs=self.refs, mode="update")
        theirs = runs["theirs"]
        report(f"{len(later)} pairs, first epoch ({us.dtype})", runs["first"], theirs, agree=False)
        report("the same, later epoch", runs["later"], theirs)
        report(f"fastest ({fastest.dtype}), later epoch", runs["fastest"], theirs)
        share = median(ratios(runs["later"], runs["half"]))
        print(f"half the predictions unchanged: {share:.2f} of a later epoch")
        print(f"update: {1e6 * stored['seconds'] / len(later):.1f} us an example")
        if not self.args.skip_torchmetrics:
            with self.worker("torchmetrics") as other:
                report(
                    "torchmetrics in our place",
                    [other.ask(preds=later, refs=self.refs)],
                    theirs[:1],
                )

    def references(self) -> None:
        refs = column(self.e2e, "references")
        firsts = [texts[0] for texts in refs]
        with self.worker("ours") as us, self.worker("bert-score") as them:
            us.ask(preds=reworded(firsts, 0), refs=refs)
            works = [
                {"preds": reworded(firsts, 1 + k), "refs": refs} for k in range(self.args.runs)
            ]
            ours, theirs = zip(*((us.ask(**work), them.ask(**work)) for work in works), strict=True)
        report(f"{sum(map(len, refs))} references, later epoch", ours, theirs)

    def memory(self) -> None:
        peaks = {}
        for dtype in ("bert-score", *self.args.dtypes):
            settings = {"encoder_dtype": dtype, "cache_bytes": 0}
            with (
                self.worker(dtype)
                if dtype == "bert-score"
                else self.worker("ours", **settings) as one
            ):
                peaks[dtype] = one.ask(preds=self.preds, refs=self.refs)["peak"]
        print("peak MiB with no cache:", ", ".join(f"{k} {peak:.0f}" for k, peak in peaks.items()))

    def versions(self) -> None:
        """Us against us in the environment of `--other-python`."""
        work, python = {"preds": self.preds, "refs": self.refs}, self.args.other_python
        with (
            self.worker("ours", cache_bytes=0) as us,
            self.worker("ours", python=python, cache_bytes=0) as other,
        ):
            runs = [(us.ask(**work), other.ask(**work)) for _ in range(self.args.runs)]
        report(f"no cache, against ourselves under {python}", *zip(*runs, strict=True))

    def forward(self) -> None:
        work = {"preds": self.preds[:640], "refs": self.refs[:640], "mode": "forward"}
        with self.worker("ours") as us, self.worker("bert-score") as them:
            report(
                f"forward, {len(work['refs'])} pairs by 32", [us.ask(**work)], [them.ask(**work)]
            )

    def pairwise(self) -> None:
        work = {"preds": self.preds[:64], "refs": self.refs[:64]}
        with self.worker("ours", cache_bytes=0) as us, self.worker("bert-score") as them:
            us.ask(**work)
            paired, crossed = us.ask(**work), us.ask(**work, mode="pairwise")
            note = f"{crossed['seconds'] / paired['seconds']:.2f} times our 64 pairs"
            report(f"pairwise, 64 by 64 ({note})", [crossed], [them.ask(**work, mode="pairwise")])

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


def ratios(ours: Sequence[Answer], theirs: Sequence[Answer]) -> list[float]:
    """How many times as fast we were in each run, in ascending order."""
    return sorted(b["seconds"] / a["seconds"] for a, b in zip(ours, theirs, strict=True))


def report(work: str, ours: Sequence[Answer], theirs: Sequence[Answer], agree: bool = True) -> None:
    seconds = [median(run["seconds"] for run in side) for side in (ours, theirs)]
    gains, us, them = ratios(ours, theirs), ours[-1], theirs[-1]
    line = (
        f"{work}: {seconds[0]:.2f} s against {seconds[1]:.2f} s, "
        f"{median(gains):.2f}x ({gains[0]:.2f} to {gains[-1]:.2f}); "
        f"peak {us['peak']:.0f} against {them['peak']:.0f} MiB"
    )
    if "gpu_peak" in us:
        line += f", on the GPU {us['gpu_peak']:.0f} against {them['gpu_peak']:.0f}"
    if agree:
        line += f"; F1 within {np.abs(np.subtract(us['f1'], them['f1'])).max():.1e}"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert-base-uncased")
    parser.add_argument("--num-layers", type=int, help="for a model outside the catalog")
    parser.add_argument("--only", nargs="+", choices=[*WORKS, "versions"], default=WORKS)
    parser.add_argument("--runs", type=int, default=3, help="of the works that repeat")
    parser.add_argument("--dtypes", nargs="+", default=["auto", "fastest"], help="for memory")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--batch-tokens", type=int)
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--pairs", type=int, help="a sample of WMT16")
    parser.add_argument("--rows", type=int, help="a sample of E2E")
    parser.add_argument("--random-weights", action="store_true", help="needs no network or data")
    parser.add_argument("--skip-torchmetrics", action="store_true", help="it needs about 10 GiB")
    parser.add_argument("--bert-score-python", default=sys.executable, help="another environment")
    parser.add_argument("--other-python", default=sys.executable, help="for versions")
    args = parser.parse_args()
    print(f"{args.model} on {args.device}, {args.threads} threads, against bert-score", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(args, Path(folder))
        for work in args.only:
            getattr(benchmark, work)()
            sys.stdout.flush()


if __name__ == "__main__":
    main()
