"""Checkpoints: tensors in safetensors files, committed by a JSON file that names them and is written last."""

import json
from collections.abc import Mapping

from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors import torch as safetensors
from torch import Tensor

from leafgrid.errors import UserError
from leafgrid.storage import Folder
from leafgrid.trainer import lease, runs
from leafgrid.trainer.runs import Metrics, Run

FORMAT = 1


class Position(BaseModel):
    """Where a run stands. Everything else about the next step follows from the config."""

    format: int = FORMAT
    step: int = 0
    history: list[Metrics] = []  # a row per finished epoch
    sums: Metrics = {}  # over the steps of the epoch under way
    best_epoch: int = 0
    replayed_steps: int = 0
    epoch_end_seconds: list[float] = []  # wall time in the loop until each epoch was validated
    attempts: list[dict[str, str | int]] = []  # the hardware, versions and BatchNorm batch that steps were taken with

    @property
    def state_file(self) -> str:
        return f"checkpoint-{self.step}.safetensors"

    @property
    def best_file(self) -> str:
        return f"best-{self.best_epoch}.safetensors"


def load_position(run: Run) -> Position:
    fields = run.json(runs.CHECKPOINT) or {}
    if fields.get("format", FORMAT) > FORMAT:
        raise UserError(f"{run.folder} has checkpoint format {fields['format']}; this leafgrid reads {FORMAT}.")
    return Position.model_validate(fields)


def load_tensors(folder: Folder, name: str) -> dict[str, Tensor]:
    try:
        return safetensors.load(folder.read(name))
    except (FileNotFoundError, SafetensorError) as error:
        raise UserError(f"{folder.path(name)} is missing or damaged ({error}).") from error


def commit(
    run: Run, held: str, position: Position, state: Mapping[str, Tensor], best: Mapping[str, Tensor] | None
) -> None:
    """`best` is given when this epoch's weights are the best so far. A kill at any point leaves a whole checkpoint."""
    lease.confirm(run.folder, held)
    run.folder.write(position.state_file, safetensors.save(dict(state)))
    weights = safetensors.save(dict(best)) if best else None
    if weights:
        run.folder.write(position.best_file, weights)
    lease.confirm(run.folder, held)
    run.folder.write(runs.CHECKPOINT, position.model_dump_json())
    publish(run, position, weights)


def publish(run: Run, position: Position, weights: bytes | None) -> None:
    """Brings the files that users read into line with the committed checkpoint, and removes what it superseded."""
    run.folder.write(runs.METRICS, "".join(json.dumps(row) + "\n" for row in position.history))
    if weights:
        run.folder.write(runs.MODEL, weights)
    for name in run.folder.names():
        superseded = name.startswith(("checkpoint-", "best-")) and name not in (position.state_file, position.best_file)
        if superseded or name.startswith((".checkpoint", ".best-", ".model.", ".metrics.", "stalled-")):
            run.folder.remove(name)
