"""The folder that a set is packed into: who may write there, what outlasts a kill, and how the set is replaced."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from leafgrid.errors import UserError
from leafgrid.shards.packed import MANIFEST, Manifest, PackedSet
from leafgrid.shards.photos import is_junk
from leafgrid.storage import Folder, cache_root, scratch_root

UNFINISHED = ".packing"

_OURS = re.compile(r"(train|val|test)(-\d{6}\.tar|\.(index|boxes|descriptors)\.npy|\.samples\.jsonl)|\..*\.partial")


def _key(out: Folder) -> str:
    return hashlib.sha256(os.fsencode(out.url)).hexdigest()[:24]


def lock(out: Folder) -> FileLock:
    return FileLock(scratch_root() / f"pack-{_key(out)}.lock")


def existing(out: Folder) -> PackedSet | None:
    """The set that `out` holds, if any. A folder that holds something else is refused."""
    if out.local and out.local.exists() and not out.local.is_dir():
        raise UserError(f"{out} is a file. Name a new or empty folder to pack into.")
    names = out.names()
    if MANIFEST in names:
        try:
            return PackedSet.open(out)
        except UserError as error:
            raise UserError(f"Will not pack into {out}: {error} Name a new or empty folder.") from None
    if UNFINISHED not in names and (others := [name for name in names if not is_junk(name)]):
        raise UserError(f"{out} holds {others[0]!r} and is not a packed set. Name a new or empty folder to pack into.")
    return None


def is_intact(packed: PackedSet) -> bool:
    """Whether every file is there, and every shard has its size."""
    listing = packed.folder.fs.ls(packed.folder.url, detail=True)
    sizes = {entry["name"].rpartition("/")[2]: entry["size"] for entry in listing}
    shards = [shard for split in packed.manifest.splits.values() for shard in split.shards]
    return all(sizes.get(s.name) == s.size for s in shards) and all(name in sizes for name in packed.manifest.files)


@dataclass(frozen=True)
class Workspace:
    out: Folder
    work: Path

    def stage(self) -> Folder:
        """Where the new files go. On a local disk the old set stays whole until `commit`; a store cannot rename."""
        if self.out.local:
            return Folder(str(self.work / "staged"))
        self.out.write(UNFINISHED, b"")
        self.out.remove(MANIFEST)
        return self.out

    def commit(self, manifest: Manifest) -> PackedSet:
        names = [shard.name for split in manifest.splits.values() for shard in split.shards] + list(manifest.files)
        if self.out.local:
            self.out.remove(MANIFEST)
            for name in names:
                (self.work / "staged" / name).replace(self.out.local / name)
        for name in set(self.out.names()) - set(names):
            if _OURS.fullmatch(name):
                self.out.remove(name)
        self.out.write(MANIFEST, manifest.model_dump_json(indent=2))
        if not self.out.local:
            self.out.remove(UNFINISHED)
        return PackedSet(self.out, manifest)


@contextmanager
def workspace(out: Folder, inputs: str) -> Iterator[Workspace]:
    """Work for these `inputs` is kept after a crash or a kill, and removed after success or a refusal."""
    root = out.local / UNFINISHED if out.local else cache_root() / "packing" / _key(out)
    made = [folder for folder in (root, *root.parents) if not folder.exists()]
    work = root / inputs[:24]
    try:
        work.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {error.filename}: {error.strerror}. Pack into another folder.") from None
    for stale in set(root.iterdir()) - {work}:
        shutil.rmtree(stale)
    try:
        yield Workspace(out, work)
    except UserError:
        shutil.rmtree(work)
        with suppress(OSError):
            for folder in made:
                folder.rmdir()
        raise
    shutil.rmtree(root)
