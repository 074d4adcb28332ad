"""The benchmarks: python -m benchmarks [NAME ...] [options]

With no name it runs epochs, engines, pair, linear, start, evaluation and scale. Each figure of
speed is ours divided by the other tool's, measured by turns in one run.

These take the options below, and can be combined:
  epochs       the metric's first and later epochs, against bert-score
  engines      the encoder, against CTranslate2, ONNX Runtime and OpenVINO
  pair         one pair a call: Scorer, the reward and the drop-in, against bert-score
  linear       the default kernels, against plain F.linear
  start        a new process's first score, against bert-score
  evaluation   a whole evaluation with hf.attach, generating included
  scale        time and memory at ten times the pairs
  references   a later epoch with many references for each example, against bert-score
  reward       a training step's rewards, in one call and from 16 threads
  memory       the peak memory of each dtype, and bert-score's
  host         the time outside the encoder's products

These studies run alone, and each has options of its own (python -m benchmarks NAME --help):
  agreement, correlation, dtypes, encoders, generate, languages, multilingual_nli, support
"""

import argparse
import compileall
import importlib.util
import os
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks.data import DEFAULT_FOLDER

DEFAULT = ("epochs", "engines", "pair", "linear", "start", "evaluation", "scale")
NAMES = (*DEFAULT, "references", "reward", "memory", "host")
STUDIES = (
    *("agreement", "correlation", "dtypes", "encoders"),
    *("generate", "languages", "multilingual_nli", "support"),
)
# Each library reads its variable when it loads.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
}


def parse() -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("benchmarks", description=__doc__, formatter_class=layout)
    parser.add_argument("names", nargs="*", metavar="NAME", default=DEFAULT)
    parser.add_argument("--model", default="distilbert-base-uncased")
    parser.add_argument("--num-layers", type=int, help="for a model outside the catalog")
    parser.add_argument("--random-weights", action="store_true", help="needs no network or data")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER, help="if absent, made-up text")
    parser.add_argument("--pairs", type=int, default=160, help="the size of the sample")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--avx2", action="store_true", help="cap torch and CTranslate2 at AVX2")
    args = parser.parse_args()
    for name in set(args.names) - set(NAMES):
        parser.error(f"{name} is none of {', '.join(NAMES)}; a study must come first, and alone")
    return args


def run_study(name: str, arguments: list[str]) -> None:
    sys.argv[1:] = arguments
    runpy.run_module(f"benchmarks.{name}", run_name="__main__")


def main() -> None:
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
    if sys.argv[1:2] and sys.argv[1] in STUDIES:
        run_study(sys.argv[1], sys.argv[2:])
        return
    args = parse()
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(args.threads)))
    os.environ.update(AVX2 if args.avx2 else {})
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    warnings.simplefilter("ignore")
    # pip has compiled bert-score, and a new process should find us compiled too.
    compileall.compile_dir(Path(importlib.util.find_spec("torchbertscore").origin).parent, quiet=1)

    from benchmarks import speed  # only now, since torch reads those variables as it loads

    with tempfile.TemporaryDirectory() as folder:
        setup = speed.set_up(args, Path(folder))
        for name in args.names:
            if name == "evaluation":
                run_study("generate", ["--data", str(args.data)])
            elif name == "engines":
                importlib.import_module("benchmarks.engines").compare(setup)
            else:
                getattr(speed, name)(setup)


if __name__ == "__main__":
    main()
