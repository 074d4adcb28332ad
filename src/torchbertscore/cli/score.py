"""`torchbertscore score`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchbertscore.cli.reading import read_texts
from torchbertscore.cli.scoring import check_outputs, is_first_rank, score_systems, scorer_from
from torchbertscore.notices import warn

if TYPE_CHECKING:
    from torchbertscore.results.scores import Scores


def run(args: Namespace) -> None:
    suffix = Path(args.output or "").suffix.lower()
    if args.output and suffix not in (".jsonl", ".csv", ".tsv"):
        raise ValueError(f"--output is {args.output}; expected a .jsonl, .csv or .tsv file")
    check_outputs(args, args.output, args.report)
    texts = read_texts(args)
    if len(texts.systems) > 1:
        raise ValueError(
            f"the data holds several systems ({', '.join(texts.systems)}); name one as "
            "--pred_column COLUMN.SYSTEM, or use `torchbertscore compare`"
        )

    from torchbertscore.analysis.report import write_report
    from torchbertscore.analysis.spreadsheet import write_spreadsheet
    from torchbertscore.results.hashcode import hashcode
    from torchbertscore.results.scores import measures_of

    scorer = scorer_from(args, cache_bytes=None if args.report else 0)
    systems = score_systems(args, scorer, texts)
    (scores,) = systems.values()
    if not is_first_rank(args):
        return
    if scores.empty:
        warn(f"{scores.empty} of {len(scores)} examples have an empty prediction or reference")
    if suffix == ".jsonl":
        scores.save(args.output)
    elif args.output:
        write_spreadsheet(args.output, scores, "\t" if suffix == ".tsv" else ",")
    if args.report:
        write_report(args.report, systems, scorer, warnings=args.warnings)
    settings = scorer.settings
    code = hashcode(settings.model, settings.num_layers, settings, fast_tokenizer=False)
    measures = measures_of(scores)
    segments = zip(*(getattr(scores, measure).tolist() for measure in measures), strict=True)
    if args.json:
        result = describe(scores) | {"signature": scores.signature, "hash": code}
        if args.seg_level:
            result["segments"] = [dict(zip(measures, row, strict=True)) for row in segments]
        print(json.dumps(result))
        return
    print(code, _means(scores))
    for label, part in scores.by_group().items():
        print(f"{label} ({len(part)})", _means(part))
    for row in segments if args.seg_level else ():
        print("\t".join(f"{value:.6f}" for value in row))


def _means(scores: "Scores") -> str:
    from torchbertscore.results.scores import means_of

    labels = {"precision": "P", "recall": "R", "f1": "F1"}
    return " ".join(f"{labels.get(k, k)}: {mean:.6f}" for k, mean in means_of(scores).items())


def describe(scores: "Scores", with_groups: bool = True) -> dict[str, Any]:
    from torchbertscore.results.scores import means_of

    found: dict[str, Any] = means_of(scores)
    found |= {"examples": len(scores), "empty": scores.empty, "truncated": scores.truncated}
    if with_groups and scores.groups:
        found["groups"] = {k: describe(part, False) for k, part in scores.by_group().items()}
    return found
