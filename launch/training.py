"""`train`: one run."""

import re
from collections.abc import Mapping

from leafgrid.errors import Interrupted, RunError, UserError
from leafgrid.launch import downloads, execute, tracking
from leafgrid.launch.console import say
from leafgrid.launch.files import Location, Overrides, load_recipe, read_overrides
from leafgrid.launch.packing import PackOptions, tell_caveats
from leafgrid.launch.prepare import Ground, anchored, survey
from leafgrid.storage import Folder
from leafgrid.trainer import lease, runs
from leafgrid.trainer.runs import Metrics, Run, Trial


def train(
    recipe: Location,
    data: Location,
    out: Location,
    overrides: Overrides = (),
    *,
    options: PackOptions | None = None,
    address: str | None = None,
) -> Metrics:
    """Trains `recipe` on `data` into the run folder `out`, or continues it there. Returns its `result.json`.

    Under `wandb agent`, the run folder is `out/RUN_ID`.
    """
    config = anchored(load_recipe(recipe).updated(read_overrides(_undashed(overrides))))
    agent = tracking.agent_run()
    run = Run(Folder.at(out) / agent.id if agent else Folder.at(out))
    if not run.folder.exists(runs.RECORD):
        runs.check_unused(run.folder)
    lease.check_free(run.folder)
    ground = survey([config], data, run.folder, options or PackOptions(), address)
    run.check_free_for(ground.identity(config))

    trial = Trial(config=config, data=ground.packed.folder.url, folder=run.folder.url, name=run.folder.name)
    finished = run.folder.exists(runs.RESULT)
    if finished:
        say(f"{run.folder} is already finished.")
    else:
        if address is None and not run.folder.exists(runs.CHECKPOINT):
            downloads.fetch([config])
        ground.prepare(trial)
        if agent and not run.folder.exists(runs.TRACKING):
            agent.write(run.folder)
    with tracking.tracked(run.folder, config):
        if not finished:
            _execute(trial, ground)
    status = run.status()
    if status.error:
        raise RunError(status.error)
    if status.state != "done":
        raise Interrupted
    tell_caveats(ground.packed)
    return status.metrics


def _undashed(overrides: Overrides) -> Overrides:
    """`wandb agent` writes `--KEY=VALUE`, with each value as Python prints it."""
    if isinstance(overrides, Mapping):
        return overrides
    words = []
    for word in overrides:
        if word.startswith("-") and "=" not in word:
            raise UserError(f"No such option: {word}. See `leafgrid train --help`.")
        words.append(re.sub(r"=None$", "=null", word[2:]) if word.startswith("--") else word)
    return words


def _execute(trial: Trial, ground: Ground) -> None:
    if ground.address is not None or trial.config.cluster.workers != 1:
        return execute.run_on_ray([trial], ground, trial.run.folder)
    try:
        execute.run_here(trial, trial.run.folder)
    except (OSError, MemoryError) as error:
        raise RunError(f"{runs.describe_error(error)}. The same command continues the run.") from error
