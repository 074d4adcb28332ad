"""Baselines for rescaling, and the CSV format that they share with bert-score."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from torchbertscore.catalog import models
from torchbertscore.io.files import PathLike, read_file, write_whole
from torchbertscore.io.tables import Column, number_in, read_table

_COLUMNS = list(map(Column, [["LAYER"], ["P", "precision"], ["R", "recall"], ["F", "F1"]]))


def read_baselines(path: PathLike) -> dict[int, list[float]]:
    """Precision, recall and F1 by layer."""
    table: dict[int, list[float]] = {}
    for row in zip(*map(read_table(read_file(path), _COLUMNS).cells, _COLUMNS), strict=True):
        where, (layer, *values) = row[0].where, map(number_in, row)
        if layer < 0 or not layer.is_integer() or int(layer) in table:
            raise ValueError(f"{where}: LAYER is {layer:g}; expected each of 0, 1, 2... once")
        if not all(-1 <= value < 1 for value in values):
            raise ValueError(f"{where}: found {values}; a baseline lies from -1 to below 1")
        table[int(layer)] = values
    return table


def write_baselines(path: PathLike, rows: NDArray[np.float64]) -> None:
    with write_whole(path) as file:
        file.write("LAYER,P,R,F\n")
        for layer, values in enumerate(rows):
            file.write(f"{layer}," + ",".join(f"{value:.8f}" for value in values) + "\n")


def find_baselines(
    model: str, lang: str | None, path: PathLike | None, layers: range
) -> NDArray[np.float64]:
    """`[layers, 3]`, from the file if there is one, else from the catalog."""
    table: Mapping[int, list[float]]
    if path is not None:
        table = read_baselines(path)
    else:
        known = models.baselines(model)
        if lang is None and known:
            usual = "en" if "en" in known else min(known)
            raise ValueError(
                f"{model} needs a lang to rescale; pass lang={usual!r}. The catalog has "
                f"{', '.join(known)} for it"
            )
        if lang not in known:
            raise ValueError(
                f"{model} has no baseline for lang={lang!r}; the catalog has "
                f"{', '.join(known) or 'no language'} for it. Make a baseline with `torchbertscore "
                "calibrate baseline` and pass it as baseline_path, or set known_as if this is a "
                "copy of a catalog model"
            )
        table = dict(enumerate(known[lang]))
    for layer in layers:
        if layer not in table:
            raise ValueError(f"the baseline in {path or 'the catalog'} lacks layer {layer}")
    return np.array([table[layer] for layer in layers])


def rescale(raw: NDArray[np.float64], baseline: NDArray[np.float64] | None) -> NDArray[np.float64]:
    return raw if baseline is None else (raw - baseline) / (1 - baseline)
