"""YOLOv5's target assignment and three-part loss.

Every target slot is paired with each anchor of a level in three cells, and pairs that do not match are masked out.
So shapes depend only on the batch, the capacity and the image size, and nothing waits for the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from leafgrid.models.detectors.anchors import matches
from leafgrid.models.detectors.boxes import complete_iou, decode
from leafgrid.models.detectors.interface import FINEST_STRIDE, LossTerm, Targets

BOX_GAIN = 0.05
CLASS_GAIN = 0.5 / 80  # per class, on the mean over classes
OBJECTNESS_WEIGHTS = (4.0, 1.0, 0.4, 0.1)
REFERENCE_SIZE = 640


class Pairs(NamedTuple):
    """Each field ends in (batch, levels, anchors, 3 cells, capacity), or broadcasts to it. Lengths are in cells."""

    matched: Tensor
    place: Tensor  # the index into all levels' (height, width, anchors), flattened and joined
    centre: Tensor  # (2, ...), from the cell's corner
    size: Tensor  # (2, ...)
    anchor: Tensor  # (2, ...)


def assign(targets: Targets, anchors: Tensor, shape: tuple[int, int]) -> Pairs:
    """Pair each box with the `anchors` (levels, k, 2) that fit it, in its own cell and the two nearest.

    The image's `shape` is (height, width). The first level has `FINEST_STRIDE`, and each next one twice the last.
    """
    levels, per_cell, _ = anchors.shape
    real = targets.labels >= 0
    low, high = torch.where(real, targets.boxes.float().permute(2, 0, 1), 0).contiguous().chunk(2)
    fits = matches((high - low).permute(1, 2, 0), anchors.flatten(0, 1)).transpose(1, 2).contiguous()
    fits = fits.unflatten(1, (levels, per_cell, 1))  # padding has no size, so it fits nothing

    stride = (FINEST_STRIDE * 2 ** torch.arange(levels, device=anchors.device))[:, None, None, None]
    height, width = shape[0] // stride, shape[1] // stride
    centre, size = (each[:, :, None, None, None] / stride for each in ((low + high) / 2, high - low))
    x, y = centre
    column, row = x.floor().minimum(width - 1).clamp(min=0), y.floor().minimum(height - 1).clamp(min=0)
    columns = torch.cat([column, torch.where(x - column < 0.5, column - 1, column + 1), column], 3)
    rows = torch.cat([row, row, torch.where(y - row < 0.5, row - 1, row + 1)], 3)
    inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)

    cells = height * width
    cell = (rows.long() * width + columns.long()) * inside + cells.cumsum(0) - cells
    place = cell * per_cell + torch.arange(per_cell, device=anchors.device)[:, None, None]
    anchor = anchors.permute(2, 0, 1)[:, None, :, :, None, None] / stride
    return Pairs(fits & inside, place, centre - torch.stack([columns, rows]), size, anchor.contiguous())


def count_targets(targets: Targets, anchors: Tensor, size: int) -> dict[str, Tensor]:
    """The counts of `yolo_losses` for images of side `size`, which do not depend on the outputs."""
    counts = assign(targets, anchors.float(), (size, size)).matched.float().sum((0, 2, 3, 4))
    by_level = {f"{name}/{level}": count for name in ("box", "cls") for level, count in enumerate(counts)}
    return by_level | {"obj": counts.new_full((), len(targets.labels))}


def yolo_losses(outputs: Sequence[Tensor], targets: Targets, anchors: Tensor) -> dict[str, LossTerm]:
    """`outputs`: per level (batch, height, width, anchors, 5 + classes). `anchors`: (levels, anchors, 2) in pixels.

    Box and class terms are means over each level's matches. Objectness is a mean over each level, then over images.
    """
    batch, rows, columns, _, fields = outputs[0].shape
    height, width = rows * FINEST_STRIDE, columns * FINEST_STRIDE
    pairs = assign(targets, anchors.float(), (height, width))
    place, matched = pairs.place.flatten(1), pairs.matched.float()

    logits = torch.cat([output.flatten(1, 3) for output in outputs], 1).permute(2, 0, 1).contiguous().float()
    box_logits, object_logits, class_logits = logits.split([4, 1, fields - 5])

    def paired(values: Tensor) -> Tensor:
        return values.gather(2, place.expand(len(values), -1, -1)).reshape(-1, *matched.shape)

    def by_level(errors: Tensor) -> Tensor:
        return (errors * matched).sum((0, 2, 3, 4))

    ciou = complete_iou(*decode(paired(box_logits), pairs.anchor), pairs.centre, pairs.size)
    # Summed over classes, the cross-entropy is the sum of the softplus of every logit, less the true class's logit.
    true_class = targets.labels.clamp(min=0)[:, None, None, None] * logits.shape[2] + pairs.place
    true_logits = class_logits.transpose(0, 1).flatten(1).gather(1, true_class.flatten(1)).reshape_as(matched)
    class_errors = paired(F.softplus(class_logits).sum(0, keepdim=True))[0] - true_logits

    counts = by_level(matched)
    terms = {
        f"{name}/{level}": LossTerm(total, counts[level])
        for name, totals in (("box", BOX_GAIN * by_level(1 - ciou)), ("cls", CLASS_GAIN * by_level(class_errors)))
        for level, total in enumerate(totals)
    }

    # Where several boxes claim one anchor, the best sets its target, whatever their order.
    quality = (ciou.detach() * matched).flatten(1)
    wanted = torch.zeros_like(object_logits[0]).scatter_reduce(1, place, quality, "amax")
    errors = F.binary_cross_entropy_with_logits(object_logits[0], wanted, reduction="none")
    errors_by_level = errors.split([output.shape[1:4].numel() for output in outputs], 1)
    means = [weight * level.mean(1) for weight, level in zip(OBJECTNESS_WEIGHTS, errors_by_level, strict=False)]
    total = torch.stack(means).sum() * (height * width / REFERENCE_SIZE**2)
    return terms | {"obj": LossTerm(total, total.new_full((), batch))}
