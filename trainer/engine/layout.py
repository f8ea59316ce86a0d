"""The memory layout of a model's tensors: many in one buffer, so that one operation covers them all."""

from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

_ALIGNMENT = 16  # elements; a compiled kernel would work on a copy of an unaligned tensor
_CHANNELS_LAST_PACKAGES = ("leafgrid", "timm", "torch", "torchvision")


def join_tensors(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Moves float32 `tensors` into one new buffer, which it returns. They keep their identity, values and strides."""
    tensors = list(tensors)
    starts = [0, *accumulate(tensor.numel() + -tensor.numel() % _ALIGNMENT for tensor in tensors)]
    joined = torch.zeros(starts[-1], device=device)
    for tensor, start in zip(tensors, starts, strict=False):
        strides = torch.empty_like(tensor, device="meta").stride()
        tensor.data = joined.as_strided(tensor.shape, strides, start).copy_(tensor.detach())
    return joined


def join_model(model: nn.Module, device: torch.device, *, with_parameters: bool) -> list[Tensor]:
    """Returns tensors that cover all of `model`'s state. The first holds BatchNorm's running statistics.

    Two copies of a model give lists that match element by element.
    """
    statistics = [
        buffer
        for module in model.modules()
        if isinstance(module, _BatchNorm)
        for buffer in (module.running_mean, module.running_var)
        if buffer is not None
    ]
    parameters = [weight for weight in model.parameters() if weight.dtype == torch.float32 and with_parameters]
    joined_ids = {id(tensor) for tensor in (*statistics, *parameters)}
    others = [tensor for tensor in (*model.parameters(), *model.buffers()) if id(tensor) not in joined_ids]
    return [join_tensors(statistics, device), join_tensors(parameters, device), *others]


def convert_to_channels_last(module: nn.Module) -> None:
    """Stores convolution weights as the kernels read them. It skips users' modules, which may call `view` on them."""
    if type(module).__module__.partition(".")[0] not in _CHANNELS_LAST_PACKAGES:
        return
    if isinstance(module, nn.Conv2d):
        module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    for child in module.children():
        convert_to_channels_last(child)


def view_flat(tensor: Tensor) -> Tensor:
    """A one-dimensional view of a dense `tensor`, in memory order."""
    return tensor.as_strided((tensor.numel(),), (1,))
