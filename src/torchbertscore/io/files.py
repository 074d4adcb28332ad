"""Decoding files as people save them, writing them whole, and checking our formats' versions."""

import codecs
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

PathLike = str | os.PathLike[str]

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text of a file, without its byte-order mark. UTF-8, unless the bytes say otherwise."""
    codec = encoding or _encoding_of(data)
    try:
        text = data.decode(codec)
    except LookupError:
        raise ValueError(f"{codec!r} is not a text encoding") from None
    except UnicodeDecodeError as error:
        line = len(split_lines(data[: error.start].decode(codec, "replace") + "."))
        raise ValueError(
            f"{name}, line {line}: byte 0x{data[error.start]:02x} is not valid {codec.upper()}; "
            "save the file as UTF-8"
        ) from None
    if "\0" in text:
        line = len(split_lines(text[: text.index("\0") + 1]))
        raise ValueError(f"{name}, line {line}: found a NUL byte; save the file as UTF-8 text")
    return text.lstrip("\ufeff")


def _encoding_of(data: bytes) -> str:
    for mark, codec in _MARKS:
        if data.startswith(mark):
            return codec
    # UTF-16 without a mark: the high byte of each Latin letter is zero.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(len(data) // 8, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def read_text(path: PathLike, encoding: str | None = None) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return decode(data, str(path), encoding)


def split_lines(text: str) -> list[str]:
    """Lines end at LF, CRLF or CR, and nowhere else: U+2028 and form feeds are part of a line."""
    lines = re.split(r"\r*\n|\r", text)
    return lines[:-1] if lines[-1] == "" else lines


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{where} is not JSON: {error.msg} at column {error.colno}") from None


def json_lines(text: str, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSONL file, after its place for use in messages."""
    for number, line in enumerate(split_lines(text), 1):
        if line.strip():
            where = f"{name}, line {number}"
            row = parse_json(line.lstrip("\ufeff"), where)
            if not isinstance(row, dict):
                raise ValueError(f"{where} holds a {type(row).__name__}; expected a JSON object")
            yield where, row


def json_line(row: object) -> str:
    """A line of JSONL that stays readable, and stays one line for any line splitter."""
    text = json.dumps(row, ensure_ascii=False)
    return re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda m: f"\\u{ord(m[0]):04x}", text) + "\n"


@contextmanager
def write_whole(path: PathLike, encoding: str | None = "utf-8") -> Iterator[IO[Any]]:
    """Open a file that replaces `path` only once it is complete. No `encoding` means bytes."""
    target = Path(path).expanduser()
    options: dict[str, Any] = {"mode": "wb"}
    if encoding:
        options = {"mode": "w", "encoding": encoding, "newline": "", "errors": "replace"}
    if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
        with open(target, **options) as file:
            yield file
        return
    target = target.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, **options) as file:
            yield file
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
