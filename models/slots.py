"""The places in a network where attention can go, and how a config fills them."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch import Tensor, nn

from leafgrid.config import ModelConfig
from leafgrid.errors import UserError, unknown
from leafgrid.models.attention import ATTENTION


class Slot(nn.Module):
    """A named place for an attention block; the identity until it is filled. Several slots may share a name.

    `default` slots are filled when `model.attention_at` is not set. `arguments` are the network's own defaults for a
    block, by the block's name.
    """

    def __init__(
        self, name: str, channels: int, *, default: bool, arguments: Mapping[str, Mapping[str, Any]] | None = None
    ) -> None:
        super().__init__()
        self.name, self.channels, self.default = name, channels, default
        self.arguments = arguments or {}
        self.block: nn.Module = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        attended: Tensor = self.block(x)
        return attended

    def follow(self, module: nn.Module) -> None:
        """Act on `module`'s output without wrapping it, which would rename its tensors."""
        # `copy.deepcopy` rebinds a method to the copied slot; a closure would go on calling the original.
        module.register_forward_hook(self._after)

    def _after(self, module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        attended: Tensor = self(output)
        return attended


class Blend(nn.Module):
    """`x + share * (block(x) - x)`. The share starts at zero, so a pretrained network starts out unchanged."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block
        self.share = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        blended: Tensor = x + self.share.to(x.dtype) * (self.block(x) - x)
        return blended


def uses_blend(config: ModelConfig) -> bool:
    """Whether attention is blended in, and so is not quite the published block."""
    return config.pretrained and config.attention != "none"


def attention_arguments(config: ModelConfig) -> dict[str, Any]:
    """`model.attention_args`, checked against the signature of the chosen block."""
    if config.attention not in ATTENTION:
        raise unknown("model.attention", config.attention, ATTENTION)
    if config.attention == "none":
        return {}
    _, *parameters = inspect.signature(ATTENTION[config.attention], eval_str=True).parameters.values()
    types = {each.name: Any if each.annotation is each.empty else each.annotation for each in parameters}
    checked = {}
    for name, value in config.attention_args.items():
        key = f"model.attention_args.{name}"
        if name not in types:
            takes = ", ".join(types) or "no arguments"
            raise UserError(f"{key} is not an argument of {config.attention}, which takes {takes}.")
        try:
            checked[name] = TypeAdapter(types[name], config=ConfigDict(allow_inf_nan=False)).validate_python(value)
        except ValidationError as error:
            raise UserError(f"{key}={value!r} is not valid. {error.errors()[0]['msg']}.") from None
    return checked


def fill_slots(model: nn.Module, config: ModelConfig) -> None:
    """Put the configured block into the configured slots of a finished network."""
    arguments = attention_arguments(config)
    slots = [module for module in model.modules() if isinstance(module, Slot)]
    names = list(dict.fromkeys(slot.name for slot in slots))
    for name in config.attention_at or ():
        if slots and name not in names:
            raise unknown(f"model.attention_at slot of {config.name}:", name, names)
    if config.attention == "none":
        return
    if config.attention_at == ():
        raise UserError(f"model.attention_at is empty. Name some of {', '.join(names)}, or set model.attention=none.")
    for slot in slots:
        if slot.default if config.attention_at is None else slot.name in config.attention_at:
            block = ATTENTION[config.attention](
                slot.channels, **{**slot.arguments.get(config.attention, {}), **arguments}
            )
            slot.block = Blend(block) if uses_blend(config) else block
