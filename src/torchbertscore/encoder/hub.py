"""A hub model's folder: the cached copy if it is whole, and else a download.

Downloads keep each file that finished, so a copy can lack any of them. To tell a lost file from one
that never existed takes the repository's listing, or the cache's note that there is no such file.
"""

import errno
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

import huggingface_hub
from huggingface_hub import constants, errors

from torchbertscore.catalog import models
from torchbertscore.collector import collector_paused
from torchbertscore.encoder import location
from torchbertscore.encoder.families import family_of
from torchbertscore.io.files import read_text
from torchbertscore.settings import Settings

_UNWRITABLE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.ENOSPC, errno.EDQUOT)
_USUAL_FILES = (
    *(file for file in location.SMALL_FILES if "*" not in file),
    *(*location.SENTENCEPIECE_FILES, "tokenizer.model", "prophetnet.tokenizer"),
    *(file for files in location.WEIGHT_FORMATS for file in files),
)


@dataclass(frozen=True)
class _Copy:
    """One commit of a repository in the cache, of which the config at least is there."""

    name: str
    cache_dir: str
    folder: Path  # named after the commit
    with_code: bool

    def has(self, *patterns: str) -> bool:
        return any(path.is_file() for pattern in patterns for path in self.folder.glob(pattern))

    def listing(self) -> list[str] | None:
        """The repository's files, which newer versions of huggingface_hub record."""
        if hasattr(huggingface_hub, "get_cached_repo_tree"):
            with suppress(errors.CachedRepoTreeNotFoundError):
                files = huggingface_hub.get_cached_repo_tree(
                    self.name, revision=self.folder.name, cache_dir=self.cache_dir
                )
                return [file.path for file in files]
        return None

    def essentials(self) -> list[str]:
        """The files without which the tokenizer may load, and give other tokens."""
        family = family_of(location.read_config(self.folder).get("model_type", ""))
        pieces = location.SENTENCEPIECE_FILES
        wanted = pieces if family.sentencepiece and not self.has(*pieces) else ()
        return [*location.TOKENIZER_SETTINGS, "tokenizer.json", *wanted]

    def code(self) -> list[str]:
        """The model's own Python files that its config names, if they may run."""
        classes = location.read_config(self.folder).get("auto_map", {}) if self.with_code else {}
        return [f"{c.split('.')[0]}.py" for c in classes.values() if "/" not in str(c) and "." in c]

    def unaccounted(self) -> list[str]:
        """The small files that are absent, and not known to be absent from the repository too."""
        if (listing := self.listing()) is not None:
            return [file for file in _small_files(listing, self.with_code) if not self.has(file)]
        lookup, commit = huggingface_hub.try_to_load_from_cache, self.folder.name
        files = (*self.essentials(), *self.code())
        return [file for file in files if lookup(self.name, file, self.cache_dir, commit) is None]

    def lost(self) -> list[str]:
        """The files that the copy must not be used without, as far as the cache itself shows."""
        absent = self.unaccounted()
        if self.listing() is not None:
            # `tokenizer.json` holds all that the plain vocabulary files do.
            is_enough = self.has("tokenizer.json")
            return [file for file in absent if file in self.essentials() or not is_enough]
        if not self.has(*location.VOCABULARY_FILES):
            return absent
        is_interrupted = any(self.folder.parents[1].glob("blobs/*.incomplete"))
        if "tokenizer_config.json" in absent and (is_interrupted or self._is_cased()):
            return ["tokenizer_config.json"]
        return []

    def _is_cased(self) -> bool:
        """Whether this is a WordPiece vocabulary that the default, lower-casing, would not suit."""
        words = read_text(self.folder / "vocab.txt").split() if self.has("vocab.txt") else []
        return 100 * sum(word.istitle() for word in words) > len(words)


def hub_folder(settings: Settings) -> Path:
    model = str(settings.model)
    entry = models.find(model)
    names = list(dict.fromkeys([entry.name, entry.full_name] if entry else [model]))
    caches = _cache_dirs(settings)
    copies: list[_Copy] = []
    try:
        found = (_cached(name, cache, settings) for cache in caches for name in names)
        copies = [copy for copy in found if copy and location.weight_files(copy.folder)]
        for copy in copies:
            if not copy.unaccounted():
                return copy.folder
        if copies:  # finish one, instead of fetching the weights again
            copy = copies[0]
            return _download(copy.name, copy.cache_dir, copy.folder.name, settings, copy.lost())
        return _download(names[0], caches[0], settings.revision, settings, ["config.json"])
    except Exception as error:  # the hub's errors share no base class across its versions
        for copy in copies:
            if not copy.lost():
                return copy.folder
        at = f" at revision {settings.revision!r}" if settings.revision else ""
        state = f"is not a folder, is not in the cache ({caches[0]})"
        if copies:
            state = f"lacks {', '.join(copies[0].lost())} in the cache ({copies[0].folder})"
        # An HTTP client quotes a header that it refuses, and the token is in one.
        is_secret = isinstance(settings.token, str) and "Bearer" in f"{error} {error.__cause__}"
        message = f"model {model!r}{at} {state}, and {_cause_and_remedy(error, settings)}"
        raise ValueError(message) from (None if is_secret else error)


@lru_cache
@collector_paused()
def _transformers_hub() -> ModuleType:
    """Often a process's first import of transformers. Later calls leave the collector alone."""
    return import_module("transformers.utils.hub")


def _cache_dirs(settings: Settings) -> list[str]:
    """Where to look. Downloads go to the first."""
    hub = _transformers_hub()
    if settings.cache_dir:
        return [os.path.expanduser(settings.cache_dir)]
    # transformers 4 reads TRANSFORMERS_CACHE. Neither transformers 5 nor huggingface_hub does.
    default = constants.HF_HUB_CACHE
    return list(dict.fromkeys([str(getattr(hub, "TRANSFORMERS_CACHE", default)), default]))


def _cached(name: str, cache_dir: str, settings: Settings) -> _Copy | None:
    path = huggingface_hub.try_to_load_from_cache(name, "config.json", cache_dir, settings.revision)
    if not isinstance(path, str):
        return None
    return _Copy(name, cache_dir, Path(path).absolute().parent, settings.trust_remote_code)


def _small_files(listing: list[str], with_code: bool) -> list[str]:
    patterns = (*location.SMALL_FILES, "*.py") if with_code else location.SMALL_FILES
    return [file for file in listing if "/" not in file and location.matches(file, patterns)]


def _download(
    name: str, cache_dir: str, revision: str | None, settings: Settings, needed: list[str]
) -> Path:
    """Fetch file by file, as transformers does: only those requests are retried by the library.

    With no `needed` file the cached copy will do, so a hub that does not answer is not waited for.
    """
    if settings.local_files_only:
        raise errors.OfflineModeIsEnabled
    token = settings.token.strip() if isinstance(settings.token, str) else settings.token
    try:
        info = huggingface_hub.HfApi().model_info(
            name, revision=revision, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
        listing = [file.rfilename for file in info.siblings or []]
    except Exception:  # a mirror need not list files, so the usual names are tried
        if not needed:
            raise
        listing = list(_USUAL_FILES)
    download = partial(huggingface_hub.hf_hub_download, name, cache_dir=cache_dir, token=token)
    folder = Path(download("config.json", revision=revision)).parent

    def fetch(file: str) -> bool:
        try:
            download(file, revision=folder.name)
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError):  # the hub did not answer
                raise
        return (folder / file).is_file()

    # The weights come last, so that no process takes the copy for whole before it is.
    copy = _Copy(name, cache_dir, folder, settings.trust_remote_code)
    for file in dict.fromkeys(_small_files([*listing, *copy.code()], copy.with_code)):
        fetch(file)
    for file in copy.unaccounted():  # the cache's own way to note that there is no such file
        note = folder.parents[1] / ".no_exist" / folder.name / file
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
    for whole, index in location.WEIGHT_FORMATS:
        if location.weight_files(folder) or (whole in listing and fetch(whole)):
            break
        if index in listing and fetch(index):
            for shard in location.shard_names(folder / index):
                fetch(shard)
    return folder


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
    status = getattr(getattr(error, "response", None), "status_code", 0)
    if status == 429 or status >= 500:
        return f"the hub kept answering with status {status}; try again later"
    if status in (401, 403):
        return f"the hub refused access; check its spelling, or {log_in} with a token that has it"
    return (
        f"could not be fetched from the hub ({type(error).__name__}); check its spelling and the "
        "connection"
    )
