"""A ranking as a table: in text, Markdown, LaTeX or CSV, with users' names escaped for each."""

import io
import re
import textwrap
import unicodedata
from collections.abc import Callable
from typing import Any

from torchbertscore.analysis.ranking import Ranking, Standing
from torchbertscore.analysis.spreadsheet import write_rows

Cells = list[list[str]]  # the header first

_BAR = 24  # characters


def title_of(measure: str) -> str:
    return measure.replace("_", " ").replace("f1", "F1")


def interval_title(measure: str, confidence: float) -> str:
    return f"{100 * confidence:g}% interval of {title_of(measure)}"


def interval_text(low: float, high: float) -> str:
    """One example, or examples that all score alike, say nothing of the spread."""
    return f"{low:.4f} to {high:.4f}" if low < high else "n/a"


def cells_of(ranking: Ranking, with_p_values: bool = True) -> Cells:
    rivals = _rivals(ranking) if with_p_values else []

    def marked(text: str, p_value: float) -> str:
        return text + "*" * ranking.is_significant(p_value)

    def row_of(row: Standing) -> list[tuple[str, str]]:
        cells = [("epoch" if ranking.is_curve else "system", row.name)]
        if any(other.runs > 1 for other in ranking.systems):
            cells.append(("runs", str(row.runs)))
        if not ranking.is_curve and any(other.steps for other in ranking.systems):
            cells.append(("best step", ", ".join(map(str, row.steps))))
        for measure, mean in row.means.items():
            spread = f" ± {row.deviations[measure]:.4f}" if row.deviations else ""
            cells.append((title_of(measure), f"{mean:.4f}{spread}"))
        interval = interval_title(ranking.measure, ranking.confidence)
        p_values = row.holm_p_values
        gap = marked(f"{row.difference:+.4f}", p_values[ranking.best]) if p_values else "best"
        cells += [(interval, interval_text(*row.interval)), ("vs best", gap)]
        tests = {name: marked(f"{p:.4f}", p) for name, p in p_values.items()}
        title = "p vs best" if ranking.is_curve else "p vs {}"
        return cells + [(title.format(name), tests.get(name, "")) for name in rivals]

    rows = list(map(row_of, ranking.systems))
    return [[title for title, _ in rows[0]], *([text for _, text in row] for row in rows)]


def note_on(ranking: Ranking) -> str:
    """What the figures mean."""
    rows = ranking.systems
    note = f"{ranking.examples:,} example{'s' * (ranking.examples != 1)}."
    if tests := sum(len(row.holm_p_values) for row in rows):
        note += (
            f" A star marks a gap in {title_of(ranking.measure)} that is significant at "
            f"{1 - ranking.confidence:.3g}, by a paired, two-sided permutation test"
        )
        note += f" with Holm's correction for {tests} tests." if tests > 1 else "."
    if any(row.runs > 1 for row in rows):
        note += (
            " Several runs give their mean ± standard deviation, and a gap between two such systems"
            " must also pass Welch's t-test over the runs."
        )
    if any(row.steps for row in rows):
        note += " The best epoch was picked on these same examples, which flatters it."
    if any(row.interval[0] == row.interval[1] for row in rows):
        note += " An interval needs examples whose scores differ."
    return note


def _rivals(ranking: Ranking) -> list[str]:
    tested = {name for row in ranking.systems for name in row.holm_p_values}
    return [row.name for row in ranking.systems if row.name in tested]


def as_text(ranking: Ranking) -> str:
    table = [list(map(one_line, row)) for row in cells_of(ranking)]
    for column in range(len(table[0])):
        if any(row[column].endswith("*") for row in table[1:]):  # the digits stay in line
            for row in table:
                row[column] += "" if row[column].endswith("*") else " "
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in table]
    if ranking.is_curve:
        span = -min(row.difference for row in ranking.systems) or 1
        for number, epoch in enumerate(ranking.systems, 1):
            lines[number] += "  " + "#" * (_BAR + round((_BAR - 1) * epoch.difference / span))
    note = textwrap.fill(note_on(ranking), 100)
    return "\n".join([*map(str.rstrip, lines), "", note, ranking.signature])


def as_markdown(ranking: Ranking) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$!#:@])", r"\\\1", one_line(text))

    header, *rows = _for_print(ranking, escaped, "**{}**")
    rule = [":--", *["--:"] * (len(header) - 1)]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    code = f"    {one_line(ranking.signature)}"
    return "\n".join([*lines, "", escaped(note_on(ranking)), "", code])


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


def as_latex(ranking: Ranking) -> str:
    """A table that needs no package."""

    def escaped(text: str) -> str:
        text = re.sub("-(?=-)", "-{}", one_line(text).translate(_LATEX))
        return re.sub(r"(?<!\S)-(?=\d)", "$-$", text)

    header, *rows = _for_print(ranking, escaped, "\\textbf{{{}}}")
    lines = [
        f"% {one_line(ranking.signature)}",
        r"\begin{table}",
        r"\centering",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\hline",
        " & ".join(header) + r" \\ \hline",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\hline",
        r"\end{tabular}",
        rf"\caption{{BERTScore. {escaped(note_on(ranking))}}}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def _for_print(ranking: Ranking, escaped: Callable[[str], str], bold: str) -> Cells:
    """The table without its p-values, and with the best mean in bold."""
    table = cells_of(ranking, with_p_values=False)
    column = table[0].index(title_of(ranking.measure))
    best = 1 + [row.name for row in ranking.systems].index(ranking.best)
    table = [list(map(escaped, row)) for row in table]
    table[best][column] = bold.format(table[best][column])
    return table


def as_csv(ranking: Ranking) -> str:
    """One number a cell."""
    measure, rivals = ranking.measure, _rivals(ranking)
    rows: list[dict[str, Any]] = [
        {"system": row.name, "runs": row.runs, "steps": row.steps or None}
        | {str(name): mean for name, mean in row.means.items()}
        | {f"{name}_sd": row.deviations and row.deviations[name] for name in row.means}
        | {f"{measure}_low": row.interval[0], f"{measure}_high": row.interval[1]}
        | {"vs_best": row.difference}
        | {"significant": ranking.is_significant(row.holm_p_values.get(ranking.best, 1))}
        | {f"holm_p_vs_{name}": row.holm_p_values.get(name) for name in rivals}
        for row in ranking.systems
    ]
    file = io.StringIO()
    write_rows(file, [rows[0], *(row.values() for row in rows)], lineterminator="\n")
    return file.getvalue().rstrip("\n")


def one_line(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in unicodedata.normalize("NFC", text))


FORMATS = {"text": as_text, "markdown": as_markdown, "latex": as_latex, "csv": as_csv}
