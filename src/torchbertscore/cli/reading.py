"""From the input flags to each system's texts. Nothing here imports torch."""

import os
import re
import reprlib
import sys
from argparse import Namespace
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from torchbertscore.cli.arguments import listed
from torchbertscore.io import tables
from torchbertscore.io.files import File, read_file, split_lines
from torchbertscore.io.tables import Column, Row, read_table
from torchbertscore.notices import warn
from torchbertscore.text.cells import label_in, list_in, references_in, source_in, text_in

PREDICTION = ("prediction", "predictions", "candidate", "hypothesis", "pred", "cand", "hyp")
REFERENCE = ("reference", "references", "target", "ref", "refs")

_LONGEST_PATH = 4096


class Texts(NamedTuple):
    """One system's examples."""

    predictions: list[str]
    references: list[list[str]]
    ids: list[Any] | None = None
    groups: list[Any] | None = None
    sources: list[str] | None = None

    def select(self, rows: Sequence[int]) -> "Texts":
        return Texts._make(column and [column[row] for row in rows] for column in self)


def read_input(name: str, encoding: str | None) -> File:
    """A file, or standard input for "-"."""
    if name == "-":
        return File("standard input", sys.stdin.buffer.read(), encoding, "--encoding")
    return read_file(name, encoding, "--encoding")


def read_texts(args: Namespace, needs_sources: bool) -> dict[str, Texts]:
    """Each system's examples, by its name."""
    if needs_sources and not args.source_column:
        raise ValueError(
            "--support scores each prediction against its source; give a table with --data, and "
            "name the sources with --source_column"
        )
    cands = listed(args.cand)
    if args.data is not None:
        if cands or args.ref:
            raise ValueError("give either --data, or -c and -r")
        return _from_table(args, needs_sources)
    if not cands or not args.ref:
        raise ValueError("give predictions and references with -c and -r, or a table with --data")
    if any(value for flag, value in vars(args).items() if flag.endswith("_column")):
        raise ValueError("column names go with --data; -c and -r read a text a line")
    names = [*cands, *args.ref]
    if not any(name == "-" or os.path.exists(name) or _looks_like_path(name) for name in names):
        warn(f"no file is named {names[0]!r:.40}, so -c and -r are taken as sentences")
        return {cand: Texts([cand], [args.ref]) for cand in cands}
    if names.count("-") > 1:
        raise ValueError("only one input can be - (standard input)")
    lines = {
        name: read_lines(read_input(name, args.encoding), "--data") for name in dict.fromkeys(names)
    }
    _match_lengths(lines)
    references = [list(texts) for texts in zip(*(lines[name] for name in args.ref), strict=True)]
    return {name: Texts(lines[name], references) for name in cands}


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
    if file.suffix in tables.BINARY_SUFFIXES:
        raise ValueError(f"{file.name} is a table, and has no lines; read it with {table_flag}")
    text = file.text()
    if not text:
        raise ValueError(f"{file.name} is empty")
    if file.suffix in tables.TABLE_SUFFIXES or tables.looks_like_json(text):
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
    if len(name) > _LONGEST_PATH:
        return False
    if not name.isascii() and not re.search(r"[/\\]|\.[A-Za-z]\w*$", name):
        return False
    if re.fullmatch(r"\S*([/\\]\S*|\.[A-Za-z][\w-]*|[A-Za-z]\.\d+)", name):
        return True
    has_suffix = re.search(
        r"\S\.(txt|csv|tsv|jsonl?|hyp|ref|out|parquet|xlsx|gz)$", name, re.IGNORECASE
    )
    in_folder = os.path.isdir(os.path.dirname(name)) and bool(os.path.basename(name))
    return bool(has_suffix) or in_folder


def _from_table(args: Namespace, needs_sources: bool) -> dict[str, Texts]:
    file = read_input(args.data, args.encoding)
    asked = listed(args.pred_column)
    preds, refs = columns_named(asked, PREDICTION), columns_named(args.ref_column, REFERENCE)
    roles = ("id", "group", "source", "system")
    others = {role: name for role in roles if (name := vars(args).get(f"{role}_column"))}
    rows = read_table(file, [*preds, *refs, *([name] for name in others.values())])
    end = len(preds) + len(refs)
    place_of = {role: place for place, role in enumerate(others, end)}
    references = references_of(rows, slice(len(preds)), slice(len(preds), end))
    ids = groups = sources = None
    if "id" in others:
        ids = _ids(rows, place_of["id"])
    if "group" in others:
        groups = [label_in(row.cells[place_of["group"]]) for row in rows]
    if "source" in others:
        sources = [
            _source(row, place_of["source"], others["source"], needs_sources) for row in rows
        ]

    systems: dict[str, Texts] = {}
    for place, column in enumerate(preds):
        title = column[0] if asked else Path(file.name.removesuffix(".gz")).stem
        # A cell that is an object holds a prediction for each system.
        objects = (row.cells[place] for row in rows if isinstance(row.cells[place], dict))
        for system in dict.fromkeys(key for cell in objects for key in cell) or [None]:
            name = f"{title}.{system}" if system in systems else system or title
            predictions = [_system_text(row, place, system, column[0]) for row in rows]
            systems[name] = Texts(predictions, references, ids, groups, sources)
    if "system" not in others:
        return systems
    if len(systems) > 1:
        raise ValueError(f"--system_column needs one prediction a row; found {', '.join(systems)}")
    names = list(map(str, _labels(rows, place_of["system"], "system")))
    (table,) = systems.values()
    return _split_by_system(table, names, rows)


def columns_named(names: str | list[str] | None, default: Column) -> list[Column]:
    return [[name] for name in listed(names)] or [default]


def references_of(rows: Sequence[Row], predictions: slice, references: slice) -> list[list[str]]:
    """Each row's references. The slices are of its cells. A row with two readings is an error."""
    for row in rows:
        for prediction, reference in product(row.cells[predictions], row.cells[references]):
            if isinstance(prediction, dict) and isinstance(reference, dict):
                if shared := prediction.keys() & reference.keys():
                    raise ValueError(
                        f"{row.where}: the prediction and the reference both have the key "
                        f"{min(shared)!r}, which may name a row or a system; write one object for "
                        "each row, as pandas' to_json(orient='records') does"
                    )
            elif not row.has_lists and list_in(prediction) and list_in(reference):
                raise ValueError(
                    f"{row.where}: the prediction and the reference both spell a list, so the "
                    "latter may be one reference or several; save the table as JSONL or Parquet"
                )
    spelled = (r for r in rows if r.has_lists and any(map(list_in, r.cells[references])))
    if first := next(spelled, None):
        warn(f"{first.where}: a reference is a string that spells a list, and counts as one text")
    return [references_in(row.cells[references], row) for row in rows]


def _split_by_system(table: Texts, names: list[str], rows: Sequence[Row]) -> dict[str, Texts]:
    """From a row for each example and system. Without ids, examples are paired by their order."""
    found: dict[str, dict[Any, int]] = {}  # for each system, the index of each example's row
    for index, name in enumerate(names):
        own = found.setdefault(name, {})
        key = table.ids[index] if table.ids else len(own) + 1
        if own.setdefault(key, index) != index:
            raise ValueError(f"{rows[index].where}: {name} has a second row for id {key!r}")
    fullest = max(found.values(), key=len)
    advice = "" if table.ids else "; if the order differs, pair the rows with --id_column"
    for name, own in found.items():
        for key, index in fullest.items():
            if key not in own:
                raise ValueError(
                    f"{rows[index].where}: {name} has no row for this example, and every system "
                    f"needs one; the systems are {reprlib.repr(list(found))}"
                )
            ours, theirs = (sorted(map(str.strip, table.references[k])) for k in (own[key], index))
            if ours != theirs:
                raise ValueError(
                    f"{rows[own[key]].where} and {rows[index].where} stand for the same example, "
                    f"and have different references{advice}"
                )
    return {name: table.select([own[key] for key in fullest]) for name, own in found.items()}


def _source(row: Row, place: int, column: str, is_needed: bool) -> str:
    source = source_in(row.cells[place] or "", row.where, column)
    if is_needed and not source.strip():
        raise ValueError(f"{row.where}: {column} is empty, and --support needs every source")
    return source


def _system_text(row: Row, place: int, system: str | None, column: str) -> str:
    cell = row.cells[place]
    if system is not None:
        cell, column = cell.get(system) if isinstance(cell, dict) else None, f"{column}.{system}"
    return text_in(cell, row.where, column)


def _labels(rows: Sequence[Row], place: int, role: str) -> list[Any]:
    labels = [label_in(row.cells[place]) for row in rows]
    if None in labels:
        raise ValueError(f"{rows[labels.index(None)].where}: the {role} is empty")
    return labels


def _ids(rows: Sequence[Row], place: int) -> list[Any]:
    ids = _labels(rows, place, "id")
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", str(label)) for label in ids):
        return [int(str(label)) for label in ids]  # the same from CSV as from JSONL
    return ids
