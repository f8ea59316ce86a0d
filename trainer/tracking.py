"""A run's view in Weights & Biases, as the trial itself writes it: into its folder, and never to the network.

`tracking_upload` takes run folders to the server from a process of its own, so no outage can reach training.
"""

import contextlib
import logging
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from leafgrid.config import Config
from leafgrid.storage import Folder, scratch_root
from leafgrid.trainer import runs, tracking_media
from leafgrid.trainer.runs import Metrics, Record, Run, Trial

if TYPE_CHECKING:
    from leafgrid.trainer.evaluate import Evaluation

DIRECTORY = "wandb"
log = logging.getLogger(__name__)


class Card(BaseModel):
    """`wandb.json`: which W&B run a folder is. With the folder's other files, it is enough to rebuild that run."""

    id: str
    name: str = ""
    group: str | None = None
    project: str | None = None
    entity: str | None = None
    sweep_id: str | None = None  # of the `wandb agent` that started the run
    tags: list[str] = []
    config: dict[str, Any] = {}
    table: tuple[list[str], list[list[Any]]] | None = None  # header and rows; only a sweep's summary has one
    automatic: bool = True  # whether it is uploaded without `sync`

    @classmethod
    def read(cls, folder: Folder) -> "Card | None":
        fields = Run(folder).json(runs.TRACKING)
        return cls.model_validate(fields) if fields else None

    def write(self, folder: Folder) -> None:
        folder.write(runs.TRACKING, self.model_dump_json(indent=1))


class Tracker:
    """One offline W&B run per run folder: each attempt replays the history, and replaces the last attempt's files."""

    def __init__(self, trial: Trial, record: Record, history: list[Metrics]) -> None:
        self._run, self._tracked = trial.run, mode(trial.config) != "disabled"
        self._view: Any = None
        self._stack = contextlib.ExitStack()
        if self._tracked:
            with shielded():
                card = _card(trial, record)
                card.write(self._run.folder)
                if installed():
                    self._view = self._stack.enter_context(offline(card, self._run.folder))
        for row in history:
            self.log(row)

    def log(self, row: Metrics) -> None:
        if self._view is not None:
            with shielded():
                log_epoch(self._view, row)

    def finish(self, summary: Metrics | None, evaluations: Mapping[str, "Evaluation"]) -> None:
        """Without a summary, the run is marked as ended early."""
        if self._tracked and "val" in evaluations:
            with shielded():
                tracking_media.keep_samples(self._run, evaluations["val"])
        view, self._view = self._view, None
        if view is not None:
            with shielded(), self._stack:
                if summary:
                    tracking_media.log_result(view, self._run, summary)
                view.finish(exit_code=0 if summary else 1)


def mode(config: Config) -> str:
    """`wandb.mode`, unless W&B's own variable is stricter."""
    asked = {config.wandb.mode, os.environ.get("WANDB_MODE", "").replace("dryrun", "offline")}
    return next((strict for strict in ("disabled", "offline") if strict in asked), "auto")


def installed() -> bool:
    spec = find_spec("wandb")
    return spec is not None and spec.origin is not None  # Any folder named wandb would pass for a namespace package.


def client() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    wandb.util.pd_available = False  # Or it imports pandas to ask if a value is a data frame; it can also tell by name.
    return wandb


def start(card: Card, directory: Path, **settings: Any) -> Any:
    """The `wandb.Run` for `card`. `settings` are those of `wandb.Settings`."""
    wandb = client()
    view = wandb.init(
        id=card.id,
        reinit="create_new",
        dir=directory,
        project=card.project or os.environ.get("WANDB_PROJECT") or "leafgrid",
        entity=card.entity,
        name=card.name,
        group=card.group,
        job_type="summary" if card.table else "train",
        tags=card.tags,
        config=card.config,
        settings=wandb.Settings(
            sweep_id=card.sweep_id,
            program="leafgrid",
            silent=True,
            console="off",
            symlink=False,
            save_code=False,
            disable_git=True,
            disable_job_creation=True,
            # The system monitor asks a cloud metadata address, and the metadata holds the command line.
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            **settings,
        ),
    )
    if not card.table:
        view.define_metric("*", step_metric="epoch", step_sync=False)
    return view


def log_epoch(view: Any, row: Metrics) -> None:
    view.log(dict(row), step=int(row["epoch"]), commit=True)


@contextlib.contextmanager
def offline(card: Card, folder: Folder) -> Iterator[Any]:
    """An offline `wandb.Run`, whose files end up in `folder` in place of any earlier ones."""
    with contextlib.ExitStack() as stack:
        directory = folder.local or Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch_root())))
        for earlier in (directory / DIRECTORY).glob("offline-run-*"):
            shutil.rmtree(earlier)
        view = start(card, directory, mode="offline")
        try:
            yield view
        finally:
            view.finish()
        if folder.local is None:
            _store(Path(view.dir).parent, folder / DIRECTORY, f"offline-run-{card.id}")


def _store(source: Path, folder: Folder, name: str) -> None:
    for earlier in folder.names():
        for stale in folder.fs.find(folder.path(earlier)) if earlier.startswith("offline-run-") else ():
            folder.fs.rm_file(stale)
    paths = [path for path in (*source.glob("*.wandb"), *source.glob("files/**/*")) if path.is_file()]
    files = {folder.path(f"{name}/{path.relative_to(source)}"): path.read_bytes() for path in paths}
    if not folder.fs.async_impl:  # The object stores have no directories, and take all the files at once.
        for directory in {posixpath.dirname(path) for path in files}:
            folder.fs.makedirs(directory, exist_ok=True)
    folder.fs.pipe(files)


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.warning("W&B failed; the run folder is unaffected.", exc_info=True)


def _card(trial: Trial, record: Record) -> Card:
    # W&B cannot group by a list.
    config = trial.config.model_dump(mode="json", exclude={"wandb"})
    model = {key: ",".join(map(str, each)) if isinstance(each, list) else each for key, each in config["model"].items()}
    if model["init"]:
        model["init"] = tracking_media.public(model["init"])
    data = {"fingerprint": record.identity["data"], "synthetic": record.synthetic, "leaky": record.leaky}
    cell = re.sub(r"(^| )seed=\d+", "", trial.name).strip() or trial.config.model.name
    known = Card.read(trial.run.folder) or Card(id=record.id)
    if known.sweep_id is None:
        known.project = trial.config.wandb.project or known.project or os.environ.get("WANDB_PROJECT")
        known.entity = trial.config.wandb.entity or known.entity or os.environ.get("WANDB_ENTITY")
    return known.model_copy(
        update={
            "name": trial.name,
            "group": trial.group,
            "tags": [tag for tag in ("synthetic", "leaky") if data[tag]],
            "config": config | {"model": model, "data": config["data"] | data, "cell": cell},
            "automatic": mode(trial.config) == "auto",
        }
    )
