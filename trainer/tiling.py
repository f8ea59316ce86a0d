"""Predicting on a large photo in overlapping tiles, so that small lesions are not shrunk away."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from leafgrid.models.detectors.interface import NMS_IOU
from leafgrid.models.detectors.nms import find_survivors

Window = tuple[int, int, int, int]  # xyxy in the photo
OVERLAP = 0.25
_EDGE = 0.01  # of a tile's side


def windows(size: tuple[int, int], tile: int | None) -> list[Window]:
    """The whole photo, for what is larger than a tile, and then evenly spaced tiles that cover it."""
    width, height = size
    if tile is None or tile >= max(size):
        return [(0, 0, width, height)]

    def spans(length: int) -> list[tuple[int, int]]:
        spare = max(0, length - tile)
        starts = np.linspace(0, spare, 1 + math.ceil(spare / (tile * (1 - OVERLAP)))).round().astype(int).tolist()
        return [(start, min(start + tile, length)) for start in starts]

    return [(0, 0, width, height)] + [(x0, y0, x1, y1) for y0, y1 in spans(height) for x0, x1 in spans(width)]


def merge(places: Sequence[Window], founds: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    """Each window's (boxes, 6), in its own pixels, as one list in the photo's. The first window is the whole photo.

    A box on an edge that cuts through the photo is part of a lesion, which another window has whole.
    """
    if len(places) == 1:
        return founds[0]
    kept = []
    for place, found in zip(places, founds, strict=True):
        moved = found + np.array([*place[:2], *place[:2], 0, 0], np.float32)
        near = np.abs(moved[:, :4] - place) <= _EDGE * max(place[2] - place[0], place[3] - place[1])
        kept.append(moved[~(near & np.not_equal(place, places[0])).any(axis=1)])
    every = torch.from_numpy(np.concatenate(kept))
    return every[find_survivors(every[:, :4], every[:, 4], every[:, 5].long(), NMS_IOU)].numpy()
