"""YOLOv5's head: a 1x1 conv per level that scores three anchors in each cell."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from leafgrid.models.detectors.anchors import ANCHORS, fitted
from leafgrid.models.detectors.boxes import decode
from leafgrid.models.detectors.interface import FINEST_STRIDE, LossTerm, Targets
from leafgrid.models.detectors.loss import REFERENCE_SIZE, yolo_losses

ANCHORS_PER_CELL = 3


class AnchorHead(nn.Module):
    anchors: Tensor

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(_conv(width, FINEST_STRIDE << level, classes) for level, width in enumerate(widths))
        self.register_buffer("anchors", torch.tensor(ANCHORS[: len(widths)], dtype=torch.float32))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Per level, logits (batch, height, width, anchors, 5 + classes): x, y, width, height, objectness, classes."""
        levels = zip(self.levels, maps, strict=True)
        return [conv(x).permute(0, 2, 3, 1).unflatten(3, (ANCHORS_PER_CELL, -1)) for conv, x in levels]

    def losses(self, outputs: list[Tensor], targets: Targets) -> dict[str, LossTerm]:
        return yolo_losses(outputs, targets, self.anchors)

    def candidates(self, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        boxes = [_boxes(output, self.anchors[level], FINEST_STRIDE << level) for level, output in enumerate(outputs)]
        chances = torch.cat([output.flatten(1, 3) for output in outputs], 1).float().sigmoid()
        return torch.cat(boxes, 1), chances[..., 4:5] * chances[..., 5:]

    def fit_anchors(self, sizes: Tensor) -> None:
        self.anchors.copy_(fitted(self.anchors, sizes))


def _conv(width: int, stride: int, classes: int) -> nn.Module:
    """Its biases start at the priors: about 8 objects in an image, and classes equally likely."""
    conv = nn.Conv2d(width, ANCHORS_PER_CELL * (5 + classes), 1)
    bias = conv.get_parameter("bias").detach().view(ANCHORS_PER_CELL, -1)
    bias[:, 4] += math.log(8 / (REFERENCE_SIZE / stride) ** 2)
    bias[:, 5:] += math.log(0.6 / (classes - 0.99))
    return conv


def _boxes(output: Tensor, anchors: Tensor, stride: int) -> Tensor:
    """One level's boxes, (batch, cells x anchors, 4), xyxy in pixels."""
    columns, rows = (torch.arange(output.shape[axis], device=output.device) for axis in (2, 1))
    corners = torch.stack(torch.meshgrid(columns, rows, indexing="xy"))[:, None, :, :, None]
    centre, size = decode(output[..., :4].movedim(-1, 0).float().contiguous(), anchors.T[:, None, None, None])
    centre = (centre + corners) * stride
    return torch.cat([centre - size / 2, centre + size / 2]).flatten(2).permute(1, 2, 0)
