"""A sweep made ready: each cell matched to its run folder, with the placement and the time that it will take."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from leafgrid.cluster.placement import by_workers
from leafgrid.errors import UserError, unknown
from leafgrid.launch.files import Location, Overrides, blamed_on, read_overrides
from leafgrid.launch.grid import Cell, Grid, as_text, load_grid, value_of
from leafgrid.launch.packing import PackOptions
from leafgrid.launch.prepare import Ground, anchored, survey
from leafgrid.launch.results import SWEEP, Entry, SweepFile
from leafgrid.shards.view import Samples, split_names
from leafgrid.storage import Folder
from leafgrid.trainer import runs
from leafgrid.trainer.runs import Stopping, Trial

if TYPE_CHECKING:
    from leafgrid.launch.search import Search

_DIGITS = 10
_START_SECONDS = 15  # Ray, and the imports of its workers
_EVALUATION_COST = 0.3  # of an image, against training on it


@dataclass
class SweepPlan:
    folder: Folder
    grid: Grid
    ground: Ground
    sweep: SweepFile
    trials: list[Trial] = field(default_factory=list)  # one per entry of `sweep`
    search: "Search | None" = None  # proposes further cells as results come in

    def __post_init__(self) -> None:
        # A run is found by the digest that ends its name, so it is still found when the grid gains an axis.
        self._names = {name[-_DIGITS:]: name for name in self.folder.names()}
        self._base = self.ground.identity(anchored(self.grid.base))

    def add(self, cell: Cell) -> Trial:
        grid, config = self.grid, anchored(cell.config)
        varied = {key: value_of(config, key) for key in grid.keys}
        # Cells that differ only in how they are computed, such as by ZeRO stage, are still runs of their own.
        apart = {key: value for key, value in varied.items() if not runs.shapes_results(key)}
        digest = runs.digest(self.ground.identity(config) | apart)[:_DIGITS]
        slug = re.sub(r"[^\w.]+", "-", cell.name.replace("=", "_")).strip("-.")[:60] or "trial"
        name = self._names.setdefault(digest, f"{slug}-{digest}")
        stopping = grid.early and Stopping(
            metric=self.sweep.metric,
            maximize=grid.maximize,
            rungs=grid.early.rungs(config.train.epochs),
            eta=grid.early.eta,
            folder=self.folder.path(f"rungs/{self.key(self.sweep.metric, grid.maximize, grid.early.eta)}"),
        )
        trial = Trial(
            config=config,
            data=self.ground.packed.folder.url,
            folder=self.folder.path(name),
            name=cell.name,
            group=f"{grid.name} {self.folder.name}" if self.folder.name != grid.name else grid.name,
            stopping=stopping,
        )
        self.trials.append(trial)
        self.sweep.entries.append(Entry(run=name, values=cell.values | varied))
        return trial

    def key(self, *parts: object) -> str:
        """For what the sweep learns across trials, which holds only for the same data and base settings."""
        return runs.digest({"base": self._base, "parts": as_text(parts)})[:_DIGITS]

    def save(self) -> None:
        self.folder.write(SWEEP, self.sweep.model_dump_json(indent=1))

    def unfinished(self) -> list[Trial]:
        return [trial for trial in {trial.folder: trial for trial in self.trials}.values() if not trial.finished()]

    @property
    def to_propose(self) -> int:
        return (self.grid.cap or 0) - len(self.trials) if self.search else 0

    def describe(self) -> dict[str, Any]:
        """The time is an estimate from steps timed on this machine, as if no trial were stopped early."""
        from leafgrid.trainer.estimate import seconds_per_image

        pending = [trial.config for trial in self.unfinished()]
        pending += [anchored(self.grid.extremes()[0].config)] * self.to_propose
        placements, seconds = [], 0.0
        for members in by_workers(pending):
            configs = [pending[member] for member in members]
            placement = self.ground.place(configs, len(configs))
            placements.append(str(placement))
            each = [
                per_image * self._images(config) * config.train.epochs / placement.most
                for config, per_image in zip(configs, seconds_per_image(configs, placement.cores), strict=True)
            ]
            seconds += _START_SECONDS + max(sum(each) / placement.concurrent, *each)
        trials = [
            {"run": entry.run} | entry.values | {"status": trial.run.status().state}
            for entry, trial in zip(self.sweep.entries, self.trials, strict=True)
        ]
        summary = {"trials": trials, "to_train": len(pending), "placement": placements, "seconds": round(seconds)}
        return summary | self._check_capture()

    def _check_capture(self) -> dict[str, Any]:
        """For the trials with `train.cuda_graph=emulate`, by name: why it would train eagerly, or None."""
        from leafgrid.trainer.dry_run import find_capture_problem

        problems: dict[str, str | None] = {}
        problems_by_config: dict[str, str | None] = {}
        for trial in self.trials:
            config = trial.config.updated({"train.seed": 0, "optim.schedule": "cosine"})  # Neither affects capture.
            if config.train.cuda_graph == "emulate":
                if (key := config.model_dump_json()) not in problems_by_config:
                    samples = Samples.of(self.ground.packed, "train", config.task, config.data.fold)
                    problems_by_config[key] = find_capture_problem(config, samples)
                problems[trial.name] = problems_by_config[key]
        return {"cuda_graph": problems} if problems else {}

    def _images(self, config: Any) -> float:
        train, val = (
            len(Samples.of(self.ground.packed, name, config.task, config.data.fold)) for name in ("train", "val")
        )
        return train + val * _EVALUATION_COST


def plan_sweep(
    sweep: Location,
    data: Location,
    out: Location,
    overrides: Overrides = (),
    *,
    seeds: int | None = None,
    options: PackOptions | None = None,
    address: str | None = None,
) -> SweepPlan:
    """What `sweep` would train, and where. Makes all of its checks, and writes nothing to `out`."""
    grid = load_grid(sweep, read_overrides(overrides), seeds)
    with blamed_on(sweep):
        cells = grid.cells()
        baseline = grid.baseline(cells)
        checked = cells or grid.extremes()
        if grid.method == "bayes" and "cluster.workers" in grid.keys:
            raise UserError("`method: bayes` cannot vary cluster.workers.")
    folder = Folder.at(out)
    if not folder.exists(SWEEP):
        runs.check_unused(folder, SWEEP)
    metric = _metric(grid, checked[0].config.task)
    ground = survey([anchored(cell.config) for cell in checked], data, folder, options or PackOptions(), address)
    if "val" not in split_names(ground.packed):
        raise UserError("A sweep ranks its trials on validation photos, and this data has none. Add photos.")

    record = SweepFile(
        name=grid.name,
        method=grid.method,
        metric=metric,
        maximize=grid.maximize,
        axes=list(grid.axes),
        baseline=baseline,
        entries=[],
    )
    plan = SweepPlan(folder, grid, ground, record)
    if grid.method == "bayes":
        from leafgrid.launch.search import Search

        space = {key: [each.extremes(), each.at(0.5)] for key, each in grid.axes.items()}
        plan.search = Search(grid, folder, plan.key(space, grid.variants))
        cells = plan.search.cells()
    for cell in cells:
        plan.add(cell)
    return plan


def _metric(grid: Grid, task: str) -> str:
    from leafgrid.trainer.evaluate import OBJECTIVES

    objective = OBJECTIVES[task]
    choices = [*(f"val/{name}" for name in objective.metrics), "train/loss"]
    metric = grid.metric or objective.goal
    if metric.startswith("test/"):
        raise UserError(f"A sweep may not be ranked by {metric}: choose on validation, and keep test for the end.")
    if (metric := metric if "/" in metric else f"val/{metric}") not in choices:
        raise unknown("metric", grid.metric, choices)
    return metric
