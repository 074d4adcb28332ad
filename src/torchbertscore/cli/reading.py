"""From one input file to its lines or its columns. Nothing here imports torch."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from itertools import chain

from torchbertscore.cli.arguments import listed
from torchbertscore.io import tables
from torchbertscore.io.files import File, read_file, split_lines
from torchbertscore.io.tables import Cell, Column
from torchbertscore.notices import warn
from torchbertscore.text.cells import list_in, references_in

USUAL_NAMES = {
    "pred": ("prediction", "predictions", "candidate", "hypothesis", "pred", "cand", "hyp"),
    "ref": ("reference", "references", "target", "ref", "refs"),
}
_LONGEST_PATH = 4096


def read_input(name: str, encoding: str | None) -> File:
    """A file, or standard input for "-". A file that holds no examples as it is, is named."""
    if name == "-":
        file = File("standard input", sys.stdin.buffer.read(), encoding, "--encoding")
    elif os.path.isfile(os.path.join(name, "run.json")) or os.path.basename(name) == "run.json":
        raise ValueError(
            f"{name} stands for a whole run; name one of its .jsonl files, or pass its folder to "
            "`torchbertscore compare`, which scores every epoch again with the settings given"
        )
    else:
        file = read_file(name, encoding, "--encoding")
    if re.search(r"(?:^|[\r\n])H-\d+\t-?\d", text_of(file)):
        raise ValueError(
            f"{file.name} is a log of fairseq-generate. Take out its predictions with "
            "`grep ^D- FILE | sort -V | cut -f3`, and pass them with -c"
        )
    return file


def text_of(file: File) -> str:
    """The file's text, which is empty for Parquet and Excel."""
    return "" if file.suffix in tables.BINARY_SUFFIXES else file.text()


def is_table(file: File) -> bool:
    """By its suffix, or by its content. A `.txt` has a text a line, even if that is JSON."""
    if file.suffix in tables.TABLE_SUFFIXES:
        return True
    return file.suffix != ".txt" and tables.looks_like_json(file.text())


def read_lines(file: File, column_flag: str) -> list[Cell]:
    """A text a line. `column_flag` is what would read the file as a table."""
    text = file.text()
    if not text:
        raise ValueError(f"{file.name} is empty")
    if tables.looks_like_json(text):
        warn(
            f"{file.name} is a .txt file, so each whole line is a text, though it looks like JSON; "
            f"to read one field, name it with {column_flag}"
        )
    lines = [
        Cell(line.lstrip("\ufeff"), f"{file.name}, line {number}", "the text")
        for number, line in enumerate(split_lines(text), 1)  # joined files keep their marks
    ]
    if stray := next((line for line in lines if "\r" in line.value.strip()), None):
        warn(f"{stray.where}: a CR without an LF is taken as part of the line")
    return lines


def columns_for(args: Namespace, role: str, more_advice: str = "") -> list[Column]:
    """The columns that the flag `--ROLE_column` names, or else the role's usual one, if any."""
    advice = f"Name it with --{role}_column{more_advice}"
    named = [Column([name], advice) for name in listed(vars(args).get(f"{role}_column")) if name]
    return named or ([Column(USUAL_NAMES[role], advice)] if role in USUAL_NAMES else [])


def references_of(
    columns: Sequence[list[Cell]], predictions: Sequence[list[Cell]], are_lists: bool | None
) -> list[list[str]]:
    """Each row's references. `are_lists` says how to read a string such as "['a', 'b']".

    By default that is a list in a format that has no other way to hold one, and a text where the
    predictions are such strings too. If both or neither hold, it has two readings.
    """
    if are_lists is not None:
        columns = [[cell._replace(has_lists=not are_lists) for cell in own] for own in columns]
    elif spelled := next((cell for cell in chain(*columns) if list_in(cell.value)), None):
        are_predicted = any(list_in(cell.value) for cell in chain(*predictions))
        if spelled.has_lists != are_predicted:
            raise ValueError(
                f"{spelled.where}: a reference is a string that spells a list. Pass --ref_lists if "
                "it holds several references, or --no-ref_lists if it is one text"
            )
    return [references_in(row) for row in zip(*columns, strict=True)]


def are_sentences(names: Sequence[str]) -> bool:
    """Whether the values of -c and -r are the texts themselves, as bert-score allows."""
    if any(name == "-" or os.path.exists(name) or _looks_like_path(name) for name in names):
        return False
    # Scripts from Thai onwards may write a whole sentence without a space.
    if all(re.fullmatch(r"[\w-]+", name) and max(name) < "\u0e00" for name in names):
        raise ValueError(
            f"there is no file {names[0]}. To score single words, put a space after one, as in "
            f'-c "{names[0]} "'
        )
    return True


def _looks_like_path(name: str) -> bool:
    """One word with a slash, an extension or an underscore; or several, in a folder or as data."""
    if len(name) > _LONGEST_PATH:
        return False
    if not name.isascii() and not re.search(r"[/\\_]|\.[A-Za-z]\w*$", name):
        return False
    if re.fullmatch(r"\S*([/\\_]\S*|\.[A-Za-z][\w-]*|[A-Za-z]\.\d+)", name):
        return True
    has_suffix = re.search(
        r"\S\.(txt|csv|tsv|jsonl?|hyp|ref|out|parquet|xlsx|gz)$", name, re.IGNORECASE
    )
    in_folder = os.path.isdir(os.path.dirname(name)) and bool(os.path.basename(name))
    return bool(has_suffix) or in_folder
