"""Finding a model's files: in a folder, in the hub's cache, or by download, in that order."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchbertscore.catalog import models
from torchbertscore.encoder.families import family_of
from torchbertscore.io.files import parse_json, read_text

SENTENCEPIECE_FILES = ("spiece.model", "sentencepiece.bpe.model", "spm.model")

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model", "*.tokenizer")
_SMALL_FILES = (
    *_TOKENIZER_FILES,
    *("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("merges.txt", "bpe.codes"),
)
_WEIGHTS = (("model", "safetensors"), ("pytorch_model", "bin"))


def is_folder(model: str) -> bool:
    # A folder of results that happens to be named after a hub model is not that model.
    folder = Path(model).expanduser()
    return folder.is_dir() and ((folder / "config.json").is_file() or not models.find(model))


def locate(model: str, revision: str | None, with_code: bool) -> Path:
    """The folder that holds the model's config, tokenizer and weights."""
    if is_folder(model):
        folder = Path(model).expanduser().resolve()
    elif model.startswith((".", "~", os.sep)) or os.path.exists(model):
        raise ValueError(f"model is {model!r}, which is not a folder")
    else:
        folder = _from_hub(model, revision, with_code)
    if not (folder / "config.json").is_file():
        raise ValueError(f"model {model!r} has no config.json, so it is no transformers model")
    if not weight_files(folder):
        raise ValueError(
            f"model {model!r} lacks its weights: model.safetensors or pytorch_model.bin"
        )
    return folder


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    return dict(parse_json(read_text(path), str(path)))


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load, or none if one is missing."""
    for stem, suffix in _WEIGHTS:
        index = folder / f"{stem}.{suffix}.index.json"
        names = [f"{stem}.{suffix}"]
        if index.is_file() and not (folder / names[0]).is_file():
            names = sorted(set(parse_json(read_text(index), str(index))["weight_map"].values()))
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in names]
    return []


def weights_digest(folder: Path) -> str:
    """Tells one checkpoint from another, by 4 MiB sampled evenly from each file."""
    digest = hashlib.sha256()
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(4096, size // 1024)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


def _has(folder: Path, patterns: Sequence[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _is_complete(folder: Path, with_code: bool) -> bool:
    """Whether the cache has all we need. Other libraries fetch only the files that they use."""
    config = read_config(folder)
    family = family_of(config.get("model_type", ""))
    if "ByT5" in str(config.get("tokenizer_class")):
        has_tokenizer = True  # bytes need no vocabulary
    else:
        wanted = SENTENCEPIECE_FILES if family.sentencepiece else _TOKENIZER_FILES
        has_tokenizer = _has(folder, wanted)
    has_code = not (with_code and "auto_map" in config) or _has(folder, ["*.py"])
    return has_tokenizer and has_code and bool(weight_files(folder))


def _from_hub(model: str, revision: str | None, with_code: bool) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    entry = models.find(model)
    names = list(dict.fromkeys([entry.name, entry.full_name] if entry else [model]))
    usable = None
    try:
        for name in names:
            config = try_to_load_from_cache(name, "config.json", revision=revision)
            if isinstance(config, str) and weight_files(Path(config).parent):
                usable = Path(config).parent
                if _is_complete(usable, with_code):
                    return usable
                names = [name]  # finish this copy, instead of fetching the weights again
                break
        small = [*_SMALL_FILES, *(["*.py"] if with_code else [])]
        for stem, suffix in _WEIGHTS:
            weights = [f"{stem}.{suffix}", f"{stem}-*-of-*.{suffix}", f"{stem}.{suffix}.index.json"]
            path = snapshot_download(names[0], revision=revision, allow_patterns=small + weights)
            if weight_files(Path(path)):
                break
        return Path(path)
    except Exception as error:  # the hub's errors share no base class across its versions
        if usable is not None:
            return usable
        at = f" at revision {revision!r}" if revision else ""
        raise ValueError(
            f"model {model!r}{at} is not a folder, is not in the cache, and could not be fetched "
            f"from the hub ({type(error).__name__}); check its spelling and the connection"
        ) from error
