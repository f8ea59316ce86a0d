"""Small layers and reductions that the models share, in the forms that are quick on channels-last bf16 maps."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Dims = tuple[int, ...]


def mean_over(x: Tensor, dims: Dims) -> Tensor:
    """`x.mean(dims, keepdim=True)`, without its fp32 copy of a bf16 input and its full-size gradient.

    The mean of an fp16 input is fp32: its sum, and the gradient of a variance, would overflow.
    """
    total = x.sum(dims, keepdim=True, dtype=torch.float32 if x.dtype == torch.float16 else x.dtype)
    return total / (x.numel() // total.numel())


class _Max(torch.autograd.Function):
    """`amax`, whose own backward spends most of its time converting a boolean mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: Dims) -> Tensor:
        peak = x.amax(dims, keepdim=True)
        ctx.save_for_backward(x, peak)
        ctx.dims = dims
        return peak

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, peak = ctx.saved_tensors
        ties = (x - peak).eq_(0)
        return ties.mul_(grad / ties.sum(ctx.dims, keepdim=True, dtype=x.dtype)), None


def max_over(x: Tensor, dims: Dims) -> Tensor:
    """`x.amax(dims, keepdim=True)`, with the same gradient."""
    peak: Tensor = _Max.apply(x, dims)
    return peak


class BatchNorm(nn.BatchNorm2d):
    """BatchNorm that uses its running statistics, instead of raising, on one image whose map has shrunk to 1x1."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.numel() == self.num_features:
            assert self.running_mean is not None and self.running_var is not None
            mean, variance = self.running_mean.clone(), self.running_var.clone()
            return F.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)
        return super().forward(x)


class Conv2d(nn.Module):
    """A bias-free conv whose output has the input's size divided by `stride`.

    `weight` is (outputs, kernel, kernel, inputs / groups). DeepSpeed needs contiguous parameters, and the kernels need
    channels-last ones; this shape is both, which saves three transposing copies of every weight in every step.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> None:
        super().__init__()
        self.stride, self.padding, self.groups = stride, (kernel - 1) // 2, groups
        self.weight = nn.Parameter(torch.empty(outputs, kernel, kernel, inputs // groups))
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)  # as torch's own Conv2d

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight.permute(0, 3, 1, 2), None, self.stride, self.padding, groups=self.groups)
