"""A hub model's folder: the cached copy if it is whole, and else a download.

Downloads keep each file that finished, so a copy can lack any of them, and a tokenizer may load
without one and give other tokens. So each file is asked for by name, whatever a listing says. Only
huggingface_hub writes to the cache, where it also records which files a repository does not have.
"""

import errno
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from torchbertscore.catalog import models
from torchbertscore.encoder import location
from torchbertscore.encoder.families import family_of
from torchbertscore.io.files import read_text
from torchbertscore.settings import Settings, keywords_of

_UNWRITABLE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.ENOSPC, errno.EDQUOT)
_HAS_LISTINGS = hasattr(huggingface_hub, "get_cached_repo_tree")  # older versions record none
_SETTINGS = "tokenizer_config.json"

# The files that the hub told this process it does not have. The cache may keep no record of that.
_not_on_hub: set[Path] = set()


def hub_folder(settings: Settings) -> Path:
    model = str(settings.model)
    entry = models.find(model)
    names = [entry.name, entry.full_name] if entry else [model]
    caches = _cache_dirs(settings)
    token = keywords_of(settings)["token"]
    token = token.strip() if isinstance(token, str) else token
    copies: list[Path] = []
    try:
        lookup, revision = huggingface_hub.try_to_load_from_cache, settings.revision
        found = [lookup(name, "config.json", root, revision) for root in caches for name in names]
        folders = [Path(path).absolute().parent for path in found if isinstance(path, str)]
        copies = [folder for folder in folders if location.weight_files(folder)]
        for folder in copies:
            if not _possibly_missing(folder, settings) and not _may_lack_case(folder):
                return folder
        if settings.local_files_only:
            raise errors.OfflineModeIsEnabled
        if not copies:
            options: dict[str, Any] = {"cache_dir": caches[0], "revision": revision, "token": token}
            config = huggingface_hub.hf_hub_download(names[0], "config.json", **options)
            return _complete(Path(config).absolute().parent, token, settings)
        if not _required_but_missing(copies[0], settings):
            # This copy will do. Unlike a download, this call fails at once if the hub is down.
            huggingface_hub.file_exists(_repository(copies[0])["repo_id"], _SETTINGS, token=token)
        return _complete(copies[0], token, settings)
    except Exception as error:  # the hub's errors share no base class across its versions
        for folder in copies:
            if not _required_but_missing(folder, settings):
                return folder
        at = f" at revision {settings.revision!r}" if settings.revision else ""
        state = f"is not a folder, is not in the cache ({caches[0]})"
        if copies:
            missing = ", ".join(_required_but_missing(copies[0], settings))
            state = f"lacks {missing} in the cache ({copies[0]})"
        # An HTTP client quotes a header that it refuses, and the token is in one.
        is_secret = isinstance(token, str) and "Bearer" in f"{error} {error.__cause__}"
        message = f"model {model!r}{at} {state}, and {_cause_and_remedy(error, settings)}"
        raise ValueError(message) from (None if is_secret else error)


def _cache_dirs(settings: Settings) -> list[str]:
    """Where to look. Downloads go to the first."""
    from transformers.utils import hub

    if settings.cache_dir:
        return [os.path.expanduser(settings.cache_dir)]
    # transformers 4 reads TRANSFORMERS_CACHE. Neither transformers 5 nor huggingface_hub does.
    default = constants.HF_HUB_CACHE
    return list(dict.fromkeys([str(getattr(hub, "TRANSFORMERS_CACHE", default)), default]))


def _repository(folder: Path) -> dict[str, Any]:
    """The hub library's arguments for a folder `CACHE/models--OWNER--NAME/snapshots/COMMIT`."""
    name = folder.parents[1].name.removeprefix("models--").replace("--", "/")
    return {"repo_id": name, "revision": folder.name, "cache_dir": folder.parents[2]}


def _absent_essentials(folder: Path, settings: Settings) -> list[str]:
    """The absent files that would change the tokens or the model, if the repository has them."""
    config = location.read_config(folder)
    files = [*location.TOKENIZER_SETTINGS, "tokenizer.json"]
    if not _has(folder, "tokenizer.json") and _has(folder, "vocab.json"):
        files.append("merges.txt")
    pieces = location.SENTENCEPIECE_FILES
    if family_of(config.get("model_type", "")).sentencepiece and not _has(folder, *pieces):
        files += pieces
    if settings.trust_remote_code:
        classes = config.get("auto_map", {}).values()
        files += [f"{c.split('.')[0]}.py" for c in classes if "/" not in str(c) and "." in c]
    return [file for file in files if not _has(folder, file)]


def _possibly_missing(folder: Path, settings: Settings) -> list[str]:
    """The files that the copy lacks, unless the repository is known to lack them too."""
    files = _absent_essentials(folder, settings)
    if listing := _recorded_listing(folder):
        files = [file for file in files if file in listing]
        if not _has(folder, "tokenizer.json"):  # which holds all that the vocabulary files do
            files += [f for f in location.SMALL_FILES if f in listing and not _has(folder, f)]
        return list(dict.fromkeys(files))
    lookup, repository = huggingface_hub.try_to_load_from_cache, _repository(folder)
    unrecorded = [file for file in files if lookup(filename=file, **repository) is None]
    return [file for file in unrecorded if folder / file not in _not_on_hub]


def _required_but_missing(folder: Path, settings: Settings) -> list[str]:
    """The files that the copy must not be used without, as far as the cache itself shows."""
    files = _possibly_missing(folder, settings)
    was_interrupted = _has(folder.parents[1], "blobs/*.incomplete")
    if _recorded_listing(folder) or was_interrupted or not _has(folder, *location.VOCABULARY_FILES):
        return files
    # Many old BERTs have no settings. An uncased one suits the defaults, and others may not.
    suits_defaults = _has(folder, "vocab.txt") and not _is_cased(folder / "vocab.txt")
    return [f for f in files if f == "merges.txt" or (f == _SETTINGS and not suits_defaults)]


def _recorded_listing(folder: Path) -> set[str]:
    """The repository's files. A listing that overlooks one of the copy's counts as none."""
    if _HAS_LISTINGS:
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = huggingface_hub.get_cached_repo_tree(**_repository(folder))
            listing = {file.path for file in tree}
            if all(path.name in listing for path in folder.iterdir() if path.is_file()):
                return listing
    return set()


def _may_lack_case(folder: Path) -> bool:
    """Whether a cased vocabulary would be lower-cased. That is worth asking the hub again."""
    is_settled = _has(folder, _SETTINGS) or folder / _SETTINGS in _not_on_hub
    return not is_settled and _has(folder, "vocab.txt") and _is_cased(folder / "vocab.txt")


@cache
def _is_cased(vocabulary: Path) -> bool:
    words = read_text(vocabulary).split()
    return 100 * sum(word.istitle() for word in words) > len(words)


def _has(folder: Path, *patterns: str) -> bool:
    return any(path.is_file() for pattern in patterns for path in folder.glob(pattern))


def _complete(folder: Path, token: str | bool | None, settings: Settings) -> Path:
    """Fetch what the copy lacks, file by file: only those requests are retried by the library."""
    repository: dict[str, Any] = _repository(folder) | {"token": token}

    def fetch(file: str) -> bool:
        try:
            huggingface_hub.hf_hub_download(filename=file, **repository)
        except errors.EntryNotFoundError as error:
            # A mirror may answer with a plain 404, which the library takes for no answer.
            is_absent = _status(error.__cause__) == 404 and file not in _recorded_listing(folder)
            if isinstance(error, errors.LocalEntryNotFoundError) and not is_absent:
                raise
            _not_on_hub.add(folder / file)
        return _has(folder, file)

    for file in dict.fromkeys([*location.SMALL_FILES, *_absent_essentials(folder, settings)]):
        if "*" not in file:
            fetch(file)
    # This brings files with unusual names, and records the listing. A mirror need not have one.
    wanted = [*location.SMALL_FILES, *(["*.py"] if settings.trust_remote_code else [])]
    with suppress(Exception):
        huggingface_hub.snapshot_download(
            allow_patterns=wanted, ignore_patterns="*/*", **repository
        )
    for file in _possibly_missing(folder, settings):
        fetch(file)
    # The weights come last, so that no process takes the copy for whole before it is.
    for whole, index in location.WEIGHT_FORMATS:
        if not location.weight_files(folder) and not fetch(whole) and fetch(index):
            for shard in location.shard_names(folder / index):
                fetch(shard)
    return folder


def _status(error: BaseException | None) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _cause_and_remedy(error: BaseException, settings: Settings) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or ConnectionError()
    log_in = "pass token= or set HF_TOKEN"
    if isinstance(error, errors.OfflineModeIsEnabled):
        switch = "local_files_only" if settings.local_files_only else "HF_HUB_OFFLINE"
        return f"{switch} forbids fetching it; run once without that, or pass a folder"
    if isinstance(error, errors.GatedRepoError):
        return f"is gated; accept its terms on its page on the hub, then {log_in}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the hub does not know it; check its spelling, or for a private model {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub has no such revision"
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        return (
            f"the cache cannot be written ({error.strerror}); pass cache_dir= or set HF_HOME to "
            "a writable folder"
        )
    if isinstance(error, errors.EntryNotFoundError):
        return (
            "has no config.json on the hub, so it is no transformers model; if it is an adapter, "
            "merge it into its base model"
        )
    status = _status(error)
    if status == 429 or status >= 500:
        return f"the hub kept answering with status {status}; try again later"
    if status in (401, 403):
        return f"the hub refused access; check its spelling, or {log_in} with a token that has it"
    return (
        f"could not be fetched from the hub ({type(error).__name__}); check its spelling and the "
        "connection"
    )
