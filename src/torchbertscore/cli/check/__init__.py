"""`torchbertscore check`: prove the set-up on this machine."""

from argparse import Namespace

from torchbertscore.cli.reading import read_texts
from torchbertscore.cli.scoring import check_outputs


def run(args: Namespace) -> int:
    check_outputs(args)
    texts = read_texts(args) if args.cand or args.ref or args.data else None

    from torchbertscore.cli.check.report import check_and_print

    return 0 if check_and_print(args, texts) else 1
