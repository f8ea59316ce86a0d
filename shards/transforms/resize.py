"""How a photo of any shape becomes a model's square input, the same way in training, evaluation and prediction.

A classifier sees the whole photo stretched to the square, so no lesion is cropped away. A detector sees it
letterboxed: scaled evenly, and centred on grey.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from leafgrid.config import Task

PADDING_VALUE = 114
Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class ResizeSpec:
    task: Task
    size: int

    def shape(self, width: int, height: int) -> tuple[int, int]:
        """The (width, height) that an image is resized to."""
        resized_width, resized_height = self.get_shapes(np.array([width, height])).tolist()
        return resized_width, resized_height

    def get_shapes(self, shapes: NDArray[np.integer]) -> NDArray[np.int64]:
        """`shape` for an array (..., 2) of widths and heights."""
        if self.task == "classify":
            return np.full(shapes.shape, self.size)
        scales = self.size / shapes.max(axis=-1, keepdims=True)
        return np.asarray(np.maximum(1, np.rint(shapes * scales)), np.int64)

    def resize(self, pixels: Pixels, shape: tuple[int, int]) -> Pixels:
        if shape == (pixels.shape[1], pixels.shape[0]):
            return pixels
        if 2 < max(pixels.shape[1] / shape[0], pixels.shape[0] / shape[1]) < 4:
            # Nearly the same pixels in a third of the time: OpenCV's area filter is fast only by whole factors.
            pixels = np.asarray(cv2.resize(pixels, (2 * shape[0], 2 * shape[1]), interpolation=cv2.INTER_LINEAR))
        shrinks = shape[0] * shape[1] < pixels.shape[0] * pixels.shape[1]
        return np.asarray(cv2.resize(pixels, shape, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR))

    def corner(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Where the top left of a resized photo lies in the input."""
        return (self.size - shape[0]) // 2, (self.size - shape[1]) // 2

    def letterbox(self, pixels: Pixels, output: Pixels) -> None:
        """Centers resized `pixels` in `output` (size, size, 3), and pads the rest."""
        height, width = pixels.shape[:2]
        if (width, height) != (self.size, self.size):
            output.fill(PADDING_VALUE)
        x, y = self.corner((width, height))
        output[y : y + height, x : x + width] = pixels

    def to_photo(
        self, boxes: NDArray[np.float32], shape: tuple[int, int], photo: tuple[int, int]
    ) -> NDArray[np.float32]:
        """xyxy in the input, where the photo took up `shape`, to xyxy in a photo of (width, height) `photo`."""
        scaled = (boxes - np.tile(self.corner(shape), 2)) * np.tile(np.divide(photo, shape), 2)
        return np.asarray(scaled.clip(0, np.tile(photo, 2)), dtype=np.float32)
