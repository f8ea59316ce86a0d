"""Per-class non-maximum suppression: with OpenCV on a CPU, and in fixed-shape torch operations on a GPU.

Both give the `limit` best survivors of greedy NMS over all candidates. A candidate is a (box, class) pair, and among
equal scores the lower index `box * classes + class` ranks first. A candidate is suppressed only by one that ranks
before it, so NMS of the top k candidates is a prefix of NMS of them all.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leafgrid.models.detectors.interface import NMS_IOU, Detections

# `DeviceNms` selects up to `MAX_STEPS` boxes per image from the top `POOL_SIZE` candidates.
POOL_SIZE = 4096
MAX_STEPS = 100
_MAX_SORT_KEYS = 2**25  # 256 MiB of int64 per call of topk


class NmsMixin(ABC):
    """Implements `Detector.detect`. Unless a subclass overrides `detect`, the trainer may use `DeviceNms` for it."""

    @abstractmethod
    def candidates(self, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """See `Detector.candidates`."""

    @abstractmethod
    def get_input_shape(self, outputs: list[Tensor]) -> tuple[int, int]:
        """The (height, width) of the images that produced `outputs`."""

    @torch.no_grad()
    def detect(
        self, outputs: list[Tensor], confidence: float, iou: float = NMS_IOU, limit: int = 100
    ) -> list[Detections]:
        return suppress(*self.candidates(outputs), self.get_input_shape(outputs), confidence, iou, limit)


def suppress(
    boxes: Tensor, scores: Tensor, shape: tuple[int, int], confidence: float, iou: float, limit: int
) -> list[Detections]:
    """Per-class NMS of `boxes` (batch, n, 4), with `scores` (batch, n, classes), in images of (height, width).

    It runs on the host, wherever the arguments are, and returns tensors on their device.
    """
    images = zip(*(each.cpu() for each in _filter_candidates(boxes, scores, shape, confidence)), strict=True)
    results = (_suppress_image(image_boxes, image_scores, iou, limit) for image_boxes, image_scores in images)
    return [Detections(*(each.to(boxes.device) for each in result)) for result in results]


def find_survivors(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Tensor:
    """The indices that survive per-class NMS, best first, for host tensors. torchvision takes seconds to import."""
    xywh = boxes.numpy().astype(np.float64)
    xywh[:, 2:] -= xywh[:, :2]
    arguments: list[Any] = [xywh, scores.float().numpy(), labels.int().numpy()]
    kept = cv2.dnn.NMSBoxesBatched(arguments[0], arguments[1], arguments[2], 0, iou)
    return torch.from_numpy(np.asarray(kept, np.int64))


class DeviceNms:
    """`suppress` for a whole batch, enqueued on the device without a host read. `iou` must be below 1.

    Copy `tensors` to the host, and pass the copy to `finish`. Until then the candidates stay on the device, because
    an image whose result needs more than `POOL_SIZE` candidates or `MAX_STEPS` boxes is redone on the host.
    """

    def __init__(
        self, boxes: Tensor, scores: Tensor, shape: tuple[int, int], confidence: float, iou: float, limit: int
    ) -> None:
        self._iou, self._limit = iou, limit
        boxes, scores = self._boxes, self._scores = _filter_candidates(boxes, scores, shape, confidence)
        candidate_count, class_count = scores.shape[1:].numel(), scores.shape[2]
        pool_size = min(POOL_SIZE, candidate_count)
        parts = scores.flatten(1).split(max(1, _MAX_SORT_KEYS // candidate_count))
        ranking = torch.cat([_compute_sort_keys(part).topk(pool_size).indices for part in parts])
        pool_boxes = boxes.take_along_dim((ranking // class_count)[..., None], 1)
        pool_scores, pool_labels = scores.flatten(1).gather(1, ranking), ranking % class_count

        # Boxes of different classes are translated apart, so that they cannot overlap.
        translated = pool_boxes.double() + pool_labels[..., None] * (max(shape) + 1)
        is_remaining = pool_scores > 0
        indices, is_selected = _select_greedily(translated, is_remaining, iou, min(limit, MAX_STEPS))
        pool = torch.cat([pool_boxes, pool_scores[..., None], pool_labels[..., None].float()], 2)
        counts = is_selected.sum(1)
        is_exhausted = ~is_remaining.any(1)
        if pool_size < candidate_count:
            is_exhausted &= pool_scores[:, -1] <= 0
        self.tensors = {
            "rows": pool.take_along_dim(indices[..., None], 1),
            "counts": counts,
            "is_complete": is_exhausted | (counts == limit),
        }

    def finish(self, tensors: Mapping[str, Tensor]) -> list[NDArray[np.float32]]:
        """Per image, (boxes, 6): xyxy, score and label, best first. Makes one transfer if any image is incomplete."""
        results = [
            rows[:count] for rows, count in zip(tensors["rows"].numpy(), tensors["counts"].tolist(), strict=True)
        ]
        if incomplete := np.flatnonzero(~tensors["is_complete"].numpy()).tolist():
            candidates = torch.stack([torch.cat([self._boxes[index], self._scores[index]], 1) for index in incomplete])
            for index, image in zip(incomplete, candidates.cpu(), strict=True):
                result = _suppress_image(image[:, :4], image[:, 4:], self._iou, self._limit)
                results[index] = torch.column_stack(result).numpy()
        return results


def _filter_candidates(
    boxes: Tensor, scores: Tensor, shape: tuple[int, int], confidence: float
) -> tuple[Tensor, Tensor]:
    """New float32 tensors: `boxes` clipped to `shape`, and `scores` with 0 for an empty box or a low or NaN score."""
    height, width = shape
    boxes = boxes.float().clamp(min=0)
    boxes[..., 0::2].clamp_(max=width)
    boxes[..., 1::2].clamp_(max=height)
    is_visible = (boxes[..., 2:] > boxes[..., :2]).all(-1, keepdim=True)
    return boxes, torch.where(is_visible & (scores > confidence), scores.float(), 0)


def _compute_sort_keys(scores: Tensor) -> Tensor:
    """Unique int64 keys that order non-negative float32 `scores` by value, and ties by descending index.

    `topk` breaks ties differently on each device and for each k, and bf16 outputs have many ties.
    """
    negated_indices = torch.arange(0, -scores.shape[-1], -1, device=scores.device)
    return torch.add(negated_indices, scores.view(torch.int32), alpha=2**32)


def _suppress_image(boxes: Tensor, scores: Tensor, iou: float, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """The surviving boxes, scores and labels. Takes more candidates until `limit` survive or none is left."""
    class_count, scores = scores.shape[1], scores.flatten()
    candidates = torch.from_numpy(np.flatnonzero(scores.numpy() > 0))
    keys = _compute_sort_keys(scores.index_select(0, candidates))
    pool_size = limit
    while True:
        pool_size = min(4 * pool_size, len(candidates))
        ranking = candidates[keys.topk(pool_size).indices]
        pool_boxes, pool_scores, pool_labels = boxes[ranking // class_count], scores[ranking], ranking % class_count
        kept = find_survivors(pool_boxes, pool_scores, pool_labels, iou)[:limit]
        if len(kept) == limit or pool_size == len(candidates):
            return pool_boxes[kept], pool_scores[kept], pool_labels[kept]


def _select_greedily(boxes: Tensor, is_remaining: Tensor, iou: float, step_count: int) -> tuple[Tensor, Tensor]:
    """Greedy NMS of float64 `boxes` (batch, n, 4), sorted best first, in 8 kernels per step.

    Each step selects every image's first remaining box, and clears `is_remaining` (batch, n) for it and for the boxes
    that it suppresses. Returns the selected indices and whether each is valid, both (batch, step_count).
    """
    low, high = boxes.permute(2, 0, 1).chunk(2)
    threshold = _get_effective_threshold(iou)
    # IoU < t is equivalent to: intersection < (area + other area) * t / (1 + t).
    widths, heights = (high - low).chunk(2)
    area_terms = widths * heights * (threshold / (1 + threshold))
    # With `low` negated, one `minimum` gives all four edges of an intersection.
    table = torch.cat([high, -low, area_terms]).contiguous()
    edges, negated_area_terms = table[:4], -table[4]

    # The loop is bound by launch overhead, so its buffers and views are made once.
    selected, shared_edges = torch.empty_like(table[..., :1]), torch.empty_like(edges)
    selected_edges, selected_area_term = selected[:4], selected[4]
    shared_high, shared_low = shared_edges.chunk(2)
    shared_width, shared_height = shared_high
    is_separate = torch.empty_like(is_remaining)
    indices = boxes.new_empty((step_count, len(boxes), 1), dtype=torch.int64)
    is_selected = torch.empty_like(indices, dtype=torch.bool)
    table_indices = indices[:, None].expand(-1, len(table), -1, -1)
    for is_valid, index, table_index in zip(is_selected, indices, table_indices, strict=True):
        torch.max(is_remaining, 1, keepdim=True, out=(is_valid, index))  # The first of equal maxima, on any device.
        torch.gather(table, 2, table_index, out=selected)
        torch.minimum(edges, selected_edges, out=shared_edges)
        shared_high.add_(shared_low)
        shared_width.relu_()  # A negative `shared_height` then gives a product of at most 0.
        torch.addcmul(negated_area_terms, shared_width, shared_height, out=shared_width)
        torch.lt(shared_width, selected_area_term, out=is_separate)
        is_remaining.logical_and_(is_separate)
    return indices[..., 0].T, is_selected[..., 0].T


def _get_effective_threshold(iou: float) -> float:
    """The exact IoU above which OpenCV suppresses. It tests `1 - float32(1 - IoU) > float32(iou)` in float32."""
    low, high = iou - 1e-6, iou + 1e-6
    for _ in range(32):
        middle = (low + high) / 2
        low, high = (low, middle) if np.float32(1) - np.float32(1 - middle) > np.float32(iou) else (middle, high)
    return high
