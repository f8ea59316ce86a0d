"""Folders on a local disk or behind an fsspec URL, and the node's scratch space."""

import contextlib
import os
import posixpath
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from leafgrid.errors import UserError


def is_url(location: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(location)


def cache_root() -> Path:
    """Where sets packed on first use are kept: `LEAFGRID_CACHE`, or `leafgrid` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "leafgrid"
    return Path(os.environ.get("LEAFGRID_CACHE") or default).absolute()


def scratch_root() -> Path:
    """Node-local space that is safe to delete: `LEAFGRID_SCRATCH`, or a private folder in the temporary one."""
    root = Path(os.environ.get("LEAFGRID_SCRATCH") or Path(tempfile.gettempdir()) / f"leafgrid-{os.getuid()}")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return root


@dataclass(frozen=True)
class Folder:
    """A folder that need not exist yet. Names are relative to it and are never treated as patterns."""

    url: str

    @classmethod
    def at(cls, location: "str | os.PathLike[str] | Folder") -> "Folder":
        if isinstance(location, Folder):
            return location
        text = os.fspath(location).removeprefix("file://")
        if not is_url(text):
            return cls(str(Path(text).expanduser().resolve()))
        if "::" in text.partition("://")[0]:  # fsspec's caching layers unpickle what they find on disk.
            raise UserError(f"{text}: chained URLs are not supported. Give the plain URL of the folder.")
        return cls(text.rstrip("/"))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.url,)

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def local(self) -> Path | None:
        return None if is_url(self.url) else Path(self.url)

    @cached_property
    def fs(self) -> Any:
        import fsspec

        protocol = "file" if self.local else self.url.partition("://")[0]
        try:
            return fsspec.filesystem(protocol, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UserError(f"Cannot open {self.url}: {error}") from error

    def path(self, name: str) -> str:
        return f"{self.url}/{name}"

    def exists(self, name: str = "") -> bool:
        return bool(self.fs.exists(self.path(name)))

    @contextlib.contextmanager
    def marked(self) -> Iterator[tuple["Folder", str]]:
        """A passing file in this folder, or the nearest parent that exists. Only those who share the folder see it."""
        folder, name = self, f".leafgrid-{uuid.uuid4().hex}"
        while not folder.fs.exists(folder.url) and not (parent := posixpath.dirname(folder.url)).endswith(":"):
            folder = Folder(parent)
        try:
            folder.write(name, "")
        except Exception as error:  # Each store has errors of its own.
            raise UserError(f"Cannot write to {folder}: {error}") from error
        try:
            yield folder, name
        finally:
            folder.remove(name)

    def names(self) -> list[str]:
        """What the folder holds, sorted; nothing if it does not exist."""
        try:
            return sorted(posixpath.basename(path.rstrip("/")) for path in self.fs.ls(self.url, detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self.fs.cat_file(self.path(name), start=start, end=end))

    def open(self, name: str, mode: str) -> Any:
        """For files too large to hold in memory. Unlike `write`, it is not atomic."""
        return self.fs.open(self.path(name), mode)

    def write(self, name: str, content: bytes | str) -> None:
        """Readers see the old file or the whole new one, whenever the writer dies."""
        data = content.encode() if isinstance(content, str) else content
        if self.local is None:
            self.fs.pipe_file(self.path(name), data)
            return
        target = self.local / name
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))
