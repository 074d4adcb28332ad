"""`torchbertscore show`."""

from argparse import Namespace
from pathlib import Path

from torchbertscore.cli.scoring import engine_from
from torchbertscore.io.files import write_whole
from torchbertscore.results.figures import save_figure
from torchbertscore.scorer import scorer_of


def run(args: Namespace) -> None:
    alignment = scorer_of(engine_from(args)).align(args.cand, args.ref)
    if Path(args.file).suffix.lower() == ".html":
        with write_whole(args.file) as file:
            file.write(f'<!doctype html><meta charset="utf-8">{alignment.to_html()}\n')
    else:
        save_figure(alignment.plot(), args.file)
    print(f"P: {alignment.precision:.6f} R: {alignment.recall:.6f} F1: {alignment.f1:.6f}")
    print(f"Saved figure to file: {args.file}")
