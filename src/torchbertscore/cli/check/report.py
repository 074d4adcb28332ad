"""Running the checks on every rank, and printing what they found."""

import json
import platform
from argparse import Namespace
from dataclasses import asdict
from importlib.metadata import version
from itertools import compress
from textwrap import indent
from typing import Any

import torch

from torchbertscore.cli.check import checks
from torchbertscore.cli.check.checks import Finding, attempt
from torchbertscore.cli.check.dtypes import advice, measure_dtypes
from torchbertscore.cli.scoring import launched_ranks, scorer_from
from torchbertscore.distributed import Ranks
from torchbertscore.encoder.device import Plan, name_of
from torchbertscore.io.formats import stamp
from torchbertscore.scorer import engine_of
from torchbertscore.version import __version__

Report = dict[str, Any]

_VERSION = 1  # of the JSON
_MODELS = {"encoder": "Encoder", "nli": "NLI model", "support": "Support model"}  # by JSON key
_LIBRARIES = ("transformers", "tokenizers", "huggingface-hub", "torchmetrics")


def run(args: Namespace) -> int:
    report: Report = {"versions": _versions(), "dtypes": [], "advice": None}
    with launched_ranks(args) as ranks:
        report["ranks"] = _check_ranks(args, ranks)
        first = report["ranks"][0]
        if ranks.rank == 0 and "signature" in first:
            first["checks"].append(asdict(attempt("dtypes", _dtypes, args, first, report)))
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


def _check_ranks(args: Namespace, ranks: Ranks) -> list[Report]:
    """Each rank's device, choices and findings. A rank that fails leaves no other waiting."""
    own: Report = {}
    scorers = []

    def load(name: str) -> Finding:
        scorer = scorer_from(args, offload=True)
        finding = checks.runs_as_planned(name, scorer)
        plans = [embedder.plan for embedder in engine_of(scorer).pipeline.embedders]
        own.update(hardware=name_of(plans[0].device), signature=scorer.signature)
        in_use = compress(_MODELS, (True, args.entailment, args.support))
        own.update(zip(in_use, plans, strict=True))
        scorers.append(scorer)
        return finding

    findings = [attempt("runs as planned", load)]
    findings += [attempt(*check, scorer) for scorer in scorers for check in checks.CHECKS.items()]
    if ranks.size > 1 and all(ranks.gather(lambda: bool(scorers))):
        findings.append(attempt(f"{ranks.size} ranks", checks.ranks_agree, scorers[0], ranks))
    return ranks.gather(lambda: own | {"checks": list(map(asdict, findings))})


def _dtypes(name: str, args: Namespace, own: Report, report: Report) -> Finding:
    texts = next(iter(args.texts.values()), None)
    measurements = measure_dtypes(scorer_from(args), texts)
    report.update(dtypes=list(map(asdict, measurements)), advice=advice(measurements))
    problems = [f"{m.dtype}: {'; then '.join(m.faults)}" for m in measurements if m.faults]
    for m in measurements:  # another dtype that misses its bound is only left out of the advice
        if m.dtype == own["encoder"].dtype and m.largest_error > m.bound:
            problems.append(f"{m.dtype} is in use, and exceeds its bound on these texts")
    sample = f"{measurements[0].pairs:,} of {'your' if texts else 'our'} pairs"
    return Finding(name, not problems, "; ".join(problems) or f"measured on {sample}")


def _as_text(report: Report) -> str:
    lines = [", ".join(f"{name} {number}" for name, number in report["versions"].items())]
    marks = {True: "ok", False: "FAILED", None: "n/a"}
    for number, rank in enumerate(report["ranks"]):
        lines += ["", f"Rank {number}: {rank.get('hardware', 'no encoder')}"]
        lines += [f"  {rank['signature']}"] if "signature" in rank else []
        for model, title in _MODELS.items():
            lines += [f"  {title}", indent(str(rank[model]), "    ")] if model in rank else []
        lines += [f"  {marks[c['ok']]:7} {c['name']:19} {c['detail']}" for c in rank["checks"]]
    if report["dtypes"]:
        lines += ["", "encoder_dtype   pairs/s  largest error of F1  peak MiB"]
        for row in report["dtypes"]:
            error = f"{row['largest_error']:.1e}" if row["bound"] else "the standard"
            peak = "n/a" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 2**20:,.0f}"
            lines.append(f"{row['dtype']:13} {row['pairs_per_second']:9,.1f} {error:>20} {peak:>9}")
        exact, fastest = report["advice"].values()
        also = f", or {fastest!r} for a curve, where its error matters less" * (fastest != exact)
        lines.append(f"Choose encoder_dtype={exact!r}{also}.")
    return "\n".join([*lines, "", "All checks passed." if report["ok"] else "A check FAILED."])
