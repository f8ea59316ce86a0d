"""Verified reads of samples from tar shards, by offset, a block of adjoining samples at a time."""

import hashlib
import posixpath
import time
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import groupby
from operator import itemgetter

from leafgrid.errors import UserError
from leafgrid.shards.packed import Split

RETRY_SECONDS = (0.1, 0.5, 2, 5, 10, 20, 40)
_MEND = "Copy or pack the set again."


def shard_stamp(split: Split) -> str:
    """Changes whenever a shard of `split` is touched. Raises if one is missing or has the wrong size."""
    folder = split.packed.folder
    listing = {posixpath.basename(info["name"]): info for info in folder.fs.ls(folder.url, detail=True)}
    stamp = hashlib.sha256()
    for shard in split.shards:
        path = folder.path(shard.name)
        if shard.name not in listing:
            raise UserError(f"The shard {path} is missing. {_MEND}")
        info = folder.fs.info(path) if listing[shard.name].get("islink") else listing[shard.name]
        if info["size"] != shard.size:
            raise UserError(f"The shard {path} has {info['size']} bytes where {shard.size} were packed. {_MEND}")
        stamp.update(repr([info.get(key) for key in ("mtime", "created", "ETag", "LastModified")]).encode())
    return stamp.hexdigest()


class ShardReader:
    """Keeps the blocks used last, so that a window is read once. For one thread; remote reads run on `pool`."""

    def __init__(self, split: Split, pool: Executor, block: int, kept_blocks: int) -> None:
        self.split, self.pool, self.block, self.kept_blocks = split, pool, block, kept_blocks
        self._blocks: OrderedDict[int, list[memoryview]] = OrderedDict()
        self._entries = split.index[["shard", "offset", "length", "checksum", "image_start", "image_length"]]

    def jpegs(self, rows: Sequence[int]) -> list[memoryview]:
        wanted = sorted({row // self.block for row in rows})
        absent = [number for number in wanted if number not in self._blocks]
        map_blocks = map if self.split.packed.folder.local else self.pool.map
        self._blocks.update(zip(absent, map_blocks(self._read_block, absent), strict=True))
        for number in wanted:
            self._blocks.move_to_end(number)
        jpegs = [self._blocks[row // self.block][row % self.block] for row in rows]
        while len(self._blocks) > self.kept_blocks:
            self._blocks.popitem(last=False)
        return jpegs

    def _read_block(self, number: int) -> list[memoryview]:
        jpegs = []
        for shard, group in groupby(
            self._entries[number * self.block : (number + 1) * self.block].tolist(), itemgetter(0)
        ):
            entries, name = [entry[1:] for entry in group], self.split.shards[shard].name
            (start, *_), (last_offset, last_length, *_) = entries[0], entries[-1]
            content = memoryview(self._fetch(name, start, last_offset + last_length))
            for offset, length, checksum, image_start, image_length in entries:
                sample = content[offset - start : offset - start + length]
                if zlib.crc32(sample) != checksum:
                    path = self.split.packed.folder.path(name)
                    raise UserError(f"The shard {path} is corrupt or from another set (at byte {offset}). {_MEND}")
                jpegs.append(sample[image_start : image_start + image_length])
        return jpegs

    def _fetch(self, name: str, start: int, end: int) -> bytes:
        folder = self.split.packed.folder
        for pause in (0, *RETRY_SECONDS):
            if pause:
                time.sleep(pause)
            try:
                content = folder.read(name, start, end)
            except (FileNotFoundError, PermissionError) as error:
                raise UserError(f"The shard {folder.path(name)} is missing or may not be read. {_MEND}") from error
            except Exception as error:  # Each store's client has error types of its own for a lost connection.
                cause = repr(error)
                continue
            if len(content) == end - start or folder.local:
                return content
            cause = "the read ended early"
        raise ConnectionError(
            f"Could not read the shard {folder.path(name)} in {len(RETRY_SECONDS) + 1} tries: {cause}"
        )
