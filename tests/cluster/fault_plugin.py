"""A plugin that lets faults.py pace the steps, see their samples, and kill a process while it saves."""

import json
import os
import signal
import socket
import time
from pathlib import Path

from leafgrid.storage import Folder
from leafgrid.trainer.engine.cuda_graph import StepExecutor

CONTROL = Path(os.environ.get("FAULT_CONTROL", "."))
plain_step, plain_write = StepExecutor.run_step, Folder.write


def step(self, request, **options):
    seed, group = self._engine.config.seed, self._engine.group
    line = {"seed": seed, "step": request.step, "rank": group.rank, "size": group.size, "time": time.time()}
    line |= {"host": socket.gethostname(), "pid": os.getpid(), "samples": request.batch.indices.tolist()}
    with (CONTROL / "steps").open("a") as log:
        log.write(json.dumps(line) + "\n")
    if seed and (CONTROL / "slow").exists():
        time.sleep(2)
    return plain_step(self, request, **options)


def write(self, name, content):
    trigger = CONTROL / "die-saving"
    if name.startswith("checkpoint-") and trigger.exists() and trigger.read_text() == str(os.getpid()):
        plain_write(self, name, content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    plain_write(self, name, content)


StepExecutor.run_step, Folder.write = step, write
