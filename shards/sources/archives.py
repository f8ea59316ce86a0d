"""Unpack a zip or tar that nobody has vouched for."""

import bz2
import gzip
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from leafgrid.errors import UserError

TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ARCHIVES = (".zip", *TARS)

_ALWAYS_FINE = 256 << 20
_ESCAPING = re.compile(r"^[/\\]|^[A-Za-z]:|(^|[/\\])\.\.($|[/\\])")

_Member = tuple[str, int, Callable[[], IO[bytes] | None]]  # name, size, opener


@contextmanager
def blaming(archive: Path) -> Iterator[None]:
    """Turn what the archive libraries raise into an error that names the file."""
    try:
        yield
    except UnicodeDecodeError:
        raise UserError(f"{archive} has file names that are not UTF-8. Unpack it, and pack the folder.") from None
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError) as error:
        raise UserError(f"{archive} cannot be unpacked: {error}. If it is cut or damaged, fetch it again.") from error


def check_expansion(archive: Path, size: int) -> None:
    """Photos barely compress, so an archive that grows a hundredfold is not a set of them."""
    if size > 100 * archive.stat().st_size + _ALWAYS_FINE:
        raise UserError(
            f"{archive} would unpack to over {size >> 20:,} MB, like an archive bomb. If you trust it, unpack it "
            "yourself and pack the folder."
        )


def members(tar: tarfile.TarFile, archive: Path) -> Iterator[tarfile.TarInfo]:
    """Every member. tarfile alone takes a cut or a damaged header for the end."""
    while (member := tar.next()) is not None:
        if member.offset_data + member.size > _ALWAYS_FINE:
            check_expansion(archive, member.offset_data + member.size)
        _check_name(archive, member.name)
        link = member.linkname
        if link and _escapes(f"{member.name}/../{link}" if member.issym() and link[0] != "/" else link):
            raise UserError(f"{archive} is not safe to unpack: its link {member.name!r} leads outside it.")
        yield member
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"it breaks off at byte {tar.offset:,}")


def decompress(archive: Path, out: Path) -> Path:
    """A compressed tar as a plain one, in which a member can be read at its offset."""
    module: Any = {".bz2": bz2, ".xz": lzma}.get(archive.suffix.lower(), gzip)
    with module.open(archive) as source, out.open("wb") as file:
        while block := source.read(1 << 20):
            file.write(block)
            check_expansion(archive, file.tell())
    return out


def extract(archive: Path, out: Path) -> None:
    """Every name is checked before anything is written. Only plain files are made: a link becomes a copy."""
    with blaming(archive), _listing(archive) as listed:
        check_expansion(archive, sum(size for _, size, _ in listed))
        out.mkdir(parents=True, exist_ok=True)
        for name, _, opener in listed:
            if (source := opener()) is not None:
                target = out / name.replace("\\", "/")
                target.parent.mkdir(parents=True, exist_ok=True)
                with source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)


@contextmanager
def _listing(archive: Path) -> Iterator[list[_Member]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive, metadata_encoding="utf-8") as zipped:
            for name in zipped.namelist():
                _check_name(archive, name)
            files = [info for info in zipped.infolist() if not info.filename.endswith(("/", "\\"))]
            yield [(info.filename, info.file_size, partial(zipped.open, info)) for info in files]
        return
    with tarfile.open(archive) as tar:
        found = [member for member in members(tar, archive) if not member.isdir()]
        try:
            yield [(member.name, member.size, partial(tar.extractfile, member)) for member in found]
        except KeyError as error:
            raise tarfile.ReadError(error.args[0]) from None


def _check_name(archive: Path, name: str) -> None:
    if _ESCAPING.search(name):
        raise UserError(f"{archive} is not safe to unpack: {name!r} would land outside its folder.")


def _escapes(name: str) -> bool:
    path, depth = PureWindowsPath(name), 0
    for part in path.parts:
        depth += -1 if part == ".." else 1
        if depth < 0:
            return True
    return bool(path.anchor)
