"""`torchbertscore calibrate`."""

from argparse import Namespace
from importlib.util import find_spec

from torchbertscore.cli import reading
from torchbertscore.cli.arguments import setting_keywords
from torchbertscore.io.tables import Column, number, read_table
from torchbertscore.notices import warn
from torchbertscore.results.figures import save_figure
from torchbertscore.text.cells import label_in, references_in, text_in


def run(args: Namespace) -> None:
    if args.what == "layer":
        _layer(args)
        return
    corpus = _corpus(args)

    from torchbertscore import calibrate

    if args.what == "baseline":
        options = {"pairs": args.pairs, "seed": args.seed} | setting_keywords(args)
        baseline = calibrate.baseline(corpus=corpus, **options)
        baseline.save(args.output)
        print(f"Saved the baseline of {baseline.pairs} pairs to {args.output}")
    else:
        table = calibrate.idf(corpus=corpus, **setting_keywords(args))
        table.save(args.output)
        print(f"Saved the idf table of {table.documents} texts to {args.output}")


def _corpus(args: Namespace) -> list[str]:
    file = reading.read_input(args.corpus, args.encoding)
    if not (args.column or reading.is_table(file)):
        return [line for line in reading.read_lines(file, "--column") if line.strip()]
    column = [args.column] if args.column else ["text", *reading.REFERENCE]
    return [text for row in read_table(file, [column]) for text in references_in(row.cells, row)]


def _layer(args: Namespace) -> None:
    columns: dict[str, list[Column]] = {
        "pred": reading.columns_named(args.pred_column, reading.PREDICTION),
        "ref": reading.columns_named(args.ref_column, reading.REFERENCE),
        "human": [[args.human_column]],
    }
    if args.group_column:
        columns["group"] = [[args.group_column]]
    file = reading.read_input(args.data, args.encoding)
    roles = reading.read_roles(file, columns, {} if args.group_column else {"group": "pair"})
    rows = roles["pred"]
    preds = [text_in(row.cells[0], row.where, "the prediction") for row in rows]
    human = [number(row.cells[0], row.where, args.human_column) for row in roles["human"]]
    groups = [label_in(row.cells[0]) for row in roles.get("group", [])] or None
    target = reading.references_of(roles["ref"], rows, args.ref_lists)

    from torchbertscore import calibrate

    calibrate.rows_by_group(human, groups, [row.where for row in rows])  # an error names the line
    found = calibrate.layer(
        preds=preds, target=target, human=human, groups=groups, **setting_keywords(args)
    )
    print(found)
    within = f", as the mean over {len(set(groups))} groups" if groups else ""
    print(f"Best: --num_layers {found.best}, r = {found.correlations[found.best]:.7f}{within}")
    if find_spec("matplotlib") is None:
        warn("the plot needs matplotlib, which the `plot` extra installs")
    else:
        save_figure(found.plot(), args.plot)
        print(f"Saved figure to file: {args.plot}")
