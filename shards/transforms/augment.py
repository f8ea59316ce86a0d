"""Augmentation of a whole batch: every geometric change is one warp, and every change of color one matrix."""

from dataclasses import dataclass, fields

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leafgrid.config import AugmentConfig

# A box with less than this fraction of its area inside the image is dropped.
MIN_VISIBLE_FRACTION = 0.25
_NOISE_OFFSET_COUNT = 1 << 16
_GREY_PROJECTION = np.full((3, 3), 1 / 3)
_CHROMA_PROJECTION = np.eye(3) - _GREY_PROJECTION
_CHROMA_QUARTER_TURN = np.cross(np.eye(3), np.ones(3)) / np.sqrt(3)


@dataclass(frozen=True)
class AugmentationParams:
    """One row of random choices per image."""

    mosaic: NDArray[np.bool_]
    warp: NDArray[np.float32]  # (n, 2, 3), from the canvas to the input, with both origins at the center
    color: NDArray[np.float32]  # (n, 3, 3), applied to RGB rows from the right
    noise: NDArray[np.float32]  # standard deviation, as a fraction of full brightness
    noise_offset: NDArray[np.int64]

    def __getitem__(self, rows: slice) -> "AugmentationParams":
        return AugmentationParams(*(getattr(self, field.name)[rows] for field in fields(self)))


def sample_augmentation(config: AugmentConfig, rng: np.random.Generator, count: int, size: int) -> AugmentationParams:
    """Every number is drawn whether or not it is used, so one setting's change leaves the other choices alone."""

    def sample_bernoulli(probability: float) -> NDArray[np.bool_]:
        return rng.random(count) < probability

    def sample_uniform(bound: float, *shape: int) -> NDArray[np.float64]:
        return rng.uniform(-1, 1, (count, *shape)) * bound

    mosaic = sample_bernoulli(config.mosaic)
    angle = np.radians(sample_uniform(config.rotate) + 90 * rng.integers(0, 4, count) * sample_bernoulli(config.turn))
    signs = np.where(np.stack([sample_bernoulli(config.mirror), sample_bernoulli(config.flip)], axis=1), -1, 1)
    crop_fraction = 1 - rng.random(count) * config.crop
    zoom = (1 + sample_uniform(config.scale)) / crop_fraction
    cos, sin = np.cos(angle), np.sin(angle)
    linear = np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2) * signs[:, None] * zoom[:, None, None]
    crop_center = sample_uniform(size / 2, 2) * (1 - crop_fraction + mosaic)[:, None].clip(max=1)
    offset = sample_uniform(config.shift * size, 2) - np.einsum("nij,nj->ni", linear, crop_center)

    # Hue turns about the grey axis of the RGB cube, and saturation scales the distance from that axis.
    hue, saturation = sample_uniform(2 * np.pi * config.hue, 1, 1), sample_uniform(config.saturation, 1, 1)
    chroma = (np.cos(hue) * _CHROMA_PROJECTION + np.sin(hue) * _CHROMA_QUARTER_TURN) * (1 + saturation)
    color = (_GREY_PROJECTION + chroma) * (1 + sample_uniform(config.brightness, 1, 1))
    return AugmentationParams(
        mosaic,
        np.concatenate([linear, offset[:, :, None]], axis=2).astype(np.float32),
        color.astype(np.float32),
        (rng.random(count) * config.noise).astype(np.float32),
        rng.integers(0, _NOISE_OFFSET_COUNT, count),
    )


def warp_boxes(boxes: Tensor, labels: Tensor, warp: Tensor, canvas_size: int, size: int) -> tuple[Tensor, Tensor]:
    """boxes: (batch, capacity, 4) xyxy, from canvas to input pixels. Boxes that leave the image get the label -1.

    A rotated box encloses the ellipse inscribed in the original box. Enclosing its corners would inflate a round
    lesion's box by up to 41% a side.
    """
    linear = warp[:, None, :, :2]
    center = (boxes[..., :2] + boxes[..., 2:] - canvas_size) / 2
    center = (linear * center[:, :, None]).sum(-1) + warp[:, None, :, 2] + size / 2
    half = (linear * (boxes[..., 2:] - boxes[..., :2])[:, :, None] / 2).square().sum(-1).sqrt()
    clipped = torch.cat([center - half, center + half], dim=-1).clamp(0, size)
    visible = (clipped[..., 2:] - clipped[..., :2]).prod(-1) > MIN_VISIBLE_FRACTION * (2 * half).prod(-1)
    return clipped * visible[..., None], torch.where(visible, labels, -1)


def recolor_images(images: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies the RGB rows of `images` (batch, size, size, 3) by `matrices` (batch, 3, 3) from the right."""
    if images.device.type == "cpu":
        return torch.bmm(images.reshape(len(images), -1, 3), matrices).view(images.shape)
    return recolor_by_broadcasting(images, matrices)


def recolor_by_broadcasting(images: Tensor, matrices: Tensor) -> Tensor:
    """For a GPU, where a matrix product with an inner size of 3 is slow."""
    rows = matrices[:, None, None].unbind(3)
    red, green, blue = images.chunk(3, dim=3)
    return (red * rows[0]).addcmul_(green, rows[1]).addcmul_(blue, rows[2])


def create_noise(size: int) -> Tensor:
    """A fixed Gaussian sequence. Its overlapping windows are far cheaper than new noise, and equal on every rank."""
    return torch.randn(size * size * 3 + _NOISE_OFFSET_COUNT, generator=torch.Generator().manual_seed(0))


def add_noise(images: Tensor, noise: Tensor, offsets: Tensor, deviations: Tensor) -> Tensor:
    """Adds, in place, the window of `noise` at each of `offsets` (batch,), scaled by `deviations` (batch,)."""
    windows = noise.unfold(0, images[0].numel(), 1)[offsets]
    return images.addcmul_(windows.view(images.shape), deviations[:, None, None, None])
