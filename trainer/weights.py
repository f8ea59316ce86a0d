"""A run's model before its first step, and the check that a config can be trained at all."""

from pathlib import Path

import torch
from torch import nn

from leafgrid.config import Config
from leafgrid.errors import UserError
from leafgrid.models.registry import build_model, model_task
from leafgrid.storage import Folder
from leafgrid.trainer import runs
from leafgrid.trainer.checkpoint import load_tensors
from leafgrid.trainer.runs import Run


def starting_model(config: Config, classes: tuple[str, ...], *, resuming: bool) -> nn.Module:
    torch.manual_seed(config.train.seed)
    fresh = not resuming and config.model.init is None
    model = build_model(config.model, len(classes), config.data.size, download=fresh)
    if config.model.init is not None and not resuming:
        model.load_state_dict(_inherited(config, classes), strict=False)
    return model


def _inherited(config: Config, classes: tuple[str, ...]) -> dict[str, torch.Tensor]:
    """All of the other run's tensors, less its output layers if it had other classes."""
    run = Run(Folder.at(str(config.model.init)))
    tensors = load_tensors(run.folder, run.weights_file())
    earlier = run.record().classes
    shapes, widened = (_shapes(config, count) for count in (len(earlier), len(earlier) + 1))
    if misfits := [name for name, tensor in tensors.items() if shapes.get(name) != tensor.shape]:
        raise UserError(
            f"model.init={run.folder} is another architecture: {len(misfits)} of its tensors, such as {misfits[0]}, "
            f"do not fit. Use the model settings in its {runs.CONFIG}."
        )
    same_classes = tuple(earlier) == classes
    return {name: tensor for name, tensor in tensors.items() if same_classes or shapes[name] == widened[name]}


def _shapes(config: Config, classes: int) -> dict[str, torch.Size]:
    with torch.device("meta"):
        model = build_model(config.model, classes, config.data.size, download=False)
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def check_model(config: Config) -> None:
    """Builds the model without memory or downloads, which raises for any name or argument that is wrong."""
    if config.model.weights and not Path(config.model.weights).is_file():
        raise UserError(f"model.weights={config.model.weights} is not a file.")
    _shapes(config, 2)
    if (task := model_task(config.model.name, config.model.head)) != config.task:
        raise UserError(
            f"model.name={config.model.name} is for task={task}, and the recipe is for task={config.task}. "
            "Start from a recipe for that task. With model.head set, a timm model is a detector's backbone."
        )
    if config.model.init is not None:
        _inherited(config, ())
