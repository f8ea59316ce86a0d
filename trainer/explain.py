"""Where a trained model looks in a photo, and how long it takes over one."""

import contextlib
import platform
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from leafgrid.errors import UserError
from leafgrid.models.detectors.interface import FINEST_STRIDE, Detector
from leafgrid.models.slots import Slot
from leafgrid.shards.transforms.resize import Pixels, ResizeSpec
from leafgrid.trainer.engine.distributed import local_device
from leafgrid.trainer.evaluate import forward
from leafgrid.trainer.inference import Trained

_WARM_UP, _FEWEST_PASSES, _TIMED_SECONDS = 2, 5, 0.1


def heat_map(trained: Trained, pixels: Pixels) -> NDArray[np.float32]:
    """From 0 to 1, with the photo's height and width."""
    fit = ResizeSpec(trained.config.task, trained.config.data.size)
    width, height = shape = fit.shape(pixels.shape[1], pixels.shape[0])
    image = trained.upload_images([fit.resize(pixels, shape)], fit)
    heat = (grad_cam if fit.task == "classify" else layer_cam)(trained.model, image)
    x, y = fit.corner(shape)
    heat = _resized(heat[y : y + height, x : x + width], pixels.shape[:2])
    return (heat / heat.max().clamp(min=1e-30)).cpu().numpy()


def grad_cam(model: nn.Module, image: Tensor) -> Tensor:
    """Grad-CAM for the predicted class of `image` (1, 3, size, size), at the last map with more than one cell."""
    last: list[Tensor] = []

    def keep(output: Tensor) -> None:
        last[:] = [output]

    with _watching(model.modules(), keep):
        logits = model(image.detach().requires_grad_())
        if not last:
            raise UserError("Grad-CAM needs a model with convolutional feature maps.")
        (gradient,) = torch.autograd.grad(logits.max(), last)
    heat = (gradient.mean((2, 3), keepdim=True) * last[0].detach()).sum(1)[0].relu()
    return _resized(heat, image.shape[2:])


def layer_cam(model: nn.Module, image: Tensor) -> Tensor:
    """LayerCAM for a detector's strongest candidates, summed over its attention slots from stride 8 on.

    Grad-CAM's averaging of gradients over the map would light up every look-alike of a lesion, found or not.
    """
    maps: list[Tensor] = []
    with _watching((module for module in model.modules() if isinstance(module, Slot)), maps.append):
        scores = cast(Detector, model).candidates(model(image.detach().requires_grad_()))[1]
        maps = [each for each in maps if each.shape[2] <= -(-image.shape[2] // FINEST_STRIDE)]
        if not maps:
            raise UserError("A detector's heat map is drawn from its attention slots, and this model has none.")
        gradients = torch.autograd.grad(scores[scores >= scores.max() / 2].sum(), maps)
    heats = [(slope.relu() * each.detach()).sum(1)[0].relu() for slope, each in zip(gradients, maps, strict=True)]
    return torch.stack([_resized(heat, image.shape[2:]) for heat in heats]).sum(0)


@contextlib.contextmanager
def _watching(modules: Iterable[nn.Module], seen: Callable[[Tensor], None]) -> Iterator[None]:
    """Calls `seen` with each square feature map that one of `modules` returns."""

    def hook(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 4 and output.shape[2] == output.shape[3] > 1:
            seen(output)

    with contextlib.ExitStack() as stack, torch.enable_grad():
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        yield


def _resized(heat: Tensor, shape: Iterable[int]) -> Tensor:
    resized: Tensor = functional.interpolate(heat[None, None].float(), tuple(shape), mode="bilinear")
    return resized[0, 0]


@torch.no_grad()
def latency(trained: Trained) -> float:
    """Seconds for an eager forward pass on one image: the fastest of several, since other work only adds to it."""
    size = trained.config.data.size
    image = torch.zeros(1, size, size, 3, device=trained.device).permute(0, 3, 1, 2)
    seconds: list[float] = []
    while len(seconds) < _WARM_UP + _FEWEST_PASSES or sum(seconds[_WARM_UP:]) < _TIMED_SECONDS:
        began = time.perf_counter()
        forward(trained.model, image, trained.config)
        if trained.device.type == "cuda":
            torch.cuda.synchronize(trained.device)
        seconds.append(time.perf_counter() - began)
    return min(seconds[_WARM_UP:])


def hardware() -> str:
    """What a latency holds for."""
    device, threads = local_device(), torch.get_num_threads()
    cpu = f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
    return f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else cpu}, torch {torch.__version__}"
