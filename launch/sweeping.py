"""`sweep`, and the commands that look after one from another shell."""

import contextlib
from dataclasses import dataclass

from leafgrid.config import Config
from leafgrid.errors import Interrupted, UserError
from leafgrid.launch import downloads, execute, tracking
from leafgrid.launch.console import say
from leafgrid.launch.files import Location, Overrides
from leafgrid.launch.packing import PackOptions, tell_caveats
from leafgrid.launch.planning import SweepPlan, plan_sweep
from leafgrid.launch.prepare import anchored
from leafgrid.launch.results import Results
from leafgrid.storage import Folder
from leafgrid.trainer import lease, plugins, runs
from leafgrid.trainer.runs import Trial


def sweep(
    sweep: Location,
    data: Location,
    out: Location,
    overrides: Overrides = (),
    *,
    seeds: int | None = None,
    options: PackOptions | None = None,
    address: str | None = None,
    wait: bool = True,
) -> Results:
    """Trains the cells of `sweep` that `out` lacks. A failed trial does not raise: see the result's `failed`.

    Several processes may run one sweep, and share its trials. Without `wait`, each returns when none is left to take.
    """
    plan = plan_sweep(sweep, data, out, overrides, seeds=seeds, options=options, address=address)
    if address is None:  # A cluster's nodes have caches, and a network, of their own.
        downloads.fetch([trial.config for trial in plan.unfinished() if not trial.run.folder.exists(runs.CHECKPOINT)])
    # A search has one history, so it has one process that adds to it.
    with lease.hold(plan.folder) if plan.search else contextlib.nullcontext():
        plan.save()
        unfinished = plan.unfinished()
        try:
            for trial in unfinished:
                plan.ground.prepare(trial)
            with tracking.tracked(plan.folder, plan.grid.base):
                if unfinished or plan.to_propose:
                    source = _Proposals(plan) if plan.to_propose else None
                    execute.run_on_ray(unfinished, plan.ground, plan.folder, source, wait=wait)
        finally:
            results = Results.read(plan.folder)
            results.write_csv()
    left = {row.status.state for row in results.rows} - {"done", "failed"}
    if left - (set() if wait else {"running"}):
        raise Interrupted
    if not left:
        _report(plan.folder)
    tell_caveats(plan.ground.packed)
    return results


def _report(folder: Folder) -> None:
    """The trials are safe by now, so a fault here must not hide their table."""
    from leafgrid.launch.reporting.page import report

    try:
        say(f"The report is {report(folder)}")
    except Exception as error:
        say(f"No report was written ({runs.describe_error(error)}). `leafgrid report {folder}` tries again.")


@dataclass(frozen=True)
class _Proposals:
    plan: SweepPlan

    @property
    def left(self) -> int:
        return self.plan.to_propose

    def like(self) -> list[Config]:
        return [anchored(cell.config) for cell in self.plan.grid.extremes()]

    def next(self) -> Trial | None:
        plan, sign = self.plan, 1 if self.plan.sweep.maximize else -1
        assert plan.search is not None
        statuses = [trial.run.status() for trial in plan.trials]
        scores = [sign * each.metrics[plan.sweep.metric] if each.state == "done" else None for each in statuses]
        worst = min((score for score in scores if score is not None), default=0)
        scores = [worst if each.state == "failed" else score for each, score in zip(statuses, scores, strict=True)]
        if (cell := plan.search.propose(scores)) is None:
            return None
        trial = plan.add(cell)
        plan.ground.prepare(trial)
        plan.save()
        return trial


def status(folder: Location) -> Results:
    """Where each trial of a sweep, or a single run, stands."""
    return Results.read(Folder.at(folder))


def stop(folder: Location) -> int:
    """Asks a run or a sweep to save and stop, in every process that works on it. Returns how many were running."""
    rows = status(folder).rows
    for row in rows:
        if row.status.state != "done":
            row.run.folder.write(runs.STOP, "")
    return sum(row.status.state == "running" for row in rows)


def logs(folder: Location) -> str:
    """All that Ray, DeepSpeed and the trials of a run or a sweep have logged."""
    return execute.read_logs(status(folder).folder)


def trust(folder: Location) -> None:
    """Allows the plugin that a run or a sweep was trained with to be run, by `eval`, `predict` and the like."""
    found = [row.run.folder for row in status(folder).rows if row.run.folder.exists(runs.PLUGIN)]
    if not found:
        raise UserError(f"{folder} was not trained with a plugin.")
    sources = {each.read(runs.PLUGIN).decode() for each in found}
    if len(sources) > 1:
        raise UserError(f"The runs of {folder} hold different plugins. Read and trust them one run at a time.")
    plugins.trust(sources.pop())
