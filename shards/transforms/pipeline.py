"""From decoded pixels and a table of per-image parameters to a model's input, in operations of fixed shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leafgrid.config import AugmentConfig
from leafgrid.shards.transforms.augment import add_noise, create_noise, recolor_images, warp_boxes
from leafgrid.shards.transforms.resize import ResizeSpec
from leafgrid.shards.transforms.warp import warp_images

Stats = tuple[Sequence[float], Sequence[float]]  # mean and standard deviation of RGB in [0, 1]
UNIT: Stats = ((0, 0, 0), (1, 1, 1))


@dataclass(frozen=True)
class Batch:
    images: Tensor  # (batch, 3, size, size), normalized, channels-last
    boxes: Tensor  # (batch, capacity, 4), xyxy in input pixels
    labels: Tensor  # (batch, capacity), -1 for padding; a classifier's capacity is one

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(self.images[rows], self.boxes[rows], self.labels[rows])


class Normalize:
    """Standardizes square images of side at most `max_size` with the channel statistics `stats`."""

    def __init__(self, stats: Stats, max_size: int, device: torch.device) -> None:
        # Tiled over a whole row, because broadcasting along a last axis of three is not vectorized.
        self._mean, self._deviation = torch.tensor(stats, dtype=torch.float32).mul(255).tile(max_size).to(device)

    def __call__(self, pixels: Tensor) -> Tensor:
        """(batch, size, size, 3) from 0 to 255, to channels-last (batch, 3, size, size). Overwrites float `pixels`."""
        rows = pixels.float().flatten(2)
        rows = rows.sub_(self._mean[: rows.shape[2]]).div_(self._deviation[: rows.shape[2]])
        return rows.view(pixels.shape).permute(0, 3, 1, 2)


class BatchTransform:
    """Gathers, augments and normalizes a batch. It reads nothing on the host, so a CUDA graph can capture it.

    All per-image parameters travel in one float32 table, and so in one copy. Its integers are exact below 2**24.
    """

    def __init__(
        self, spec: ResizeSpec, augment: AugmentConfig, box_capacity: int, stats: Stats, device: torch.device
    ) -> None:
        self.spec, self.augment, self.box_capacity = spec, augment, box_capacity
        self.tile_count = 4 if augment.mosaic else 1
        self.is_augmented = augment != AugmentConfig()
        self._normalize = Normalize(stats, spec.size, device)
        self._noise = create_noise(spec.size).to(device) if augment.noise else None
        self._column_widths = {
            "slots": self.tile_count,
            "offsets": self.tile_count * 2,
            "warp": 6,
            "color": 9,
            "noise": 1,
            "noise_offset": 1,
            "boxes": box_capacity * 4,
            "labels": box_capacity,
        }

    def create_table(self, **columns: NDArray[Any]) -> NDArray[np.float32]:
        """Joins `columns`, whose first axis is the image, into the `table` of `apply`."""
        arrays = [columns[name].reshape(-1, width) for name, width in self._column_widths.items()]
        return np.concatenate(arrays, axis=1, dtype=np.float32)

    def apply(self, pixels: Tensor, table: Tensor, size: int) -> Batch:
        """Returns images of side `size` from `pixels` (slots, spec.size, spec.size, 3) uint8 and `table`."""
        columns = dict(zip(self._column_widths, table.split(list(self._column_widths.values()), dim=1), strict=True))
        slots, labels, boxes = columns["slots"].long(), columns["labels"].long(), columns["boxes"].unflatten(1, (-1, 4))
        if not self.is_augmented and size == self.spec.size:
            return Batch(self._normalize(pixels.index_select(0, slots[:, 0])), boxes, labels)

        augment, has_boxes = self.augment, self.spec.task == "detect"
        warps = columns["warp"].unflatten(1, (2, 3)) * (size / self.spec.size)
        images = warp_images(pixels, slots, columns["offsets"].unflatten(1, (-1, 2)), warps, size, not has_boxes)
        if is_recolored := bool(augment.brightness or augment.saturation or augment.hue):
            images = recolor_images(images, columns["color"].unflatten(1, (3, 3)))
        if self._noise is not None:
            images = add_noise(images, self._noise, columns["noise_offset"][:, 0].long(), columns["noise"][:, 0] * 255)
        if is_recolored or self._noise is not None:
            images = images.clamp_(0, 255)
        if has_boxes:
            boxes, labels = warp_boxes(boxes, labels, warps, self.spec.size, size)
        return Batch(self._normalize(images), boxes, labels)
