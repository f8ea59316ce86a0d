"""Sweeps on a real embedded Ray."""

import csv
import ipaddress
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import yaml
from support import LEAFGRID, TINY, TINY_DETECTOR, cli, wait_for, wandb_records, words

from leafgrid import launch
from leafgrid.storage import Folder
from leafgrid.trainer.runs import Run

ONE_CORE = {"SLURM_CPUS_ON_NODE": "1"}
PLUGIN = """
import os, torch
from leafgrid.models.attention import ATTENTION

class Broken(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, x):
        if not x.is_meta:
            raise ValueError("this block is broken")
        return x

ATTENTION["broken"] = Broken
"""


def sweep_file(folder, **content):
    (folder / "plugin.py").write_text(PLUGIN)
    content = {"recipe": "incept-ema-densenet", "plugin": "plugin.py"} | content
    (folder / "sweep.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return folder / "sweep.yaml"


def table(out):
    with (out / "results.csv").open() as file:
        return list(csv.DictReader(file))


def attempts(run):
    return json.loads((run / "checkpoint.json").read_text())["attempts"]


def observed(command, environment=None):
    """Runs `command`. Returns how it ended, every address that its processes used, and those left running."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)
    addresses, family = set(), set()
    while process.poll() is None:
        try:
            for member in psutil.Process(process.pid).children(recursive=True):
                family.add(member)
                for connection in member.net_connections():
                    addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
        except psutil.Error:
            pass
        time.sleep(0.5)
    left = [member for member in psutil.wait_procs(family, 5)[1] if member.status() != psutil.STATUS_ZOMBIE]
    return subprocess.CompletedProcess(command, process.returncode, *process.communicate()), addresses, left


def assert_loopback_only(addresses):
    assert addresses
    assert [each for each in addresses if not ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback] == []


@pytest.fixture(scope="module")
def grid(packed_leaves, tmp_path_factory):
    """Thirty sound trials and one broken one, in one reused actor."""
    folder = tmp_path_factory.mktemp("grid")
    variants = {"broken": {"model.attention": "broken"}}
    variants |= {f"v{n}": {"train.seed": n, "train.zero": n % 4} for n in range(30)}
    arguments = ["sweep", sweep_file(folder, variants=variants), "--data", packed_leaves.folder.url]
    arguments += ["--out", folder / "out", *words(TINY | {"train.epochs": 1})]
    return folder / "out", *observed([LEAFGRID, *arguments], os.environ | ONE_CORE)


def test_a_failed_trial_stops_no_other_and_its_cause_is_in_the_table(grid):
    out, done, *_ = grid
    assert done.returncode == 1, done.stderr
    assert [row["status"] for row in table(out)] == ["failed"] + ["done"] * 30
    assert table(out)[0]["error"] == "ValueError: this block is broken"
    assert "this block is broken" in done.stdout


def test_the_terminal_is_free_of_chatter(grid):
    out, done, *_ = grid
    assert not [
        word for word in ("pid=", "INFO", "Warning", "Traceback", "wandb:") if word in done.stderr + done.stdout
    ]
    assert "Traceback" in launch.logs(out)


def test_embedded_ray_keeps_to_loopback_and_leaves_nothing_running(grid):
    *_, addresses, left = grid
    assert_loopback_only(addresses)
    assert left == []


def test_memory_stays_flat_over_thirty_trials_in_one_actor(grid):
    rows = table(grid[0])[1:]
    assert len({attempts(grid[0] / row["run"])[0]["pid"] for row in rows}) == 1
    memory = [int(row["train/peak_memory_bytes"]) for row in rows]
    assert max(memory[-4:]) - max(memory[4:8]) < 30 * 2**20


def test_a_trial_after_others_equals_that_trial_alone(grid, packed_leaves, tmp_path):
    settings = words(TINY | {"train.epochs": 1, "train.seed": 28})
    cli(
        "train",
        "incept-ema-densenet",
        "--data",
        packed_leaves.folder.url,
        "--out",
        tmp_path / "alone",
        *settings,
        env=os.environ | ONE_CORE,
    )
    (after,) = grid[0].glob("v28-*")
    assert (after / "model.safetensors").read_bytes() == (tmp_path / "alone/model.safetensors").read_bytes()


def test_each_trial_has_one_wandb_run_in_the_sweeps_group_with_its_figures(grid):
    for row in table(grid[0])[1:3]:
        records = wandb_records(grid[0] / row["run"])
        run = next(record["run"] for record in records if record["type"] == "run")
        assert (run["run_group"], run["display_name"]) == ("sweep out", row["variant"])
        curve = [record["history"]["item"] for record in records if record["type"] == "history"]
        assert [point["val/loss"] for point in curve if "val/loss" in point] == [pytest.approx(float(row["val/loss"]))]


def test_a_grid_on_two_workers_stops_early_frees_them_and_ends(packed_leaves, tmp_path):
    path = sweep_file(
        tmp_path,
        metric={"name": "train/loss"},
        parameters={"optim.lr": {"values": [1e-2, 1e-9]}, "model.attention": {"value": "eca"}},
        early_terminate={"type": "hyperband", "min_iter": 2},
    )
    settings = words(TINY | {"cluster.workers": 2, "cluster.concurrent": 1, "train.zero": 1, "train.epochs": 3})
    done, addresses, left = observed(
        [LEAFGRID, "sweep", path, "--data", packed_leaves.folder.url, "--out", tmp_path / "out", *settings]
    )
    assert done.returncode == 0, done.stderr
    rows = table(tmp_path / "out")
    assert [(row["train/epochs"], row["train/stopped_early"]) for row in rows] == [("3", ""), ("2", "1")]
    assert attempts(tmp_path / "out" / rows[0]["run"])[0]["workers"] == 2
    assert_loopback_only(addresses)
    assert left == []


def test_a_search_proposes_from_results_and_a_higher_cap_trains_only_the_new_trials(packed_leaves, tmp_path):
    def search(cap):
        parameters = {"learning_rate": {"distribution": "log_uniform_values", "min": 1e-4, "max": 1e-1}}
        path = sweep_file(tmp_path, method="bayes", metric={"name": "val_loss"}, parameters=parameters, run_cap=cap)
        return path, packed_leaves.folder.url, tmp_path / "out", TINY

    rows = launch.sweep(*search(7)).rows
    assert [row.status.state for row in rows] == ["done"] * 7
    assert len({row.values["optim.lr"] for row in rows}) == 7
    plan = launch.plan_sweep(*search(9))
    assert ([trial.folder for trial in plan.trials], plan.unfinished()) == ([row.run.folder.url for row in rows], [])
    assert plan.describe()["to_train"] == 2


@pytest.mark.slow
def test_two_commands_share_a_sweep_and_a_signal_stops_only_its_own(packed_leaves, tmp_path):
    path = sweep_file(tmp_path, parameters={"train.seed": {"values": list(range(6))}})
    command = [LEAFGRID, "sweep", path, "--data", packed_leaves.folder.url, "--out", tmp_path / "out"]
    command += words(TINY | {"train.epochs": 60, "cluster.concurrent": 1})
    first, second = (subprocess.Popen(command, env=os.environ | ONE_CORE) for _ in range(2))

    def pids():
        return {each["pid"] for path in tmp_path.glob("out/*/checkpoint.json") for each in attempts(path.parent)}

    wait_for(lambda: len(pids()) == 2)
    first.send_signal(signal.SIGTERM)
    assert (first.wait(60), second.wait(600)) == (75, 0)
    runs = [tmp_path / "out" / row["run"] for row in table(tmp_path / "out")]
    assert sorted(len(attempts(run)) for run in runs)[:5] == [1] * 5
    for run in runs:
        assert [row["epoch"] for row in Run(Folder.at(run)).history()] == list(range(1, 61))


@pytest.mark.slow
def test_a_hung_rank_is_named(packed_leaves, tmp_path):
    hang = PLUGIN.replace(
        'raise ValueError("this block is broken")', "__import__('time').sleep(999 * torch.distributed.get_rank())"
    )
    (tmp_path / "hang.py").write_text(hang)
    settings = {"plugin": str(tmp_path / "hang.py"), "model.attention": "broken", "cluster.workers": 2}
    settings = words(TINY | settings | {"cluster.patience_minutes": 0.4})
    done = cli(
        "train",
        "incept-ema-densenet",
        "--data",
        packed_leaves.folder.url,
        "--out",
        tmp_path / "run",
        *settings,
        status=1,
    )
    assert "Rank 1 on " in done.stderr


@pytest.mark.slow
def test_a_killed_command_takes_its_ray_with_it(packed_leaves, tmp_path):
    path = sweep_file(tmp_path, parameters={"train.seed": {"values": [0, 1]}})
    settings = words(TINY | {"train.epochs": 5000})
    process = subprocess.Popen(
        [LEAFGRID, "sweep", path, "--data", packed_leaves.folder.url, "--out", tmp_path / "out", *settings]
    )
    wait_for(lambda: list(tmp_path.glob("out/*/checkpoint.json")))
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    assert [each for each in psutil.wait_procs(family, 20)[1] if each.status() != psutil.STATUS_ZOMBIE] == []
    assert {row.status.state for row in launch.status(tmp_path / "out").rows} <= {"interrupted", "pending"}


def test_a_run_needs_neither_ray_nor_wandb(packed_leaves, tmp_path):
    script = "import sys; sys.modules.update(ray=None, wandb=None); from leafgrid.launch.cli import main; main()"
    arguments = ["train", "incept-ema-densenet", "--data", packed_leaves.folder.url, "--out", tmp_path / "run"]
    subprocess.run([sys.executable, "-c", script, *arguments, *words(TINY)], check=True)
    assert (tmp_path / "run/result.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "trials"), [("densenet-ablation", 8), ("detector-comparison", 7)])
def test_every_model_of_the_papers_trains_through_a_sweep(packed_lesions, tmp_path, name, trials):
    settings = {"data.size": 64, "train.epochs": 1, "train.batch": 16}
    rows = launch.sweep(name, packed_lesions.folder.url, tmp_path / "out", settings).rows
    assert [(row.status.state, row.status.error) for row in rows] == [("done", None)] * trials
    assert (tmp_path / "out/report.html").exists()
    shutil.rmtree(tmp_path / "out")  # gigabytes


@pytest.mark.slow
def test_a_detector_trains_on_two_workers_under_zero_3(packed_lesions, tmp_path):
    settings = TINY_DETECTOR | {"cluster.workers": 2, "train.zero": 3, "train.batch": 7, "train.accumulation": 2}
    result = launch.train("yolov5-cbam-c3tr", packed_lesions.folder.url, tmp_path / "run", settings)
    assert result["train/skipped_steps"] == 0
    assert launch.eval(tmp_path / "run", packed_lesions.folder.url, "val").flat()["val/loss"] == pytest.approx(
        result["val/loss"], rel=1e-3
    )
