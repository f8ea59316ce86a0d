"""YOLOv5 v5.0 and the detectors built on its skeleton.

YOLOV5-CBAM-C3TR (Lv and Su, doi 10.3389/fpls.2023.1323301) is `yolov5s` with CBAM in the `spp` slot and the
transformer. MGA-YOLO and BTC-YOLOv5 follow short descriptions; docs/models.md says which of their details are ours.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from leafgrid.config import ModelConfig
from leafgrid.models.attention import CBAM
from leafgrid.models.detectors.blocks import (
    SPP,
    Activation,
    Conv,
    CrossStage,
    GhostConv,
    TransformerLayer,
    bottleneck,
    focus,
    ghost_bottleneck,
    inverted_residual,
    upsampled,
)
from leafgrid.models.detectors.yolo import Backbone, Yolo, stage
from leafgrid.models.slots import Slot


@dataclass(frozen=True)
class Skeleton:
    """The parts that vary. `width` is the stem's; `early` fills the first three C3s and `late` the others."""

    width: int = 32
    depth: int = 1
    act: Activation = nn.SiLU
    conv: Callable[[int, int, int, int], nn.Module] = Conv
    early: Callable[[int], nn.Module] = lambda channels: bottleneck(channels, channels)
    late: Callable[[int], nn.Module] = lambda channels: bottleneck(channels, channels, shortcut=False)

    @property
    def levels(self) -> tuple[int, int, int]:
        """The widths at strides 8, 16 and 32."""
        return 4 * self.width, 8 * self.width, 16 * self.width

    def c3(self, inputs: int, outputs: int, *, early: bool = False, repeats: int = 1) -> CrossStage:
        inner = [(self.early if early else self.late)(outputs // 2) for _ in range(repeats * self.depth)]
        return CrossStage(inputs, outputs // 2, outputs, inner, self.act)

    def backbone(self, last: CrossStage) -> Backbone:
        def halve(width: int, repeats: int) -> list[nn.Module]:
            return [self.conv(width // 2, width, 3, 2), self.c3(width, width, early=True, repeats=repeats)]

        p2, (p3, p4, p5) = 2 * self.width, self.levels
        stages = [
            stage(1, p2, focus(self.width, self.act), *halve(p2, 1)),
            stage(2, p3, *halve(p3, 3)),
            stage(3, p4, *halve(p4, 3)),
            stage(4, p5, self.conv(p4, p5, 3, 2), Slot("spp", p5, default=True), SPP(p5, p5, self.act), last),
        ]
        return Backbone(stages)


class Join(nn.Module):
    """Concatenates maps. If `weighted`, each is first scaled by BiFPN's fast normalised fusion (Tan et al., 2020)."""

    def __init__(self, count: int, weighted: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(count)) if weighted else None

    def forward(self, maps: list[Tensor]) -> Tensor:
        if self.weight is not None:
            weight = self.weight.relu()
            shares = (weight / (weight.sum() + 1e-4)).to(maps[0].dtype)
            maps = [share * x for share, x in zip(shares, maps, strict=True)]
        return torch.cat(maps, 1)


class PathAggregation(nn.Module):
    """The top-down, then bottom-up neck. `bifpn` weighs each join and adds the backbone's P4 to the second one there.

    Each of `coarser` makes one more level from the last.
    """

    def __init__(self, parts: Skeleton, *, bifpn: bool = False, coarser: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        p3, p4, p5 = parts.levels
        self.bifpn = bifpn
        self.reduce5, self.reduce4 = (parts.conv(wide, narrow, 1, 1) for wide, narrow in pairwise((p5, p4, p3)))
        self.halve3, self.halve4 = (parts.conv(width, width, 3, 2) for width in (p3, p4))
        self.middle4 = nn.Sequential(Join(2, bifpn), parts.c3(2 * p4, p4))
        self.out3 = nn.Sequential(Join(2, bifpn), parts.c3(2 * p3, p3))
        self.out4 = nn.Sequential(Join(3 if bifpn else 2, bifpn), parts.c3(2 * p3 + (p4 if bifpn else 0), p4))
        self.out5 = nn.Sequential(Join(2, bifpn), parts.c3(2 * p4, p5))
        self.coarser = nn.ModuleList(coarser)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        p3, p4, p5 = maps
        reduced5 = self.reduce5(p5)
        reduced4 = self.reduce4(self.middle4([upsampled(reduced5), p4]))
        out3 = self.out3([upsampled(reduced4), p3])
        out4 = self.out4([self.halve3(out3), reduced4, *([p4] if self.bifpn else [])])
        levels = [out3, out4, self.out5([self.halve4(out4), reduced5])]
        for layer in self.coarser:
            levels.append(layer(levels[-1]))
        return levels


def _yolov5(parts: Skeleton, config: ModelConfig, classes: int, size: int, download: bool) -> nn.Module:
    deepest = parts.levels[-1]
    last = parts.c3(deepest, deepest)
    model = Yolo(parts.backbone(last), PathAggregation(parts), parts.levels, config.head, classes, size)
    if config.transformer:  # swapped in last, so that one seed gives the other layers the same weights without it
        last.inner = nn.Sequential(*(TransformerLayer(deepest // 2) for _ in last.inner))
    return model


yolov5n = partial(_yolov5, Skeleton(width=16))
yolov5s = partial(_yolov5, Skeleton())
yolov5m = partial(_yolov5, Skeleton(width=48, depth=2))


def mga_yolo(config: ModelConfig, classes: int, size: int, download: bool) -> nn.Module:
    parts = Skeleton(act=nn.GELU, conv=GhostConv, early=ghost_bottleneck, late=inverted_residual)
    deepest, extra = parts.levels[-1], 256
    stride64 = nn.Sequential(GhostConv(deepest, extra, 3, 2), parts.c3(extra, extra))
    neck = PathAggregation(parts, coarser=[stride64])
    return Yolo(parts.backbone(parts.c3(deepest, deepest)), neck, (*parts.levels, extra), config.head, classes, size)


def btc_yolov5(config: ModelConfig, classes: int, size: int, download: bool) -> nn.Module:
    parts = Skeleton()
    deepest = parts.levels[-1]
    last = CrossStage(deepest, deepest // 2, deepest, [TransformerLayer(deepest // 2)])
    neck = PathAggregation(parts, bifpn=True)
    for output, width in zip((neck.out3, neck.out4, neck.out5), parts.levels, strict=True):
        output.append(CBAM(width))
    return Yolo(parts.backbone(last), neck, parts.levels, config.head, classes, size)
