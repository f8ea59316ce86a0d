"""The 22-bottleneck DenseNet of Incept_EMA_DenseNet (Dai and Liu, doi 10.15302/J-FASE-2024583).

The paper gives the kinds of layer. The block depths, the growth rate and the stems' kernels and widths are ours.
"""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leafgrid.config import ModelConfig
from leafgrid.errors import unknown
from leafgrid.models.layers import BatchNorm, Conv2d, mean_over
from leafgrid.models.slots import Slot

STEM_WIDTH = 64


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = Conv2d(inputs, outputs, kernel, stride)
    nn.init.kaiming_normal_(conv.weight)
    return conv


def _activation(channels: int) -> list[nn.Module]:
    return [BatchNorm(channels), nn.ReLU(inplace=True)]


class Subsample(nn.Module):
    """The stride of a strided 1x1 conv. On a CPU, that conv's own backward segfaults on channels-last RGB."""

    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, ::2, ::2]


class ImagePool(nn.Module):
    """`MaxPool2d(3, 2, 1)` as maxima of shifted views. The CPU kernel is slow on three channels."""

    def forward(self, images: Tensor) -> Tensor:
        x = F.pad(images.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1), value=-torch.inf)
        x = x[:, :-2:2].maximum(x[:, 1:-1:2]).maximum(x[:, 2::2])
        x = x[:, :, :-2].maximum(x[:, :, 1:-1]).maximum(x[:, :, 2:])
        return x[:, :, ::2].permute(0, 3, 1, 2)


class InceptionStem(nn.Module):
    """1x1, 3x3, 5x5 and max-pool paths of equal width, each at stride 2, concatenated."""

    def __init__(self) -> None:
        super().__init__()
        width = STEM_WIDTH // 4
        self.paths = nn.ModuleList(
            [
                nn.Sequential(Subsample(), _conv(3, width, 1)),
                _conv(3, width, 3, 2),
                _conv(3, width, 5, 2),
                nn.Sequential(ImagePool(), _conv(3, width, 1)),
            ]
        )

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([path(images) for path in self.paths], 1)


class ResidualStem(nn.Module):
    """Two 3x3 convs, summed with a 1x1 projection."""

    def __init__(self) -> None:
        super().__init__()
        self.main = nn.Sequential(
            _conv(3, STEM_WIDTH, 3, 2), *_activation(STEM_WIDTH), _conv(STEM_WIDTH, STEM_WIDTH, 3)
        )
        self.shortcut = nn.Sequential(Subsample(), _conv(3, STEM_WIDTH, 1))

    def forward(self, images: Tensor) -> Tensor:
        summed: Tensor = self.main(images) + self.shortcut(images)
        return summed


STEMS: dict[str, Callable[[], nn.Module]] = {
    "conv7": lambda: _conv(3, STEM_WIDTH, 7, 2),
    "inception": InceptionStem,
    "residual": ResidualStem,
}


class Bottleneck(nn.Module):
    """Appends `growth` channels to its input."""

    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        hidden = 4 * growth
        self.layers = nn.Sequential(
            *_activation(channels), _conv(channels, hidden, 1), *_activation(hidden), _conv(hidden, growth, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.layers(x)], 1)


def _transition(channels: int) -> nn.Module:
    # The pool and the 1x1 conv commute, and with the pool first the conv has a quarter of the work.
    return nn.Sequential(*_activation(channels), nn.AvgPool2d(2, ceil_mode=True), _conv(channels, channels // 2, 1))


class DenseNet(nn.Module):
    def __init__(self, classes: int, stem: nn.Module, blocks: tuple[int, ...], growth: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(stem, *_activation(STEM_WIDTH), nn.MaxPool2d(3, 2, 1))
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        channels = STEM_WIDTH
        for stage, depth in enumerate(blocks, 1):
            widths = range(channels, channels + depth * growth, growth)
            layers[f"block{stage}"] = nn.Sequential(*(Bottleneck(width, growth) for width in widths))
            channels += depth * growth
            layers[f"attention{stage}"] = Slot(
                f"stage{stage}", channels, default=True, arguments={"ema": {"groups": 8}}
            )
            if stage < len(blocks):
                layers[f"transition{stage}"] = _transition(channels)
                channels //= 2
        layers["activation"] = nn.Sequential(*_activation(channels))
        self.features = nn.Sequential(layers)
        self.classifier = nn.Linear(channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(mean_over(self.features(self.stem(images)), (2, 3)).flatten(1))
        return logits


def densenet22(config: ModelConfig, classes: int, size: int, download: bool) -> nn.Module:
    if config.stem not in STEMS:
        raise unknown("model.stem", config.stem, STEMS)
    return DenseNet(classes, STEMS[config.stem](), config.blocks, config.growth)
