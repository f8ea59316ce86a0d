"""Runs contenders so that their start-up may overlap, while their timed epochs never do."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gpu_process import ProcessGroup

WARMUP_EPOCH_COUNT = 2
# Scoring runs beside the next epoch, so a suspension can distort the next two rows of metrics.jsonl.
RESUME_EPOCH_COUNT = 2
POLL_SECONDS = 0.02
# A shared warm-up ends early enough to leave this much of the time limit for timing each contender.
RESERVED_SECONDS = 12
OUT_OF_TIME = "not run: out of time"
SCHEDULE_DESCRIPTION = (
    "Compiled contenders start together, and beside them the eager ones start one after another, which limits "
    "contention during kernel autotuning but does not rule it out. Each is suspended (SIGSTOP) after its first epoch. "
    f"They are then resumed and timed one at a time, without the {RESUME_EPOCH_COUNT} epochs that follow the "
    "suspension. Their wall times exclude the suspension and include the shared warm-up. In detector-128 only the "
    "compiled contenders share a warm-up. All other contenders run alone from start to exit."
)


@dataclass(frozen=True)
class Timing:
    """How a contender that exited with status 0 was run."""

    wall_seconds: float
    shared_seconds: float  # the part of `wall_seconds` in a shared warm-up
    skipped_epoch_count: int


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]  # one value per timed epoch, or the wall time
    details: str = ""
    accuracy: float | None = None


@dataclass(eq=False)
class Contender:
    row_name: str
    name: str
    role: str  # "leafgrid", "peer" or "reference"
    command: list
    output_directory: Path
    read_measurement: Callable[["Contender"], Measurement]
    environment: dict = field(default_factory=dict)
    metrics_path: Path | None = None  # gains one line per epoch
    is_compiled: bool = False
    shares_warmup: bool = False
    is_deferred: bool = False  # runs after every row's other contenders
    trial_count: int = 1
    status: str = "not run yet"  # shown while `measurement` is None
    timing: Timing | None = None
    measurement: Measurement | None = None

    @property
    def log_path(self):
        return self.output_directory.with_name(f"{self.output_directory.name}.log")

    def count_epochs(self):
        return self.metrics_path.read_text().count("\n") if self.metrics_path.exists() else 0


class Scheduler:
    """`deadline` is on the monotonic clock. `report_contender` is called as soon as a contender has an outcome."""

    def __init__(self, deadline, timeout_seconds, report_contender):
        self.deadline, self.timeout_seconds, self.report_contender = deadline, timeout_seconds, report_contender
        self.processes = {}

    def run_together(self, contenders):
        """Warms up `contenders` concurrently, then times each in turn. One that ran out of memory is rerun alone."""
        if not contenders:
            return
        remaining = self._warm_up(contenders)
        started = [contender for contender in contenders if contender not in remaining]
        # Those still compiling go last, so that they cannot use up the time of those that are ready.
        for contender in sorted(started, key=lambda contender: contender.count_epochs() == 0):
            self._finish(contender)
            if contender.status == "failed" and "out of memory" in contender.log_path.read_text(errors="replace"):
                remaining.append(contender)
        for contender in remaining:
            self.run_alone(contender)

    def run_alone(self, contender):
        contender.status = OUT_OF_TIME
        if time.monotonic() < self.deadline:
            self._start(contender)
            self._finish(contender)

    def close(self):
        for process in self.processes.values():
            process.close()

    def _start(self, contender):
        shutil.rmtree(contender.output_directory, ignore_errors=True)
        contender.output_directory.mkdir(parents=True)
        self.processes[contender] = ProcessGroup(contender.command, contender.environment, contender.log_path)

    def _warm_up(self, contenders):
        """Returns the contenders that it had no time to start. All others are suspended or have exited."""
        start_time, pending, running = time.monotonic(), list(contenders), []
        deadline = min(start_time + self.timeout_seconds, self.deadline - RESERVED_SECONDS * len(contenders))
        while (pending or running) and time.monotonic() < deadline:
            for contender in list(pending):
                if contender.is_compiled or all(other.is_compiled for other in running):
                    self._start(contender)
                    pending.remove(contender)
                    running.append(contender)
            time.sleep(POLL_SECONDS)
            for contender in list(running):
                group = self.processes[contender]
                if group.process.poll() is not None or contender.count_epochs():
                    group.suspend()
                    running.remove(contender)
        for contender in running:
            self.processes[contender].suspend()
        print(f"The shared warm-up of {len(contenders)} contenders took {time.monotonic() - start_time:.0f} s.")
        return pending

    def _finish(self, contender):
        group = self.processes[contender]
        shared_seconds, skipped_epoch_count = 0.0, WARMUP_EPOCH_COUNT
        if group.suspend_time:
            shared_seconds, skipped_epoch_count = group.active_seconds, contender.count_epochs() + RESUME_EPOCH_COUNT
        timeout_seconds, seconds_left = self.timeout_seconds * contender.trial_count, self.deadline - time.monotonic()
        group.resume()
        try:
            if exit_status := group.process.wait(max(0, min(timeout_seconds, seconds_left))):
                raise RuntimeError(f"exit status {exit_status}")
            contender.timing = Timing(group.active_seconds, shared_seconds, skipped_epoch_count)
            contender.measurement, contender.status = contender.read_measurement(contender), "measured"
        except subprocess.TimeoutExpired:
            contender.status = OUT_OF_TIME
            if timeout_seconds < seconds_left:
                self._record_failure(contender, f"timeout after {timeout_seconds:.0f} s")
        except (RuntimeError, OSError, KeyError, ValueError) as error:
            self._record_failure(contender, repr(error))
        self.processes.pop(contender).close()
        self.report_contender(contender)

    def _record_failure(self, contender, cause):
        contender.status, log_tail = "failed", self.processes[contender].read_log_tail()
        print(f"{contender.row_name}, {contender.name}: {cause}. Its log ends:\n{log_tail}", file=sys.stderr)
