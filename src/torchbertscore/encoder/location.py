"""A model's folder: which files make the model, whether they are sound, and their digests."""

import hashlib
import os
import zipfile
import zlib
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from torchbertscore.catalog import models
from torchbertscore.io.files import parse_json, read_text

SENTENCEPIECE_FILES = ("spiece.model", "sentencepiece.bpe.model", "spm.model")
VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "prophetnet.tokenizer"),
    *(*SENTENCEPIECE_FILES, "*.model", "*.tokenizer"),
)
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
SMALL_FILES = ("config.json", *VOCABULARY_FILES, *TOKENIZER_SETTINGS, "merges.txt", "bpe.codes")
# In order of preference, each as the whole file and the index of its shards.
WEIGHT_FORMATS = (
    ("model.safetensors", "model.safetensors.index.json"),
    ("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
ADAPTER_CONFIG = "adapter_config.json"
_WATCHED = (*SMALL_FILES, ADAPTER_CONFIG, "*.py", *(n for names in WEIGHT_FORMATS for n in names))


class FileStates(NamedTuple):
    """The size, times and inode of a model's files. Any write to one of them changes these."""

    folder: Path
    weights: tuple[Path, ...]
    states: frozenset[tuple[str, int, int, int, int]]

    @classmethod
    def of(cls, folder: Path, weights: tuple[Path, ...]) -> "FileStates":
        names = os.listdir(folder) if folder.is_dir() else []
        watched = [folder / name for name in names if matches(name, _WATCHED)]
        states = set()
        for path in (*watched, *weights):
            with suppress(FileNotFoundError):
                s = path.stat()
                states.add((path.name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino))
        return cls(folder, weights, frozenset(states))

    def have_changed(self) -> bool:
        return self != FileStates.of(self.folder, self.weights)

    def check_unchanged(self) -> None:
        if self.have_changed():
            raise ValueError(
                f"the model's files in {self.folder} changed while they were in use; once they "
                "are completely written, make a new scorer or metric"
            )


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def is_folder(model: str) -> bool:
    # A folder of results that happens to be named after a hub model is not that model.
    folder = Path(model).expanduser()
    return folder.is_dir() and ((folder / "config.json").is_file() or not models.find(model))


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    return dict(parse_json(read_text(path), str(path)))


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load, or none if one is missing."""
    for whole, index_name in WEIGHT_FORMATS:
        index, names = folder / index_name, [whole]
        if index.is_file() and not (folder / whole).is_file():
            names = shard_names(index)
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in names]
    return []


def shard_names(index: Path) -> list[str]:
    return sorted(set(parse_json(read_text(index), str(index))["weight_map"].values()))


def check_header(path: Path) -> None:
    """Refuse a file of weights whose own header or index shows that it is not whole."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    is_whole = False
    if path.suffix == ".safetensors":
        with suppress(SafetensorError), safe_open(path, "numpy"):
            is_whole = True
    else:  # a zip archive, or before torch 1.6 a bare pickle, which does not state its length
        is_whole = start.startswith(b"\x80") or (start[:2] == b"PK" and zipfile.is_zipfile(path))
    if not is_whole:
        raise ValueError(
            f"{path.resolve()} is cut short or damaged; copy it again, or if it is in the hub's "
            "cache, delete it to have it fetched again"
        )


def sampled_digest(files: FileStates) -> str:
    """A digest of 4 MiB sampled evenly from each file of weights. Stored signatures hold it."""
    digest = hashlib.sha256()
    for path in files.weights:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(4096, size // 1024)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


@cache
def checksum(files: FileStates) -> str:
    """The CRC-32 of all the weights. It is remembered, so it outlasts a later write to them."""
    files.check_unchanged()
    # Large chunks, since a thread waits for the interpreter's lock after each.
    value, chunk = 0, memoryview(bytearray(2**24))
    for path in files.weights:
        with path.open("rb") as file:
            while size := file.readinto(chunk):
                value = zlib.crc32(chunk[:size], value)
    files.check_unchanged()
    return f"{value:08x}"
