"""Ray's driver, in a process of its own.

That gives Ray the environment that it reads on import and a log file for all that it prints, and leaves the caller's
process, and any Ray in it, alone. Its standard input carries a `Job` and then a line per trial, with an empty line
after the last. When that input closes, the driver ends with all that it started.
"""

import contextlib
import os
import queue
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from pydantic import BaseModel

from leafgrid.cluster import connect, slurm
from leafgrid.cluster.cleanup import leave
from leafgrid.cluster.placement import Node, Placement
from leafgrid.startup import collect_garbage_rarely
from leafgrid.trainer.runs import Trial

_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",  # The run folders are the checkpoint.
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
}
_TRAIN = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5", "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}


class Job(BaseModel):
    placement: Placement
    nodes: list[Node]
    address: str | None  # without one, Ray is embedded on the one node
    wait: bool = True  # for trials that another process is training


class Driver:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process

    def send(self, trials: Sequence[Trial], *, last: bool) -> None:
        self.write([trial.model_dump_json() for trial in trials] + [""] * last)

    def write(self, lines: Sequence[str]) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # Its exit status says why.
            self.process.stdin.write("".join(line + "\n" for line in lines).encode())
            self.process.stdin.flush()


@contextlib.contextmanager
def launched(job: Job, log: Path) -> Iterator[Driver]:
    if job.address == slurm.ADDRESS:
        with slurm.cluster(log) as address, launched(job.model_copy(update={"address": address}), log) as driver:
            yield driver
        return
    own = connect.QUIET if job.address else connect.own_environment(loopback=True)
    with log.open("ab") as output:
        # -P keeps the user's folder off the import path, and its own session keeps Ctrl-C from killing it.
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=_TRAIN | dict(os.environ) | _TUNE | own,
            start_new_session=True,
        )
    try:
        driver = Driver(process)
        driver.write([job.model_dump_json()])
        yield driver
    finally:
        process.communicate()


def _main() -> NoReturn:
    collect_garbage_rarely()
    lines = os.fdopen(os.dup(0), "rb")
    job = Job.model_validate_json(lines.readline())
    # Not in TMPDIR, which schedulers make long: Ray puts sockets here, and their paths are limited to 107 bytes.
    directory = Path(tempfile.mkdtemp(prefix="leafgrid-ray-", dir="/tmp"))
    os.chdir(directory)
    inbox: queue.SimpleQueue[Trial | None] = queue.SimpleQueue()

    def listen() -> None:
        try:
            for line in lines:
                inbox.put(Trial.model_validate_json(line) if line.strip() else None)
        finally:
            leave(directory, 1)

    threading.Thread(target=listen, daemon=True).start()
    try:
        with contextlib.ExitStack() as stack:
            if job.address:
                stack.enter_context(connect.joined(job.address, log_to_driver=True, logging_level="info"))
            else:
                connect.start_embedded(job.nodes[0], directory, dashboard=job.placement.most > 1)
            from leafgrid.cluster.trials import run_trials

            run_trials(inbox, job.placement, str(directory / "storage"), wait=job.wait, autoscale=bool(job.address))
    except BaseException:
        traceback.print_exc()
        leave(directory, 1)
    leave(directory, 0)


if __name__ == "__main__":
    _main()
