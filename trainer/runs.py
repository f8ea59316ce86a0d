"""A run's identity and its folder, which is the truth about it. Nothing here imports torch."""

import contextlib
import hashlib
import json
import traceback
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel

from leafgrid.config import Config
from leafgrid.errors import Interrupted, RunError, UserError
from leafgrid.storage import Folder
from leafgrid.trainer import lease

FORMAT = 1
RECORD = "run.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
RESULT = "result.json"
MODEL = "model.safetensors"
CHECKPOINT = "checkpoint.json"
FAILURE = "failure.json"
GRAPH_FALLBACK = "graph-fallback.json"
PROGRESS = "progress.json"
TRACKING = "wandb.json"
TRAINED_ON = "trained-on.npy"
PLUGIN = "plugin.py"
STOP = "stop"
STOPPED_EARLY = "train/stopped_early"
BY_CONTENT = frozenset({"plugin", "model.init", "model.weights"})  # An identity holds their digests.

_SETBACK_PAUSES = (1, 5, 20)
_NOT_IDENTITY = (
    "plugin",
    "cluster.",
    "wandb.",
    "train.zero",
    "train.accumulation",
    "train.checkpoint_minutes",
    "train.compile",
    "train.cuda_graph",
    "data.cache_gb",
    "data.on_device",
)

Metrics = dict[str, float]
State = Literal["pending", "running", "interrupted", "failed", "done"]


def shapes_results(key: str) -> bool:
    return not key.startswith(_NOT_IDENTITY)


def identity(config: Config, fingerprint: str) -> dict[str, Any]:
    """What makes two runs the same run. Keys at their default are left out, so a new key changes no identity."""
    changed = {key: value for key, value in config.flat(changed_only=True).items() if shapes_results(key)}
    if config.model.init is not None:
        start = Run(Folder.at(config.model.init))
        changed["model.init"] = hashlib.sha256(start.folder.read(start.weights_file())).hexdigest()
    if config.model.weights is not None:
        with Path(config.model.weights).open("rb") as file:
            changed["model.weights"] = hashlib.file_digest(file, "sha256").hexdigest()
    return changed | {"data": fingerprint}


def digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


class Stopping(BaseModel, frozen=True):
    """When a trial gives way to better ones."""

    metric: str
    maximize: bool
    rungs: list[int]  # epochs
    eta: float
    folder: str


class Trial(BaseModel, frozen=True):
    """All that a process on any node needs to train one run."""

    config: Config
    data: str
    folder: str
    name: str
    group: str | None = None
    stopping: Stopping | None = None
    plugin: str | None = None  # its source
    stop_file: str | None = None  # appears when the launch that started this attempt is asked to stop

    @property
    def run(self) -> "Run":
        return Run(Folder(self.folder))

    def finished(self) -> bool:
        """A run that was stopped early goes on once its sweep no longer stops any."""
        result = self.run.json(RESULT)
        return result is not None and (self.stopping is not None or not result.get(STOPPED_EARLY))

    def stop_requested(self) -> bool:
        folder = self.run.folder
        return folder.exists(STOP) or bool(self.stop_file and folder.fs.exists(self.stop_file))

    def prepare(self, record: "Record", plugin: str | None) -> None:
        """Makes the folder, or readies an unfinished one for another attempt, unless another process has it."""
        folder = self.run.folder
        with contextlib.suppress(lease.Busy), lease.hold(folder):
            if self.finished():
                return
            kept = self.run.record().id if folder.exists(RECORD) else record.id
            folder.write(RECORD, record.model_copy(update={"id": kept}).model_dump_json(indent=1))
            folder.write(CONFIG, yaml.safe_dump(self.config.model_dump(mode="json"), sort_keys=False))
            if plugin is not None:
                folder.write(PLUGIN, plugin)
            for name in {RESULT, FAILURE, STOP}.intersection(folder.names()):
                folder.remove(name)
            if (fallback := self.run.read_fallback()) and not fallback.is_permanent:
                folder.remove(GRAPH_FALLBACK)

    def reduce_memory(self, workers: int) -> "Trial":
        """After running out of GPU memory: first streams the images, and then doubles the gradient accumulation."""
        if self.config.data.on_device:
            return self.model_copy(update={"config": self.config.updated({"data.on_device": False})})
        train = self.config.train
        if train.batch // (workers * train.accumulation * 2) < 2:
            raise RunError(f"Out of GPU memory even with train.accumulation={train.accumulation}. Lower data.size.")
        return self.model_copy(update={"config": self.config.updated({"train.accumulation": train.accumulation * 2})})


class Origin(BaseModel, frozen=True):
    """The data as the user gave it, so that `eval` on the same source finds the same splits."""

    source: str
    options: dict[str, Any]


class Record(BaseModel, frozen=True):
    format: int = FORMAT
    id: str
    identity: dict[str, Any]
    data: str  # where the packed set was; it may have moved or gone since
    classes: list[str]
    max_side: int
    leaky: bool
    synthetic: bool
    origin: Origin


class GraphFallback(BaseModel, frozen=True):
    """Why a run's steps are not replayed as a graph."""

    reason: str
    is_permanent: bool  # whether later attempts stay eager without trying again


@dataclass(frozen=True)
class Status:
    state: State
    done: float  # share of the steps
    metrics: Metrics  # the result, or else the last epoch
    error: str | None = None


@dataclass(frozen=True)
class Run:
    folder: Folder

    def json(self, name: str) -> Any:
        """The file's content, or None if it is absent."""
        try:
            return json.loads(self.folder.read(name))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write_json(self, name: str, content: Any) -> None:
        self.folder.write(name, json.dumps(content, indent=1, allow_nan=False) + "\n")

    def record(self) -> Record:
        fields = self.json(RECORD)
        if fields is None:
            raise UserError(f"{self.folder} is not a run folder: it has no {RECORD}.")
        if fields["format"] > FORMAT:
            raise UserError(f"{self.folder} has format {fields['format']}; this leafgrid reads {FORMAT}. Upgrade it.")
        return Record.model_validate(fields)

    def config(self) -> Config:
        return Config.model_validate(yaml.safe_load(self.folder.read(CONFIG)))

    def read_fallback(self) -> GraphFallback | None:
        fields = self.json(GRAPH_FALLBACK)
        return GraphFallback.model_validate(fields) if fields else None

    def write_fallback(self, fallback: GraphFallback) -> None:
        self.write_json(GRAPH_FALLBACK, fallback.model_dump())

    def weights_file(self) -> str:
        self.record()
        if not self.folder.exists(MODEL):
            raise UserError(f"{self.folder} has no {MODEL} yet: the run has not finished an epoch.")
        return MODEL

    def history(self) -> list[Metrics]:
        try:
            return [json.loads(line) for line in self.folder.read(METRICS).splitlines()]
        except FileNotFoundError:
            return []

    def status(self) -> Status:
        if (result := self.json(RESULT)) is not None:
            return Status("done", 1.0, result)
        progress = self.json(PROGRESS) or {"done": 0.0, "metrics": {}}
        if lease.holders(self.folder):
            return Status("running", **progress)
        if failure := self.json(FAILURE):
            return Status("failed", **progress, error=failure["error"])
        return Status("interrupted" if self.folder.exists(CHECKPOINT) else "pending", **progress)

    def check_free_for(self, wanted: dict[str, Any]) -> None:
        """Raises unless the folder is new or already holds the run with the identity `wanted`."""
        if not self.folder.exists(RECORD):
            check_unused(self.folder)
            return
        held, defaults = self.record().identity, Config().flat()
        differences = [
            "  the data's photos, labels or splits have changed"
            if key == "data"
            else f"  {key}: its content differs"
            if key in BY_CONTENT
            else f"  {key}: {held.get(key, defaults.get(key))} there, {wanted.get(key, defaults.get(key))} here"
            for key in sorted(held.keys() | wanted.keys())
            if held.get(key) != wanted.get(key)
        ]
        if differences:
            mend = f"Give another --out. To start from this run's weights, add model.init={self.folder}"
            raise UserError("\n".join([f"{self.folder} holds another run:", *differences, mend]))

    def fail(self, error: str, details: str = "") -> None:
        self.write_json(FAILURE, {"error": error, "traceback": details})

    def record_failure(self, error: Exception, held: str, where: str = "") -> None:
        """Unless it was the store or the cluster that failed: then the run is only interrupted."""
        library = type(error).__module__.partition(".")[0]
        if isinstance(error, OSError | Interrupted) or library in ("aiohttp", "botocore", "fsspec", "ray", "s3fs"):
            return
        with contextlib.suppress(OSError, RunError):
            lease.confirm(self.folder, held)
            if not self.folder.exists(FAILURE):
                self.fail(describe_error(error) + where, "".join(traceback.format_exception(error)))

    @contextlib.contextmanager
    def claim(self, name: str | None = None) -> Iterator[str]:
        """Holds the folder for one attempt, and records why it failed if it does. Yields the lease's name."""
        with lease.hold(self.folder, name) as held:
            try:
                yield held
            except Exception as error:
                self.record_failure(error, held)
                raise


class Setbacks:
    """Attempts that ended without a verdict. A run may have any number, as long as it gets further between them."""

    def __init__(self, run: Run) -> None:
        self._run, self._count, self._step = run, 0, 0

    def note(self, cause: str) -> float:
        """Returns the seconds to wait before the next attempt, or raises if there should be none."""
        with contextlib.suppress(Exception):  # The store may be what is failing.
            if (step := (self._run.json(CHECKPOINT) or {"step": 0})["step"]) > self._step:
                self._count, self._step = 0, step
        self._count += 1
        if self._count > len(_SETBACK_PAUSES):
            raise RunError(f"{self._count} attempts in a row got nowhere. The last: {cause.strip().splitlines()[-1]}")
        return _SETBACK_PAUSES[self._count - 1]


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def check_unused(folder: Folder, marker: str = RECORD) -> None:
    """Another process may be starting the same work there, and writes `marker` first."""
    names = [name for name in folder.names() if not name.startswith((".", lease.PREFIX))]
    if folder.fs.isfile(folder.url) or (names and marker not in names):
        raise UserError(f"{folder} already holds something else. Give a new or empty folder as --out.")
    if folder.local and not next(path for path in folder.local.parents if path.exists()).is_dir():
        raise UserError(f"{folder} cannot be made, because a part of that path is a file.")
    with folder.marked():  # Raises if it cannot be written to.
        pass


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {error}"
