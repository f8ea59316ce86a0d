"""Running prepared trials to their end, or to a clean stop."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from leafgrid.cluster import driver
from leafgrid.cluster.placement import by_workers, this_machine
from leafgrid.config import Config
from leafgrid.errors import Interrupted, RunError
from leafgrid.launch.console import say
from leafgrid.launch.prepare import Ground
from leafgrid.launch.watch import watching
from leafgrid.storage import Folder, scratch_root
from leafgrid.trainer import plugins, runs
from leafgrid.trainer.runs import Trial

LOG = "leafgrid.log"
# Slurm is asked to send SIGUSR1 ahead of a job's time limit.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_LOG_UPLOAD_SECONDS = 10


class Source(Protocol):
    """Trials that depend on the results so far."""

    @property
    def left(self) -> int: ...

    def like(self) -> list[Config]: ...

    def next(self) -> Trial | None: ...


def run_here(trial: Trial, out: Folder) -> None:
    import torch

    from leafgrid.trainer.attempt import release_device_memory, train_alone

    threads = min(torch.get_num_threads(), this_machine().cores)
    with _Stop(out) as stop, trial.run.claim() as held, _log_file(out) as log, watching([trial]), _quiet(log):
        if not trial.finished():
            try:
                train_alone(stop.attached(trial), held, threads)
            finally:
                release_device_memory()  # The process is the caller's.


def run_on_ray(
    trials: Sequence[Trial], ground: Ground, out: Folder, source: Source | None = None, *, wait: bool = True
) -> None:
    shown = list(trials)
    coming = source.left if source else 0
    groups = [[trials[n] for n in members] for members in by_workers([trial.config for trial in trials])] or [[]]
    with _Stop(out) as stop, _log_file(out) as log, watching(shown, len(shown) + coming):
        for group in groups:
            placement = ground.place(source.like() if source else [t.config for t in group], len(group) + coming)
            if len(shown) + coming > 1:
                say(f"Training {len(group) + coming} trials, {placement}.")
            job = driver.Job(placement=placement, nodes=ground.nodes, address=ground.address, wait=wait)
            with driver.launched(job, log) as ray:
                ray.send([stop.attached(trial) for trial in group], last=source is None)
                while ray.process.poll() is None:
                    if source:
                        group = [trial for trial in group if trial.run.status().state not in ("done", "failed")]
                        if any(stop.attached(trial).stop_requested() for trial in group):
                            stop.requested = True
                        if stop.requested or len(group) < placement.concurrent:
                            new = [each] if source.left and not stop.requested and (each := source.next()) else []
                            ray.send([stop.attached(trial) for trial in new], last=not new)
                            group, source = group + new, source if new else None
                            shown += new
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        ray.process.wait(0.2)
            if stop.requested:
                raise Interrupted
            if ray.process.returncode:
                raise RunError(f"Ray ended with an error: see `leafgrid logs {out}`. The same command continues.")


def read_logs(out: Folder) -> str:
    names = [f"logs/{name}" for name in (out / "logs").names()] + [LOG] * out.exists(LOG)
    return "".join(out.read(name).decode(errors="replace") for name in names)


class _Stop(contextlib.AbstractContextManager["_Stop"]):
    """The first signal asks this launch's trials, and no other's, to save and stop. The second acts as it would."""

    def __init__(self, out: Folder) -> None:
        self.requested = False
        self._out, self._name = out, f".{runs.STOP}-{runs.new_id()}"
        on_main = threading.current_thread() is threading.main_thread()
        self._before = {number: signal.signal(number, self._request) for number in _STOP_SIGNALS if on_main}

    def attached(self, trial: Trial) -> Trial:
        plugin = plugins.trusted_source(trial.run) if trial.config.plugin else None
        return trial.model_copy(update={"stop_file": self._out.path(self._name), "plugin": plugin})

    def _request(self, *_: object) -> None:
        self._restore()
        self.requested = True
        os.write(2, b"\nSaving and stopping. A second Ctrl-C stops at once.\n")
        # Not in the handler, which may have interrupted a call to the same store.
        threading.Thread(target=self._out.write, args=(self._name, "")).start()

    def _restore(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def __exit__(self, *_: object) -> None:
        self._restore()
        if self.requested:
            self._out.remove(self._name)


@contextlib.contextmanager
def _log_file(out: Folder) -> Iterator[Path]:
    """An object store cannot be appended to, so there each launch keeps uploading a log of its own."""
    if out.local:
        yield out.local / LOG
        return
    path = scratch_root() / f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{runs.new_id()}.log"
    path.touch()
    ended = threading.Event()

    def upload() -> None:
        last, sent = False, 0
        while not last:
            last = ended.wait(_LOG_UPLOAD_SECONDS)
            with contextlib.suppress(Exception):
                if len(content := path.read_bytes()) > sent:
                    out.write(f"logs/{path.name}", content)
                    sent = len(content)

    uploader = threading.Thread(target=upload, name="log", daemon=True)
    uploader.start()
    try:
        yield path
    finally:
        ended.set()
        uploader.join()
        path.unlink()


@contextlib.contextmanager
def _quiet(log: Path) -> Iterator[None]:
    """Sends the libraries' logs, warnings and standard output, that of their C++ too, to the log file."""
    loggers = [logging.getLogger(name) for name in ("leafgrid", "py.warnings")]
    with log.open("a") as file, contextlib.redirect_stdout(file):
        handler, output = logging.StreamHandler(file), os.dup(1)
        if sys.__stdout__:
            sys.__stdout__.flush()
        os.dup2(file.fileno(), 1)
        logging.captureWarnings(True)
        for logger in loggers:
            logger.addHandler(handler)
        try:
            yield
        finally:
            for logger in loggers:
                logger.removeHandler(handler)
            logging.captureWarnings(False)
            os.dup2(output, 1)
            os.close(output)
