"""Reading files as people save them, and writing them whole."""

import gzip
import io
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

PathLike = str | os.PathLike[str]

MAX_CHARACTERS = 1_000_000  # in one text
MAX_UNPACKED_BYTES = 2**30  # in one compressed file

_LINE_END = r"(?<!\r)\r*\n"  # the lookbehind keeps a long run of CRs from taking quadratic time


@dataclass(frozen=True)
class File:
    name: str
    data: bytes
    encoding: str | None = None
    encoding_option: str | None = None  # how the user can name an encoding, for messages

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    def text(self) -> str:
        """The text, without its byte-order mark."""
        codec = self.encoding or json.detect_encoding(self.data)
        advice = "save the file as UTF-8 text"
        if self.encoding_option:
            advice += f", or name its encoding with {self.encoding_option}, such as cp1252"
        try:
            text = self.data.decode(codec)
        except LookupError:
            raise ValueError(f"{codec!r} is not a text encoding") from None
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(codec, "replace")
            found = f"byte 0x{error.object[error.start]:02x} is not valid {codec.upper()}"
        else:
            if "\0" not in text:
                return text.lstrip("\ufeff")
            before, found = text[: text.index("\0")], "found a NUL byte"
        raise ValueError(f"{self.name}, line {len(split_lines(before + '.'))}: {found}; {advice}")


def suffix_of(name: str) -> str:
    """The format's suffix: ".csv" for "a.CSV" and for "a.csv.gz"."""
    return PurePath(name.lower().removesuffix(".gz")).suffix


def is_url(name: str) -> bool:
    return bool(re.match(r"[\w:+.-]+://", name))


def open_url(url: str) -> tuple[Any, str]:
    """fsspec's file system for a URL such as `s3://bucket/a`, and the path within it."""
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ValueError(f"fsspec cannot open {url}: {error}") from None
    return system, path


def read_file(
    path: PathLike, encoding: str | None = None, encoding_option: str | None = None
) -> File:
    """The bytes of a file or a URL, unpacked if it is a `.gz`."""
    name = os.fspath(path)
    try:
        if is_url(name):
            system, inner = open_url(name)
            data = system.cat_file(inner)
        else:
            data = Path(name).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror or repr(error)}") from None
    # The name is not enough: earlier releases saved plain text under any name.
    if name.lower().endswith(".gz") and data.startswith(b"\x1f\x8b"):
        data = _gunzip(data, name)
    return File(name, data, encoding, encoding_option)


def read_text(path: PathLike) -> str:
    return read_file(path).text()


def _gunzip(data: bytes, name: str) -> bytes:
    try:
        with gzip.open(io.BytesIO(data)) as file:
            check_unpacked_size(file.seek(MAX_UNPACKED_BYTES + 1), name)  # counts, keeping nothing
            file.seek(0)
            return file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{name} is a damaged gzip file: {error}") from None


def check_unpacked_size(size: int, name: str) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{name} unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes; split it, or "
            "save it as a plain JSONL or CSV file"
        )


def split_lines(text: str) -> list[str]:
    """Lines end at LF or CRLF, or at CR in a text without LF. U+2028 and form feeds end none."""
    lines = re.split(_LINE_END if "\n" in text else r"\r", text)
    return lines[:-1] if lines[-1] == "" else lines


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column" if "\n" in text else "column"
        raise ValueError(f"{where} is not JSON: {error.msg} at {place} {error.colno}") from None
    except RecursionError:
        raise ValueError(f"{where} nests JSON too deeply; keep it under 900 levels") from None
    except ValueError as error:  # a number of thousands of digits
        raise ValueError(f"{where}: {error}") from None


def json_lines(text: str, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSONL file, after its place for use in messages."""
    # JSON escapes a CR inside a string, so here each one ends a line.
    for number, line in enumerate(re.split(rf"{_LINE_END}|\r", text), 1):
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
    """Open a file or a URL that is written only once it is complete. No `encoding` means bytes.

    A name that ends in `.gz` gets gzip.
    """
    name, buffer = os.fspath(path), io.BytesIO()
    file = io.TextIOWrapper(buffer, encoding, "replace", newline="") if encoding else buffer
    yield file
    file.flush()
    data, target = buffer.getvalue(), Path(name).expanduser()
    if name.lower().endswith(".gz"):
        data = gzip.compress(data, compresslevel=6, mtime=0)
    if is_url(name):
        system, inner = open_url(name)
        system.pipe_file(inner, data)
    elif target.exists() and not target.is_file():  # a pipe or a device must not be replaced
        target.write_bytes(data)
    else:
        _replace(target.resolve(), data, name)


def _replace(target: Path, data: bytes, name: str) -> None:
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(data)
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None
    finally:
        draft.unlink(missing_ok=True)
