"""From the input flags to each system's examples. Nothing here imports torch."""

import re
import reprlib
from argparse import Namespace
from collections.abc import Sequence
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

from torchbertscore.cli import reading
from torchbertscore.cli.arguments import listed
from torchbertscore.inputs import Examples, check_examples
from torchbertscore.io.files import File
from torchbertscore.io.tables import Cell, Column, Table, is_saved_scores, read_table
from torchbertscore.measures import measures_on
from torchbertscore.notices import warn
from torchbertscore.text.cells import label_in, source_in, text_in

LabelColumns = dict[str, list[Cell]]  # the columns beside the texts, by their role

_LABEL_ROLES = ("id", "group", "source", "system")
_ID_NAME = re.compile(r"(?i:(^|[\W_])id)\s*$|[a-z]Id$")
_SUBWORD_MARK = re.compile(r"[^\s@]@@ \S|\u2581\w")
_TABLE_ADVICE = (
    ", and the column that pairs the rows with --id_column. If each whole line is a text, end the "
    "file's name in .txt"
)
_MOST_MARKED = 0.1  # a share of the texts. A rarer mark is something that the model wrote


class _Input(NamedTuple):
    """A file after -c or -r."""

    name: str
    table: Table | None  # None for a file of lines
    texts: list[list[Cell]]  # the columns of predictions or of references
    labels: LabelColumns
    examples: list[list[int]]  # the rows of each. Among references, an id may have several


def read_texts(args: Namespace) -> dict[str, Examples]:
    """Each system's examples, by its name."""
    cands = listed(args.cand)
    asked = {role: column for role in _LABEL_ROLES for column in reading.columns_for(args, role)}
    names_columns = bool(asked or args.pred_column or args.ref_column)
    if args.data is not None:
        if cands or args.ref:
            raise ValueError("give either --data, or -c and -r")
        systems = _from_one_table(args, asked, names_columns)
    elif not cands or not args.ref:
        raise ValueError("give predictions and references with -c and -r, or a table with --data")
    elif not names_columns and reading.are_sentences([*cands, *args.ref]):
        warn(f"no file is named {cands[0]!r:.40}, so -c and -r are taken as sentences")
        systems = {cand: Examples([cand], [tuple(args.ref)]) for cand in cands}
    else:
        systems = _from_two_sides(args, asked)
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


def _from_one_table(
    args: Namespace, asked: dict[str, Column], names_columns: bool
) -> dict[str, Examples]:
    file = reading.read_input(args.data, args.encoding)
    stem = Path(file.name.removesuffix(".gz")).stem
    sides = [reading.columns_for(args, role) for role in ("pred", "ref")]
    table = read_table(file, [*chain(*sides), *asked.values()])
    preds, refs = (list(map(table.cells, columns)) for columns in sides)
    stored = ["id", "group", "source"] if is_saved_scores(reading.text_of(file)) else []
    asked = {role: Column([role]) for role in stored if table.has(role)} | asked
    labels = {role: table.cells(column) for role, column in asked.items()}
    if stored and not names_columns:  # exactly as they were
        ids, groups, sources = ([c.value for c in labels.get(role, [])] or None for role in stored)
        predictions = list(map(text_in, preds[0]))
        lists = [[text_in(c._replace(value=text)) for text in listed(c.value)] for c in refs[0]]
        return {stem: check_examples(predictions, lists, ids, groups, sources=sources)}
    for columns in product(preds, refs):
        for pred, ref in zip(*columns, strict=True):
            are_objects = isinstance(pred.value, dict) and isinstance(ref.value, dict)
            if are_objects and (keys := pred.value.keys() & ref.value.keys()):
                raise ValueError(
                    f"{pred.where}: the prediction and the reference both have the key "
                    f"{min(keys)!r}, which may name a row or a system; write one object for each "
                    "row, as pandas' to_json(orient='records') does"
                )
    references = reading.references_of(refs, preds, args.ref_lists)
    return _systems_in(preds, references, labels, args, stem)


def _from_two_sides(args: Namespace, asked: dict[str, Column]) -> dict[str, Examples]:
    """Each file after -c or -r is a table, or has a text a line."""
    cands = listed(args.cand)
    if [*cands, *args.ref].count("-") > 1:
        raise ValueError("only one input can be - (standard input)")
    names = dict.fromkeys([*cands, *args.ref])
    files = {name: reading.read_input(name, args.encoding) for name in names}
    preds = {name: _read_side(files[name], "pred", args, asked) for name in cands}
    refs = [_read_side(files[name], "ref", args, asked) for name in args.ref]
    _drop_blank_ends([*preds.values(), *refs])
    systems = {}
    for name, pred in preds.items():
        predictions = [cells[: len(pred.examples)] for cells in pred.texts]
        references: list[list[str]] = [[] for _ in pred.examples]
        labels = dict(pred.labels)
        for ref in refs:
            are_lists = args.ref_lists if ref.table else False
            texts = reading.references_of(ref.texts, predictions, are_lists)
            have_ids = "id" in pred.labels and "id" in ref.labels
            matches = _by_id(pred, ref) if have_ids else _by_order(pred, ref)
            for own, rows in zip(references, matches, strict=True):
                found = [text for row in rows for text in texts[row]]
                own += [text for text in found if text.strip()] or found[:1]
            for role in ref.labels.keys() - labels.keys():
                labels[role] = [ref.labels[role][rows[0]] for rows in matches]
        for role in asked.keys() - labels.keys():
            column = asked[role].names[0]
            raise ValueError(f"no table after -c or -r has the --{role}_column {column!r}")
        inner = _systems_in(predictions, references, labels, args, name)
        for system, examples in inner.items():
            if len(inner) == 1 and "system" not in labels:
                systems[name] = examples
            else:
                systems[f"{name}.{system}" if len(preds) > 1 else system] = examples
    return systems


def _read_side(file: File, side: str, args: Namespace, asked: dict[str, Column]) -> _Input:
    """A table must have the column of ids. The other labels may be in any table."""
    is_named = getattr(args, f"{side}_column")
    if not (is_named or reading.is_table(file)):
        lines = reading.read_lines(file, f"--{side}_column")
        return _Input(file.name, None, [lines], {}, [[row] for row in range(len(lines))])
    columns = reading.columns_for(args, side, "" if is_named or "id" in asked else _TABLE_ADVICE)
    table = read_table(file, [*columns, *reading.columns_for(args, "id")])
    texts = list(map(table.cells, columns))
    labels = {k: table.cells(c) for k, c in asked.items() if k == "id" or table.has(c.names[0])}
    rows_by_key: dict[Any, list[int]] = {}
    keys = _ids(labels["id"]) if side == "ref" and "id" in labels else range(len(texts[0]))
    for row, key in enumerate(keys):
        rows_by_key.setdefault(key, []).append(row)
    return _Input(file.name, table, texts, labels, list(rows_by_key.values()))


def _drop_blank_ends(sides: Sequence[_Input]) -> None:
    """Drop the blank lines that an editor left at the end of a file, and that pair with no text."""
    needed = 1
    for side in sides:
        cells = enumerate(side.texts[0][: len(side.examples)], 1)
        needed = max([needed, *(n for n, cell in cells if side.table or cell.value.strip())])
    for side in sides:
        del side.examples[needed:]


def _by_id(pred: _Input, ref: _Input) -> list[list[int]]:
    """For each prediction, the rows of its references."""
    ref_ids, pred_ids = (list(map(str, _ids(side.labels["id"]))) for side in (ref, pred))
    rows_by_id = {ref_ids[rows[0]]: rows for rows in ref.examples}
    for cell, label in zip(pred.labels["id"], pred_ids, strict=True):
        if label not in rows_by_id:
            raise ValueError(f"{cell.where}: {ref.name} has no reference for the id {label!r}")
    if len(set(pred_ids)) < len(rows_by_id):
        warn(
            f"{pred.name} has predictions for {len(set(pred_ids))} of the {len(rows_by_id)} ids in "
            f"{ref.name}, and the scores are of those alone"
        )
    return [rows_by_id[label] for label in pred_ids]


def _by_order(pred: _Input, ref: _Input) -> list[list[int]]:
    if len(pred.examples) != len(ref.examples):
        advice = "each needs its counterpart, and an empty line counts"
        if pred.table and ref.table:
            advice = "name the column that pairs them with --id_column"
        raise ValueError(f"{_size_of(pred)} and {_size_of(ref)}; {advice}")
    if pred.table and ref.table:
        _refuse_other_order(pred.table, ref.table)
    return ref.examples


def _refuse_other_order(pred: Table, ref: Table) -> None:
    """Ids that the user did not name may still show that two tables differ in order."""
    for name in filter(ref.has, filter(_ID_NAME.search, pred.header)):
        ours, theirs = ([str(label_in(c)) for c in t.cells(Column([name]))] for t in (pred, ref))
        if ours != theirs and set(ours) & set(theirs):  # a model's id is in one table only
            raise ValueError(
                f"{pred.name} and {ref.name} do not list {name!r} in the same order; name the "
                "column that pairs their rows with --id_column"
            )


def _size_of(side: _Input) -> str:
    rows = len(side.texts[0])
    if side.table and len(side.examples) != rows:
        return f"{side.name} has {len(side.examples)} ids"
    return f"{side.name} has {rows} {'rows' if side.table else 'lines'}"


def _systems_in(
    predictions: Sequence[list[Cell]],
    references: list[list[str]],
    labels: LabelColumns,
    args: Namespace,
    default_name: str,
) -> dict[str, Examples]:
    """The systems in one table's columns of predictions."""
    ids = _ids(labels["id"]) if "id" in labels else None
    groups = list(map(label_in, labels.get("group", []))) or None
    sources: list[str | None] = [_source(cell, args) for cell in labels.get("source", [])]
    targets = list(map(tuple, references))
    systems: dict[str, Examples] = {}
    for title, cells in zip(listed(args.pred_column) or [default_name], predictions, strict=True):
        # A cell that is an object holds a prediction for each system.
        objects = (cell.value for cell in cells if isinstance(cell.value, dict))
        for system in dict.fromkeys(chain(*objects)) or [None]:
            name = f"{title}.{system}" if system in systems else system or title
            texts = [text_in(cell if system is None else _part(cell, system)) for cell in cells]
            systems[name] = Examples(texts, targets, ids, groups, sources or None)
    if "system" not in labels:
        return systems
    if len(systems) > 1:
        raise ValueError(f"--system_column needs one prediction a row; found {', '.join(systems)}")
    (table,) = systems.values()
    return _split_by_system(table, labels["system"])


def _split_by_system(table: Examples, cells: list[Cell]) -> dict[str, Examples]:
    """From a row for each example and system. Without ids, examples are paired by their order."""
    found: dict[str, dict[Any, int]] = {}  # for each system, the index of each example's row
    for index, name in enumerate(map(str, _labels(cells, "system"))):
        own = found.setdefault(name, {})
        key = table.ids[index] if table.ids else len(own) + 1
        if own.setdefault(key, index) != index:
            raise ValueError(f"{cells[index].where}: {name} has a second row for id {key!r}")
    fullest = max(found.values(), key=len)
    advice = "" if table.ids else "; if the order differs, pair the rows with --id_column"
    for name, own in found.items():
        for key, index in fullest.items():
            if key not in own:
                raise ValueError(
                    f"{cells[index].where}: {name} has no row for this example, and every system "
                    f"needs one; the systems are {reprlib.repr(list(found))}"
                )
            ours, theirs = (sorted(map(str.strip, table.references[k])) for k in (own[key], index))
            if ours != theirs:
                raise ValueError(
                    f"{cells[own[key]].where} and {cells[index].where} stand for the same example, "
                    f"and have different references{advice}"
                )
    return {name: table.select([own[key] for key in fullest]) for name, own in found.items()}


def _source(cell: Cell, args: Namespace) -> str:
    source = source_in(cell) if cell.value else ""
    if not source.strip() and (flag := _flag_needing_sources(args)):
        raise ValueError(f"{cell} is empty, and {flag} needs every source")
    return source


def _part(cell: Cell, system: str) -> Cell:
    value = cell.value.get(system) if isinstance(cell.value, dict) else None
    return Cell(value, cell.where, f"{cell.column}.{system}")


def _labels(cells: Sequence[Cell], role: str) -> list[Any]:
    labels = list(map(label_in, cells))
    if None in labels:
        raise ValueError(f"{cells[labels.index(None)].where}: the {role} is empty")
    return labels


def _ids(cells: Sequence[Cell]) -> list[Any]:
    ids = _labels(cells, "id")
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", str(label)) for label in ids):
        return [int(str(label)) for label in ids]  # the same from CSV as from JSONL
    return ids
