"""Runs the GPU correctness checks, then times leafgrid beside its peers. `make gpu-check` runs this.

An epoch includes validation and a checkpoint. Each measurement is printed as soon as it exists, and a table follows.
The exit status is 1 if a check or a contender failed.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import accuracy
import common
import torch
from gpu_data import prepare_dataset
from gpu_process import ProcessGroup
from gpu_report import print_contender, print_row, print_table
from gpu_rows import RECIPES, REFERENCE_COMMIT, ROWS, RowBuilder
from gpu_schedule import SCHEDULE_DESCRIPTION, WARMUP_EPOCH_COUNT, Scheduler


def resolve_existing_path(text):
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="*", choices=list(ROWS), default=list(ROWS), help="default: all")
    parser.add_argument("--exclude", metavar="REGEX", help="skip the contenders whose 'ROW, CONTENDER' matches")
    for flag, description in {
        "--leaves": "a classification set, packed or not; default: synthetic",
        "--lesions": "a detection set, packed or not; default: synthetic",
        "--timm": "timm's train.py, for the classify row",
        "--weights": f"the weights of {accuracy.CLASSIFY_MODEL}, for the classify row; default: downloaded",
        "--reference": "the directory of the reference's time_graph.py",
        "--reference-source": f"a checkout of commit {REFERENCE_COMMIT}; default: extracted with git archive",
    }.items():
        parser.add_argument(flag, type=resolve_existing_path, metavar="PATH", help=description)
    parser.add_argument("--classify-epochs", type=int, nargs="+", default=[accuracy.CLASSIFY_EPOCH_COUNT])
    parser.add_argument("--grid-epochs", type=int, help="for both sides; default: the recipe's")
    parser.add_argument("--overrides", nargs="+", default=[], metavar="KEY=VALUE", help="for leafgrid's side only")
    parser.add_argument("--minutes", type=float, default=60, help="the time limit of the whole command")
    parser.add_argument("--timeout", type=float, default=240, help="seconds for the checks, a warm-up or one trial")
    parser.add_argument("--serial", action="store_true", help="share no warm-up: slower, with uncontended wall times")
    parser.add_argument("--skip-checks", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="keep the run directories and logs here")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes on any device, without compilation")
    return parser.parse_args()


def run_checks(datasets, timeout_seconds):
    """Returns whether all checks passed. Their output goes straight to stdout."""
    script = Path(__file__).with_name("gpu_results.py")
    command = [sys.executable, script, datasets["classify"].folder.url, datasets["detect"].folder.url]
    with contextlib.closing(ProcessGroup(command, {})) as group:
        try:
            return group.process.wait(timeout_seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"FAILED the checks: timeout after {timeout_seconds:.0f} s")
            return False


def exclude_contenders(rows, pattern):
    """Returns the contenders that remain."""
    remaining = []
    for contender in (contender for row in rows for contender in row.contenders):
        if pattern and re.search(pattern, f"{contender.row_name}, {contender.name}"):
            contender.status = "not run: excluded"
        else:
            remaining.append(contender)
    return remaining


def run_rows(rows, contenders, scheduler):
    """Rows that fit on the card together share the first warm-up. Deferred contenders run last."""
    pending = [contender for contender in contenders if not contender.is_deferred]
    shared = [contender for contender in pending if contender.shares_warmup and contender.row_name != "detector-128"]
    scheduler.run_together(shared)
    for row in rows:
        remaining = [contender for contender in row.contenders if contender in pending and contender not in shared]
        for contender in remaining:
            if not contender.shares_warmup:
                scheduler.run_alone(contender)
        scheduler.run_together([contender for contender in remaining if contender.shares_warmup])
        print_row(row)
    for contender in contenders:
        if contender.is_deferred:
            scheduler.run_alone(contender)


def print_setup(options, datasets):
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    print(f"On {device} and {common.hardware()}, with torch {torch.__version__}.")
    for task, packed in datasets.items():
        counts = ", ".join(f"{split.samples} {name}" for name, split in packed.manifest.splits.items())
        print(f"{task}: {counts} images{', synthetic' if packed.manifest.synthetic else ''}.")
    print("Every contender runs alone from start to exit." if options.serial else SCHEDULE_DESCRIPTION)
    print(f"The first {WARMUP_EPOCH_COUNT} epochs are never timed. All contenders share Inductor's cache.")
    if options.overrides:
        print(f"leafgrid's overrides: {' '.join(options.overrides)}")
    if options.rehearse:
        print("This is a rehearsal: its figures mean nothing.")


def main():
    options = parse_options()
    deadline = time.monotonic() + options.minutes * 60
    if not (torch.cuda.is_available() or options.rehearse):
        sys.exit("There is no GPU here, so nothing was checked.")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding kills the suspended contenders.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        root = Path(temporary)
        os.environ.update(LEAFGRID_SCRATCH=str(root / "scratch"), PYTHONUNBUFFERED="1")
        if python_path := os.environ.get("PYTHONPATH"):  # Ray's workers cannot import through relative entries.
            entries = filter(None, python_path.split(os.pathsep))
            os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in entries)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(root / "inductor"))
        if options.rehearse:
            os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
        tasks = {ROWS[name][0] for name in options.rows} if options.skip_checks else RECIPES
        datasets = {
            task: prepare_dataset(task, source, root / task, rehearse=options.rehearse)
            for task, source in {"classify": options.leaves, "detect": options.lesions}.items()
            if task in tasks
        }
        print_setup(options, datasets)
        builder = RowBuilder(options, datasets, root, (options.keep or root / "runs").resolve())
        rows = [row for name in ROWS if name in options.rows for row in builder.build_rows(name)]
        contenders = exclude_contenders(rows, options.exclude)
        passed = options.skip_checks or run_checks(datasets, min(options.timeout, deadline - time.monotonic()))
        with contextlib.closing(Scheduler(deadline, options.timeout, print_contender)) as scheduler:
            try:
                run_rows(rows, contenders, scheduler)
            finally:
                print_table(rows)
    sys.exit(not passed or any(contender.status == "failed" for contender in contenders))


if __name__ == "__main__":
    main()
