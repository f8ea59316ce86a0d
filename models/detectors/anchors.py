"""Anchor boxes: the published ones, when a box matches one, and fitting them to a data set."""

import torch
from torch import Tensor

# Width and height in pixels, three to a level, from stride 8 up. The stride-64 row is ours: twice the one before.
ANCHORS = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
    ((232, 180), (312, 396), (746, 652)),
)
MAX_RATIO = 4  # the decoded size, (2s)² times the anchor, cannot go beyond it
ENOUGH_COVERAGE = 0.98
MIN_SIDE = 1
MAX_SAMPLES = 20_000
ITERATIONS = 50


def matches(sizes: Tensor, anchors: Tensor) -> Tensor:
    """(..., n, 2) and (k, 2) give (..., n, k): whether both sides are within `MAX_RATIO` of the anchor's."""
    ratios = sizes.unsqueeze(-2) / anchors
    return ((ratios < MAX_RATIO) & (ratios > 1 / MAX_RATIO)).all(-1)


def coverage(sizes: Tensor, anchors: Tensor) -> float:
    """The share of boxes that match some anchor. No others can be learned."""
    return float(matches(sizes, anchors.reshape(-1, 2)).any(-1).float().mean())


def fitted(anchors: Tensor, sizes: Tensor) -> Tensor:
    """`anchors` (levels, 3, 2) if they cover `sizes` (n, 2) well enough; else k-means centres, if those do better."""
    anchors, sizes = anchors.cpu(), sizes.to("cpu", torch.float32)
    sizes = sizes[(sizes >= MIN_SIDE).all(-1)]
    if not len(sizes) or (before := coverage(sizes, anchors)) >= ENOUGH_COVERAGE:
        return anchors
    # A match is a bound on ratios, so distances are taken between logarithms.
    centres = _k_means(sizes.log(), anchors.numel() // 2).exp()
    return centres.reshape(anchors.shape) if coverage(sizes, centres) > before else anchors


def _by_area(logs: Tensor) -> Tensor:
    logs = logs[logs[:, 0].argsort(stable=True)]
    return logs[logs.sum(1).argsort(stable=True)]


def _evenly_spaced(points: Tensor, count: int) -> Tensor:
    return points[(2 * torch.arange(count) + 1) * len(points) // (2 * count)]


def _k_means(logs: Tensor, count: int) -> Tensor:
    """Lloyd's algorithm from the quantiles of area, so it draws no random number. Smallest centre first."""
    logs = _evenly_spaced(_by_area(logs), min(len(logs), MAX_SAMPLES))
    centres = _evenly_spaced(logs, count)
    for _ in range(ITERATIONS):
        nearest = (logs[:, None] - centres).square().sum(-1).argmin(1)
        members = nearest.bincount(minlength=count)[:, None]
        totals = torch.zeros_like(centres).index_add_(0, nearest, logs)
        centres = torch.where(members > 0, totals / members, centres)
    return _by_area(centres)
