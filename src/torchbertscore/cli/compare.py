"""`torchbertscore compare`."""

import json
from argparse import Namespace
from dataclasses import asdict

from torchbertscore.analysis import regressions
from torchbertscore.analysis.ranking import rank_systems
from torchbertscore.analysis.systems import Saved, each_run, load_saved, named_systems
from torchbertscore.analysis.tables import FORMATS
from torchbertscore.cli.arguments import is_first_rank
from torchbertscore.cli.preflight import TOO_FEW
from torchbertscore.cli.scoring import print_warnings, score_systems, scorer_from
from torchbertscore.report import write_report


def run(args: Namespace) -> None:
    inputs = list(dict.fromkeys(args.texts or args.saved))
    names = dict(zip(inputs, args.names or [], strict=False))
    # Saved scores need a model only to colour the report.
    wants_model = args.texts or (args.report and (args.model or args.lang))
    scorer = scorer_from(args) if wants_model else None
    if args.texts and scorer:
        found = Saved(named_systems(score_systems(args, scorer), names))
    else:
        found = load_saved(inputs, names, args.measure, args.key)
    if not is_first_rank(args):
        return
    runs = each_run(found.systems)
    if len(runs) < 2 and not found.is_curve:
        raise ValueError(TOO_FEW)
    print_warnings(runs)
    ranking = rank_systems(found.systems, args.measure, args.confidence, found.is_curve)
    if args.report:
        write_report(args.report, runs, scorer or found.scorer(), ranking, args.warnings)
    if not args.json:  # before a mistake in --between can cost the table
        print(FORMATS[args.format](ranking))
    losses = None
    if args.regressions or args.between:
        losses = regressions.between(runs, ranking, args.between, args.regressions or 10)
    if args.json:
        print(json.dumps(asdict(ranking) | {"regressions": losses and asdict(losses)}))
    elif losses:
        print(f"\n{regressions.as_text(losses)}")
