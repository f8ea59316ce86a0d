"""An anchor-free head: one box per cell, in YOLOX's encoding (Ge et al., 2021), with TOOD's task-aligned assignment
(Feng et al., 2021).

Two things are ours. A box's candidates are a fixed window of cells around its centre on each level, so the work does
not grow with the image, shapes are static, and nothing waits for the host. And a cell counts as inside a box when it is
within a stride of the centre, so a lesion that is smaller than a cell still has positives.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leafgrid.models.detectors.blocks import Conv
from leafgrid.models.detectors.boxes import complete_iou, plain_iou
from leafgrid.models.detectors.interface import FINEST_STRIDE, LossTerm, Targets

HIDDEN = 64
WINDOW = 5
POSITIVES = 10
SCORE_POWER, IOU_POWER = 0.5, 6
BOX_GAIN = 5.0
_START_SIZE = 2  # in cells
_MOST_LOG_SIZE = 6


class FreeHead(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.boxes = nn.ModuleList(_branch(width, 4, 0) for width in widths)
        # The prior of a few lesions in an image, on a level with a quarter of the last one's cells.
        priors = (math.log(0.002 * 4**level / classes) for level in range(len(widths)))
        self.classes = nn.ModuleList(_branch(width, classes, next(priors)) for width in widths)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Per level, (batch, height, width, 4 + classes): x and y offsets, log width and height, class logits."""
        levels = zip(self.boxes, self.classes, maps, strict=True)
        return [torch.cat([boxes(x), classes(x)], 1).permute(0, 2, 3, 1) for boxes, classes, x in levels]

    def candidates(self, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        centre, size, logits = _decoded(outputs)
        return torch.cat([centre - size / 2, centre + size / 2]).permute(1, 2, 0), logits.sigmoid()

    def losses(self, outputs: list[Tensor], targets: Targets) -> dict[str, LossTerm]:
        """Both terms are normalised by the sum of the positives' target scores."""
        centres, sizes, logits = _decoded(outputs)
        real = targets.labels >= 0
        low, high = torch.where(real, targets.boxes.float().permute(2, 0, 1), 0)[..., None].chunk(2)
        truth = (low + high) / 2, high - low
        place, allowed = windows(*truth, [output.shape[1:3] for output in outputs])
        labelled = (place * logits.shape[2] + targets.labels.clamp(min=0)[..., None]).flatten(1)
        with torch.no_grad():
            iou = plain_iou(_at(centres, place), _at(sizes, place), *truth)
            scores = logits.flatten(1).gather(1, labelled).view_as(place).sigmoid()
            chosen, wanted = align(scores, iou, place, allowed & real[..., None], logits.shape[1])
            place, labelled = place.gather(2, chosen), labelled.view_as(place).gather(2, chosen).flatten(1)
            target = torch.zeros_like(logits).flatten(1).scatter_reduce(1, labelled, wanted.flatten(1), "amax")
        box = ((1 - complete_iou(_at(centres, place), _at(sizes, place), *truth)) * wanted).sum()
        cls = F.binary_cross_entropy_with_logits(logits.flatten(1), target, reduction="sum")
        return {"box": LossTerm(BOX_GAIN * box, wanted.sum()), "cls": LossTerm(cls, wanted.sum())}


def windows(centre: Tensor, size: Tensor, grids: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """For boxes (2, batch, capacity, 1): the cells near each, (batch, capacity, n), and which of them may predict it.

    Cells are numbered through all levels. `grids` gives each level's rows and columns.
    """
    steps = torch.arange(WINDOW, device=centre.device) - WINDOW // 2
    places, allowed, first = [], [], 0
    for level, (rows, columns) in enumerate(grids):
        middle, reach = centre / (FINEST_STRIDE << level), size / (2 * FINEST_STRIDE << level)
        cells = middle.floor() + steps
        near = ((cells + 0.5 - middle).abs() <= (reach.clamp(min=1) if level == 0 else reach)) & (cells >= 0)
        x, y = cells.long()
        inside = (near[1] & (y < rows))[..., None] & (near[0] & (x < columns))[..., None, :]
        places.append(((y[..., None] * columns + x[..., None, :]) * inside + first).flatten(2))
        allowed.append(inside.flatten(2))
        first += rows * columns
    return torch.cat(places, 2), torch.cat(allowed, 2)


def align(scores: Tensor, iou: Tensor, place: Tensor, allowed: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """Of each box's candidates, the best `POSITIVES` and their target scores, which are 0 for those left out.

    A cell that several boxes choose goes to the one that it overlaps most. A box's best cell is to score its best IoU.
    """
    fit = SCORE_POWER * scores.clamp(min=1e-20).log() + IOU_POWER * iou.clamp(min=1e-6).log()
    fit, chosen = fit.masked_fill(~allowed, -1e4).topk(POSITIVES, 2)
    place, iou = place.gather(2, chosen).flatten(1), torch.where(allowed, iou, -1).gather(2, chosen)
    most = iou.new_zeros(len(iou), cells).scatter_reduce(1, place, iou.flatten(1), "amax")
    kept = iou >= most.gather(1, place).view_as(iou)
    fit = fit.masked_fill(~kept, -1e4)
    return chosen, (fit - fit.amax(2, keepdim=True)).exp() * (iou * kept).amax(2, keepdim=True) * kept


def _branch(width: int, outputs: int, bias: float) -> nn.Module:
    last = nn.Conv2d(HIDDEN, outputs, 1)
    nn.init.normal_(last.weight, std=0.01)
    nn.init.constant_(last.get_parameter("bias"), bias)
    return nn.Sequential(Conv(width, HIDDEN, 3), last)


def _decoded(outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Centres and sizes (2, batch, cells) in pixels, and logits (batch, cells, classes)."""
    centres, sizes = [], []
    for level, output in enumerate(outputs):
        columns, rows = (torch.arange(output.shape[axis], device=output.device) + 0.5 for axis in (2, 1))
        offset, scale = output[..., :4].movedim(-1, 0).float().contiguous().chunk(2)
        middles = torch.stack(torch.meshgrid(columns, rows, indexing="xy"))[:, None]
        centres.append(((middles + offset) * (FINEST_STRIDE << level)).flatten(2))
        sizes.append((scale.clamp(max=_MOST_LOG_SIZE).exp() * (_START_SIZE * FINEST_STRIDE << level)).flatten(2))
    logits = torch.cat([output[..., 4:].flatten(1, 2) for output in outputs], 1)
    return torch.cat(centres, 2), torch.cat(sizes, 2), logits.float()


def _at(values: Tensor, place: Tensor) -> Tensor:
    return values.gather(2, place.flatten(1).expand(2, -1, -1)).view(2, *place.shape)
