"""A sweep file, and the cells that it stands for."""

import itertools
import json
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from leafgrid.config import Choice, Config, canonical_key, flatten
from leafgrid.errors import UserError, unknown
from leafgrid.launch.files import Location, blamed_on, find, load_recipe, lowered, read_yaml
from leafgrid.launch.space import Parameter, choice, read_space

MAX_TRIALS = 10_000
SEARCH_TRIALS = 20  # where W&B would search for ever
VARIANT, SEED = "variant", "train.seed"


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _Metric(_Strict):
    name: str | None = None
    goal: Choice[Literal["maximize", "minimize"]] | None = None


class EarlyTerminate(_Strict):
    type: Choice[Literal["hyperband", "asha"]] = "hyperband"
    min_iter: PositiveInt | None = None
    max_iter: PositiveInt | None = None
    s: PositiveInt | None = None
    eta: float = Field(3, gt=1)
    strict: Literal[False] = False

    def rungs(self, epochs: int) -> list[int]:
        """The epochs after which a trial may be stopped: W&B's brackets."""
        if self.min_iter is None and self.max_iter is not None:
            marks = [self.max_iter / self.eta**power for power in range(1, (self.s or 2) + 1)]
        else:
            marks = [(self.min_iter or 1) * self.eta**power for power in range(math.ceil(math.log(epochs, self.eta)))]
        return sorted({int(mark) for mark in marks if 1 <= mark < epochs})


class _File(_Strict):
    recipe: str
    plugin: str | None = None
    method: Choice[Literal["grid", "random", "bayes"]] = "grid"
    metric: _Metric = _Metric()
    parameters: dict[str, Any] = {}
    variants: dict[str, dict[str, Any] | None] = {}
    baseline: str | dict[str, Any] | None = None
    run_cap: int | None = Field(None, ge=1, le=MAX_TRIALS)
    early_terminate: EarlyTerminate | None = None
    name: str | None = None
    project: str | None = None
    entity: str | None = None
    # These tell `wandb agent` what to start.
    description: Any = None
    program: Any = None
    command: Any = None


@dataclass(frozen=True)
class Cell:
    values: dict[str, Any]  # by axis: `variant`, then config keys
    config: Config

    @property
    def name(self) -> str:
        parts = [
            as_text(value) if axis == VARIANT else f"{short(axis)}={as_text(value)}"
            for axis, value in self.values.items()
        ]
        return " ".join(parts) or self.config.model.name


@dataclass(frozen=True)
class Grid:
    name: str
    method: str
    metric: str | None
    maximize: bool
    base: Config
    axes: dict[str, Parameter]
    variants: dict[str, dict[str, Any]]
    cap: int | None
    early: EarlyTerminate | None
    wanted_baseline: str | dict[str, Any] | None

    @property
    def keys(self) -> list[str]:
        """The config keys that differ between cells, variants' too."""
        keys = [*(key for settings in self.variants.values() for key in settings), *self.axes]
        return [key for key in dict.fromkeys(keys) if key != VARIANT]

    def cell(self, values: Mapping[str, Any]) -> Cell:
        settings = {key: value for key, value in values.items() if key != VARIANT}
        config = self.base.updated(self.variants.get(values.get(VARIANT, ""), {}) | settings)
        return Cell({key: value if key == VARIANT else value_of(config, key) for key, value in values.items()}, config)

    def cells(self) -> list[Cell]:
        """Those known before any result. For `bayes` there are none."""
        if self.method == "grid":
            lists = [parameter.values or [] for parameter in self.axes.values()]
            if (count := math.prod(map(len, lists))) > MAX_TRIALS and not self.cap:
                raise UserError(f"The grid has {count:,} trials, and the limit is {MAX_TRIALS:,}.")
            rows = itertools.islice(itertools.product(*lists), self.cap)
            drawn = [dict(zip(self.axes, row, strict=True)) for row in rows]
        else:  # Keyed by number and name, so a higher cap or another parameter keeps the draws that were made.
            drawn = [
                {key: parameter.at(random.Random(f"{number} {key}").random()) for key, parameter in self.axes.items()}
                for number in range(self.cap or 0 if self.method == "random" else 0)
            ]
        cells = {as_text(cell.values): cell for cell in map(self.cell, drawn)}  # Two spellings are one cell.
        # Seed by seed, so that a sweep cut short has every variant.
        return sorted(cells.values(), key=lambda cell: cell.values.get(SEED, 0) if self.method == "grid" else 0)

    def extremes(self) -> list[Cell]:
        """Cells that reach each parameter's every choice or both ends, to check a search before it starts."""
        ends = {key: parameter.extremes() for key, parameter in self.axes.items()}
        first = {key: values[0] for key, values in ends.items()}
        return [self.cell(first | {key: value}) for key, values in ends.items() for value in values] or [self.cell({})]

    def baseline(self, cells: list[Cell]) -> dict[str, Any]:
        """From a variant's name, or values of axes. An axis that it leaves out takes its first value."""
        given = self.wanted_baseline
        if self.method != "grid":
            if given is not None:
                raise UserError("`baseline` needs `method: grid`, since a search may never train it.")
            return {}
        values = {axis: value for axis, value in cells[0].values.items() if axis not in (SEED, "data.fold")}
        wanted = flatten(lowered(given)) if isinstance(given, dict) else {} if given is None else {VARIANT: given}
        for key, value in wanted.items():
            if key != VARIANT:
                value = value_of(cells[0].config.updated({key: value}), key := canonical_key(key))
            if not any(key in cell.values and cell.values[key] == value for cell in cells):
                raise UserError(f"The baseline has {key}={as_text(value)}, which is not in the sweep.")
            values[key] = value
        return values


def short(key: str) -> str:
    section, _, field = key.partition(".")
    return section if field in ("name", "enabled") else key.rpartition(".")[2]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def value_of(config: Config, key: str) -> Any:
    value: Any = config.model_dump(mode="json")
    for part in key.split("."):
        value = value.get(part)
    return value


def load_grid(sweep: Location, overrides: Mapping[str, Any], seeds: int | None = None) -> Grid:
    path = find("sweep", sweep)
    content = read_yaml(path)
    with blamed_on(path):
        file = _validated(content)
        base, axes, variants = _read(file, path)
    if seeds is not None:
        if not 1 <= seeds <= MAX_TRIALS or file.method != "grid":
            raise UserError(f"--seeds is for grids, and must be from 1 to {MAX_TRIALS}.")
        axes[SEED] = choice(list(range(seeds)))
    metric = _metric_name(file.metric.name) if file.metric.name else None
    grid = Grid(
        name=file.name or path.stem,
        method=file.method,
        metric=metric,
        maximize=file.metric.goal == "maximize" if file.metric.goal else not (metric or "").endswith(("loss", "fpr")),
        base=base.updated(overrides),
        axes=axes,
        variants=variants,
        cap=file.run_cap or (None if file.method == "grid" else SEARCH_TRIALS),
        early=file.early_terminate,
        wanted_baseline=file.baseline,
    )
    for key in overrides:
        if key in grid.keys:
            mend = "Use --seeds N" if key == SEED else "Copy the sweep file and change it there"
            raise UserError(f"The sweep varies {key}, so it cannot be overridden. {mend}.")
    return grid


def _validated(content: dict[str, Any]) -> _File:
    if not content.get("recipe"):
        raise UserError("Add the recipe that the sweep starts from, such as `recipe: incept-ema-densenet`.")
    fields = {key: value for key, value in content.items() if value is not None}
    for key in ("metric", "early_terminate", "parameters"):
        if isinstance(fields.get(key), dict):
            fields[key] = lowered(fields[key])
    try:
        return _File.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][:2]))
        if first["type"] != "extra_forbidden":
            raise UserError(f"`{key}: {as_text(str(first['input']))}` is not supported. {first['msg']}.") from None
        if "." in key:
            raise UserError(f"`{key}` is not supported. Remove it.") from None
        raise unknown("sweep key", key, _File.model_fields) from None


def _read(file: _File, path: Path) -> tuple[Config, dict[str, Parameter], dict[str, dict[str, Any]]]:
    space = dict(pairs := list(read_space(file.parameters)))
    if len(space) < len(pairs):
        keys = [key for key, _ in pairs]
        raise UserError(f"{max(keys, key=keys.count)} is given twice under `parameters`.")
    fixed = {key: each.values[0] for key, each in space.items() if each.values and len(each.values) == 1}
    axes = {key: each for key, each in space.items() if key not in fixed}
    variants = {
        name: {canonical_key(key): value for key, value in flatten(settings or {}).items()}
        for name, settings in file.variants.items()
    }
    if not space and not variants:
        raise UserError("There is nothing to sweep. Add `parameters` or `variants`.")
    for name, settings in variants.items():
        if both := settings.keys() & axes.keys():
            raise UserError(f"{min(both)} is set by the variant {name} and varied under `parameters`. Keep one.")
    for key, parameter in axes.items():
        if file.method == "grid" and parameter.values is None:
            raise UserError(f"{key} is a range, which a grid cannot list. Give `values`, or use `method: random`.")
    fixed |= {f"wandb.{key}": value for key in ("project", "entity") if (value := getattr(file, key))}
    if file.plugin:
        fixed["plugin"] = str(path.parent / Path(file.plugin).expanduser())
    named = {VARIANT: choice(list(variants))} if variants else {}
    return load_recipe(file.recipe, path.parent).updated(fixed), named | axes, variants


def _metric_name(name: str) -> str:
    """Other programs call `val/accuracy` `val_acc`, `validation_accuracy` and so on."""
    split, _, metric = name.strip().lower().replace("_", "/", 1 if "/" not in name else 0).partition("/")
    split = {"validation": "val", "valid": "val"}.get(split, split)
    return f"{split}/{ {'acc': 'accuracy'}.get(metric, metric) }" if metric else split
