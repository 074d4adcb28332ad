"""One self-contained HTML page: the summary, the distribution and the examples."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from html import escape
from importlib.resources import files

import numpy as np

from torchbertscore.analysis.ranking import Ranking, as_cells
from torchbertscore.io.files import PathLike, write_whole
from torchbertscore.results.alignment import coloured_sides
from torchbertscore.results.scores import Scores, values_of
from torchbertscore.scorer import Scorer
from torchbertscore.settings import MEASURES

MAX_LISTED = 10_000  # examples in all: a browser slows down beyond that
MAX_ALIGNED = 1_000  # each is embedded a second time

_COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#ca8a04", "#db2777", "#475569")


def write_report(
    path: PathLike,
    systems: Mapping[str, Scores],
    scorer: Scorer | None,
    ranking: Ranking | None = None,
) -> None:
    """Without a scorer, the examples are shown without alignments."""
    style, script = (
        (files(__package__) / name).read_text(encoding="utf-8")
        for name in ("report.css", "report.js")
    )
    first = next(iter(systems.values()))
    body = [f'<h1>BERTScore report</h1><p class="signature">{escape(first.signature)}</p>']
    if ranking is not None:
        body += [
            "<h2>Ranking</h2>",
            _table(as_cells(ranking)),
            '<p class="note">Paired, two-sided p-values, not adjusted for their number.</p>',
        ]
    body += ["<h2>Summary</h2>", _summary(systems)]
    body += ["<h2>Distribution of F1</h2>", _histogram(systems)]
    body += ["<h2>Examples</h2>", _examples(systems, scorer)]
    # The browser runs our script alone and fetches nothing, whatever the texts hold.
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{allowed}'"
    with write_whole(path) as file:
        file.write(
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>BERTScore report</title><style>{style}</style></head>\n"
            f"<body>{''.join(body)}<script>{script}</script></body></html>\n"
        )


def _table(cells: Sequence[Sequence[str]]) -> str:
    header = "".join(f"<th>{escape(cell)}</th>" for cell in cells[0])
    rows = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in cells[1:])
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<div class="wide"><table class="figures"><tr>{header}</tr>{body}</table></div>'


def _summary(systems: Mapping[str, Scores]) -> str:
    cells = [["", "examples", "precision", "recall", "F1", "95% interval", "empty", "truncated"]]
    for name, scores in systems.items():
        groups = {f"\u2003{label}": part for label, part in scores.by_group().items()}
        for label, part in ({name: scores} | groups).items():
            means = [f"{part.mean(measure):.4f}" for measure in MEASURES]
            interval = "{:.4f} to {:.4f}".format(*part.interval())
            counts = [str(part.empty), str(part.truncated)]
            cells.append([label, f"{len(part):,}", *means, interval, *counts])
    return _table(cells)


def _histogram(systems: Mapping[str, Scores]) -> str:
    values = {name: values_of(scores, "f1") for name, scores in systems.items()}
    pooled = np.concatenate(list(values.values()))
    # A few empty texts must not squeeze all the rest into one bar.
    low, high = np.quantile(pooled, 0.005, method="lower"), pooled.max()
    edges = np.linspace(min(low, high - 0.01), high, 41)
    counts = {k: np.histogram(v.clip(edges[0], high), edges)[0] for k, v in values.items()}
    tallest = max(int(count.max()) for count in counts.values())
    shapes, legend = [], []
    for number, (name, count) in enumerate(counts.items()):
        colour = _COLOURS[number % len(_COLOURS)]
        steps = "".join(f"V{170 - 160 * n / tallest:.1f}h22" for n in count)
        shapes.append(
            f'<path d="M50 170{steps}V170" stroke="{colour}" stroke-width="1.5" fill="{colour}" '
            f'fill-opacity="{0.25 / len(counts):.2f}"/>'
        )
        legend.append(f'<span><b style="color:{colour}">&#9632;</b> {escape(name)}</span>')
    for step in range(0, 41, 8):
        sign = "&#8804; " if step == 0 and pooled.min() < edges[0] else ""
        label = f"{sign}{edges[step]:.3f}"
        shapes.append(f'<text x="{50 + 22 * step}" y="190" text-anchor="middle">{label}</text>')
    shapes += [
        f'<text x="42" y="{y}" text-anchor="end">{n}</text>' for y, n in ((14, tallest), (172, 0))
    ]
    return (
        '<svg viewBox="0 0 960 200" role="img" aria-label="Number of examples by F1">'
        f'<path d="M50 10V170H930" fill="none" stroke="#94a3b8"/>{"".join(shapes)}</svg>'
        f'<p class="legend">{"".join(legend)}</p>'
    )


def _examples(systems: Mapping[str, Scores], scorer: Scorer | None) -> str:
    listed, aligned = MAX_LISTED // len(systems), MAX_ALIGNED // len(systems) if scorer else 0
    first = next(iter(systems.values()))
    labels = {"system": len(systems) > 1, "group": first.groups is not None}
    rows: list[tuple[float, str]] = []
    for name, scores in systems.items():
        order = scores.f1.argsort(stable=True)[:listed].tolist()
        alignments = scorer.explain(scores.select(order[:aligned])) if scorer else []
        for place, row in enumerate(order):
            reference = scores.references[row][int(scores.best_reference[row])]
            texts = [
                f'<span dir="auto">{escape(text)}</span>' if text.strip() else "<i>(empty)</i>"
                for text in (scores.predictions[row], reference)
            ]
            if place < len(alignments):
                cut = " <i>(truncated)</i>" if scores.is_truncated[row] else ""
                texts = [side + cut for side in coloured_sides(alignments[place])]
            group = scores.groups[row] if scores.groups else None
            shown = {"system": name, "group": "" if group is None else group}
            cells = [scores.ids[row] if scores.ids else row + 1]
            cells += [shown[column] for column, wanted in labels.items() if wanted]
            cells += [f"{getattr(scores, measure)[row]:.4f}" for measure in MEASURES]
            figures = "".join(f"<td>{escape(str(cell))}</td>" for cell in cells)
            markup = figures + "".join(f'<td class="text">{text}</td>' for text in texts)
            rows.append((float(scores.f1[row]), f"<tr>{markup}</tr>\n"))
    columns = ["example", *(k for k, wanted in labels.items() if wanted), "P", "R", "F1"]
    header = "".join(
        f"<th{' aria-sort=ascending' if name == 'F1' else ''}><button>{name}</button></th>"
        for name in [*columns, "prediction", "best reference"]
    )
    notes = []
    if scorer:
        notes.append(
            '<mark class="made-up">Orange</mark> has no good match in the reference, and '
            '<mark class="missed">blue</mark> has none in the prediction. Hover for the best match.'
        )
    if len(first) > listed:
        notes.append(f"Each system's {listed:,} lowest examples are listed.")
    if scorer and len(first) > aligned:
        notes.append(f"Each system's {aligned:,} lowest are coloured.")
    return (
        f'<p class="note">{" ".join(notes)}</p><p><input id="search" type="search" '
        'placeholder="Search the examples" aria-label="Search"> <span id="count"></span></p>'
        f'<div class="wide"><table id="examples"><thead><tr>{header}</tr></thead><tbody>'
        f"{''.join(row for _, row in sorted(rows, key=lambda row: row[0]))}</tbody></table></div>"
        '<p><button id="more" hidden>Show more</button></p>'
    )
