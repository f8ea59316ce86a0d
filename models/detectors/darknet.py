"""YOLOv3 (Redmon and Farhadi, 2018) and YOLOv4 (Bochkovskiy et al., 2020).

The networks are the papers'. The anchors, decoding and loss are YOLOv5's, so a comparison isolates the network.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from leafgrid.config import ModelConfig
from leafgrid.models.detectors.blocks import SPP, Activation, Conv, CrossStage, bottleneck, upsampled
from leafgrid.models.detectors.yolo import Backbone, Yolo, stage
from leafgrid.models.slots import Slot

DEPTHS = {64: 1, 128: 2, 256: 8, 512: 8, 1024: 4}  # by width, from stride 2 to 32
WIDTHS = (256, 512, 1024)

leaky = partial(nn.LeakyReLU, 0.1, inplace=True)
conv = partial(Conv, act=leaky)


def _backbone(block: Callable[[int, int], nn.Module], act: Activation, *, default: bool) -> list[nn.Module]:
    first, second, *rest = (
        [Conv(width // 2, width, 3, 2, act=act), block(width, depth)] for width, depth in DEPTHS.items()
    )
    return [
        stage(1, 128, Conv(3, 32, 3, act=act), *first, *second),
        *(
            stage(number, width, *layers, default=default and width == WIDTHS[-1])
            for number, width, layers in zip((2, 3, 4), WIDTHS, rest, strict=True)
        ),
    ]


def _residual_block(width: int, depth: int) -> nn.Module:
    return nn.Sequential(*(bottleneck(width, width // 2, act=leaky) for _ in range(depth)))


def _cross_stage_block(width: int, depth: int) -> nn.Module:
    hidden = max(64, width // 2)  # the first block's paths keep its full width
    inner = [bottleneck(hidden, width // 2, act=nn.Mish) for _ in range(depth)]
    return CrossStage(width, hidden, width, [*inner, Conv(hidden, hidden, act=nn.Mish)], nn.Mish)


def _widen_and_narrow(width: int) -> list[nn.Module]:
    return [conv(width, 2 * width, 3), conv(2 * width, width)]


def _five_convs(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(conv(inputs, width), *_widen_and_narrow(width), *_widen_and_narrow(width))


class TopDown(nn.Module):
    """Merges a coarser map into a backbone map of 2 x `width` channels, which `lateral` first narrows."""

    def __init__(self, width: int, lateral: bool) -> None:
        super().__init__()
        self.reduce = conv(2 * width, width)
        self.lateral = conv(2 * width, width) if lateral else nn.Identity()
        self.mix = _five_convs((2 if lateral else 3) * width, width)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        mixed: Tensor = self.mix(torch.cat([upsampled(self.reduce(coarse)), self.lateral(fine)], 1))
        return mixed


class BottomUp(nn.Module):
    """Merges a finer map into one of `width` channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.halve = conv(width // 2, width, 3, 2)
        self.mix = _five_convs(2 * width, width)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        mixed: Tensor = self.mix(torch.cat([self.halve(fine), coarse], 1))
        return mixed


class DarknetNeck(nn.Module):
    """YOLOv3's top-down neck. `pan` gives YOLOv4's, with lateral convs and a bottom-up path."""

    def __init__(self, top: nn.Module, *, pan: bool) -> None:
        super().__init__()
        self.top = top
        self.down4, self.down3 = TopDown(256, pan), TopDown(128, pan)
        self.up = nn.ModuleList(BottomUp(width) for width in ((256, 512) if pan else ()))
        self.widen = nn.ModuleList(conv(width // 2, width, 3) for width in WIDTHS)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        p3, p4, p5 = maps
        p5 = self.top(p5)
        p4 = self.down4(p5, p4)
        levels = [self.down3(p4, p3), p4, p5]
        for finer, merge in enumerate(self.up):
            levels[finer + 1] = merge(levels[finer], levels[finer + 1])
        return [widen(level) for widen, level in zip(self.widen, levels, strict=True)]


def yolov3(config: ModelConfig, classes: int, size: int, download: bool) -> nn.Module:
    neck = DarknetNeck(_five_convs(1024, 512), pan=False)
    return Yolo(Backbone(_backbone(_residual_block, leaky, default=True)), neck, WIDTHS, config.head, classes, size)


def yolov4(config: ModelConfig, classes: int, size: int, download: bool) -> nn.Module:
    top = nn.Sequential(
        conv(1024, 512),
        conv(512, 1024, 3),
        Slot("spp", 1024, default=True),
        SPP(1024, 512, leaky),
        *_widen_and_narrow(512),
    )
    return Yolo(
        Backbone(_backbone(_cross_stage_block, nn.Mish, default=False)),
        DarknetNeck(top, pan=True),
        WIDTHS,
        config.head,
        classes,
        size,
    )
