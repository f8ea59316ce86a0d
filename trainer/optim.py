"""Optimizers and learning-rate schedules."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from leafgrid.config import OptimConfig
from leafgrid.errors import unknown

Groups = list[dict[str, Any]]


@dataclass(frozen=True)
class Optimizer:
    build: Callable[[Groups, OptimConfig], torch.optim.Optimizer]
    slots: tuple[str, ...]  # the state that it keeps per weight


def _adam(kind: type[torch.optim.Adam]) -> Optimizer:
    return Optimizer(
        lambda groups, config: kind(groups, config.lr, (config.momentum, 0.999), fused=True), ("exp_avg", "exp_avg_sq")
    )


OPTIMIZERS = {
    "adam": _adam(torch.optim.Adam),
    "adamw": _adam(torch.optim.AdamW),
    "sgd": Optimizer(
        lambda groups, config: torch.optim.SGD(groups, config.lr, config.momentum, fused=True), ("momentum_buffer",)
    ),
}


def build_optimizer(model: nn.Module, config: OptimConfig) -> torch.optim.Optimizer:
    """Biases and normalisation gains take no weight decay."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in weights if (weight.ndim > 1) == decayed], "weight_decay": decay}
        for decayed, decay in ((True, config.weight_decay), (False, 0.0))
    ]
    return OPTIMIZERS[config.name].build([group for group in groups if group["params"]], config)


def _ease(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


def _one_cycle(config: OptimConfig, epoch: float, epochs: int) -> float:
    share = epoch / epochs
    return _ease(1 / 25, 1, share / 0.3) if share < 0.3 else _ease(1, config.floor, (share - 0.3) / 0.7)


def _step(config: OptimConfig, epoch: float, epochs: int) -> float:
    return config.step_decay ** int(epoch // (config.step_epochs or math.ceil(epochs / 3)))


# From the config, the epochs done so far and the epochs in all, to a share of `optim.lr`.
SCHEDULES: dict[str, Callable[[OptimConfig, float, int], float]] = {
    "constant": lambda config, epoch, epochs: 1.0,
    "exponential": lambda config, epoch, epochs: config.decay ** int(epoch),
    "step": _step,
    "cosine": lambda config, epoch, epochs: _ease(1, config.floor, epoch / epochs),
    "linear": lambda config, epoch, epochs: 1 - (1 - config.floor) * epoch / epochs,
    "one-cycle": _one_cycle,
}


def learning_rate(config: OptimConfig, step: int, steps_per_epoch: int, epochs: int) -> float:
    """A pure function of the step, so a checkpoint need not hold a scheduler. Warm-up multiplies the schedule."""
    warmed = min(1.0, (step + 1) / (config.warmup * steps_per_epoch)) if config.warmup else 1.0
    return config.lr * warmed * SCHEDULES[config.schedule](config, step / steps_per_epoch, epochs)


def get_average_weight(decay: float, step: int) -> float:
    """The weight of the current parameters in their moving average. It starts high, since early ones are poor."""
    return 1 - min(decay, (1 + step) / (10 + step))


def check_optim(config: OptimConfig) -> None:
    if config.name not in OPTIMIZERS:
        raise unknown("optim.name", config.name, OPTIMIZERS)
    if config.schedule not in SCHEDULES:
        raise unknown("optim.schedule", config.schedule, SCHEDULES)
