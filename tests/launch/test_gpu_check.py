import contextlib
import importlib
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
ABSENT_MODULES = "ray", "wandb", "faiss", "polars", "optuna", "onnx", "ultralytics"
EPOCH_SECONDS = 0.1
# Arguments: the output directory, and a statement to execute before the first epoch.
FAKE_TRAINER = f"""
import os, subprocess, sys, time
from epoch_log import EpochLog
directory = sys.argv[1]
exec(sys.argv[2])
epoch_log = EpochLog(directory)
for _ in range(10):
    time.sleep({EPOCH_SECONDS})
    epoch_log.append_row({{"time": time.time()}})
"""


@pytest.fixture
def harness(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    schedule, measurements, common = map(importlib.import_module, ("gpu_schedule", "gpu_measurements", "common"))
    monkeypatch.setattr(schedule, "RESERVED_SECONDS", 0)

    def build_contender(name, statement="pass"):
        directory = tmp_path / name
        command = [sys.executable, "-c", FAKE_TRAINER, directory, statement]
        environment = common.prepend_python_path(BENCHMARKS / "peers")
        reader, metrics_path = measurements.read_peer_epochs, directory / "metrics.jsonl"
        return schedule.Contender(
            "row", name, "peer", command, directory, reader, environment, metrics_path, is_compiled=True
        )

    def run_together(*contenders, timeout_seconds=60, time_limit_seconds=600):
        scheduler = schedule.Scheduler(time.monotonic() + time_limit_seconds, timeout_seconds, lambda _: None)
        with contextlib.closing(scheduler):
            scheduler.run_together(contenders)

    return SimpleNamespace(build_contender=build_contender, run_together=run_together, read_rows=common.epochs_of)


def test_timed_epochs_overlap_no_other_contender_and_exclude_the_suspension(harness):
    contenders = harness.build_contender("first"), harness.build_contender("second", "time.sleep(1)")
    harness.run_together(*contenders)
    timestamps = [[row["time"] for row in harness.read_rows(each.output_directory)] for each in contenders]
    for contender, own, other in zip(contenders, timestamps, reversed(timestamps), strict=True):
        seconds = contender.measurement.seconds
        assert EPOCH_SECONDS <= min(seconds) <= max(seconds) < 1
        assert not any(own[-len(seconds) - 1] < timestamp < own[-1] for timestamp in other)


def test_a_failure_prints_the_log_tail_and_does_not_stop_the_others(harness, capsys):
    failing, healthy = harness.build_contender("failing", "sys.exit('bad flag')"), harness.build_contender("healthy")
    harness.run_together(failing, healthy)
    assert (failing.status, healthy.status) == ("failed", "measured")
    assert "bad flag" in capsys.readouterr().err


def test_a_timeout_kills_descendants_in_other_sessions(harness):
    statement = "print(subprocess.Popen(['sleep', '60'], start_new_session=True).pid, flush=True); time.sleep(60)"
    contender = harness.build_contender("hanging", statement)
    harness.run_together(contender, timeout_seconds=1)
    assert contender.status == "failed"
    time.sleep(0.2)
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int(contender.log_path.read_text())).status() == psutil.STATUS_ZOMBIE


def test_out_of_memory_in_a_shared_warmup_is_rerun_alone(harness, tmp_path):
    marker = str(tmp_path / "first-attempt")
    statement = f"os.path.exists({marker!r}) or os.mkdir({marker!r}) or sys.exit('CUDA out of memory')"
    harness.run_together(contender := harness.build_contender("large", statement))
    assert (contender.status, contender.timing.shared_seconds) == ("measured", 0)


def test_a_contender_past_the_time_limit_is_reported_as_not_run(harness):
    harness.run_together(contender := harness.build_contender("slow", "time.sleep(60)"), time_limit_seconds=0.5)
    assert (contender.status, contender.measurement) == ("not run: out of time", None)


@pytest.mark.slow
def test_rehearsal_runs_without_the_optional_packages(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT_MODULES}))")
    rows = "detector", "classifier", "classify", "grid"
    command = [sys.executable, BENCHMARKS / "gpu_check.py", "--rehearse", "--rows", *rows]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "\nok " in done.stdout
    assert done.stdout.count("epochs timed") == 6
    assert "x**, against plain loop" in done.stdout
    for reason in "Ray is not installed", "Ultralytics is not installed", "it needs --leaves and --timm":
        assert reason in done.stdout
