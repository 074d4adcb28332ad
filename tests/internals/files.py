"""What the tests of the commands, the tables and the pages need of private modules."""

import torchbertscore.analysis.report.selection
import torchbertscore.io.files
from torchbertscore.analysis.ranking import System, rank_systems
from torchbertscore.analysis.report import write_report
from torchbertscore.analysis.report.selection import MAX_COLOURED, MAX_LISTED, select
from torchbertscore.cli.arguments import build_parser
from torchbertscore.cli.main import checked_texts, main
from torchbertscore.inputs import Examples
from torchbertscore.io.files import File, read_file, split_lines
from torchbertscore.io.tables import Column, read_table
from torchbertscore.review.runs import Moment, RunKeeper

__all__ = ["MAX_COLOURED", "MAX_LISTED", "main", "select", "write_report"]


def examples(predictions, references, *labels):
    """What `texts_of` gives for a system. The labels are its ids, groups and sources."""
    return Examples(predictions, list(map(tuple, references)), *labels)


def texts_of(line):
    """Each system's examples, as a command reads them before it looks for an encoder."""
    return checked_texts(build_parser().parse_args(line.split()))


def cells_of(path, columns, data=None):
    """The named columns of each row of a file, or of bytes that stand for it."""
    file = read_file(path) if data is None else File(path, data)
    columns = [Column([name]) for name in columns]
    rows = zip(*map(read_table(file, columns).cells, columns), strict=True)
    return [[cell.value for cell in row] for row in rows]


def lines_of(data):
    return split_lines(File("f", data).text())


def save_run(folder, epochs, scorer):
    """A run folder with these `Scores` at the steps 5, 10 and so on, made with no trainer."""
    run = RunKeeper(folder).run
    for epoch, scores in enumerate(epochs):
        run.add(scores, scorer.settings, "f1", Moment("fit", 5 * epoch + 5, epoch))


def write_run(path, epochs, scorer):
    """The report of a run with these `Scores`, and its address."""
    systems = [System(f"epoch {k}", [scores], [k + 1]) for k, scores in enumerate(epochs)]
    ranking = rank_systems(systems, "f1", 0.95, is_curve=True)
    write_report(path, {system.name: system.runs[0] for system in systems}, scorer, ranking)
    return path.as_uri()


def lower_the_unpacking_limit(monkeypatch, size):
    monkeypatch.setattr(torchbertscore.io.files, "MAX_UNPACKED_BYTES", size)


def lower_the_reports_rows(monkeypatch, rows):
    monkeypatch.setattr(torchbertscore.analysis.report.selection, "MAX_LISTED", rows)
