"""`models`: what can be trained, with sizes computed from the models themselves."""

from typing import Any

from leafgrid.config import Config
from leafgrid.launch.files import Overrides, built_in, load_recipe, read_overrides
from leafgrid.trainer import plugins

_CLASSES = {"classify": 1000, "detect": 80}
_SIZES = {"classify": 224, "detect": 640}


def models(overrides: Overrides = (), *, classes: int | None = None) -> list[dict[str, Any]]:
    """Each built-in model and recipe, or the one that `model.name` names, with `overrides` applied.

    By default at the class counts that published figures use: ImageNet's 1,000 and COCO's 80.
    """
    changes = read_overrides(overrides)
    plugin = Config().updated(changes).plugin
    plugins.activate(plugins.read(plugin) if plugin else None, plugin)
    import torch

    from leafgrid.models.registry import MODELS, build_model, model_cost, model_task

    named = [str(changes["model.name"])] if "model.name" in changes else list(MODELS)
    tasks = {name: model_task(name, changes.get("model.head")) for name in named}
    configs = {
        name: Config().updated({"task": task, "model.name": name, "data.size": _SIZES[task]})
        for name, task in tasks.items()
    }
    if "model.name" not in changes:
        configs |= {name: load_recipe(name) for name in built_in("recipe")}
    rows = []
    for name, base in configs.items():
        config = base.updated(changes)
        count = classes or _CLASSES[config.task]
        with torch.device("meta"):
            model = build_model(config.model, count, config.data.size, download=False)
        cost = model_cost(model, config.data.size)
        rows.append(
            {"name": name, "task": config.task, "attention": config.model.attention, "size": config.data.size}
            | {"classes": count, "parameters": cost.parameters, "flops": cost.flops}
        )
    return rows
