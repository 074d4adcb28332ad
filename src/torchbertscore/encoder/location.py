"""A model's folder: which files make the model, whether they are sound, and their digests."""

import hashlib
import os
import zipfile
import zlib
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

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

# The hub's cache names a file by its SHA-256. For the most used models, this gives the CRC-32 by
# the start of that name, so that their weights need not be read for it.
_KNOWN_CHECKSUMS = {
    "047c85f0b96269cd": "c5d46d10",  # roberta-large
    "3404a1ffd8da5070": "7173e4fb",  # bert-base-chinese
    "876f584f15ebf148": "d53f7631",  # bert-base-multilingual-cased
    "6fd4797bc397c3b8": "a6acf6f0",  # xlm-roberta-base
    "65af59b1ff4450b0": "16aa0693",  # MoritzLaurer/mDeBERTa-v3-base-mnli-xnli
    "5bde1d28afb363d0": "1fc73287",  # roberta-base
    "5e3f1108e3cb34ee": "17ba9a80",  # distilbert-base-uncased
    "4e4fc4977f8d29d2": "2c6cde68",  # cross-encoder/nli-deberta-v3-xsmall
    "06d6fd89edd4f978": "384d4c9c",  # MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli
}

# For each file: its path, size, times and inode. Any write to the file changes these.
FileStates = frozenset[tuple[str, int, int, int, int]]


def file_states(folder: Path, weights: tuple[Path, ...]) -> FileStates:
    names = os.listdir(folder) if folder.is_dir() else []
    watched = [folder / name for name in names if any(fnmatch(name, p) for p in _WATCHED)]
    states = set()
    for path in (*watched, *weights):
        with suppress(FileNotFoundError):
            s = path.stat()
            states.add((str(path), s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino))
    return frozenset(states)


def is_folder(model: str) -> bool:
    # A folder of results that happens to be named after a hub model is not that model.
    folder = Path(model).expanduser()
    return folder.is_dir() and ((folder / "config.json").is_file() or not models.find(model))


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    return dict(parse_json(read_text(path), str(path)))


def weight_files(folder: Path) -> tuple[Path, ...]:
    """The files that transformers would load, or none if one is missing."""
    for whole, index_name in WEIGHT_FORMATS:
        index, names = folder / index_name, [whole]
        if index.is_file() and not (folder / whole).is_file():
            names = shard_names(index)
        if all((folder / name).is_file() for name in names):
            return tuple(folder / name for name in names)
    return ()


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


def sampled_digest(weights: tuple[Path, ...]) -> str:
    """A digest of 4 MiB sampled evenly from each file of weights. Stored signatures hold it."""
    digest = hashlib.sha256()
    for path in weights:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(4096, size // 1024)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


@cache
def checksum(weights: tuple[Path, ...], states: FileStates) -> str:
    """The CRC-32 of all the weights. It is remembered for as long as their states are the same."""
    if len(weights) == 1 and (known := _KNOWN_CHECKSUMS.get(_hub_hash(weights[0])[:16])):
        return known
    # Large chunks, since a thread waits for the interpreter's lock after each.
    value, chunk = 0, memoryview(bytearray(2**24))
    for path in weights:
        with path.open("rb") as file:
            while size := file.readinto(chunk):
                value = zlib.crc32(chunk[:size], value)
    return f"{value:08x}"


def _hub_hash(path: Path) -> str:
    """The hash that the hub's cache gives a file, or "" if the file may no longer have it.

    The cache links to a file once it is downloaded, so a later write makes it newer than its link.
    """
    is_untouched = path.is_symlink() and path.stat().st_mtime_ns <= path.lstat().st_mtime_ns
    target = path.resolve()
    return target.name if is_untouched and target.parent.name == "blobs" else ""
