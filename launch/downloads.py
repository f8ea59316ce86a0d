"""`weights`: fetching pretrained weights ahead of time, for compute nodes that have no network."""

import itertools
from collections.abc import Sequence
from typing import Any

from leafgrid.config import Config
from leafgrid.errors import UserError, unknown
from leafgrid.launch.console import say
from leafgrid.launch.files import Location, Overrides, blamed_on, built_in, find, load_recipe, read_overrides, read_yaml
from leafgrid.launch.grid import VARIANT, Grid, load_grid
from leafgrid.launch.prepare import anchored
from leafgrid.trainer import plugins

_DECIDING = (VARIANT, "model.name", "model.pretrained", "model.weights", "model.init")


def weights(sweep_or_recipe: Location, overrides: Overrides = ()) -> list[str]:
    """Downloads all that its trials will load into the caches that they read. Returns those models' names."""
    fetched = fetch(list(map(anchored, _configs(sweep_or_recipe, read_overrides(overrides)))))
    if not fetched:
        say(f"{sweep_or_recipe} loads no pretrained weights.")
    return fetched


def fetch(configs: Sequence[Config]) -> list[str]:
    """Also called before a launch, so that weights that cannot be had fail it once, with nothing written."""
    needed = {
        (each.model.name, each.model.weights): each
        for each in configs
        if each.model.pretrained and each.model.init is None
    }
    for (name, _), config in needed.items():
        from leafgrid.models.registry import build_model

        say(f"Fetching the weights of {name}.")
        plugins.activate(plugins.read(config.plugin) if config.plugin else None, config.plugin)
        build_model(config.model, 2, config.data.size)
    return [name for name, _ in needed]


def _configs(name: Location, overrides: dict[str, Any]) -> list[Config]:
    try:
        path = find("sweep" if str(name).lower() in built_in("sweep") else "recipe", name)
    except UserError:
        error = unknown("sweep or recipe", str(name), [*built_in("sweep"), *built_in("recipe")])
        raise UserError(f"{error} Or give the path of a YAML file.") from None
    if not {"parameters", "variants"} & read_yaml(path).keys():
        return [load_recipe(path).updated(overrides)]
    grid = load_grid(path, overrides)
    with blamed_on(name):
        return [cell.config for cell in grid.cells()] or _proposable(grid)


def _proposable(grid: Grid) -> list[Config]:
    """A search may propose any mixture of the choices that decide which weights are loaded."""
    choices = {key: each.extremes()[: None if key in _DECIDING else 1] for key, each in grid.axes.items()}
    return [grid.cell(dict(zip(choices, row, strict=True))).config for row in itertools.product(*choices.values())]
