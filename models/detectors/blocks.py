"""The building blocks of the YOLO family."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leafgrid.models.attention import CBAM
from leafgrid.models.layers import BatchNorm, Conv2d

Activation = Callable[[], nn.Module]


class Conv(nn.Sequential):
    """A bias-free conv, BatchNorm and an activation."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, *, groups: int = 1, act: Activation = nn.SiLU
    ) -> None:
        norm = BatchNorm(outputs, eps=1e-3, momentum=0.03)
        super().__init__(Conv2d(inputs, outputs, kernel, stride, groups), norm, act())


def focus(outputs: int, act: Activation = nn.SiLU) -> nn.Module:
    """Focus stacks each 2x2 patch into 12 channels for a 3x3 conv. That is a 6x6 conv at stride 2, less the copy."""
    return Conv(3, outputs, 6, 2, act=act)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        branch = x
        for layer in self:
            branch = layer(branch)
        return x + branch


def bottleneck(channels: int, hidden: int, *, shortcut: bool = True, act: Activation = nn.SiLU) -> nn.Module:
    kind = Residual if shortcut else nn.Sequential
    return kind(Conv(channels, hidden, act=act), Conv(hidden, channels, 3, act=act))


class CrossStage(nn.Module):
    """Two 1x1 convs to `hidden` channels, one followed by `inner`, joined by a third. YOLOv5 calls it C3."""

    def __init__(
        self, inputs: int, hidden: int, outputs: int, inner: Iterable[nn.Module], act: Activation = nn.SiLU
    ) -> None:
        super().__init__()
        self.enter = Conv(inputs, hidden, act=act)
        self.inner = nn.Sequential(*inner)
        self.bypass = Conv(inputs, hidden, act=act)
        self.join = Conv(2 * hidden, outputs, act=act)

    def forward(self, x: Tensor) -> Tensor:
        joined: Tensor = self.join(torch.cat([self.inner(self.enter(x)), self.bypass(x)], 1))
        return joined


class SPP(nn.Module):
    """Spatial pyramid pooling at 5, 9 and 13. Two 5x5 max pools in a row are one 9x9, and three are one 13x13."""

    def __init__(self, inputs: int, outputs: int, act: Activation = nn.SiLU) -> None:
        super().__init__()
        self.enter = Conv(inputs, inputs // 2, act=act)
        self.join = Conv(2 * inputs, outputs, act=act)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.enter(x)]
        for _ in range(3):
            pyramid.append(F.max_pool2d(pyramid[-1], 5, 1, 2))
        joined: Tensor = self.join(torch.cat(pyramid, 1))
        return joined


class TransformerLayer(nn.Module):
    """A pre-norm encoder layer over a map's pixels. A depthwise conv gives them positions, at any image size.

    torch's own layer reads its children's parameters directly, and ZeRO 3 has not gathered them by then.
    """

    def __init__(self, channels: int, heads: int = 4, dropout: float = 0.1) -> None:
        super().__init__()
        self.heads = heads
        self.position = Conv2d(channels, channels, 3, groups=channels)
        self.qkv = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 3 * channels))
        self.project = nn.Linear(channels, channels)
        self.feed_forward = Residual(
            nn.LayerNorm(channels),
            nn.Linear(channels, 4 * channels),
            nn.ReLU(),
            nn.Linear(4 * channels, channels),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        pixels = (x + self.position(x)).permute(0, 2, 3, 1)
        query, key, value = self.qkv(pixels.flatten(1, 2)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if x.device.type == "cpu":  # There the fused kernel's backward pass is several times slower.
            attended = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value
        else:
            attended = F.scaled_dot_product_attention(query, key, value)
        attended = attended.transpose(1, 2).reshape(pixels.shape)
        encoded: Tensor = self.feed_forward(pixels + self.project(attended))
        return encoded.permute(0, 3, 1, 2)


class GhostConv(nn.Module):
    """Half the outputs from a conv, and the other half from a depthwise 5x5 of those (Han et al., 2020)."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, act: Activation = nn.GELU) -> None:
        super().__init__()
        half = outputs // 2
        self.primary = Conv(inputs, half, kernel, stride, act=act)
        self.cheap = Conv(half, half, 5, groups=half, act=act)

    def forward(self, x: Tensor) -> Tensor:
        x = self.primary(x)
        return torch.cat([x, self.cheap(x)], 1)


def ghost_bottleneck(channels: int) -> nn.Module:
    return Residual(GhostConv(channels, channels // 2), GhostConv(channels // 2, channels, act=nn.Identity))


def inverted_residual(channels: int) -> nn.Module:
    """MobileNetV2's block, expanded six times, with CBAM at the end of its branch."""
    wide = 6 * channels
    return Residual(
        Conv(channels, wide, act=nn.GELU),
        Conv(wide, wide, 3, groups=wide, act=nn.GELU),
        Conv(wide, channels, act=nn.Identity),
        CBAM(channels),
    )


def upsampled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0).to(x.dtype)
