"""Seconds and peak memory of each command, through the CLI and the Python API, on a small and a large set.

python benchmarks/commands.py [--small DATA] [--large DATA]

Both are detection sets; without them, 60 and 2,000 synthetic leaves. The API's time is that of a second call in a
process, as in a notebook. Memory is the CLI's largest process.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import common
from common import LEAFGRID, run, table_head, table_row

from leafgrid import launch
from leafgrid.shards.synthetic import write_synthetic

# From a small parent, since a child starts out with its parent's peak.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
"""


def cli(*words):
    """Its seconds and megabytes."""
    done = run(sys.executable, "-S", "-c", MEASURED, *LEAFGRID, *words)
    return f"{done.seconds:.2f}", f"{done.result:,.0f}"


def calls(source, root):
    """By name: the CLI's words, and the API's arguments. Each `{}` becomes a new folder."""
    packed, sweep, trial = (str(root / name) for name in ("packed", "sweep", "trial"))
    return {
        "pack": ([source, "{}"],) * 2,
        "inspect": ([packed],) * 2,
        "unpack": ([packed, "{}"],) * 2,
        "status": ([sweep],) * 2,
        "report": ([sweep],) * 2,
        "eval": ([trial, "--data", packed], [trial, packed]),
        "predict": ([trial, source],) * 2,
        "export": ([trial],) * 2,
    }


def measure(source, root):
    root.mkdir()
    launch.pack(source, root / "packed")
    (root / "grid.yaml").write_text("recipe: yolov5-cbam-c3tr\nparameters: {model.attention: {values: [none, cbam]}}")
    settings = {"model.name": "yolov5n", "data.size": 128, "train.epochs": 1, "train.batch": 16}
    common.leafgrid("sweep", root / "grid.yaml", root / "packed", root / "sweep", settings)
    (root / "trial").symlink_to(launch.status(root / "sweep").rows[-1].run.folder.local)
    for name, (words, arguments) in calls(source, root).items():
        seconds, megabytes = cli(name, *_placed(words, root / f"{name}-cli"))
        again = common.contender(__file__, "--api", name, json.dumps(arguments), root / f"{name}-api")
        yield name, (seconds, f"{again:.2f}", megabytes)


def _placed(arguments, folder):
    return [str(folder) if each == "{}" else each for each in arguments]


def second_call(name, arguments, folder):
    for number in range(2):
        began = time.perf_counter()
        result = getattr(launch, name)(*_placed(json.loads(arguments), f"{folder}-{number}"))
        if name == "predict":
            list(result)
    print(time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small")
    parser.add_argument("--large")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root, columns = Path(temporary), []
        os.environ.update(LEAFGRID_CACHE=f"{root}/cache", LEAFGRID_SCRATCH=f"{root}/scratch")
        for source, count in (options.small, 60), (options.large, 2000):
            if source is None:
                write_synthetic(source := root / f"leaves-{count}", count, task="detect", size=256)
            columns.append(dict(measure(str(source), root / str(count))))
        print(f"On {common.hardware()}\n")
        table_head("command", "small: CLI, s", "API, s", "MB", "large: CLI, s", "API, s", "MB")
        for name in "--help", "models":
            seconds, megabytes = cli(name)
            table_row(f"`{name}`", seconds, "", megabytes, "", "", "")
        for name in columns[0]:
            table_row(f"`{name}`", *columns[0][name], *columns[1][name])


if __name__ == "__main__":
    second_call(*sys.argv[2:]) if sys.argv[1:2] == ["--api"] else main()
