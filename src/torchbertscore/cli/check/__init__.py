"""`torchbertscore check`: prove the set-up on every rank, and print what was found."""

import json
import platform
import warnings
from argparse import Namespace
from dataclasses import asdict
from importlib.metadata import version
from textwrap import indent
from typing import Any

import torch

from torchbertscore.cli.check import checks
from torchbertscore.cli.check.checks import Finding, attempt
from torchbertscore.cli.check.dtypes import advice, measure_dtypes
from torchbertscore.cli.scoring import engine_from, launched_ranks
from torchbertscore.distributed import Ranks
from torchbertscore.encoder import Plan
from torchbertscore.inputs import Examples
from torchbertscore.io.formats import stamp
from torchbertscore.measures import EXTRA_MEASURES
from torchbertscore.notices import BERTScoreWarning
from torchbertscore.scoring.engine import Engine
from torchbertscore.version import __version__

Report = dict[str, Any]

_VERSION = 2  # of the JSON
_LIBRARIES = ("transformers", "tokenizers", "huggingface-hub", "torchmetrics")


def run(args: Namespace) -> int:
    texts = next(iter(args.texts.values()), None)  # the first system's, if there are any files
    report: Report = {"versions": _versions(), "dtypes": [], "advice": None}
    with launched_ranks(args) as ranks:
        report["ranks"] = _check_ranks(args, texts, ranks)
        first = report["ranks"][0]
        if ranks.rank == 0 and "signature" in first:
            first["checks"].append(attempt("dtypes", _dtypes, args, texts, first, report))
        ok = all(check["ok"] is not False for rank in report["ranks"] for check in rank["checks"])
        if ranks.rank == 0:
            report = stamp("check", _VERSION) | {"ok": ok} | report
            as_json = json.dumps(report, indent=1, default=Plan.choices)
            print(as_json if args.json else _as_text(report), flush=True)
        # torchrun ends all ranks once one has failed, so none leaves before the report is out.
        return 0 if ranks.gather(lambda: ok)[0] else 1


def _versions() -> dict[str, str]:
    found = {"torchbertscore": __version__, "python": platform.python_version()}
    found |= {"torch": str(torch.__version__), **{name: version(name) for name in _LIBRARIES}}
    toolkits = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    return found | {k: v for k, v in toolkits.items() if v} | {"system": platform.platform()}


def _check_ranks(args: Namespace, texts: Examples | None, ranks: Ranks) -> list[Report]:
    """Each rank's device, choices and findings. A rank that fails leaves no other waiting."""
    own: Report = {}
    engines: list[Engine] = []

    def load() -> Finding:
        engine = engine_from(args, offload=True)
        engine.load()
        # Later warnings would be about our own texts and settings. `main` restores the filters.
        warnings.simplefilter("ignore", BERTScoreWarning)
        finding = checks.runs_as_planned(engine)
        own.update({key: embedder.encoder.plan for key, embedder in engine.embedders.items()})
        own.update(hardware=_name_of(own["encoder"].device), signature=engine.signature())
        engines.append(engine)
        return finding

    rows = [attempt("runs as planned", load)]
    for engine in engines:
        rows.append(attempt("known answers", checks.known_answers, engine))
        rows.append(attempt("known as", checks.is_a_copy, engine))
        rows.append(attempt("language", checks.reads_the_language, engine, texts))
        for measure in EXTRA_MEASURES.values():
            if measure.nli_labels:
                rows.append(attempt(f"{measure.setting} model", checks.nli_model, engine, measure))
        rows.append(attempt("TF32 and autocast", checks.trainers_precision, engine))
        rows.append(attempt("cached equals cold", checks.cached_equals_cold, engine))
        rows.append(attempt("memory comes back", checks.memory_comes_back, engine))
    if ranks.size > 1 and all(ranks.gather(lambda: bool(engines))):
        rows.append(attempt(f"{ranks.size} ranks", checks.ranks_agree, engines[0], ranks))
    return ranks.gather(lambda: own | {"checks": rows})


def _name_of(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"
    return f"{torch.get_num_threads()} threads" if device.type == "cpu" else device.type


def _dtypes(args: Namespace, texts: Examples | None, own: Report, report: Report) -> Finding:
    in_use = own["encoder"].dtype
    measurements = measure_dtypes(engine_from(args), texts, in_use)
    report.update(dtypes=list(map(asdict, measurements)), advice=advice(measurements))
    problems = []
    for found in measurements:  # any other dtype that fails is only left out of the advice
        if found.dtype == in_use:
            problems += found.faults
        if found.dtype == in_use and found.largest_error > found.bound:
            problems.append(f"{in_use} is in use, and exceeds its bound on these texts")
    sample = f"{measurements[0].pairs:,} of {'your' if texts else 'our'} pairs"
    return Finding(not problems, "; ".join(problems) or f"measured on {sample}")


def _as_text(report: Report) -> str:
    lines = [", ".join(f"{name} {number}" for name, number in report["versions"].items())]
    marks = {True: "ok", False: "FAILED", None: "n/a"}
    for number, rank in enumerate(report["ranks"]):
        lines += ["", f"Rank {number}: {rank.get('hardware', 'no encoder')}"]
        lines += [f"  {rank['signature']}"] if "signature" in rank else []
        for key, plan in rank.items():
            if isinstance(plan, Plan):
                title = "Encoder" if key == "encoder" else f"NLI model for {key}"
                lines += [f"  {title}", indent(str(plan), "    ")]
        lines += [f"  {marks[c['ok']]:7} {c['name']:19} {c['detail']}" for c in rank["checks"]]
    if report["dtypes"]:
        lines += ["", "encoder_dtype   pairs/s  largest error of F1  peak MiB"]
        for row in report["dtypes"]:
            error = f"{row['largest_error']:.1e}" if row["bound"] else "the standard"
            peak = "n/a" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 2**20:,.0f}"
            lines.append(f"{row['dtype']:13} {row['pairs_per_second']:9,.1f} {error:>20} {peak:>9}")
            lines += [f"  not advised: {fault}" for fault in row["faults"]]
        exact, fastest = report["advice"].values()
        also = f", or {fastest!r} for a curve, where its error matters less"
        lines.append(f"Choose encoder_dtype={exact!r}{also if fastest != exact else ''}.")
    return "\n".join([*lines, "", "All checks passed." if report["ok"] else "A check FAILED."])
