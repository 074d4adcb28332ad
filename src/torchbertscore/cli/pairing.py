"""From the input flags to each system's examples. Nothing here imports torch."""

import re
import reprlib
from argparse import Namespace
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from torchbertscore.cli import reading
from torchbertscore.cli.arguments import listed
from torchbertscore.cli.reading import PREDICTION, REFERENCE, Roles, Texts, read_roles
from torchbertscore.io.files import File
from torchbertscore.io.tables import Column, MissingColumnError, Row, has_column, is_saved_scores
from torchbertscore.measures import measures_on
from torchbertscore.notices import warn
from torchbertscore.text.cells import label_in, list_in, source_in, text_in

_OTHER_ROLES = ("id", "group", "source", "system")
_ID_NAME = re.compile(r"(?i:(^|[\W_])id)\s*$|[a-z]Id$")
_SUBWORD_MARK = re.compile(r"[^\s@]@@ \S|\u2581\w")
_MOST_MARKED = 0.1  # a share of the texts. A rarer mark is something that the model wrote


class _Input(NamedTuple):
    """A file after -c or -r."""

    file: File
    columns: dict[str, list[Column]]  # that were asked for, by role. A file of lines has none
    roles: Roles
    examples: list[list[int]]  # the rows of each. Among references, an id may have several


def read_texts(args: Namespace) -> dict[str, Texts]:
    """Each system's examples, by its name."""
    cands = listed(args.cand)
    others = {role: name for role in _OTHER_ROLES if (name := vars(args).get(f"{role}_column"))}
    if args.data is not None:
        if cands or args.ref:
            raise ValueError("give either --data, or -c and -r")
        systems = _from_one_table(args, others)
    elif not cands or not args.ref:
        raise ValueError("give predictions and references with -c and -r, or a table with --data")
    elif not (others or args.pred_column or args.ref_column) and reading.are_sentences(
        [*cands, *args.ref]
    ):
        warn(f"no file is named {cands[0]!r:.40}, so -c and -r are taken as sentences")
        systems = {cand: Texts([cand], [args.ref]) for cand in cands}
    else:
        systems = _from_two_sides(args, others)
    for name, texts in systems.items():
        if (flag := _flag_needing_sources(args)) and not texts.sources:
            raise ValueError(
                f"{flag} scores each prediction against its source; give a table, and name the "
                "sources with --source_column"
            )
        _refuse_subwords(texts.predictions, f"predictions of {name}")
        _refuse_subwords([text for each in texts.references for text in each], "references")
    return systems


def _flag_needing_sources(args: Namespace) -> str | None:
    measures = [] if args.command == "check" else measures_on(args)
    return next((f"--{measure.setting}" for measure in measures if measure.needs_sources), None)


def _refuse_subwords(texts: Sequence[str], what: str) -> None:
    marked = list(filter(_SUBWORD_MARK.search, texts))
    if len(marked) > _MOST_MARKED * len(texts):
        undo = "s/@@ //g" if "@@ " in marked[0] else "s/ //g; s/\u2581/ /g"
        raise ValueError(
            f"{len(marked)} of the {len(texts)} {what} are still split into subwords (BPE), as in "
            f"{marked[0]!r:.60}, which lowers the score. Join them first: sed '{undo}'"
        )


def _from_one_table(args: Namespace, others: dict[str, str]) -> dict[str, Texts]:
    file = reading.read_input(args.data, args.encoding)
    stem = Path(file.name.removesuffix(".gz")).stem
    required = {
        "pred": reading.columns_named(args.pred_column, PREDICTION),
        "ref": reading.columns_named(args.ref_column, REFERENCE),
    } | {role: [[name]] for role, name in others.items()}
    stored = ("id", "group", "source") if is_saved_scores(reading.text_of(file)) else ()
    roles = read_roles(file, required, {role: role for role in stored if role not in others})
    if stored and not (others or args.pred_column or args.ref_column):  # exactly as they were
        columns = {role: [row.cells[0] for row in rows] for role, rows in roles.items()}
        predictions = [_system_text(row, 0, None, "prediction") for row in roles["pred"]]
        references = [
            [text_in(text, row.where, "a reference") for text in listed(row.cells[0])]
            for row in roles["ref"]
        ]
        return {stem: Texts(predictions, references, *map(columns.get, stored))}
    for preds, refs in zip(roles["pred"], roles["ref"], strict=True):
        for pred, ref in product(preds.cells, refs.cells):
            if isinstance(pred, dict) and isinstance(ref, dict) and pred.keys() & ref.keys():
                raise ValueError(
                    f"{preds.where}: the prediction and the reference both have the key "
                    f"{min(pred.keys() & ref.keys())!r}, which may name a row or a system; write "
                    "one object for each row, as pandas' to_json(orient='records') does"
                )
    references = reading.references_of(roles["ref"], roles["pred"], args.ref_lists)
    return _systems_in(roles, references, args, stem)


def _from_two_sides(args: Namespace, others: dict[str, str]) -> dict[str, Texts]:
    """Each file after -c or -r is a table, or has a text a line."""
    cands = listed(args.cand)
    if [*cands, *args.ref].count("-") > 1:
        raise ValueError("only one input can be - (standard input)")
    names = dict.fromkeys([*cands, *args.ref])
    files = {name: reading.read_input(name, args.encoding) for name in names}
    preds = {name: _read_side(files[name], "pred", args, others) for name in cands}
    refs = [_read_side(files[name], "ref", args, others) for name in args.ref]
    _drop_blank_ends([*preds.values(), *refs])
    systems = {}
    for name, pred in preds.items():
        roles = {role: rows[: len(pred.examples)] for role, rows in pred.roles.items()}
        references: list[list[str]] = [[] for _ in pred.examples]
        for ref in refs:
            are_lists = args.ref_lists if ref.columns else False
            texts = reading.references_of(ref.roles["ref"], roles["pred"], are_lists)
            matches = _by_id(pred, ref) if "id" in pred.roles.keys() & ref.roles else None
            matches = matches or _by_order(pred, ref)
            for own, rows in zip(references, matches, strict=True):
                found = [text for row in rows for text in texts[row]]
                own += [text for text in found if text.strip()] or found[:1]
            for role in ref.roles.keys() - roles.keys():
                roles[role] = [ref.roles[role][rows[0]] for rows in matches]
        for role in others.keys() - roles.keys():
            raise ValueError(f"no table after -c or -r has the --{role}_column {others[role]!r}")
        inner = _systems_in(roles, references, args, name)
        for system, examples in inner.items():
            if len(inner) == 1 and "system" not in roles:
                systems[name] = examples
            else:
                systems[f"{name}.{system}" if len(preds) > 1 else system] = examples
    return systems


def _read_side(file: File, side: str, args: Namespace, others: dict[str, str]) -> _Input:
    asked, required = getattr(args, f"{side}_column"), {}
    if not (asked or reading.is_table(file)):
        lines = enumerate(reading.read_lines(file, f"--{side}_column"), 1)
        roles = {side: [Row(f"{file.name}, line {number}", [line]) for number, line in lines]}
    else:
        required = {side: reading.columns_named(asked, PREDICTION if side == "pred" else REFERENCE)}
        required |= {"id": [[others["id"]]]} if "id" in others else {}
        try:
            roles = read_roles(file, required, {k: v for k, v in others.items() if k != "id"})
        except MissingColumnError as error:
            if asked or "id" in others:
                raise
            raise ValueError(
                f"{error}, and the column that pairs the rows with --id_column. If each whole "
                "line is a text, end the file's name in .txt"
            ) from None
    rows_by_key: dict[Any, list[int]] = {}
    keys = _ids(roles["id"]) if side == "ref" and "id" in roles else range(len(roles[side]))
    for row, key in enumerate(keys):
        rows_by_key.setdefault(key, []).append(row)
    return _Input(file, required, roles, list(rows_by_key.values()))


def _text_rows(side: _Input) -> list[Row]:
    return side.roles.get("pred") or side.roles["ref"]


def _drop_blank_ends(sides: Sequence[_Input]) -> None:
    """Drop the blank lines that an editor left at the end of a file, and that pair with no text."""
    needed = 1
    for side in sides:
        rows = enumerate(_text_rows(side)[: len(side.examples)], 1)
        needed = max([needed, *(n for n, row in rows if side.columns or row.cells[0].strip())])
    for side in sides:
        del side.examples[needed:]


def _by_id(pred: _Input, ref: _Input) -> list[list[int]]:
    """For each prediction, the rows of its references."""
    ref_ids, pred_ids = (list(map(str, _ids(side.roles["id"]))) for side in (ref, pred))
    rows_by_id = {ref_ids[rows[0]]: rows for rows in ref.examples}
    for row, label in zip(pred.roles["id"], pred_ids, strict=True):
        if label not in rows_by_id:
            raise ValueError(f"{row.where}: {ref.file.name} has no reference for the id {label!r}")
    if len(set(pred_ids)) < len(rows_by_id):
        warn(
            f"{pred.file.name} has predictions for {len(set(pred_ids))} of the {len(rows_by_id)} "
            f"ids in {ref.file.name}, and the scores are of those alone"
        )
    return [rows_by_id[label] for label in pred_ids]


def _by_order(pred: _Input, ref: _Input) -> list[list[int]]:
    are_tables = pred.columns and ref.columns
    if len(pred.examples) != len(ref.examples):
        advice = "each needs its counterpart, and an empty line counts"
        raise ValueError(
            f"{pred.file.name} has {_count(pred)} and {ref.file.name} has {_count(ref)}; "
            + ("name the column that pairs them with --id_column" if are_tables else advice)
        )
    _refuse_other_order(pred, ref)
    return ref.examples


def _refuse_other_order(pred: _Input, ref: _Input) -> None:
    """Ids that the user did not name may still show that two tables differ in order."""
    for name in filter(_ID_NAME.search, _text_rows(pred)[0].header):
        if not has_column(_text_rows(ref)[0].header, [name]):
            continue
        rows = [
            read_roles(side.file, side.columns | {"id": [[name]]})["id"] for side in (pred, ref)
        ]
        ours, theirs = ([str(label_in(row.cells[0])) for row in side] for side in rows)
        if ours != theirs and set(ours) & set(theirs):  # a model's id is in one table only
            raise ValueError(
                f"{pred.file.name} and {ref.file.name} do not list {name!r} in the same order; "
                "name the column that pairs their rows with --id_column"
            )


def _count(side: _Input) -> str:
    rows = len(_text_rows(side))
    if not side.columns:
        return f"{rows} lines"
    return f"{rows} rows" if len(side.examples) == rows else f"{len(side.examples)} ids"


def _systems_in(
    roles: Roles, references: list[list[str]], args: Namespace, default_name: str
) -> dict[str, Texts]:
    """The systems of one table, whose rows have these references."""
    ids = _ids(roles["id"]) if "id" in roles else None
    groups = [label_in(row.cells[0]) for row in roles["group"]] if "group" in roles else None
    sources = [_source(row, args) for row in roles.get("source", [])] or None
    rows, asked = roles["pred"], listed(args.pred_column)
    systems: dict[str, Texts] = {}
    for place, column in enumerate(asked or PREDICTION[:1]):
        title = column if asked else default_name
        # A cell that is an object holds a prediction for each system.
        objects = (row.cells[place] for row in rows if isinstance(row.cells[place], dict))
        for system in dict.fromkeys(key for cell in objects for key in cell) or [None]:
            name = f"{title}.{system}" if system in systems else system or title
            predictions = [_system_text(row, place, system, column) for row in rows]
            systems[name] = Texts(predictions, references, ids, groups, sources)
    if "system" not in roles:
        return systems
    if len(systems) > 1:
        raise ValueError(f"--system_column needs one prediction a row; found {', '.join(systems)}")
    (table,) = systems.values()
    return _split_by_system(table, list(map(str, _labels(roles["system"], "system"))), rows)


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


def _source(row: Row, args: Namespace) -> str:
    (cell,), column = row.cells, args.source_column or "source"
    passages = None if row.has_lists else list_in(cell)
    source = source_in(passages or cell or "", row.where, column)
    if not source.strip() and (flag := _flag_needing_sources(args)):
        raise ValueError(f"{row.where}: {column} is empty, and {flag} needs every source")
    return source


def _system_text(row: Row, place: int, system: str | None, column: str) -> str:
    cell = row.cells[place]
    if system is not None:
        cell, column = cell.get(system) if isinstance(cell, dict) else None, f"{column}.{system}"
    return text_in(cell, row.where, column)


def _labels(rows: Sequence[Row], role: str) -> list[Any]:
    labels = [label_in(row.cells[0]) for row in rows]
    if None in labels:
        raise ValueError(f"{rows[labels.index(None)].where}: the {role} is empty")
    return labels


def _ids(rows: Sequence[Row]) -> list[Any]:
    ids = _labels(rows, "id")
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", str(label)) for label in ids):
        return [int(str(label)) for label in ids]  # the same from CSV as from JSONL
    return ids
