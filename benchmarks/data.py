"""Reading the public data sets, which are not part of the project. See docs/performance.md."""

import json
from pathlib import Path
from typing import Any

import numpy as np

DEFAULT_FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data"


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
