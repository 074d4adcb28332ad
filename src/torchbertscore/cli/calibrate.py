"""`torchbertscore calibrate`."""

from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from torchbertscore.cli import reading
from torchbertscore.cli.scoring import check_outputs, settings_from
from torchbertscore.io.tables import MissingColumnError, number, read_table
from torchbertscore.notices import warn
from torchbertscore.results.figures import save_figure


def run(args: Namespace) -> None:
    if args.what == "layer":
        _layer(args)
        return
    check_outputs(args, args.output)
    corpus = _corpus(args)

    from torchbertscore import calibrate

    if args.what == "baseline":
        options = {"pairs": args.pairs, "seed": args.seed} | settings_from(args)
        baseline = calibrate.baseline(corpus=corpus, **options)
        baseline.save(args.output)
        print(f"Saved the baseline of {baseline.pairs} pairs to {args.output}")
    else:
        table = calibrate.idf(corpus=corpus, **settings_from(args))
        table.save(args.output)
        print(f"Saved the idf table of {table.documents} texts to {args.output}")


def _corpus(args: Namespace) -> list[str]:
    is_table = Path(args.corpus).suffix.lower() in (".jsonl", ".json", ".csv", ".tsv")
    if not (args.column or is_table):
        return [line for line in reading.read_lines(args.corpus, args.encoding) if line.strip()]
    column = [args.column] if args.column else ["text", *reading.REFERENCE]
    rows = read_table(*reading.read_source(args.corpus, args.encoding), [column])
    return [text for row in rows for text in reading.references_in(row, slice(1))]


def _layer(args: Namespace) -> None:
    check_outputs(args, args.plot)
    text, name = reading.read_source(args.data, args.encoding)
    refs = reading.reference_columns(args)
    columns = [[args.pred_column] if args.pred_column else reading.PREDICTION, [args.human_column]]
    try:
        rows = read_table(text, name, [*columns, *refs, [args.group_column or "pair"]])
        groups = [reading.label_in(row.cells[-1]) for row in rows]
    except MissingColumnError:
        if args.group_column:
            raise
        rows, groups = read_table(text, name, [*columns, *refs]), None
    preds = [reading.text_in(row.cells[0], row.where, "the prediction") for row in rows]
    human = [number(row.cells[1], row.where, args.human_column) for row in rows]
    target = [reading.references_in(row, slice(2, 2 + len(refs))) for row in rows]

    from torchbertscore import calibrate

    found = calibrate.layer(
        preds=preds, target=target, human=human, groups=groups, **settings_from(args)
    )
    print(found)
    within = f", as the mean over {len(set(groups))} groups" if groups else ""
    print(f"Best: --num_layers {found.best}, r = {found.correlations[found.best]:.7f}{within}")
    if find_spec("matplotlib") is None:
        warn("the plot needs matplotlib, which the `plot` extra installs")
    else:
        save_figure(found.plot(), args.plot)
        print(f"Saved figure to file: {args.plot}")
