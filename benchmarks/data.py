"""Reading the public data sets, which are not part of the project. See docs/performance.md."""

import json
from pathlib import Path
from typing import Any

import numpy as np

DEFAULT_FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data"

NUMBERED_WORDS = [f"w{number}" for number in range(8000)]  # the vocabulary of random weights
_WORDS = (  # noqa: SIM905
    "the the the and and with that this a of to in on for was will not council river bridge "
    "market school winter engine doctor village minister report train opened closed said voted "
    "found repaired slowly never again early northern quiet old nine several Monday harbour"
).split()


def rows_of(
    name: str, folder: Path | None, limit: int | None, numbered: bool = False
) -> list[dict[str, Any]]:
    """A sample of a data set. Without the folder, made-up rows with the lengths of news text."""
    if folder is not None and folder.is_dir():
        return read_rows(folder / f"{name}.jsonl", limit)
    rng, words = np.random.default_rng(0), NUMBERED_WORDS if numbered else _WORDS

    def sentence(length: float) -> str:
        return " ".join(words[k] for k in rng.integers(len(words), size=3 + int(length)))

    rows = []
    for length in rng.gamma(3, 7, limit or 547):
        prediction, *references = (sentence(length * rng.uniform(0.8, 1.2)) for _ in range(10))
        rows.append(
            {"prediction": prediction, "reference": references[0], "references": references}
        )
    return rows


def read_rows(path: Path, limit: int | None = None) -> list[dict[str, Any]]:
    """All rows of a JSONL file, or a seeded sample of `limit` in file order."""
    with path.open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    if limit is None or limit >= len(rows):
        return rows
    return [rows[i] for i in sorted(np.random.default_rng(0).choice(len(rows), limit, False))]


def column(rows: list[dict[str, Any]], name: str) -> list[Any]:
    return [row[name] for row in rows]


def mean_pearson(f1: Any, rows: list[dict[str, Any]]) -> float:
    """Pearson's r with the human scores within each language pair, then the mean."""
    human, pairs = np.array(column(rows, "human")), np.array(column(rows, "pair"))
    values = np.asarray(f1, dtype=np.float64)
    within = [np.corrcoef(values[pairs == p], human[pairs == p])[0, 1] for p in np.unique(pairs)]
    return float(np.mean(within))
