"""From the input flags to texts. Nothing here imports torch, so a bad file fails at once."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchbertscore.io.files import File, read_file, split_lines
from torchbertscore.io.tables import (
    BINARY_SUFFIXES,
    TABLE_SUFFIXES,
    Column,
    Row,
    looks_like_json,
    read_table,
)
from torchbertscore.notices import warn
from torchbertscore.text.cells import label_in, references_in, source_in, text_in

PREDICTION = ("prediction", "predictions", "candidate", "hypothesis", "pred", "cand", "hyp")
REFERENCE = ("reference", "references", "target", "ref", "refs")


@dataclass(frozen=True)
class Texts:
    systems: dict[str, list[str]]
    references: list[list[str]]
    ids: list[Any] | None = None
    groups: list[Any] | None = None
    sources: list[str] | None = None


def read_input(name: str, encoding: str | None) -> File:
    """A file, or standard input for "-"."""
    if name == "-":
        return File("standard input", sys.stdin.buffer.read(), encoding, "--encoding")
    return read_file(name, encoding, "--encoding")


def read_texts(args: Namespace) -> Texts:
    cands = [args.cand] if isinstance(args.cand, str) else args.cand
    if args.data is not None:
        if cands or args.ref:
            raise ValueError("give either --data, or -c and -r")
        return _from_table(args)
    if not cands or not args.ref:
        raise ValueError("give predictions and references with -c and -r, or a table with --data")
    if any(value for flag, value in vars(args).items() if flag.endswith("_column")):
        raise ValueError("column names go with --data; -c and -r read a text a line")
    names = [*cands, *args.ref]
    if not any(name == "-" or os.path.exists(name) or _looks_like_path(name) for name in names):
        warn(f"no file is named {names[0]!r:.40}, so -c and -r are taken as sentences")
        return Texts({cand: [cand] for cand in cands}, [args.ref])
    if names.count("-") > 1:
        raise ValueError("only one input can be - (standard input)")
    lines = {
        name: read_lines(read_input(name, args.encoding), "--data") for name in dict.fromkeys(names)
    }
    _match_lengths(lines)
    references = [list(texts) for texts in zip(*(lines[name] for name in args.ref), strict=True)]
    return Texts({name: lines[name] for name in cands}, references)


def _match_lengths(lines: dict[str, list[str]]) -> None:
    """Drop the blank lines that an editor left at the ends of files, and refuse other surplus."""
    shortest = min(lines, key=lambda name: len(lines[name]))
    count = len(lines[shortest])
    for name, texts in lines.items():
        if any(text.strip() for text in texts[count:]):
            raise ValueError(
                f"{name} has {len(texts)} lines and {shortest} has {count}; "
                "each line must have its counterpart, and an empty line counts"
            )
        if len(texts) > count:
            warn(
                f"{shortest} has {count} lines, so the blank lines after that in {name} are skipped"
            )
            del texts[count:]
    while all(len(texts) > 1 and not texts[-1].strip() for texts in lines.values()):
        for texts in lines.values():
            texts.pop()


def read_lines(file: File, table_flag: str) -> list[str]:
    """A text a line. `table_flag` is what to advise if the file is a table."""
    if file.suffix in BINARY_SUFFIXES:
        raise ValueError(f"{file.name} is a table, and has no lines; read it with {table_flag}")
    text = file.text()
    if not text:
        raise ValueError(f"{file.name} is empty")
    if file.suffix in TABLE_SUFFIXES or looks_like_json(text):
        warn(
            f"{file.name} looks like JSON or a table, but each whole line is taken as a text; "
            f"to read its columns, use {table_flag}"
        )
    lines = [
        text_in(line.lstrip("\ufeff"), f"{file.name}, line {number}", "the text")
        for number, line in enumerate(split_lines(text), 1)  # joined files keep their marks
    ]
    if stray := [number for number, line in enumerate(lines, 1) if "\r" in line.strip()]:
        warn(f"{file.name}, line {stray[0]}: a CR without an LF is taken as part of the line")
    return lines


def _looks_like_path(name: str) -> bool:
    """One word with a slash or an extension; or several, in a folder or with a data suffix."""
    if not name.isascii() and not re.search(r"[/\\]|\.[A-Za-z]\w*$", name):
        return False
    if re.fullmatch(r"\S*([/\\]\S*|\.[A-Za-z][\w-]*|[A-Za-z]\.\d+)", name):
        return True
    has_suffix = re.search(
        r"\S\.(txt|csv|tsv|jsonl?|hyp|ref|out|parquet|xlsx|gz)$", name, re.IGNORECASE
    )
    in_folder = os.path.isdir(os.path.dirname(name)) and bool(os.path.basename(name))
    return bool(has_suffix) or in_folder


def _from_table(args: Namespace) -> Texts:
    file = read_input(args.data, args.encoding)
    asked = [args.pred_column] if isinstance(args.pred_column, str) else args.pred_column
    preds: list[Column] = [[column] for column in asked] if asked else [PREDICTION]
    refs = reference_columns(args)
    others = [name for name in (args.id_column, args.group_column, args.source_column) if name]
    rows = read_table(file, [*preds, *refs, *([name] for name in others)])
    place_of = {name: place for place, name in enumerate(others, len(preds) + len(refs))}

    systems: dict[str, list[str]] = {}
    for place, column in enumerate(preds):
        first = rows[0].cells[place]
        # An object of texts holds one for each system.
        for system in first if isinstance(first, dict) and first else [None]:
            key = system or (column[0] if asked else Path(file.name.removesuffix(".gz")).stem)
            systems[key] = [_system_text(row, place, system, column[0]) for row in rows]
    references = [references_in(row.cells[len(preds) :][: len(refs)], row.where) for row in rows]
    ids = groups = sources = None
    if name := args.id_column:
        ids = _ids(rows, place_of[name])
    if name := args.group_column:
        groups = [label_in(row.cells[place_of[name]]) for row in rows]
    if name := args.source_column:  # never scored, so a row may lack it
        sources = [source_in(row.cells[place_of[name]] or "", row.where, name) for row in rows]
    return Texts(systems, references, ids, groups, sources)


def reference_columns(args: Namespace) -> list[Column]:
    return [[column] for column in args.ref_column] if args.ref_column else [REFERENCE]


def _system_text(row: Row, place: int, system: str | None, column: str) -> str:
    cell = row.cells[place]
    if system is not None:
        cell, column = cell.get(system) if isinstance(cell, dict) else None, f"{column}.{system}"
    return text_in(cell, row.where, column)


def _ids(rows: Sequence[Row], place: int) -> list[Any]:
    ids = [label_in(row.cells[place]) for row in rows]
    if None in ids:
        raise ValueError(f"{rows[ids.index(None)].where}: the id is empty")
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", str(label)) for label in ids):
        return [int(str(label)) for label in ids]  # the same from CSV as from JSONL
    return ids
