"""One or several sweeps and runs, as the one sweep that a report is about."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from leafgrid.config import Config, Task
from leafgrid.errors import UserError
from leafgrid.launch.grid import VARIANT, as_text
from leafgrid.launch.results import Results, Row
from leafgrid.launch.statistics import REPLICATES, Ablation, Replicate, Variant
from leafgrid.storage import Folder
from leafgrid.trainer import runs
from leafgrid.trainer.runs import Record

_GOALS = ("val/accuracy", "val/map50")
_MOST_AXES = 3  # Folders that differ in more keys than they sweep, and than this, are told apart by name.


@dataclass(frozen=True)
class Study:
    parts: list[Results]  # one per folder
    ablation: Ablation
    records: dict[Folder, Record]  # of the runs that have been started

    @classmethod
    def read(cls, folders: Sequence[Folder]) -> "Study":
        parts = [_with_goal(Results.read(folder)) for folder in dict.fromkeys(folders)]
        started = [row.run for part in parts for row in part.rows if row.run.folder.exists(runs.RECORD)]
        records = {run.folder: run.record() for run in started}
        _check_comparable(parts, records)
        return cls(parts, Ablation(parts[0] if len(parts) == 1 else _merged(parts, records)), records)

    @property
    def record(self) -> Record | None:
        """Any run's: they have the same data and classes."""
        return next(iter(self.records.values()), None)

    @property
    def task(self) -> Task:
        return "detect" if self.record and self.record.identity.get("task") == "detect" else "classify"

    @cached_property
    def split(self) -> str:
        """That whose photos are shown: test only for a run that has no validation photos."""
        return "test" if self.ablation.headlines("test") and not self.ablation.headlines("val") else "val"

    def leading(self, most: int) -> list[Variant]:
        """The baseline, and the best others."""
        ranked, baseline = self.ablation.ranked, self.ablation.baseline
        return sorted(ranked, key=lambda each: each is not baseline)[:most]

    def replicate(self, variants: Sequence[Variant]) -> dict[Variant, Row]:
        """A run of each that has the first one's first replicate. Never the best seed, which would flatter."""
        if not variants:
            return {}
        shared = [key for key in variants[0].done if key in variants[min(1, len(variants) - 1)].done]
        key: Replicate = next(iter(shared or variants[0].done))
        return {each: each.done[key] for each in variants if key in each.done}


def _with_goal(results: Results) -> Results:
    """A single run names no metric of its own."""
    if results.sweep.entries or not results.rows:
        return results
    metrics = results.rows[0].status.metrics
    goal = next((name for name in _GOALS if name in metrics), "train/loss" if metrics else results.sweep.metric)
    return replace(results, sweep=results.sweep.model_copy(update={"metric": goal, "maximize": goal in _GOALS}))


def _check_comparable(parts: Sequence[Results], records: dict[Folder, Record]) -> None:
    kinds = {
        (record.identity["data"], record.identity.get("task")): part.folder
        for part in parts
        for row in part.rows
        if (record := records.get(row.run.folder))
    }
    if len(set(kinds.values())) > 1:
        first, second, *_ = dict.fromkeys(kinds.values())
        raise UserError(
            f"{first} and {second} were scored on different photos, labels, splits or tasks, so their figures cannot "
            "share a table. Report each alone, or score both on one set with `leafgrid eval`."
        )


def _merged(parts: Sequence[Results], records: dict[Folder, Record]) -> Results:
    """Runs with the same settings are replicates of one variant, whichever folder holds them."""
    defaults = Config().flat()
    members = [
        (part, row, defaults | records[row.run.folder].identity | row.values)
        for part in parts
        for row in part.rows
        if row.run.folder in records
    ]
    keys = dict.fromkeys(key for _, _, settings in members for key in settings if key != VARIANT)
    varied = [key for key in keys if len({as_text(settings.get(key)) for _, _, settings in members}) > 1]
    axes = [key for key in varied if key not in REPLICATES]
    swept = {axis for part in parts for axis in part.sweep.axes}
    unreadable = VARIANT in swept or not runs.BY_CONTENT.isdisjoint(axes)
    by_name = unreadable or (len(axes) > _MOST_AXES and not swept.issuperset(axes))

    ablations = {part.folder: Ablation(part) for part in parts}
    own = {row.run.folder: each for ablation in ablations.values() for each in ablation.variants for row in each.rows}
    names: dict[str, str] = {}
    rows: list[Row] = []
    baseline: dict[str, Any] | None = None
    for part, row, settings in members:
        values, variant = {key: settings.get(key) for key in varied}, own[row.run.folder]
        if by_name:
            if (cell := as_text([values[axis] for axis in axes])) not in names:
                taken = set(names.values())
                choices = variant.name, f"{variant.name} ({part.folder.name})", f"{variant.name} ({row.run.folder})"
                names[cell] = next(name for name in choices if name not in taken)
            values[VARIANT] = names[cell]
        rows.append(replace(row, values=values))
        if (
            baseline is None
            and part is parts[0]
            and (variant is ablations[part.folder].baseline or not part.sweep.axes)
        ):
            baseline = values
    axes = [VARIANT] if by_name else axes
    first = next((part.sweep for part in parts if part.sweep.entries), parts[0].sweep)
    sweep = first.model_copy(
        update={
            "name": " + ".join(dict.fromkeys(part.sweep.name for part in parts)),
            "axes": [*axes, *(key for key in varied if key in REPLICATES)],
            "baseline": {axis: baseline[axis] for axis in axes} if baseline else {},
        }
    )
    return Results(parts[0].folder, sweep, rows, [row for part in parts for row in part.outside])
