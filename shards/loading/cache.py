"""Decoded pixels on a node's scratch disk, shared by every trial that uses the same samples at the same size.

A cache is one file of equal slots. Each entry carries the checksum of its pixels and counts only if they match, so a
killed writer, two writers at once or a power cut can cost a decode but never give wrong pixels. Slots are read with
`pread` and not mapped: the page cache shares them just as well, and a failing disk is an error, not a SIGBUS.
Reads go straight into the caller's buffer, and both they and the checksums release the GIL.
"""

import contextlib
import fcntl
import os
import shutil
from itertools import repeat
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from leafgrid.shards.transforms.resize import Pixels
from leafgrid.storage import scratch_root

_CHECKSUM_BYTES = 8


class PixelCache:
    def __init__(self, descriptor: int, slot: int) -> None:
        self._descriptor, self._slot = descriptor, slot

    @classmethod
    def open(cls, key: str, count: int, size: int, limit: float) -> "PixelCache | None":
        """A cache of `count` square images of side `size`, or None if `limit` bytes or the disk cannot hold it."""
        slot = _CHECKSUM_BYTES + size * size * 3
        if count * slot > limit:
            return None
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            root = scratch_root() / "pixels"
            root.mkdir(exist_ok=True)
            guard = os.open(root, os.O_RDONLY)
            stack.callback(os.close, guard)
            fcntl.flock(guard, fcntl.LOCK_EX)
            path = root / key
            if not path.exists() and not _evict_caches(root, count * slot, limit):
                return None
            path.touch(0o600)
            file = stack.enter_context(path.open("r+b"))
            fcntl.flock(file, fcntl.LOCK_SH)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, count * slot)
            return cls(os.dup(file.fileno()), slot)
        return None

    def read(self, rows: NDArray[np.int32], output: Pixels) -> NDArray[np.bool_]:
        """Reads `rows` into `output` (len(rows), size, size, 3). Returns which of them were valid entries."""
        stored = np.zeros((len(rows), 1), np.uint64)
        offsets = (rows.astype(np.int64) * self._slot).tolist()
        # `map` over built-in functions runs no bytecode per image.
        with contextlib.suppress(OSError):
            list(map(os.preadv, repeat(self._descriptor), zip(stored, output, strict=True), offsets))
        return np.asarray(np.fromiter(map(xxh3_64_intdigest, output), np.uint64, len(rows)) == stored[:, 0])

    def write(self, row: int, pixels: Pixels) -> None:
        checksum = np.uint64(xxh3_64_intdigest(pixels.data))
        with contextlib.suppress(OSError):  # A full disk only means that this image is decoded again.
            os.pwritev(self._descriptor, [checksum.data, pixels.data], row * self._slot)

    def close(self) -> None:
        os.close(self._descriptor)


def _evict_caches(root: Path, needed: int, limit: float) -> bool:
    """Removes the caches unused for longest until `needed` bytes fit both `limit` and half of the free disk."""

    def fits() -> bool:
        used_bytes = sum(path.stat().st_size for path in root.iterdir())
        return used_bytes + needed <= limit and needed <= shutil.disk_usage(root).free / 2

    for path in sorted(root.iterdir(), key=lambda path: path.stat().st_mtime):
        if fits():
            break
        with path.open("rb") as file, contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    return fits()
