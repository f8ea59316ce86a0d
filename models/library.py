"""Classifiers from timm and torchvision, given attention slots without a change to their own tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg, load_state_dict, split_model_name_tag
from torch import Tensor, nn
from torchvision.models import GoogLeNet, GoogLeNet_Weights

from leafgrid.config import ModelConfig
from leafgrid.errors import UserError, unknown
from leafgrid.models.slots import Slot


def create(config: ModelConfig, size: int, download: bool, **arguments: Any) -> Any:
    """timm's network, which knows its input statistics and whether it is bound to one size."""
    published = _published(config.name)
    if config.pretrained and not config.weights and not (published and published.has_weights):
        raise UserError(f"timm has no weights for {config.name}. Set model.pretrained=false, or another model.name.")
    if fixed := published and published.fixed_input_size:
        arguments["img_size"] = size
    if config.pretrained and download:
        overlay = {"file": config.weights, "custom_load": False} if config.weights else None
        with _loading(config):
            model = timm.create_model(config.name, pretrained=True, pretrained_cfg_overlay=overlay, **arguments)
    else:
        with _sizing(config, size):
            model = timm.create_model(config.name, **arguments)
    if published:
        vars(model)["pixel_stats"] = tuple(published.mean), tuple(published.std)
    if fixed:
        vars(model)["size_step"] = None
    return model


def timm_classifier(config: ModelConfig, classes: int, size: int, download: bool) -> nn.Module:
    model: nn.Module = create(config, size, download, num_classes=classes)
    # timm lists the last layer at each stride. The one at stride 2 is the stem, not a stage.
    features = getattr(model, "feature_info", None) or []
    stages = {each["module"]: each["num_chs"] for each in features if each["reduction"] > 2}
    _freeze(model, {each["module"]: each["reduction"] for each in features}, config)
    _add_slots(model, stages, config, size)
    return model


def googlenet(config: ModelConfig, classes: int, size: int, download: bool) -> nn.Module:
    """torchvision's GoogLeNet, without the auxiliary heads."""
    model: nn.Module = GoogLeNet(classes, aux_logits=False, init_weights=True)
    if config.pretrained and download:
        with _loading(config):
            if config.weights:
                weights = load_state_dict(config.weights)
            else:
                weights = GoogLeNet_Weights.IMAGENET1K_V1.get_state_dict(progress=False, check_hash=True)
            own = model.state_dict()
            model.load_state_dict({name: own[name] if name.startswith("fc.") else weights[name] for name in own})
    # The published weights were trained on pixels in [-1, 1].
    vars(model)["pixel_stats"] = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
    _freeze(model, {"conv1": 2, "conv3": 4, "inception3b": 8, "inception4e": 16, "inception5b": 32}, config)
    _add_slots(model, {"conv3": 192, "inception3b": 480, "inception4e": 832, "inception5b": 1024}, config, size)
    return model


def _published(name: str) -> Any:
    """timm's record of the weights that `name` stands for, if it has one."""
    try:
        return get_pretrained_cfg(name)
    except RuntimeError:
        architecture, _ = split_model_name_tag(name)
        raise unknown("model.name", name, [architecture, *timm.list_pretrained(f"{architecture}.*")]) from None


@contextmanager
def _loading(config: ModelConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub clients raise many unrelated types
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if config.weights:
            raise UserError(
                f"model.weights={config.weights} does not hold weights of {config.name}: {cause}"
            ) from error
        raise UserError(
            f"The pretrained weights of {config.name} could not be fetched: {cause} Download them elsewhere and "
            "give the file as model.weights=PATH, or start from scratch with model.pretrained=false."
        ) from error


@contextmanager
def _sizing(config: ModelConfig, size: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{config.name} cannot take data.size={size} ({cause}). Use the size that it was published at."
        ) from error


def _freeze(model: nn.Module, strides: Mapping[str, int], config: ModelConfig) -> None:
    """Fixes the pretrained layers up to stride `config.freeze`, which spares the backward pass its largest maps.

    `strides` has the last module at each stride. Modules are taken to be listed in the order in which they run.
    """
    modules = dict(model.named_modules())
    ends = [path for path, stride in strides.items() if stride <= config.freeze and path in modules]
    if not config.pretrained or not ends:
        return
    layers, (*_, last) = list(modules.values()), modules[ends[-1]].modules()
    for layer in layers[1 : layers.index(last) + 1]:
        for weight in layer.parameters(recurse=False):
            weight.requires_grad_(False)


def _add_slots(model: nn.Module, stages: Mapping[str, int], config: ModelConfig, size: int) -> None:
    """Check that the model takes this size, and put a slot after each of `stages` (module path to width)."""
    modules = dict(model.named_modules())
    stages = {path: channels for path, channels in stages.items() if path in modules}
    with _sizing(config, size):
        outputs = _trace(model, {path: modules[path] for path in stages}, size)
    if config.attention == "none":
        return
    stages = {path: channels for path, channels in stages.items() if _is_one_map(outputs[path], channels)}
    if not stages or getattr(model, "output_fmt", "NCHW") != "NCHW":
        raise UserError(
            f"model.attention={config.attention} needs a CNN, and {config.name} has no convolutional stages to put it "
            "after. Set model.attention=none, or a model.name such as resnet50."
        )
    slots = nn.ModuleDict()
    for number, (path, channels) in enumerate(stages.items(), 1):
        slots[f"stage{number}"] = slot = Slot(f"stage{number}", channels, default=True)
        slot.follow(modules[path])
    model.add_module("attention_slots", slots)


def _trace(model: nn.Module, watched: Mapping[str, nn.Module], size: int) -> dict[str, list[Any]]:
    """What each watched module returns, call by call, for one blank image."""
    outputs: dict[str, list[Any]] = {path: [] for path in watched}
    paths = {module: path for path, module in watched.items()}
    hooks = [each.register_forward_hook(lambda module, _, out: outputs[paths[module]].append(out)) for each in paths]
    with torch.no_grad():
        model.eval()(torch.zeros(1, 3, size, size))
    model.train()
    for hook in hooks:
        hook.remove()
    return outputs


def _is_one_map(calls: list[Any], channels: int) -> bool:
    return len(calls) == 1 and isinstance(calls[0], Tensor) and calls[0].ndim == 4 and calls[0].shape[1] == channels
