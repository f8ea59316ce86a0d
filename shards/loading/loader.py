"""The inputs of each step, from the device cache or streamed through staging buffers."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leafgrid.config import AugmentConfig, Config
from leafgrid.shards.loading import device_cache
from leafgrid.shards.loading.collate import collate_samples, get_box_capacity
from leafgrid.shards.loading.decoder import Decoder
from leafgrid.shards.loading.prefetch import Uploader, prefetch
from leafgrid.shards.loading.sampler import WINDOW_BLOCKS, plan_epoch, split_evenly
from leafgrid.shards.reader import ShardReader
from leafgrid.shards.transforms.augment import AugmentationParams, sample_augmentation
from leafgrid.shards.transforms.pipeline import Batch, BatchTransform, Stats
from leafgrid.shards.transforms.progressive import SIZE_STEP, get_input_size
from leafgrid.shards.transforms.resize import ResizeSpec
from leafgrid.shards.view import Samples

_MIN_PREFETCH_DEPTH, _MAX_PREFETCH_DEPTH = 3, 8
_MAX_PREFETCH_BYTES = 256 * 2**20
_FILL_CHUNK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class RawBatch:
    """The arguments of `BatchTransform.apply`."""

    pixels: Tensor  # on the device: the whole split if `is_resident`, or else this batch's tiles
    table: Tensor  # on the host, pinned for a GPU; its shape is the same in every step
    size: int
    indices: NDArray[np.int32]  # of each image's first tile among the samples
    is_resident: bool


class Loader:
    """Batches of `samples` for a model on `device` whose input statistics are `stats`. The caller must close it.

    `heartbeat` is called while the device cache is filled, which can take minutes.
    """

    def __init__(
        self,
        samples: Samples,
        config: Config,
        stats: Stats,
        device: torch.device,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        self._heartbeat = heartbeat
        self.samples, self.config, self.stats, self.device = samples, config, stats, device
        self.spec = ResizeSpec(samples.task, config.data.size)
        self.wait_seconds = 0.0  # for which the consumer has been blocked on pixels
        self._thread_count, is_gpu = torch.get_num_threads(), device.type == "cuda"
        self._uploader = Uploader(device) if is_gpu else None
        self._decoder = Decoder(
            samples.split, self.spec, config.data.cache_gb * 2**30, self._thread_count, pinned=is_gpu
        )
        self._pool = ThreadPoolExecutor(min(self._thread_count, _MAX_PREFETCH_DEPTH), "batch")
        self._stack = contextlib.ExitStack()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._decoder.close()
        self._stack.close()

    @cached_property
    def transform(self) -> BatchTransform:
        """Turns what `training` yields into a model's input."""
        return self._create_transform(self.config.augment if self.config.augment.enabled else AugmentConfig())

    def training(
        self, epoch: int, start: int = 0, rank: int = 0, ranks: int = 1, size_step: int | None = SIZE_STEP
    ) -> Iterator[RawBatch]:
        """This rank's slice of each global batch of `epoch`, from step `start`. `size_step`: see `get_input_size`."""
        samples, config, transform = self.samples, self.config, self.transform
        weights = samples.class_weights()[samples.labels] if config.data.balance == "sample" else None
        plan = plan_epoch(len(samples), config.train.batch, config.train.seed, epoch, weights)
        step_count, batch_size = plan.order.shape
        lanes = split_evenly(batch_size, ranks)[rank]
        lane_count = lanes.stop - lanes.start
        reader = self._decoder.create_reader(plan.block, (WINDOW_BLOCKS + 3) * lane_count)

        def load_step(step: int) -> RawBatch:
            params = sample_augmentation(transform.augment, plan.rng(step), batch_size, self.spec.size)[lanes]
            tiles = plan.order[step, lanes, None]
            if transform.tile_count > 1:
                partners = plan.partners(step, transform.tile_count - 1)[lanes]
                tiles = np.concatenate([tiles, np.where(params.mosaic[:, None], partners, -1)], axis=1)
            size = get_input_size(config.data, (epoch + step / step_count) / config.train.epochs, size_step)
            return self._load_batch(tiles, params, transform, size, reader)

        return self._iterate(load_step, range(start, step_count), lane_count * transform.tile_count)

    def evaluation(self, batch_size: int, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        """This rank's part of the samples, in order. The batches are the same at any number of ranks."""
        transform, sample_count = self._evaluation_transform, len(self.samples)
        starts = range(0, sample_count, batch_size)
        reader = self._decoder.create_reader(batch_size, 2)
        identity = sample_augmentation(transform.augment, np.random.default_rng(0), batch_size, self.spec.size)

        def load_from(start: int) -> RawBatch:
            tiles = np.arange(start, min(start + batch_size, sample_count), dtype=np.int32)[:, None]
            return self._load_batch(tiles, identity[: len(tiles)], transform, self.spec.size, reader)

        for raw in self._iterate(load_from, starts[split_evenly(len(starts), ranks)[rank]], batch_size):
            yield transform.apply(raw.pixels, raw.table.to(self.device, non_blocking=True), raw.size)

    @cached_property
    def _evaluation_transform(self) -> BatchTransform:
        return self._create_transform(AugmentConfig())

    def _create_transform(self, augment: AugmentConfig) -> BatchTransform:
        box_capacity = get_box_capacity(self.samples, 4 if augment.mosaic else 1)
        return BatchTransform(self.spec, augment, box_capacity, self.stats, self.device)

    @cached_property
    def _resident_pixels(self) -> Tensor | None:
        """The whole split on the device, by row. Under `auto` a CPU reads the node's cache, which trials share."""
        is_enabled = self.config.data.on_device
        if is_enabled == "auto":
            is_enabled = self.device.type == "cuda" or self.config.train.cuda_graph == "emulate"
        if not is_enabled:
            return None
        shape = len(self.samples.split), self.spec.size
        return self._stack.enter_context(device_cache.open_entry(self._decoder.key, *shape, self.device, self._fill))

    def _fill(self, pixels: Tensor) -> None:
        chunk_size = max(1, _FILL_CHUNK_BYTES // pixels[0].nbytes)
        reader = self._decoder.create_reader(chunk_size, 0)

        def load_from(start: int) -> Tensor:
            return self._decoder.load_pixels(np.arange(len(pixels), dtype=np.int32)[start : start + chunk_size], reader)

        chunks = self._prefetch(load_from, range(0, len(pixels), chunk_size), chunk_size)
        for target, chunk in zip(pixels.split(chunk_size), chunks, strict=True):
            target.copy_(chunk)
            self._heartbeat()

    def _load_batch(
        self,
        tiles: NDArray[np.int32],
        params: AugmentationParams,
        transform: BatchTransform,
        size: int,
        reader: ShardReader,
    ) -> RawBatch:
        """`tiles` is (batch, tile_count): indices into the samples, or -1. Streamed pixels are left on the host."""
        is_used, rows, pixels = tiles >= 0, self.samples.rows[tiles], self._resident_pixels
        slots = np.cumsum(is_used).reshape(tiles.shape) - 1 if pixels is None else rows
        columns = collate_samples(self.samples, tiles, transform) | vars(params)
        table = torch.from_numpy(transform.create_table(slots=np.where(is_used, slots, -1), **columns))
        return RawBatch(
            self._decoder.load_pixels(rows[is_used], reader) if pixels is None else pixels,
            table.pin_memory() if self._uploader else table,
            size,
            tiles[:, 0],
            is_resident=pixels is not None,
        )

    def _iterate(self, load: Callable[[int], RawBatch], items: Sequence[int], image_count: int) -> Iterator[RawBatch]:
        if self._resident_pixels is not None:
            return map(load, items)
        batches, uploader = self._prefetch(load, items, image_count), self._uploader
        return (replace(raw, pixels=uploader.upload(raw.pixels)) for raw in batches) if uploader else batches

    def _prefetch[Result](
        self, load: Callable[[int], Result], items: Sequence[int], image_count: int
    ) -> Iterator[Result]:
        """Loads items of `image_count` images on the pool: one per thread, as far as `_MAX_PREFETCH_BYTES` allows."""
        affordable_depth = _MAX_PREFETCH_BYTES // (image_count * self.spec.size**2 * 3)
        depth = max(_MIN_PREFETCH_DEPTH, min(self._thread_count + 1, affordable_depth, _MAX_PREFETCH_DEPTH))
        start_time = time.perf_counter()
        for result in prefetch(self._pool, load, items, depth):
            self.wait_seconds += time.perf_counter() - start_time
            yield result
            start_time = time.perf_counter()
