"""Sweep folders with chosen figures, made without training."""

import itertools
import json
import shutil

from leafgrid.launch.results import SWEEP, Entry, Results, Row, SweepFile
from leafgrid.storage import Folder
from leafgrid.trainer import runs
from leafgrid.trainer.runs import Run, Status

ACCURACY = "val/accuracy"


def product(axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def sweep_file(cells, **fields):
    entries = [Entry(run=f"run-{number}", values=values) for number, values in enumerate(cells)]
    usual = {"name": "made", "metric": ACCURACY, "maximize": True, "axes": list(cells[0]), "baseline": cells[0]}
    return SweepFile(**usual | fields, entries=entries)


def in_memory(cells, outcomes, **fields):
    """An outcome is an accuracy, a dict of metrics, or a `Status`. The first cell is the baseline."""
    sweep, folder, rows = sweep_file(cells, **fields), Folder("/nowhere"), []
    for entry, outcome in zip(sweep.entries, outcomes, strict=True):
        if not isinstance(outcome, Status):
            outcome = Status("done", 1.0, outcome if isinstance(outcome, dict) else {ACCURACY: float(outcome)})
        rows.append(Row(Run(folder / entry.run), entry.values, outcome))
    return Results(folder, sweep, rows)


def on_disk(folder, run, cells, results=None, *, without=(), **fields):
    """Each cell gets a copy of the real `run`, with its entry of `results` laid over that run's own figures."""
    sweep = sweep_file(cells, **fields)
    for number, entry in enumerate(sweep.entries):
        copy = folder / entry.run
        shutil.copytree(run, copy, ignore=shutil.ignore_patterns("wandb", "checkpoint-*", *without))
        amend(copy / runs.RESULT, results[number] if results else {})
        identity = json.loads((copy / runs.RECORD).read_text())["identity"]
        settings = {key: value for key, value in entry.values.items() if key != "variant"}
        amend(copy / runs.RECORD, {"id": f"{folder.name}-{number}", "identity": identity | settings})
    (folder / SWEEP).write_text(sweep.model_dump_json())
    return folder


def amend(file, fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
