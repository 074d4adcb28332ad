"""A ranking as a table: in text, Markdown, LaTeX or CSV, with users' names escaped for each."""

import csv
import io
import json
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torchbertscore.analysis.ranking import Ranking, Standing
from torchbertscore.results.signature import definition
from torchbertscore.settings import check_count
from torchbertscore.text.cells import escaped

Cells = list[list[str]]  # the header first

_BAR = 24  # characters
_MOST_DIGITS = 12


@dataclass(frozen=True)
class Numbers:
    """How scores are written."""

    digits: int | None = None
    percent: bool = False

    def __post_init__(self) -> None:
        if self.digits is not None and check_count("digits", self.digits, least=0) > _MOST_DIGITS:
            raise ValueError(f"digits is {self.digits}; expected at most {_MOST_DIGITS}")

    @property
    def scale(self) -> int:
        return 100 if self.percent else 1

    def text(self, score: float, sign: str = "") -> str:
        default = 2 if self.percent else 4
        digits = default if self.digits is None else int(self.digits)
        return f"{score * self.scale:{sign}z.{digits}f}"


_PLAIN = Numbers()


def title_of(measure: str) -> str:
    return measure.replace("_", " ").replace("f1", "F1")


def interval_title(measure: str, confidence: float) -> str:
    return f"{100 * confidence:g}% interval of {title_of(measure)}"


def gap_title(ranking: Ranking) -> str:
    return "vs baseline" if ranking.against else "vs best"


def interval_text(low: float, high: float, numbers: Numbers = _PLAIN) -> str:
    """One example, or examples that all score alike, say nothing of the spread."""
    return f"{numbers.text(low)} to {numbers.text(high)}" if low < high else "n/a"


def cells_of(ranking: Ranking, numbers: Numbers = _PLAIN, for_print: bool = False) -> Cells:
    """For print, the table leaves out the steps, the p-values, and a count that all rows share."""
    rows, baseline = ranking.systems, ranking.against or ranking.best
    rivals = [] if for_print else _rivals(ranking)
    counts = {row.runs for row in rows}
    has_runs = len(counts) > 1 if for_print else counts != {1}
    has_steps = not (for_print or ranking.is_curve) and any(row.steps for row in rows)

    def marked(text: str, p_value: float) -> str:
        return f"{text}*" if ranking.is_significant(p_value) else text

    def row_of(row: Standing) -> list[tuple[str, str]]:
        cells = [("epoch" if ranking.is_curve else "system", row.name)]
        if has_runs:
            cells.append(("runs", str(row.runs)))
        if has_steps:
            title = "best step" if ranking.picked_with else "step"
            cells.append((title, ", ".join(map(str, row.steps))))
        for measure, mean in row.means.items():
            spread = f" ± {numbers.text(row.deviations[measure])}" if row.deviations else ""
            cells.append((title_of(measure), numbers.text(mean) + spread))
        interval = interval_title(ranking.measure, ranking.confidence)
        gap = "baseline" if ranking.against else "best"
        if row.name != baseline:
            gap = marked(numbers.text(row.difference, "+"), row.holm_p_values[baseline])
        cells += [(interval, interval_text(*row.interval, numbers)), (gap_title(ranking), gap)]
        tests = {name: marked(f"{p:.4f}", p) for name, p in row.holm_p_values.items()}
        title = f"p {gap_title(ranking)}" if ranking.is_curve or ranking.against else "p vs {}"
        return cells + [(title.format(name), tests.get(name, "")) for name in rivals]

    table = list(map(row_of, rows))
    return [[title for title, _ in table[0]], *([text for _, text in row] for row in table)]


def note_on(ranking: Ranking, numbers: Numbers = _PLAIN) -> str:
    """The caption: what was measured, and what the figures mean."""
    rows, fields = ranking.systems, definition(ranking.signature)
    encoder, counts = fields.get("model", "an unknown encoder"), {row.runs for row in rows}
    setup = [f"{encoder} at layer {fields.get('layer')}"]
    if fields.get("idf", "no") != "no":
        setup.append("idf weights")
    is_rescaled = fields.get("baseline", "no") != "no"
    noun = "example" if ranking.examples == 1 else "examples"
    examples = " ".join(filter(None, [f"{ranking.examples:,}", ranking.split, noun]))
    sentences = [
        f"BERTScore{' (%)' if numbers.percent else ''} on {examples}, with {' and '.join(setup)}, "
        f"{'rescaled' if is_rescaled else 'not rescaled'}."
    ]
    if counts != {1}:
        seeds = f"{max(counts)} seeds" if len(counts) == 1 else "the seeds"
        sentences.append(
            f"Scores are the mean ± standard deviation over {seeds}, and the interval allows for "
            "both the seeds and the examples."
        )
    if tests := sum(len(row.holm_p_values) for row in rows):
        methods = "a paired, two-sided permutation test"
        if counts != {1}:
            methods += " over the examples and a t-test over the seeds"
        if tests > 1:
            methods += f", with Holm's correction for {tests} tests"
        sentences.append(
            f"A star marks a gap in {title_of(ranking.measure)} that is significant at "
            f"{1 - ranking.confidence:.3g}, by {methods}."
        )
    if ranking.picked_with:
        others = [] if [*ranking.picked_with] == [encoder] else ranking.picked_with
        means = f" with {' or '.join(others)}" if others else ""
        sentences.append(
            f"Each run's best epoch was picked{means} on these same examples, so its score is "
            "optimistic."
        )
    elif ranking.is_curve and len(rows) > 1 and not ranking.against:
        sentences.append("The best row was picked on these same examples, so it is optimistic.")
    if any(row.interval[0] == row.interval[1] for row in rows):
        sentences.append("An interval needs examples whose scores differ.")
    return " ".join([*sentences, f"Signature: {ranking.short_signature}"])


def _rivals(ranking: Ranking) -> list[str]:
    tested = {name for row in ranking.systems for name in row.holm_p_values}
    return [row.name for row in ranking.systems if row.name in tested]


def as_text(ranking: Ranking, numbers: Numbers) -> str:
    table = [list(map(escaped, row)) for row in cells_of(ranking, numbers)]
    for column in range(len(table[0])):
        if any(row[column].endswith("*") for row in table[1:]):  # the digits stay in line
            for row in table:
                row[column] += "" if row[column].endswith("*") else " "
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in table]
    if ranking.is_curve:
        means = [row.mean for row in ranking.systems]
        span = max(means) - min(means) or 1
        for number, mean in enumerate(means, 1):
            lines[number] += "  " + "#" * (_BAR + round((_BAR - 1) * (mean - max(means)) / span))
    note = textwrap.fill(escaped(note_on(ranking, numbers)), 100, break_on_hyphens=False)
    return "\n".join([*map(str.rstrip, lines), "", note, escaped(ranking.signature)])


def as_markdown(ranking: Ranking, numbers: Numbers) -> str:
    def literal(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$!#:@])", r"\\\1", one_line(text))

    header, *rows = _for_print(ranking, numbers, literal, "**{}**")
    rule = [":--", *["--:"] * (len(header) - 1)]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    code = f"    {one_line(ranking.signature)}"
    return "\n".join([*lines, "", literal(note_on(ranking, numbers)), "", code])


_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]`"}  # no optional argument, no ligature
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "*": "$^*$",
        "±": r"$\pm$",
    }
)


def as_latex(ranking: Ranking, numbers: Numbers) -> str:
    """It needs booktabs. In a paper that loads graphicx, a table that is too wide shrinks."""

    def literal(text: str) -> str:
        text = re.sub("-(?=-)", "-{}", one_line(text).translate(_LATEX))
        return re.sub(r"(?<!\S)-(?=\d)", "$-$", text)

    def cell(text: str) -> str:
        """A deviation is small, and a star takes no room, so that the digits stay in line."""
        text = re.sub(r" (\$\\pm\$) ([\d.]+)", r"{\\scriptsize\\,\1\\,\2}", text)
        return text.replace("$^*$", r"\rlap{$^*$}")

    header, *rows = _for_print(ranking, numbers, literal, "\\textbf{{{}}}")
    lines = [
        f"% {one_line(ranking.signature)}",
        r"% Needs \usepackage{booktabs}. With graphicx, the table shrinks if it is too wide.",
        r"\begin{table}",
        r"\centering\small",
        r"\providecommand{\resizebox}[3]{#3}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        r"\setlength{\tabcolsep}{5pt}%",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\toprule",
        " & ".join(title[:1].upper() + title[1:] for title in header[:-1]) + rf" & {header[-1]} \\",
        r"\midrule",
        *(" & ".join([name, *map(cell, rest)]) + r" \\" for name, *rest in rows),
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\caption{{{literal(note_on(ranking, numbers))}}}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def _for_print(
    ranking: Ranking, numbers: Numbers, literal: Callable[[str], str], bold: str
) -> Cells:
    """The cells, escaped, and with the best mean in bold."""
    table = cells_of(ranking, numbers, for_print=True)
    column = table[0].index(title_of(ranking.measure))
    best = 1 + [row.name for row in ranking.systems].index(ranking.best)
    table = [list(map(literal, row)) for row in table]
    mean, space, deviation = table[best][column].partition(" ")
    table[best][column] = bold.format(mean) + space + deviation
    return table


def as_csv(ranking: Ranking, numbers: Numbers) -> str:
    """One number a cell."""

    def number(score: float) -> float:
        return score * numbers.scale if numbers.digits is None else float(numbers.text(score))

    measure, rivals, baseline = ranking.measure, _rivals(ranking), ranking.against or ranking.best
    rows: list[dict[str, Any]] = [
        {"system": row.name, "runs": row.runs, "steps": row.steps or None}
        | {str(name): number(mean) for name, mean in row.means.items()}
        | {f"{name}_sd": row.deviations and number(row.deviations[name]) for name in row.means}
        | {f"{measure}_low": number(row.interval[0]), f"{measure}_high": number(row.interval[1])}
        | {gap_title(ranking).replace(" ", "_"): number(row.difference)}
        | {"significant": ranking.is_significant(row.holm_p_values.get(baseline, 1))}
        | {f"holm_p_vs_{name}": row.holm_p_values.get(name) for name in rivals}
        for row in ranking.systems
    ]
    return spreadsheet([rows[0], *(row.values() for row in rows)], lineterminator="\n").rstrip("\n")


# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
# The repeats are possessive, so that a long text takes linear time.
_NOT_TEXT = re.compile(
    r"""[\t\r'] | \s*+[=+\-@\uff1d\uff0b\uff0d\uff20] | \s*+(true|false|\#n/a)\s*+$
    | [\s$\u20ac\u00a3(.]*+\d[\d\s.,:/%()e+-]*+([ap]m)?\s*+$
    | [\d\s,./-]*+(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}
      [\s,./-]*+\d[\d\s,./-]*+$""",
    re.IGNORECASE | re.VERBOSE,
)


def spreadsheet(rows: Iterable[Iterable[Any]], **dialect: Any) -> str:
    """CSV or TSV in which text stays text."""
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, **dialect)
    writer.writerows(map(_cell, row) for row in rows)
    return file.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        is_single = len(value) == 1 and not isinstance(value[0], dict)  # records are always JSON
        value = value[0] if is_single else json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return f"'{value}" if _NOT_TEXT.match(value) else value
    return round(value, 7) if isinstance(value, float) else value


def one_line(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in unicodedata.normalize("NFC", text))


FORMATS = {"text": as_text, "markdown": as_markdown, "latex": as_latex, "csv": as_csv}
