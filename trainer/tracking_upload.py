"""The process that takes run folders to W&B's server: `python -m ... FOLDER follow|once|again`.

It rebuilds each run from its folder and goes on from the last step that the server has, so it may be killed and
repeated at any point. `follow` goes on until a line arrives on standard input. It prints one `Outcome`.
"""

import contextlib
import http.client
import os
import shutil
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel

from leafgrid.storage import Folder, scratch_root
from leafgrid.trainer import lease, runs, tracking, tracking_media
from leafgrid.trainer.runs import Run
from leafgrid.trainer.tracking import Card

RECEIPT = "uploaded.json"
_ANSWER_SECONDS = 2
_PASS_SECONDS = 3
_PROBE_SECONDS = 15
_RETRY_SECONDS = 60
_LINGER_SECONDS = 30
_FINISH_SECONDS = 1800
_MISSES_ALLOWED = 3
_AT_ONCE = 4


class Outcome(BaseModel):
    uploaded: int = 0
    unchanged: int = 0
    busy: int = 0  # another process is uploading them
    url: str | None = None  # of the project
    problem: str | None = None
    logged_in: bool = True

    def __str__(self) -> str:
        busy = f", {self.busy} being uploaded by another command" if self.busy else ""
        return f"W&B runs: {self.uploaded} uploaded, {self.unchanged} already there{busy}. {self.url or ''}".strip()


class Mirror:
    """One folder's run on the server. It stays open while the folder's run trains."""

    def __init__(self, folder: Folder, server: str, scratch: Path, how: str) -> None:
        self.run, self._own = Run(folder), folder / tracking.DIRECTORY
        self._server, self._scratch, self._how = server, scratch, how
        self._view: Any = None
        self._receipt: dict[str, Any] = {}
        self._retry_at = 0.0
        self._next = 0
        self.claim = contextlib.ExitStack()
        self._opened = contextlib.ExitStack()
        self.state: str | None = None  # a count of `Outcome`
        self.problem: str | None = None
        self.url: str | None = None
        self._settled = False

    def update(self, last: bool) -> None:
        if self._settled or (time.monotonic() < self._retry_at and not last):
            return
        try:
            self._update(last)
            self.problem = None
        except lease.Busy:
            self.state = "busy"
        except Exception as error:
            self.problem, self._retry_at = f"{self.run.folder.name}: {error}", time.monotonic() + _RETRY_SECONDS
            self._view = None
            with contextlib.suppress(Exception), self.claim:
                self._opened.close()

    def _update(self, last: bool) -> None:
        card = Card.read(self.run.folder)
        # An agent's card has no config until its run starts.
        if card is None or not card.config or (self._how == "follow" and not card.automatic):
            return
        status = self.run.status()  # Read before the history, so that a finished run's history is whole.
        history = self.run.history()
        stamp = runs.digest(card.model_dump(exclude={"automatic"}) | {"rows": len(history), "state": status.state})
        if self._view is None:
            receipt = Run(self._own).json(RECEIPT) or {}
            self._receipt = receipt if receipt.get("server") == self._server else {}
            if self._receipt.get("stamp") == stamp and self._how != "again":
                self.state, self.url = self.state or "unchanged", self._receipt["url"]
                self._settled = status.state == "done"
                return
            self._open(card, ends=not (last and status.state == "running"))
        for row in history:  # The client drops the steps that the server already has.
            if row["epoch"] >= self._next:
                tracking.log_epoch(self._view, row)
                self._next = int(row["epoch"]) + 1
        if last or status.state != "running":
            self._close(card, status, stamp)

    def _open(self, card: Card, *, ends: bool) -> None:
        self.claim.enter_context(lease.hold(self._own))
        directory = Path(self._opened.enter_context(tempfile.TemporaryDirectory(dir=self._scratch)))
        # A run that has been to this server stays in its project, whatever the environment says today.
        place: dict[str, Any] = {key: self._receipt[key] for key in ("entity", "project") if key in self._receipt}
        view = tracking.start(
            card.model_copy(update=place),
            directory,
            mode="online",
            resume="allow",
            finish_timeout=_FINISH_SECONDS,
            finish_timeout_raises=True,
            x_update_finish_state=ends,
            stop_fn=lambda: None,  # By default, W&B's stop button interrupts this process and all of its runs.
        )
        self._opened.callback(view.finish, exit_code=1)
        self._view, self._next, self.url = view, 0, view.project_url
        self._receipt = {"server": self._server, "entity": view.entity, "project": view.project, "url": self.url}
        Run(self._own).write_json(RECEIPT, self._receipt)

    def _close(self, card: Card, status: runs.Status, stamp: str) -> None:
        view, self._view = self._view, None
        if card.table:
            tracking_media.log_table(view, *card.table)
        elif status.state == "done":
            tracking_media.log_result(view, self.run, status.metrics).wait(_FINISH_SECONDS)
        view.finish(exit_code=0 if card.table or status.state == "done" else 1)
        for name in self._own.names():  # `wandb sync` would send the offline files' rows a second time.
            if name.startswith("offline-run-"):
                self._own.write(f"{name}/run-{card.id}.wandb.synced", "")
        Run(self._own).write_json(RECEIPT, self._receipt | {"stamp": stamp})
        self._opened.close()
        self.claim.close()
        self.state = "uploaded"


class Uploader:
    """W&B's calls retry for minutes, so they run on other threads, and this one ends the process when it must."""

    def __init__(self, folder: Folder, how: str, scratch: Path) -> None:
        self._folder, self._how, self._scratch = folder, how, scratch
        self._mirrors: dict[str, Mirror] = {}
        self._ending, self._done, self.answers = threading.Event(), threading.Event(), threading.Event()
        self._outcome = Outcome()

    def run(self) -> Outcome:
        wandb = tracking.client()
        self._server = wandb.setup(wandb.Settings(silent=True)).settings.base_url
        if self._how == "follow" and wandb.setup().settings.mode != "online":  # as after `wandb offline`
            return Outcome(logged_in=False)
        wandb.setup(wandb.Settings(mode="online"))
        if not wandb.login(prompt=False, verify=False):
            return Outcome(logged_in=False, problem="You are not logged in to W&B. Run `wandb login` first.")
        threading.Thread(target=self._await_end, daemon=True).start()
        threading.Thread(target=self._work, daemon=True).start()
        problem = self._watch() or self._outcome.problem
        mirrors = list(self._mirrors.values())
        counts = {state: sum(each.state == state for each in mirrors) for state in ("uploaded", "unchanged", "busy")}
        url = next((each.url for each in mirrors if each.url), None)
        problem = problem or next((each.problem for each in mirrors if each.problem), None)
        return Outcome.model_validate(counts | {"url": url, "problem": problem})

    def release(self) -> None:
        for mirror in list(self._mirrors.values()):
            with contextlib.suppress(Exception):
                mirror.claim.close()

    def _await_end(self) -> None:
        if self._how == "follow":
            sys.stdin.readline()
        self._ending.set()

    def _watch(self) -> str | None:
        """Returns why it gave up, if it did. A launch never waits for a silent server; `sync` does for a little."""
        following = self._how == "follow"
        misses, deadline = 0, float("inf")
        while not self._done.is_set():
            if answers(self._server):
                misses = 0
                self.answers.set()
            elif following or not self.answers.is_set() or (misses := misses + 1) >= _MISSES_ALLOWED:
                self.answers.clear()
                if self._ending.wait(_PASS_SECONDS):
                    return f"The W&B server {tracking_media.public(self._server)} does not answer."
                continue
            if self._ending.is_set():
                deadline = min(deadline, time.monotonic() + _LINGER_SECONDS)
                self._done.wait(1)
            else:
                self._ending.wait(_PROBE_SECONDS)
            if following and time.monotonic() > deadline:
                return f"The upload to W&B needs more than {_LINGER_SECONDS} s."
        return None

    def _work(self) -> None:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            while not self._done.is_set():
                self.answers.wait()
                last, began = self._ending.is_set(), time.monotonic()
                try:
                    list(pool.map(Mirror.update, mirrors := self._list(), [last] * len(mirrors)))
                    self._outcome.problem = None
                except Exception as error:  # The store may be back by the next pass.
                    self._outcome.problem = runs.describe_error(error)
                if last:
                    self._done.set()
                self._ending.wait(max(_PASS_SECONDS, time.monotonic() - began))

    def _list(self) -> list[Mirror]:
        """The folder itself, which is a run or a sweep's summary, and a sweep's run folders."""
        members = [] if self._folder.exists(runs.RECORD) else self._folder.names()
        for folder in self._folder, *(self._folder / name for name in members):
            if folder.url not in self._mirrors:
                self._mirrors[folder.url] = Mirror(folder, self._server, self._scratch, self._how)
        return list(self._mirrors.values())


def answers(server: str) -> bool:
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(OSError, http.client.HTTPException):
            try:
                urllib.request.urlopen(f"{server}/graphql", timeout=_ANSWER_SECONDS).close()
            except urllib.error.HTTPError as reply:
                if reply.code >= 500:
                    raise
            answered.set()

    asker = threading.Thread(target=ask, daemon=True)  # No timeout covers a name look-up.
    asker.start()
    asker.join(_ANSWER_SECONDS)
    return answered.is_set()


def main() -> None:
    scratch = Path(tempfile.mkdtemp(dir=scratch_root()))
    # A run's ids come from its card alone, and W&B's staging and cache stay out of the user's home.
    for name in "RUN_ID", "SWEEP_ID", "SWEEP_PARAM_PATH", "SERVICE", "NAME", "RUN_GROUP":
        os.environ.pop(f"WANDB_{name}", None)
    tempfile.tempdir = os.environ["WANDB_DATA_DIR"] = os.environ["WANDB_CACHE_DIR"] = str(scratch)
    uploader = Uploader(Folder(sys.argv[1]), sys.argv[2], scratch)
    try:
        outcome = uploader.run()
    except Exception as error:
        outcome = Outcome(problem=f"W&B failed: {error}")
    except KeyboardInterrupt:
        outcome = Outcome(problem="The upload to W&B was interrupted.")
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    uploader.release()
    shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.suppress(BrokenPipeError):
        print(outcome.model_dump_json(), flush=True)
    os._exit(0)  # W&B's exit hook would wait for the server.


if __name__ == "__main__":
    main()
