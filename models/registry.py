"""Every model by name, and the one way to build it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from itertools import chain

import torch
from torch import nn
from torch.func import functional_call
from torch.utils.flop_counter import FlopCounterMode

from leafgrid.config import ModelConfig, Task
from leafgrid.errors import UserError, unknown
from leafgrid.models.densenet import densenet22
from leafgrid.models.detectors import darknet, yolov5
from leafgrid.models.slots import attention_arguments, fill_slots, uses_blend

__all__ = [
    "MODELS",
    "Cost",
    "Model",
    "build_model",
    "check_config",
    "input_stats",
    "model_cost",
    "model_task",
    "uses_blend",
]

Color = tuple[float, float, float]
Builder = Callable[[ModelConfig, int, int, bool], nn.Module]

IMAGENET_STATS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Model:
    """`build(config, classes, size, download)` returns the network with its slots still empty.

    `pretrained`, `transformer` and `head` say whether it can honour the config keys of those names.
    """

    task: Task
    build: Builder
    pretrained: bool = False
    transformer: bool = False
    head: bool = False


@dataclass(frozen=True)
class Cost:
    """`flops` is twice the multiply-adds of the convs and matrix products, for one image."""

    parameters: int
    flops: int


def _deferred(module: str, function: str) -> Builder:
    """A builder whose module is imported on first use: timm and torchvision would add to every start-up."""
    return lambda *arguments: getattr(import_module(f"leafgrid.models.{module}"), function)(*arguments)


TIMM = Model("classify", _deferred("library", "timm_classifier"), pretrained=True)
TIMM_DETECTOR = Model("detect", _deferred("detectors.timm_backbone", "timm_detector"), pretrained=True, head=True)

MODELS: dict[str, Model] = {
    "densenet22": Model("classify", densenet22),
    "resnet50": TIMM,
    "densenet121": TIMM,
    "googlenet": Model("classify", _deferred("library", "googlenet"), pretrained=True),
    "yolov5n": Model("detect", yolov5.yolov5n, transformer=True, head=True),
    "yolov5s": Model("detect", yolov5.yolov5s, transformer=True, head=True),
    "yolov5m": Model("detect", yolov5.yolov5m, transformer=True, head=True),
    "yolov3": Model("detect", darknet.yolov3, head=True),
    "yolov4": Model("detect", darknet.yolov4, head=True),
    "mga-yolo": Model("detect", yolov5.mga_yolo, head=True),
    "btc-yolov5": Model("detect", yolov5.btc_yolov5, head=True),
    "ssd": Model("detect", _deferred("detectors.ssd", "ssd")),
}


def _find(name: str, head: str | None) -> Model:
    """With a head, a timm model is a detector's backbone."""
    if (model := MODELS.get(name)) is None:
        import timm

        if not timm.is_model(name):
            error = unknown("model.name", name, [*MODELS, *timm.list_models()])
            raise UserError(f"{error} Use one of {', '.join(MODELS)}, or the name of a timm model.")
        model = TIMM
    return TIMM_DETECTOR if model is TIMM and head else model


def model_task(name: str, head: str | None = None) -> Task:
    return _find(name, head).task


def check_config(config: ModelConfig) -> None:
    """The checks that need no network built. Stems, slots and sizes are checked by `build_model`."""
    model = _find(config.name, config.head)
    attention_arguments(config)
    if config.pretrained and not model.pretrained:
        raise UserError(f"{config.name} has no pretrained weights. Set model.pretrained=false, or another model.name.")
    if config.weights and not config.pretrained:
        raise UserError("model.weights is a file of pretrained weights. Set model.pretrained=true with it.")
    if config.head and not model.head:
        raise UserError(
            f"model.head is for the YOLO detectors and timm backbones, not {config.name}. Set model.head=null."
        )
    if config.freeze and config.pretrained and model.task != "classify":
        raise UserError("model.freeze is for pretrained classifiers. Set model.freeze=0.")
    if config.transformer and not model.transformer:
        able = ", ".join(name for name, each in MODELS.items() if each.transformer)
        raise UserError(f"model.transformer=true is for {able}, not {config.name}. Set model.transformer=false.")


def build_model(config: ModelConfig, classes: int, size: int, *, download: bool = True) -> nn.Module:
    """The network for square images of side `size`, initialised from torch's global generator.

    Attention is initialised last, so one seed gives the same backbone whichever block is chosen. `download=False`
    gives the same architecture without fetching pretrained weights.
    """
    check_config(config)
    model = _find(config.name, config.head).build(config, classes, size, download)
    fill_slots(model, config)
    return model


def input_stats(model: nn.Module) -> tuple[Color, Color]:
    """The mean and standard deviation with which to normalise RGB in [0, 1] for this model."""
    return getattr(model, "pixel_stats", IMAGENET_STATS)


def model_cost(model: nn.Module, size: int) -> Cost:
    """Counted on shapes alone, wherever the model lives. The model is left as it was."""
    shapes = {
        name: torch.empty_like(tensor, device="meta")
        for name, tensor in chain(model.named_parameters(), model.named_buffers())
    }
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            functional_call(model.eval(), shapes, torch.empty(1, 3, size, size, device="meta"))
    finally:
        for module, training in modes.items():
            module.training = training
    return Cost(sum(parameter.numel() for parameter in model.parameters()), counter.get_total_flops())
