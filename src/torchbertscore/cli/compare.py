"""`torchbertscore compare`."""

import json
from argparse import Namespace
from dataclasses import asdict

from torchbertscore.cli.reading import read_texts
from torchbertscore.cli.scoring import check_outputs, is_first_rank, score_systems, scorer_from
from torchbertscore.settings import check_confidence

_TOO_FEW = "compare needs two or more different systems, or the folder of a run"


def run(args: Namespace) -> None:
    check_outputs(args, args.report)
    check_confidence(args.confidence)
    if args.saved and (args.cand or args.ref or args.data):
        raise ValueError("give either saved scores, or texts with -c and -r or --data")
    texts = None if args.saved else read_texts(args)
    inputs = list(dict.fromkeys(texts.systems if texts else args.saved))
    if texts and len(inputs) < 2:
        raise ValueError(_TOO_FEW)
    if args.names and len(args.names) != len(inputs):
        raise ValueError(
            f"--names has {len(args.names)} names, and needs one for each of: {', '.join(inputs)}"
        )
    names = dict(zip(inputs, args.names or [], strict=False))

    from torchbertscore.analysis.ranking import rank_systems
    from torchbertscore.analysis.report import write_report
    from torchbertscore.analysis.systems import Saved, each_run, load_saved, named_systems
    from torchbertscore.analysis.tables import FORMATS

    # Saved scores need a model only to colour the report.
    wants_model = texts or (args.report and (args.model or args.lang))
    scorer = scorer_from(args) if wants_model else None
    if texts and scorer:
        found = Saved(named_systems(score_systems(args, scorer, texts), names))
    else:
        found = load_saved(inputs, names, args.measure, args.key)
    if not is_first_rank(args):
        return
    if len(each_run(found.systems)) < 2 and not found.is_curve:
        raise ValueError(_TOO_FEW)
    ranking = rank_systems(found.systems, args.measure, args.confidence, found.is_curve)
    if args.report:
        scorer = scorer or found.scorer()
        write_report(args.report, each_run(found.systems), scorer, ranking, args.warnings)
    print(json.dumps(asdict(ranking)) if args.json else FORMATS[args.format](ranking))
