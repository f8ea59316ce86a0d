"""Box geometry: the head's encoding, and plain and complete IoU."""

import math

from torch import Tensor

EPS = 1e-7


def decode(logits: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """`logits` (4, ...) give the centre (2, ...) in cells from the cell's corner, and the size in `anchors`' unit."""
    centre, size = (2 * logits.sigmoid()).chunk(2)
    return centre - 0.5, size * size * anchors


def complete_iou(centre: Tensor, size: Tensor, true_centre: Tensor, true_size: Tensor) -> Tensor:
    """CIoU (Zheng et al., 2020) of boxes given as centres and sizes, each (2, ...) with x first."""
    distance = (centre - true_centre).abs()
    iou, shared = _overlap(distance, size, true_size)
    hull = size + true_size - shared
    aspect = (2 / math.pi * (_angle(true_size) - _angle(size))).square()
    trade_off = (aspect / (1 - iou + aspect + EPS)).detach()
    return iou - (distance * distance).sum(0) / ((hull * hull).sum(0) + EPS) - trade_off * aspect


def plain_iou(centre: Tensor, size: Tensor, true_centre: Tensor, true_size: Tensor) -> Tensor:
    return _overlap((centre - true_centre).abs(), size, true_size)[0]


def _overlap(distance: Tensor, size: Tensor, true_size: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU, and the length shared along each axis, which is negative where the boxes are apart."""
    shared = ((size + true_size) / 2 - distance).minimum(size.minimum(true_size))
    overlap = _area(shared.clamp(min=0))
    return overlap / (_area(size) + _area(true_size) - overlap + EPS), shared


def _area(size: Tensor) -> Tensor:
    width, height = size.unbind()
    return width * height


def _angle(size: Tensor) -> Tensor:
    width, height = size.unbind()
    return (width / (height + EPS)).atan()
