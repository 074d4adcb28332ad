"""Folders on this machine, or at a URL that fsspec knows, such as `s3://bucket/runs`."""

import os
import posixpath
from dataclasses import dataclass
from typing import Any, Self

from fsspec.implementations.local import LocalFileSystem

from torchbertscore.io.files import PathLike, is_url, open_url


@dataclass(frozen=True)
class Address:
    """A file or a folder. `str` gives it as the user wrote it."""

    name: str
    system: Any  # fsspec's
    path: str  # within that system

    @classmethod
    def of(cls, given: PathLike) -> Self:
        name = os.fspath(given)
        if not is_url(name):
            return cls(name, LocalFileSystem(), os.path.realpath(os.path.expanduser(name)))
        return cls(name, *open_url(name))

    def __str__(self) -> str:
        return self.name

    def __fspath__(self) -> str:
        return self.path if self.is_local else self.name

    def __truediv__(self, part: str) -> Self:
        if not part:
            return self
        name = part if self.name == "." else posixpath.join(self.name, part)
        return type(self)(name, self.system, posixpath.join(self.path, part))

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, LocalFileSystem)

    def is_folder(self) -> bool:
        return bool(self.system.isdir(self.path))

    def read(self) -> bytes:
        return bytes(self.system.cat_file(self.path))

    def names(self) -> list[str]:
        """What the folder holds now, which another process may have changed."""
        self.system.invalidate_cache()
        paths = self.system.ls(self.path, detail=False) if self.is_folder() else []
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def folders_with(self, name: str) -> list[Self]:
        """The folders at any depth, this one included, that hold a file of that name."""
        found = (path for path, _, files in self.system.walk(self.path) if name in files)
        return [self / path[len(self.path) :].strip("/") for path in found]

    def claim(self, content: bytes = b"") -> bool:
        """Create the file unless it exists. Of processes that try together, one succeeds."""
        self.system.makedirs(posixpath.dirname(self.path), exist_ok=True)
        if self.system.exists(self.path):
            return False
        try:
            with self.system.open(self.path, "xb") as file:
                file.write(content)
        except FileExistsError:
            return False
        except (NotImplementedError, ValueError):  # this store has no exclusive mode
            self.system.pipe_file(self.path, content)
        return True
