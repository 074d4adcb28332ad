"""`torchbertscore compare`."""

import json
from argparse import Namespace

from torchbertscore.cli.reading import read_texts
from torchbertscore.cli.scoring import check_outputs, is_first_rank, score_systems, scorer_from
from torchbertscore.settings import check_confidence


def run(args: Namespace) -> None:
    check_outputs(args, args.report)
    check_confidence(args.confidence)
    if args.saved and (args.cand or args.ref or args.data):
        raise ValueError("give either saved scores, or texts with -c and -r or --data")
    texts = None if args.saved else read_texts(args)
    if len(texts.systems if texts else set(args.saved)) < 2:
        raise ValueError("compare needs two or more different systems")

    from torchbertscore.analysis.ranking import as_text, rank_systems
    from torchbertscore.analysis.report import write_report
    from torchbertscore.results.scores import Scores

    # Saved scores need a model only to draw alignments, and only if one is named.
    wants_model = texts or (args.report and (args.model or args.lang))
    scorer = scorer_from(args) if wants_model else None
    if texts and scorer:
        systems = score_systems(args, scorer, texts)
    else:
        systems = {name: Scores.load(name) for name in args.saved}
    if not is_first_rank(args):
        return
    ranking = rank_systems(systems, args.measure, args.confidence)
    if args.report:
        write_report(args.report, systems, scorer, ranking)
    if args.json:
        print(json.dumps(vars(ranking) | {"systems": [vars(row) for row in ranking.systems]}))
    else:
        print(as_text(ranking))
