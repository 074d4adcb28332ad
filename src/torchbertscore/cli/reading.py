"""From the input flags to texts. Nothing here imports torch, so a bad file fails at once."""

import ast
import json
import os
import re
import sys
import unicodedata
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchbertscore.io.files import decode, read_text, split_lines
from torchbertscore.io.tables import Column, Row, read_table

PREDICTION = ("prediction", "predictions", "candidate", "hypothesis", "pred", "cand", "hyp")
REFERENCE = ("reference", "references", "target", "ref", "refs")


@dataclass(frozen=True)
class Texts:
    systems: dict[str, list[str]]
    references: list[list[str]]
    ids: list[Any] | None = None
    groups: list[Any] | None = None


def read_source(name: str, encoding: str | None) -> tuple[str, str]:
    """The text of a file or of standard input, and what to call it."""
    if name == "-":
        return decode(sys.stdin.buffer.read(), "standard input", encoding), "standard input"
    return read_text(name, encoding), name


def read_texts(args: Namespace) -> Texts:
    cands = [args.cand] if isinstance(args.cand, str) else args.cand
    if args.data is not None:
        if cands or args.ref:
            raise ValueError("give either --data, or -c and -r")
        return _from_table(args)
    if not cands or not args.ref:
        raise ValueError("give predictions and references with -c and -r, or a table with --data")
    if args.pred_column or args.ref_column or args.id_column or args.group_column:
        raise ValueError("column names go with --data; -c and -r read a text a line")
    names = [*cands, *args.ref]
    if not any(name == "-" or os.path.exists(name) or _looks_like_path(name) for name in names):
        return Texts({cand: [cand] for cand in cands}, [args.ref])
    if names.count("-") > 1:
        raise ValueError("only one input can be - (standard input)")
    lines = {name: read_lines(name, args.encoding) for name in dict.fromkeys(names)}
    for name in names:
        if len(lines[name]) != len(lines[names[0]]):
            raise ValueError(
                f"{names[0]} has {len(lines[names[0]])} lines and {name} has {len(lines[name])}; "
                "each line must have its counterpart, and an empty line counts"
            )
    # Blank lines that end every file are an editor's, and no example.
    while all(len(texts) > 1 and not texts[-1].strip() for texts in lines.values()):
        for texts in lines.values():
            texts.pop()
    references = [list(texts) for texts in zip(*(lines[name] for name in args.ref), strict=True)]
    return Texts({name: lines[name] for name in cands}, references)


def read_lines(name: str, encoding: str | None) -> list[str]:
    text, shown = read_source(name, encoding)
    if not text:
        raise ValueError(f"{shown} is empty")
    return [line.lstrip("\ufeff") for line in split_lines(text)]  # joined files keep their marks


def _looks_like_path(name: str) -> bool:
    """One word with a slash or an extension; or several, in a folder or with a data suffix."""
    if not name.isascii() and not re.search(r"[/\\]|\.[A-Za-z]\w*$", name):
        return False
    if re.fullmatch(r"\S*([/\\]\S*|\.[A-Za-z][\w-]*|[A-Za-z]\.\d+)", name):
        return True
    has_suffix = re.search(r"\S\.(txt|csv|tsv|jsonl?|hyp|ref|out)$", name, re.IGNORECASE)
    in_folder = os.path.isdir(os.path.dirname(name)) and bool(os.path.basename(name))
    return bool(has_suffix) or in_folder


def _from_table(args: Namespace) -> Texts:
    text, name = read_source(args.data, args.encoding)
    asked = [args.pred_column] if isinstance(args.pred_column, str) else args.pred_column
    preds: list[Column] = [[column] for column in asked] if asked else [PREDICTION]
    refs = reference_columns(args)
    labels = [[column] for column in (args.id_column, args.group_column) if column]
    rows = read_table(text, name, [*preds, *refs, *labels])
    systems: dict[str, list[str]] = {}
    for place, column in enumerate(preds):
        first = rows[0].cells[place]
        # An object of texts holds one for each system.
        for system in first if isinstance(first, dict) else [None]:
            key = system or (column[0] if asked else Path(name).stem)
            systems[key] = [_system_text(row, place, system, column[0]) for row in rows]
    return Texts(
        systems,
        [references_in(row, slice(len(preds), len(preds) + len(refs))) for row in rows],
        _ids(rows, len(preds) + len(refs)) if args.id_column else None,
        [label_in(row.cells[-1]) for row in rows] if args.group_column else None,
    )


def reference_columns(args: Namespace) -> list[Column]:
    return [[column] for column in args.ref_column] if args.ref_column else [REFERENCE]


def _system_text(row: Row, place: int, system: str | None, column: str) -> str:
    cell = row.cells[place]
    if system is not None:
        cell, column = cell.get(system) if isinstance(cell, dict) else None, f"{column}.{system}"
    return text_in(cell, row.where, column)


def text_in(cell: Any, where: str, column: str) -> str:
    if not isinstance(cell, str):
        raise ValueError(f"{where}: {column} is {json.dumps(cell)[:60]}; expected a string")
    return cell


def references_in(row: Row, places: slice) -> list[str]:
    """A row's references. Among several, a blank cell is no reference."""
    found: list[Any] = []
    for cell in row.cells[places]:
        if isinstance(cell, str) and re.fullmatch(r"""(?s)\[(['"]).*['"]\]""", cell):
            cell = _list_in(cell)
        found += cell.values() if isinstance(cell, dict) else cell if type(cell) is list else [cell]
    if len(found) > 1:
        found = [c for c in found if c is not None and str(c).strip()] or found[:1]
    if not found:
        raise ValueError(f"{row.where}: the list of references is empty")
    return [text_in(cell, row.where, "a reference") for cell in found]


def _list_in(cell: str) -> Any:
    """A list of references in one cell: JSON, a Python list, or a NumPy array without commas."""
    with suppress(ValueError):
        return json.loads(cell)
    quoted = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
    if re.fullmatch(rf"\[(?:(?:{quoted})[,\s]*)+\]", cell):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(text) for text in re.findall(quoted, cell)]
    return cell


def label_in(cell: Any) -> int | str | None:
    if cell is None or type(cell) is int:
        return cell
    label = unicodedata.normalize("NFC", str(cell).strip())
    return re.sub(r"^(-?\d+)\.0$", r"\1", label) or None  # pandas' whole numbers


def _ids(rows: Sequence[Row], place: int) -> list[Any]:
    ids = [label_in(row.cells[place]) for row in rows]
    if None in ids:
        raise ValueError(f"{rows[ids.index(None)].where}: the id is empty")
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", str(label)) for label in ids):
        return [int(str(label)) for label in ids]  # the same from CSV as from JSONL
    return ids
