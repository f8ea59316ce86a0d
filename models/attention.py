"""Attention blocks. Each is built as `Block(channels, **arguments)` and keeps the shape of its input.

An argument's annotation is the check that `model.attention_args` must pass. The blocks compute their papers'
functions in another order, so that a channels-last map is read few times and is never transposed or widened. timm's
versions are not used because their `mean` returns a channels-first gradient, which costs more than the whole block.
"""

import math
from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import AfterValidator, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from leafgrid.models.layers import BatchNorm, max_over, mean_over


def _odd(kernel: int) -> int:
    if kernel % 2 == 0:
        raise ValueError("it must be odd")
    return kernel


Kernel = Annotated[PositiveInt, AfterValidator(_odd)]

# The axes of a map viewed as (batch, height, width, channels).
HEIGHT, WIDTH, CHANNELS = 1, 2, 3


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _centred(x: Tensor) -> Tensor:
    return x + -mean_over(x, (HEIGHT, WIDTH))  # a subtraction's backward would negate a full-size gradient


def _bottleneck(channels: int, reduction: int, *, bias: bool) -> nn.Module:
    hidden = max(1, channels // reduction)
    return nn.Sequential(nn.Linear(channels, hidden, bias), nn.ReLU(), nn.Linear(hidden, channels, bias))


class SE(nn.Module):
    """Squeeze and excitation (Hu et al., 2018)."""

    def __init__(self, channels: int, reduction: PositiveInt = 16) -> None:
        super().__init__()
        self.mlp = _bottleneck(channels, reduction, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = _channels_last(x)
        return _channels_first(x * self.mlp(mean_over(x, (HEIGHT, WIDTH))).sigmoid())


class ECA(nn.Module):
    """Efficient channel attention (Wang et al., 2020). The kernel follows from the width unless it is given."""

    def __init__(self, channels: int, kernel: Kernel | None = None) -> None:
        super().__init__()
        kernel = kernel or int((math.log2(channels) + 1) / 2) // 2 * 2 + 1
        self.conv = nn.Conv1d(1, 1, kernel, padding=kernel // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = _channels_last(x)
        return _channels_first(x * self.conv(mean_over(x, (HEIGHT, WIDTH)).squeeze(1)).sigmoid().unsqueeze(1))


class PlaneGate(nn.Module):
    """Pools one axis of a channels-last map by max and mean, and gates the plane that is left."""

    def __init__(self, axis: int, kernel: int) -> None:
        super().__init__()
        self.axis = axis
        self.conv = nn.Conv2d(2, 1, kernel, padding=kernel // 2, bias=False)
        self.norm = BatchNorm(1)

    def forward(self, x: Tensor) -> Tensor:
        pools = [pool(x, (self.axis,)).squeeze(self.axis) for pool in (max_over, mean_over)]
        # Triplet's planes are (C, W), (H, C) and (H, W), so the first is the transpose of what pooling leaves.
        order = (0, 2, 1) if self.axis == HEIGHT else (0, 1, 2)
        planes = _channels_first(torch.stack([pool.permute(order) for pool in pools], -1))
        gate: Tensor = self.norm(self.conv(planes)).sigmoid()
        return gate.squeeze(1).permute(order).contiguous().unsqueeze(self.axis)


class CBAM(nn.Module):
    """Convolutional block attention (Woo et al., 2018), with its authors' MLP biases and BatchNorm."""

    def __init__(self, channels: int, reduction: PositiveInt = 16, kernel: Kernel = 7) -> None:
        super().__init__()
        self.mlp = _bottleneck(channels, reduction, bias=True)
        self.spatial = PlaneGate(CHANNELS, kernel)

    def forward(self, x: Tensor) -> Tensor:
        x = _channels_last(x)
        pools = torch.stack([pool(x, (HEIGHT, WIDTH)) for pool in (max_over, mean_over)])
        x = x * self.mlp(pools).sum(0).sigmoid().to(x.dtype)
        return _channels_first(x * self.spatial(x))


class Triplet(nn.Module):
    """Triplet attention (Misra et al., 2021). The mean of three gated maps is the map times the mean of the gates."""

    def __init__(self, channels: int, kernel: Kernel = 7) -> None:
        super().__init__()
        self.gates = nn.ModuleList(PlaneGate(axis, kernel) for axis in (HEIGHT, WIDTH, CHANNELS))

    def forward(self, x: Tensor) -> Tensor:
        x = _channels_last(x)
        first, second, third = (gate(x) / 3 for gate in self.gates)
        return _channels_first(x * (first + second + third))


class EMA(nn.Module):
    """Efficient multi-scale attention (Ouyang et al., 2023). `groups` falls to the nearest count that divides.

    Neither branch's output is built, since the block needs only a weighted sum of each and the mean of each:

    - The mean of the normalised branch is the norm's bias. So its softmax is the same for every image, and folds into
      the 3x3 kernel, which becomes depthwise.
    - The mean of the 3x3 branch is the kernel applied to the means of the nine windows that its taps see.
    - The norm's scale folds into the weights of the sum over the normalised branch.
    """

    def __init__(self, channels: int, groups: PositiveInt = 32) -> None:
        super().__init__()
        self.groups = max(count for count in range(1, min(groups, channels) + 1) if channels % count == 0)
        width = channels // self.groups
        self.strip = nn.Linear(width, width)
        conv = nn.Conv2d(width, width, 3)
        self.conv_weight, self.conv_bias = conv.weight, nn.Parameter(conv.get_parameter("bias").detach())
        self.norm_weight = nn.Parameter(torch.ones(width))
        self.norm_bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        pixels = _channels_last(x)
        batch, height, width, channels = pixels.shape
        by_group = (self.groups, -1)

        row_windows = _windows(width, x).expand(batch, height, -1, -1) @ pixels / width
        windows = _windows(height, x) @ row_windows.flatten(2) / height
        windows = windows.reshape(batch, 9, *by_group).permute(0, 2, 3, 1).flatten(2)
        conv_softmax = F.linear(windows, self.conv_weight.flatten(1), self.conv_bias).softmax(-1)
        norm_softmax = self.norm_bias.softmax(0)

        gated = pixels
        for strip in (row_windows[:, :, 1:2], mean_over(pixels, (HEIGHT,))):
            gated = gated * self.strip(strip.unflatten(-1, by_group)).flatten(-2).sigmoid()
        centred = _centred(gated)
        variance = mean_over(centred * centred, (HEIGHT, WIDTH))
        scale = (conv_softmax * self.norm_weight).reshape_as(variance) * (variance + 1e-5).rsqrt()

        kernel = (norm_softmax[:, None, None, None] * self.conv_weight).sum(0).repeat(self.groups, 1, 1)
        terms = _channels_last(F.conv2d(x, kernel[:, None], padding=1, groups=channels))
        terms = (centred * scale.to(centred.dtype)).add_(terms)
        offset = (conv_softmax * self.norm_bias).sum(-1) + (norm_softmax * self.conv_bias).sum()

        # Products with this 0/1 matrix sum within groups, and spread back over them, faster than short inner loops do.
        members = torch.eye(self.groups, dtype=terms.dtype, device=x.device).repeat_interleave(len(self.norm_bias), 1)
        gate = (terms @ members.T + offset[:, None, None].to(terms.dtype)).sigmoid()
        return _channels_first(pixels * (gate @ members))


def _windows(length: int, like: Tensor) -> Tensor:
    """(3, length): 1 at the positions that each tap of a zero-padded 3-wide kernel reads."""
    positions = torch.arange(length, device=like.device)
    return torch.stack([positions < length - 1, positions >= 0, positions > 0]).to(like.dtype)


class Coord(nn.Module):
    """Coordinate attention (Hou et al., 2021)."""

    def __init__(self, channels: int, reduction: PositiveInt = 32) -> None:
        super().__init__()
        hidden = max(8, channels // reduction)
        self.squeeze = nn.Sequential(nn.Conv2d(channels, hidden, 1), BatchNorm(hidden), nn.Hardswish())
        self.rows = nn.Linear(hidden, channels)
        self.columns = nn.Linear(hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        x = _channels_last(x)
        strips = torch.cat([mean_over(x, (WIDTH,)), mean_over(x, (HEIGHT,)).transpose(HEIGHT, WIDTH)], HEIGHT)
        strips = _channels_last(self.squeeze(_channels_first(strips)))
        rows, columns = strips[:, : x.shape[HEIGHT]], strips[:, x.shape[HEIGHT] :].transpose(HEIGHT, WIDTH)
        return _channels_first(x * self.rows(rows).sigmoid() * self.columns(columns).sigmoid())


class SimAM(nn.Module):
    """Parameter-free attention (Yang et al., 2021). `eps` is the paper's lambda."""

    def __init__(self, channels: int, eps: PositiveFloat = 1e-4) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        x = _channels_last(x)
        centred = _centred(x)
        deviation = centred * centred
        variance = deviation.sum((HEIGHT, WIDTH), keepdim=True) / max(1, x.shape[HEIGHT] * x.shape[WIDTH] - 1)
        scale = (0.25 / (variance + self.eps)).to(x.dtype)
        return _channels_first(x * (deviation * scale).add_(0.5).sigmoid_())


ATTENTION: dict[str, Callable[..., nn.Module]] = {
    "none": nn.Identity,
    "se": SE,
    "eca": ECA,
    "cbam": CBAM,
    "triplet": Triplet,
    "ema": EMA,
    "coord": Coord,
    "simam": SimAM,
}
