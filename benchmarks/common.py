"""What the benchmarks share. Each contender runs in a process of its own."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

PEERS = Path(__file__).with_name("peers")
PEER_PYTHON = Path(__file__).parents[1] / "build/peers/bin/python"
LEAFGRID = [sys.executable, "-P", "-m", "leafgrid.launch"]
TIMM_TUNED = ["--amp", "--amp-dtype", "bfloat16", "--channels-last", "--workers", os.cpu_count()]


@dataclass(frozen=True)
class Done:
    seconds: float
    output: str
    log: str

    @property
    def result(self):
        """The JSON on the last line that it printed."""
        return json.loads(self.output.splitlines()[-1])


def run(*command, env=None):
    command, began = list(map(str, command)), time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return Done(time.perf_counter() - began, done.stdout, done.stderr)


def contender(script, *arguments, python=sys.executable, env=None):
    return run(python, script, *arguments, env=env).result


def prepend_python_path(directory):
    """The environment variable that puts `directory` before the inherited import path."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))}


def words(settings):
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def build_leafgrid_command(command, what, data, output_directory, settings):
    return [*LEAFGRID, command, what, "--data", data, "--out", output_directory, *words(settings)]


def leafgrid(command, what, data, out, settings):
    """`train` or `sweep`, with nothing decoded beforehand."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments = build_leafgrid_command(command, what, data, out, settings)
        return run(*arguments, env={"LEAFGRID_SCRATCH": scratch, "WANDB_MODE": "offline"})


def epochs_of(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def read_result(run_directory):
    return json.loads(Path(run_directory, "result.json").read_text())


def build_ultralytics_command(python, action, tuned, output_directory, **arguments):
    arguments = json.dumps(arguments | {"project": output_directory}, default=str)
    return [python, PEERS / "run_ultralytics.py", action, arguments, *["tuned"] * tuned]


def ultralytics(action, tuned, folder, **arguments):
    command = build_ultralytics_command(PEER_PYTHON, action, tuned, folder, **arguments)
    return run(*command, env={"YOLO_CONFIG_DIR": str(folder)})


def build_timm_command(python, script, data, output_directory, *flags):
    """`data` holds `train` and `val`, each with one directory per class."""
    class_count = len(list(Path(data, "train").iterdir()))
    data_flags = "--data-dir", data, "--val-split", "val", "--num-classes", class_count
    return [python, script, *data_flags, "--output", output_directory, *flags]


def timm(script, data, out, *flags):
    return run(*build_timm_command(PEER_PYTHON, script, data, out, *flags))


def timm_speeds(done):
    """Each epoch's images/s, by timm's own log."""
    rates = re.findall(r"Train: (\d+) .*?/s +\(\S+, +([\d.]+)/s\)", done.log + done.output)
    return [float(rate) for rate in dict(rates).values()]


def spread(values, digits=1):
    """The median, with the range if there is one."""
    ends = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{median(values):.{digits}f}{ends}"


def ratio(above, below):
    """Of the medians, with the least and the most that any two measurements give."""
    ends = f" ({min(above) / max(below):.2f} to {max(above) / min(below):.2f})" if len(above + below) > 2 else ""
    return f"**{median(above) / median(below):.2f}x**{ends}"


def table_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table_head(*cells):
    table_row(*cells)
    print("|" + "---|" * len(cells))


def hardware():
    return f"{psutil.cpu_count()} {platform.machine()} cores"
