"""Rows of a split as letterboxed pixels in a staging buffer, from the node's cache or else from the shards."""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leafgrid.shards.loading.cache import PixelCache
from leafgrid.shards.loading.sampler import split_evenly
from leafgrid.shards.packed import Split
from leafgrid.shards.reader import ShardReader, shard_stamp
from leafgrid.shards.transforms.resize import Pixels, ResizeSpec

_REMOTE_READ_THREADS = 8
_MIN_BYTES_PER_READ_TASK = 8 * 2**20


class Decoder:
    """Decodes `split` at the size of `spec` on `thread_count` threads. The caller must close it."""

    def __init__(self, split: Split, spec: ResizeSpec, cache_bytes: float, thread_count: int, *, pinned: bool) -> None:
        self._split, self._spec, self._thread_count, self._pinned = split, spec, thread_count, pinned
        # With the stamp in the key, a shard that changed is read and verified again, whatever was cached before.
        key = f"{split.packed.manifest.fingerprint} {split.name} {shard_stamp(split)} {spec} {cv2.__version__}"
        self.key = hashlib.sha256(key.encode()).hexdigest()[:32]
        self._cache = PixelCache.open(self.key, len(split), spec.size, cache_bytes)
        cv2.setNumThreads(1)  # OpenCV's own pool would compete with torch's for the same cores.
        self._read_pool = ThreadPoolExecutor(_REMOTE_READ_THREADS, "read")
        self._decode_pool = ThreadPoolExecutor(thread_count, "decode")
        self._reader_lock = threading.Lock()

    def close(self) -> None:
        for pool in (self._read_pool, self._decode_pool):
            pool.shutdown(cancel_futures=True)
        if self._cache:
            self._cache.close()

    def create_reader(self, block_size: int, retained_block_count: int) -> ShardReader:
        return ShardReader(self._split, self._read_pool, block_size, retained_block_count)

    def load_pixels(self, rows: NDArray[np.int32], reader: ShardReader) -> Tensor:
        """Returns (len(rows), size, size, 3) uint8 on the host. Several threads may call it at once."""
        size = self._spec.size
        staging = torch.empty(len(rows), size, size, 3, dtype=torch.uint8, pin_memory=self._pinned)
        pixels, is_cached = staging.numpy(), np.zeros(len(rows), bool)
        if cache := self._cache:

            def read_cache(part: slice) -> None:
                is_cached[part] = cache.read(rows[part], pixels[part])

            self._run_in_parts(read_cache, len(rows), pixels.nbytes // _MIN_BYTES_PER_READ_TASK)
        if misses := np.flatnonzero(~is_cached).tolist():
            with self._reader_lock:
                jpegs = reader.jpegs(rows[misses].tolist())
            index = self._split.index[rows[misses]]
            shapes = self._spec.get_shapes(np.stack([index["width"], index["height"]], axis=1)).tolist()

            def decode_misses(part: slice) -> None:
                for miss, jpeg, (width, height) in zip(misses[part], jpegs[part], shapes[part], strict=True):
                    self._spec.letterbox(self._decode_jpeg(jpeg, (width, height)), pixels[miss])
                    if self._cache:
                        self._cache.write(int(rows[miss]), pixels[miss])

            self._run_in_parts(decode_misses, len(misses), len(misses))
        return staging

    def _run_in_parts(self, function: Callable[[slice], None], count: int, max_parts: int) -> None:
        if (part_count := min(self._thread_count, max_parts)) <= 1:
            return function(slice(count))
        list(self._decode_pool.map(function, split_evenly(count, part_count)))

    def _decode_jpeg(self, jpeg: memoryview, shape: tuple[int, int]) -> Pixels:
        pixels = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        return self._spec.resize(np.asarray(pixels), shape)
