"""Folders on this machine, or at a URL that fsspec knows, such as `s3://bucket/runs`."""

import errno
import os
import posixpath
import re
from contextlib import suppress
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

    def read(self) -> bytes | None:
        """The file's bytes, or None if there is no such file.

        Any other failure is raised. fsspec's `exists` would take a timeout for a missing file.
        """
        try:
            return bytes(self.system.cat_file(self.path))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def names(self) -> list[str]:
        """What the folder holds now, which another process may have changed."""
        self.system.invalidate_cache()
        try:
            paths = self.system.ls(self.path, detail=False)
        except FileNotFoundError:
            return []
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def folders_with(self, name: str) -> list[Self]:
        """The folders at any depth, this one included, that hold a file of that name.

        Hidden folders are left out, since sync tools and editors keep old copies in them.
        """
        found = (path for path, _, files in self.system.walk(self.path) if name in files)
        inner = (path[len(self.path) :].strip("/") for path in found)
        return [self / path for path in inner if "/." not in f"/{path}"]

    def claim(self, content: bytes) -> bool:
        """Create the file unless it exists. Of processes that try together, one succeeds.

        Each must pass other content, by which it tells whether the file is its own.
        """
        # On S3, `makedirs` would create a bucket whose name was mistyped.
        bucket = re.sub(r"(?<=[^/])/.*", "", self.path)
        if self.is_local or self.system.exists(bucket):
            self.system.makedirs(posixpath.dirname(self.path), exist_ok=True)
        if self.read() is None:
            with suppress(FileExistsError):
                self._create(content)
        return self.read() == content

    def _create(self, content: bytes) -> None:
        if self.is_local:
            with open(self.path, "xb") as file:
                file.write(content)
            return
        try:
            self.system.pipe_file(self.path, content, mode="create")
        except Exception as error:  # each store and library refuses this mode in its own way
            if isinstance(error, OSError) and error.errno not in (errno.ENOSYS, errno.EINVAL):
                raise
            if self.read() is None:
                self.system.pipe_file(self.path, content)
