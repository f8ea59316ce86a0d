"""`submit`: `train` or `sweep` as a Ray job, from a machine that is not part of the cluster."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import yaml

from leafgrid.cluster import jobs
from leafgrid.config import Config
from leafgrid.errors import Interrupted
from leafgrid.launch.console import say
from leafgrid.launch.files import Location, Overrides, find, load_recipe, read_overrides, read_yaml
from leafgrid.launch.grid import load_grid
from leafgrid.launch.packing import PackOptions
from leafgrid.launch.prepare import CLUSTER_CHECKED
from leafgrid.shards.options import flag
from leafgrid.storage import Folder
from leafgrid.trainer import plugins

_SECONDS_FOR_CHECKS = 90


def submit(
    command: Literal["train", "sweep"],
    file: Location,
    data: Location,
    out: Location,
    overrides: Overrides = (),
    *,
    address: str,
    detach: bool = True,
    seeds: int | None = None,
    options: PackOptions | None = None,
    dry_run: bool = False,
) -> int:
    """Sends the recipe, sweep file and plugin; `data` and `out` are as the cluster sees them. Returns the exit status.

    With `detach`, returns as soon as the cluster has passed its checks, and the work goes on there.
    """
    changes = read_overrides(overrides)
    places = ["--data", Folder.at(data).url, "--out", Folder.at(out).url, "--address", "auto"]
    with tempfile.TemporaryDirectory() as temporary:
        files = Path(temporary)
        if command == "train":
            name = _stage(load_recipe(file).updated(changes), files)
        else:
            grid = load_grid(file, changes, seeds)
            grid.baseline(grid.cells())
            content = read_yaml(find("sweep", file)) | {"recipe": _stage(grid.base, files), "name": grid.name}
            content.pop("plugin", None)
            (files / (name := "sweep.yaml")).write_text(yaml.safe_dump(content, sort_keys=False))
            places += [f"{key}={json.dumps(value)}" for key, value in changes.items() if key != "plugin"]
            places += ["--seeds", str(seeds)] if seeds else []
            places += ["--dry-run"] * dry_run
        job = jobs.submit(address, [command, name, *places, *_flags(options)], files)

    hint = f"`leafgrid status|logs|stop {Folder.at(out)}` reach it; add --address {address} if that path is not here."
    began, said = time.monotonic(), ""
    try:
        for text in job.follow():
            sys.stderr.write(text)
            said = said[-len(CLUSTER_CHECKED) :] + text
            if detach and not dry_run and (CLUSTER_CHECKED in said or time.monotonic() - began > _SECONDS_FOR_CHECKS):
                print(job.id)
                say(f"The job goes on without this machine. {hint}")
                return 0
    except KeyboardInterrupt:
        raise Interrupted(f"No longer following, but the job goes on. {hint}") from None
    return job.exit_status() or 0


def ask(address: str, arguments: Sequence[str]) -> int:
    """Runs a short command on the cluster's head, and prints what it prints. Returns the exit status."""
    job = jobs.submit(address, arguments)
    sys.stdout.writelines(job.follow())
    return job.exit_status() or 0


def _stage(config: Config, files: Path) -> str:
    if config.plugin:
        plugins.read(config.plugin)
        shutil.copyfile(config.plugin, files / "plugin.py")
        config = config.updated({"plugin": "plugin.py"})
    (files / "recipe.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    return "recipe.yaml"


def _flags(options: PackOptions | None) -> list[str]:
    defaults = asdict(PackOptions())
    given: dict[str, Any] = {k: v for k, v in asdict(options or PackOptions()).items() if v != defaults[k]}
    flags = [f"--rename={old}={new}" for old, new in given.pop("renames", {}).items()]
    for name, value in given.items():
        flags.append(flag(name) if value is True else f"{flag(name)}={value}")
    return flags
