"""`torchbertscore calibrate`."""

from argparse import Namespace
from importlib.util import find_spec
from itertools import chain

from torchbertscore.cli import reading
from torchbertscore.cli.arguments import setting_keywords
from torchbertscore.io.tables import Column, number_in, read_table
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
        return [line for line in map(text_in, reading.read_lines(file, "--column")) if line.strip()]
    column = Column([args.column] if args.column else ["text", *reading.USUAL_NAMES["ref"]])
    cells = read_table(file, [column]).cells(column)
    return [text for cell in cells for text in references_in([cell])]


def _layer(args: Namespace) -> None:
    roles = [reading.columns_for(args, role) for role in ("pred", "ref", "human", "group")]
    table = read_table(reading.read_input(args.data, args.encoding), list(chain(*roles)))
    (rows,), references, (ratings,), labels = (list(map(table.cells, own)) for own in roles)
    if not labels and table.has("pair"):
        labels = [table.cells(Column(["pair"]))]
    preds, human = list(map(text_in, rows)), list(map(number_in, ratings))
    groups = list(map(label_in, chain(*labels))) or None
    target = reading.references_of(references, [rows], args.ref_lists)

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
