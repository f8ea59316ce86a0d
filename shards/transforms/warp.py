"""Gathering, tiling and resampling a batch of images in one operation.

An image is composed of one tile, or of the four tiles of a mosaic. Outside them a classifier sees the image reflected,
so that its input looks as it will at prediction time. A detector sees padding, since reflected lesions would have no
boxes. Both implementations take:

pixels   (slots, side, side, 3) uint8, letterboxed images
slots    (batch, tiles) int64, each tile's index in `pixels`, or -1 for an unused tile
offsets  (batch, tiles, 2), the x and y of each tile's center, relative to the center of the canvas
warps    (batch, 2, 3), from the canvas to the output, with both origins at the center

and return (batch, size, size, 3) float32 from 0 to 255.
"""

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from leafgrid.shards.transforms.resize import PADDING_VALUE, Pixels

_OUTSIDE = 4.0  # in the coordinates of `grid_sample`, where the image spans -1 to 1


def warp_images(pixels: Tensor, slots: Tensor, offsets: Tensor, warps: Tensor, size: int, reflect: bool) -> Tensor:
    """Calls the implementation that is faster on the device of `pixels`."""
    warp = torch.ops.leafgrid.warp_with_opencv if pixels.device.type == "cpu" else warp_with_torch
    images: Tensor = warp(pixels, slots, offsets, warps, size, reflect)
    return images


def warp_with_torch(pixels: Tensor, slots: Tensor, offsets: Tensor, warps: Tensor, size: int, reflect: bool) -> Tensor:
    """Tiles do not overlap and their padding is shifted to zero, so a mosaic is the sum of its resampled tiles."""
    (a, b, shift_x), (c, d, shift_y) = (row[..., None, None].unbind(1) for row in warps.unbind(1))
    axis = torch.arange(size, device=pixels.device) + (1 - size) / 2
    x, y = axis - shift_x, axis[:, None] - shift_y
    # The inverse warp is written as broadcasts: `affine_grid` is a slow matrix product with an inner size of 3.
    scale = 2 / pixels.shape[1]
    gain = scale / (a * d - b * c)
    canvas_grid = torch.stack([d * gain * x - b * gain * y, a * gain * y - c * gain * x], dim=-1)
    grid = canvas_grid[:, None] - offsets[:, :, None, None] * scale
    if slots.shape[1] > 1:
        grid = grid.masked_fill_(slots[:, :, None, None, None] < 0, _OUTSIDE)
    tiles = pixels[slots.flatten()].permute(0, 3, 1, 2) - float(PADDING_VALUE)
    padding_mode = "reflection" if reflect else "zeros"
    sampled = functional.grid_sample(tiles, grid.flatten(0, 1), padding_mode=padding_mode, align_corners=False)
    images = sampled.unflatten(0, slots.shape).sum(1) if slots.shape[1] > 1 else sampled
    return (images + PADDING_VALUE).permute(0, 2, 3, 1).contiguous()


def warp_with_opencv(pixels: Tensor, slots: Tensor, offsets: Tensor, warps: Tensor, size: int, reflect: bool) -> Tensor:
    """The same image to within rounding, and several times faster on a CPU."""
    source, border = pixels.numpy(), cv2.BORDER_REFLECT if reflect else cv2.BORDER_CONSTANT
    images = np.empty((len(slots), size, size, 3), np.uint8)
    for image, tiles, centers, matrix in zip(
        images, slots.numpy(), offsets.numpy(), warps.double().numpy(), strict=True
    ):
        canvas = _compose_mosaic(source, tiles, centers) if (tiles[1:] >= 0).any() else source[tiles[0]]
        matrix[:, 2] += (size - 1) / 2 - matrix[:, :2].sum(axis=1) * (len(canvas) - 1) / 2
        cv2.warpAffine(canvas, matrix, (size, size), image, cv2.INTER_LINEAR, border, (PADDING_VALUE,) * 3)
    return torch.from_numpy(images).float()


def _compose_mosaic(pixels: Pixels, slots: NDArray[np.int64], offsets: NDArray[np.float32]) -> Pixels:
    """Each tile is cropped to its quadrant, so that its padding does not cover its neighbors."""
    side = pixels.shape[1]
    canvas = np.full((2 * side, 2 * side, 3), PADDING_VALUE, np.uint8)
    for quadrant, (slot, offset) in enumerate(zip(slots, offsets, strict=True)):
        corner = np.array([quadrant % 2, quadrant // 2]) * side
        origin = np.rint(offset + side / 2).astype(int)
        start, end = np.maximum(origin, corner), np.minimum(origin, corner) + side
        (left, top), (right, bottom) = start - origin, end - origin
        canvas[start[1] : end[1], start[0] : end[0]] = pixels[slot, top:bottom, left:right]
    return canvas


# As an operator, OpenCV's warp is one call that a recorded step can replay.
_LIBRARY = torch.library.Library("leafgrid", "DEF")
_LIBRARY.define(
    "warp_with_opencv(Tensor pixels, Tensor slots, Tensor offsets, Tensor warps, int size, bool reflect) -> Tensor"
)
_LIBRARY.impl("warp_with_opencv", warp_with_opencv, "CPU")
