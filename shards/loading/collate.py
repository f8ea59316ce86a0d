"""The geometry and the targets of a batch, computed on the host for all of its images at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafgrid.shards.transforms.pipeline import BatchTransform
from leafgrid.shards.view import Samples

_IS_BEFORE_CENTER = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])  # per mosaic quadrant, along x and y


def get_box_capacity(samples: Samples, tile_count: int) -> int:
    """The most targets that an image of `tile_count` tiles can have."""
    return tile_count * int(samples.column("boxes").max(initial=1)) if samples.task == "detect" else 1


def collate_samples(samples: Samples, tiles: NDArray[np.int32], transform: BatchTransform) -> dict[str, NDArray[Any]]:
    """Returns the columns `offsets`, `boxes` and `labels` of `transform`'s table.

    `tiles` is (batch, tile_count): indices into `samples`, or -1 for an unused tile. An image of one tile is centered,
    and the four tiles of a mosaic meet at the center.
    """
    batch_size, size = len(tiles), transform.spec.size
    boxes = np.zeros((batch_size, transform.box_capacity, 4), np.float32)
    if samples.task == "classify":
        return {"offsets": np.zeros((batch_size, 2)), "boxes": boxes, "labels": samples.labels[tiles]}

    split, rows = samples.split, samples.rows[tiles]
    stored_shapes = np.stack([split.index["width"][rows], split.index["height"][rows]], axis=-1)
    shapes = transform.spec.get_shapes(stored_shapes)
    margins = (size - shapes) // 2
    is_mosaic = (tiles[:, 1:] >= 0).any(axis=1)[:, None, None]
    corners = np.where(is_mosaic, size / 2 - shapes * _IS_BEFORE_CENTER[: tiles.shape[1]], margins)

    counts = np.where(tiles >= 0, split.index["boxes"][rows], 0).astype(np.int64)
    box_tiles, box_ranks = _enumerate_runs(counts.ravel())
    sources = split.boxes[split.box_offsets[rows.ravel()][box_tiles] + box_ranks]
    scales, shifts = (np.tile(each.reshape(-1, 2)[box_tiles], 2) for each in (shapes / stored_shapes, corners))
    labels = np.full(boxes.shape[:2], -1, np.int64)
    targets = _enumerate_runs(counts.sum(axis=1))
    boxes[targets], labels[targets] = sources["xyxy"] * scales + shifts, samples.numbering[sources["label"]]
    return {"offsets": corners - margins, "boxes": boxes, "labels": labels}


def _enumerate_runs(lengths: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For consecutive runs of `lengths`: each element's run, and its index within that run."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (np.cumsum(lengths) - lengths)[runs]
