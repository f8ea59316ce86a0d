"""`sync`, and W&B's side of a launch: the upload beside it, and a sweep's summary run."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from leafgrid.config import Config
from leafgrid.errors import RunError, UserError
from leafgrid.launch.console import say
from leafgrid.launch.files import Location
from leafgrid.launch.results import SWEEP, Results
from leafgrid.storage import Folder
from leafgrid.trainer import runs, tracking, tracking_media, tracking_upload
from leafgrid.trainer.tracking import Card
from leafgrid.trainer.tracking_upload import Outcome


def sync(folder: Location, *, again: bool = False) -> Outcome:
    """Uploads what W&B lacks of a run or a sweep, finished or not. `again` also resends what it should have."""
    results = Results.read(Folder.at(folder))
    if not any(row.run.folder.exists(runs.TRACKING) for row in results.rows):
        raise UserError(f"{folder} has nothing for W&B: no run in it has started, or they had wandb.mode=disabled.")
    if not tracking.installed():
        raise UserError("W&B is not installed. Run `pip install wandb` first.")
    log_summary(results)
    with _uploader(results.folder, "again" if again else "once") as process:
        outcome = _outcome(process)
    if not outcome.logged_in:
        raise UserError(outcome.problem)
    if outcome.problem:
        raise RunError(f"{outcome.problem.rstrip('.')}. Nothing is lost: the same command continues the upload.")
    return outcome


@contextlib.contextmanager
def tracked(folder: Folder, config: Config) -> Iterator[None]:
    """Wraps the training of a run or a sweep. Uploads it meanwhile if it can, and then says where it is in W&B."""
    if tracking.mode(config) == "disabled":
        yield
        return
    with contextlib.ExitStack() as stack:
        process = None
        if tracking.mode(config) == "auto" and tracking.installed() and _may_be_logged_in():
            with tracking.shielded():
                process = stack.enter_context(_uploader(folder, "follow"))
        try:
            yield
        finally:
            if not isinstance(sys.exception(), KeyboardInterrupt):
                with tracking.shielded():
                    log_summary(Results.read(folder))
                _tell(folder, _outcome(process) if process else Outcome(logged_in=False))


def log_summary(results: Results) -> None:
    """Writes the sweep's summary run, which holds its ablation table, into the sweep's folder."""
    if not results.folder.exists(SWEEP):
        return
    first = next((card for row in results.rows if (card := Card.read(row.run.folder))), None)
    if first is None or not any(row.status.state == "done" for row in results.rows):
        return
    from leafgrid.launch.statistics import ablation_table

    header, rows = ablation_table(results)
    known, sweep = Card.read(results.folder), results.sweep
    card = Card.model_validate(
        first.model_dump()
        | {
            # Two launches that share the folder come to the same id.
            "id": known.id if known else runs.digest({"summary of": first.id})[:12],
            "name": f"{sweep.name} summary",
            "config": {"metric": sweep.metric, "axes": sweep.axes, "baseline": sweep.baseline},
            "table": (header, rows),
        }
    )
    if known and known.model_dump_json() == card.model_dump_json():
        return
    card.write(results.folder)
    if card.table and tracking.installed():
        with tracking.shielded(), tracking.offline(card, results.folder) as view:
            tracking_media.log_table(view, *card.table)


def agent_run() -> Card | None:
    """The W&B run that `wandb agent` made for this process, if an agent started it."""
    sweep_id, run_id = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
    if not (sweep_id and run_id):
        return None
    if not run_id.replace("-", "").replace("_", "").isalnum():
        raise UserError(f"WANDB_RUN_ID={run_id!r} cannot name a folder. Use letters, digits, - and _.")
    project, entity = os.environ.get("WANDB_PROJECT"), os.environ.get("WANDB_ENTITY")
    return Card(id=run_id, sweep_id=sweep_id, project=project, entity=entity)


def _may_be_logged_in() -> bool:
    """False spares a process that would import W&B only to find no login."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    settings = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    return Path(os.environ.get("NETRC") or "~/.netrc").expanduser().exists() or any(settings.glob("*"))


@contextlib.contextmanager
def _uploader(folder: Folder, how: str) -> Iterator["subprocess.Popen[str]"]:
    command = [sys.executable, "-P", "-m", tracking_upload.__name__, folder.url, how]
    pipe = subprocess.PIPE
    # In a session of its own, the Ctrl-C that stops training still lets the last epochs be sent.
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)


def _outcome(process: "subprocess.Popen[str]") -> Outcome:
    lines = process.communicate("\n")[0].splitlines()
    if process.returncode or not lines:
        return Outcome(problem=f"The upload to W&B ended with status {process.returncode}.")
    return Outcome.model_validate_json(lines[-1])


def _tell(folder: Folder, outcome: Outcome) -> None:
    how = f"To upload: leafgrid sync {shlex.quote(tracking_media.public(folder.url))}"
    if not outcome.logged_in:
        say(f"W&B ran offline. {how}")
    elif outcome.problem:
        say(f"{outcome.problem.rstrip('.')}, so the rest is kept offline. {how}")
    elif outcome.url:
        say(f"W&B: {outcome.url}")
