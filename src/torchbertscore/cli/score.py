"""`torchbertscore score`."""

import json
from argparse import Namespace
from typing import Any

from torchbertscore.analysis.report import write_report
from torchbertscore.analysis.tables import spreadsheet
from torchbertscore.cli.arguments import is_first_rank
from torchbertscore.cli.scoring import engine_from, print_warnings, score_systems
from torchbertscore.io.files import suffix_of, write_whole
from torchbertscore.results.scores import (
    Scores,
    columns_of,
    means_of,
    measures_of,
    sign_shares,
    values_of,
)
from torchbertscore.results.signature import hashcode
from torchbertscore.scorer import scorer_of
from torchbertscore.text.cells import escaped


def run(args: Namespace) -> None:
    engine = engine_from(args, cache_bytes=None if args.report else 0)
    systems = score_systems(args, engine)
    (scores,) = systems.values()
    if not is_first_rank(args):
        return
    print_warnings(systems)
    suffix = suffix_of(args.output or "")
    if suffix == ".jsonl":
        scores.save(args.output)
    elif args.output:
        columns = columns_of(scores)
        rows = [columns, *zip(*columns.values(), strict=True)]
        with write_whole(args.output, "utf-8-sig") as file:  # Excel knows UTF-8 by its mark
            file.write(spreadsheet(rows, delimiter="\t" if suffix == ".tsv" else ","))
    if args.report:
        write_report(args.report, systems, scorer_of(engine), warnings=args.warnings)
    code = hashcode(engine.settings)
    if engine.settings.long_text == "window" and not scores.all_fit:
        code += "_long_text=window"  # bert-score would have cut some text, and given another score
    measures = measures_of(scores)
    segments = zip(*(values_of(scores, measure).tolist() for measure in measures), strict=True)
    if args.json:
        result = _describe(scores) | {"signature": scores.signature, "hash": code}
        if args.seg_level:
            result["segments"] = [dict(zip(measures, row, strict=True)) for row in segments]
        print(json.dumps(result))
        return
    print(code, _means(scores))
    for label, part in scores.by_group().items():
        print(f"{escaped(str(label))} ({len(part)})", _means(part))
    for row in segments if args.seg_level else ():
        print("\t".join(f"{value:.6f}" for value in row))


def _means(scores: Scores) -> str:
    labels = {"precision": "P", "recall": "R", "f1": "F1"}
    return " ".join(f"{labels.get(k, k)}: {mean:.6f}" for k, mean in means_of(scores).items())


def _describe(scores: Scores, with_groups: bool = True) -> dict[str, Any]:
    found: dict[str, Any] = {**means_of(scores), "signs": sign_shares(scores)}
    found |= {"examples": len(scores), "empty": scores.empty, "truncated": scores.truncated}
    if with_groups and scores.groups:
        found["groups"] = {k: _describe(part, False) for k, part in scores.by_group().items()}
    return found
