"""The split of every photo that a set has ever held, so that growing it never moves an old photo."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafgrid.errors import UserError
from leafgrid.shards.copies import DESCRIPTOR_BYTES
from leafgrid.shards.packed import SPLITS
from leafgrid.storage import Folder

HISTORY = "history.npy"
RETIRED = "retired.descriptors.npy"

# The rows are the samples of each split in order, then the retired photos: those withdrawn or gone from the sources.
PAST = np.dtype([("content", "<u8"), ("path", "<u8"), ("split", "i1"), ("fold", "<i2"), ("gone", "?")])


@dataclass(frozen=True)
class History:
    folder: Folder | None
    rows: NDArray[Any]

    @classmethod
    def read(cls, folder: Folder | None) -> "History":
        """Needs no manifest, since a pack may have been killed while it replaced the set."""
        if folder is None or not folder.exists(HISTORY):
            return cls(None, np.empty(0, PAST))
        return cls(folder, _load(folder, HISTORY))

    def match(self, now: NDArray[Any]) -> NDArray[np.int64]:
        """For each photo, its row here or -1. It is known by bytes and path, else as moved, else as edited in place."""
        found = np.full(len(now), -1)
        for old, new in (
            (self.rows["content"] ^ self.rows["path"], now["content"] ^ now["path"]),
            (self.rows["content"], now["content"]),
            (self.rows["path"], now["path"]),
        ):
            free, seeking = self.unmatched(found), np.flatnonzero(found < 0)
            found[seeking] = look_up(new[seeking], old[free], free)
        return found

    def unmatched(self, found: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.flatnonzero(np.bincount(found[found >= 0], minlength=len(self.rows)) == 0)

    def descriptors(self, rows: NDArray[np.int64]) -> NDArray[np.uint8] | None:
        """Those of `rows`; None if the files that hold them are of another pack or version."""
        if self.folder is None or not len(rows):
            return np.empty((0, DESCRIPTOR_BYTES), np.uint8)
        names = [*(f"{split}.descriptors.npy" for split in SPLITS), RETIRED]
        parts = [_load(self.folder, name) for name in names if self.folder.exists(name)]
        if sum(map(len, parts)) != len(self.rows) or any(part.shape[1] != DESCRIPTOR_BYTES for part in parts):
            return None
        return np.asarray(np.concatenate(parts)[rows])


def look_up(wanted: NDArray[Any], keys: NDArray[Any], values: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each of `wanted`, the value of the first equal key, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys, kind="stable")
    at = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
    return np.where(keys[at] == wanted, values[at], -1)


def _load(folder: Folder, name: str) -> NDArray[Any]:
    try:
        return np.asarray(np.load(io.BytesIO(folder.read(name)), allow_pickle=False))
    except (ValueError, EOFError):
        raise UserError(f"{folder.path(name)} is damaged. Restore it, or pack into a new folder.") from None
