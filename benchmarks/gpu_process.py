"""A contender's process group, which can be suspended, resumed and killed as a whole."""

import contextlib
import os
import signal
import subprocess
import time

import psutil

LOG_TAIL_LENGTH = 1500


class ProcessGroup:
    """Starts `command` with its output in `log_path`, or else on stdout. `close` kills all of its processes."""

    def __init__(self, command, environment, log_path=None):
        self.log_path, self.start_time = log_path, time.monotonic()
        self.suspend_time, self.suspended_seconds = None, 0.0
        with log_path.open("w") if log_path else contextlib.nullcontext() as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | {name: str(value) for name, value in environment.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    @property
    def active_seconds(self):
        """The wall time since the start, excluding the time spent suspended."""
        return (self.suspend_time or time.monotonic()) - self.start_time - self.suspended_seconds

    def suspend(self):
        self._send_signal(signal.SIGSTOP)
        self.suspend_time = time.monotonic()

    def resume(self):
        if self.suspend_time:
            self.suspended_seconds += time.monotonic() - self.suspend_time
            self.suspend_time = None
            self._send_signal(signal.SIGCONT)

    def read_log_tail(self):
        return self.log_path.read_text(errors="replace")[-LOG_TAIL_LENGTH:]

    def close(self):
        self._send_signal(signal.SIGKILL)
        self.process.wait()

    def _send_signal(self, signal_number):
        """Also signals descendants that left the group, as Ray's workers do."""
        is_running = self.process.poll() is None
        for descendant in psutil.Process(self.process.pid).children(recursive=True) if is_running else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.send_signal(signal_number)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)
