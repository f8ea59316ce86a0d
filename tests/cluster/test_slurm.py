"""The printed scripts on a real Slurm of two nodes, each a network namespace with a host name of its own."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml
from support import TINY, cli, wait_for, words

from leafgrid import launch
from leafgrid.errors import UserError
from leafgrid.trainer import lease

CONFIG = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdLogFile={root}/slurmd-%n.log
SlurmctldLogFile={root}/slurmctld.log
MailProg=/bin/true
AuthInfo=cred_expire=10
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
MessageTimeout=60
NodeName=n[1-2] CPUs=4 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES
"""
# The first process of its own process namespace, so that all of the cluster ends with it.
BOOT = """
set -e
hostname login
mount -t tmpfs tmpfs /run
mkdir /run/munge state
printf '127.0.0.1 localhost\\n10.213.0.9 login\\n10.213.0.1 n1\\n10.213.0.2 n2\\n' > hosts
mount --bind hosts /etc/hosts
mount --bind /dev/null /etc/resolv.conf
ip link set lo up
ip link add switch type bridge
ip address add 10.213.0.9/24 dev switch
ip link set switch up
head -c 128 /dev/urandom > key && chmod 600 key
munged --force --key-file="$PWD/key" --log-file="$PWD/munged.log" --seed-file=/run/munge/seed
slurmctld
for n in 1 2; do
    ip netns add n$n
    ip link add port$n type veth peer name eth0 netns n$n
    ip link set port$n master switch up
    ip -n n$n address add 10.213.0.$n/24 dev eth0
    ip -n n$n link set eth0 up
    ip -n n$n link set lo up
    nsenter --net=/run/netns/n$n unshare --uts --mount sh -c "hostname n$n && mount -t tmpfs own /mnt && slurmd"
done
echo up
read -r _
"""
# While the file `hold` exists a step takes seconds, at no cost, so that the trial is there for the time limit.
PLUGIN = """
import os, pathlib, socket, time, torch
from leafgrid.models.attention import ATTENTION

HERE = pathlib.Path({here!r})

class Slow(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, x):
        if not x.is_meta and self.training and (HERE / "hold").exists():
            if not (seen := HERE / f"seen-{{socket.gethostname()}}-{{os.getpid()}}").is_symlink():
                seen.symlink_to(os.environ["HOME"])
            time.sleep(2)
        return x

ATTENTION["slow"] = Slow
"""
# /mnt is each node's own.
ASKED_AS_A_JOB = """
import json, os, pathlib, re
from leafgrid import launch
from leafgrid.cluster import slurm

pathlib.Path("/mnt/photo.jpg").write_text("x")
with slurm.cluster(log := pathlib.Path("log")):
    dashboard = re.search(r"http://127.0.0.1:\\d+", log.read_text())[0]
    checks = launch.doctor(dashboard, "/mnt/photo.jpg", "/mnt/runs")
    pathlib.Path("checks").write_text(json.dumps([vars(each) for each in checks]))
    os.kill(os.getpid(), 9)
"""
EPOCHS = 30
SMALL = {"gpus": 0, "cpus": 1, "memory": 4, "time": "60", "warning": 240}


class Slurm:
    def __init__(self, init, environment):
        self.init, self.environment = init, environment

    def __call__(self, *command, cwd="/", script=None):
        enter = ["nsenter", f"--target={self.init.pid}", "--all", f"--wdns={cwd}"]
        done = subprocess.run([*enter, *command], input=script, capture_output=True, text=True, env=self.environment)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, folder, kind, *arguments, **sizes):
        script = launch.template(kind, list(map(str, arguments)), **SMALL | sizes)
        return self("sbatch", "--parsable", cwd=folder, script=script)

    def job(self, job):
        return dict(word.partition("=")[::2] for word in self("scontrol", "show", "job", job).split())

    def until(self, job, condition):
        """Fails at once, with the job's output, if it ends first."""

        def met():
            time.sleep(1)
            fields = self.job(job)
            if condition(fields):
                return fields
            assert fields["JobState"] not in ENDED, Path(fields["StdOut"]).read_text()

        return wait_for(met, 900)

    def ended(self, job):
        return self.until(job, lambda fields: fields["JobState"] in ENDED)

    def bring_to_its_limit(self, job):
        """Leaves it less time than its warning, and waits until it is back in the queue."""
        hours, minutes, _ = map(int, self.job(job)["RunTime"].split(":"))
        self("scontrol", "update", f"JobId={job}", f"TimeLimit={60 * hours + minutes + 4}")
        self.until(job, lambda fields: fields["Restarts"] == "1")
        self("scontrol", "hold", job)
        self.until(job, lambda fields: fields["JobState"] == "PENDING")

    def go_on(self, job, *changes):
        self("scontrol", "update", f"JobId={job}", "TimeLimit=60", *changes)
        self("scontrol", "release", job)

    def strays(self):
        daemons = ("munged", "slurmctld", "slurmscriptd", "slurmd")
        alive = [each for each in self.init.children(recursive=True) if each.status() != psutil.STATUS_ZOMBIE]
        return [each.cmdline() for each in alive if each.name() not in daemons]


ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if missing := [name for name in ("slurmctld", "slurmd", "munged", "ip", "unshare") if not shutil.which(name)]:
        pytest.skip(f"needs Debian's slurm-wlm and iproute2: {', '.join(missing)} not found")
    isolated = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs root, to make namespaces")
    root = tmp_path_factory.mktemp("slurm")
    (root / "slurm.conf").write_text(CONFIG.format(root=root))
    environment = os.environ | {"SLURM_CONF": str(root / "slurm.conf"), "OMP_NUM_THREADS": "1"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*isolated, "bash", "-c", BOOT], cwd=root, env=environment, **pipes) as boot:
        assert boot.stdout.readline() == "up\n"
        slurm = Slurm(psutil.Process(boot.pid).children()[0], environment)
        wait_for(lambda: slurm("sinfo", "--noheader", "--format=%t %D") == "idle 2", 30)
        yield slurm
        slurm("scancel", "--me")
        wait_for(lambda: not slurm("squeue", "--noheader"))


def held_sweep(folder, data, seeds):
    (folder / "hold").touch()
    (folder / "plugin.py").write_text(PLUGIN.format(here=str(folder)))
    content = {"recipe": "incept-ema-densenet", "plugin": "plugin.py", "parameters": {"train.seed": {"values": seeds}}}
    (folder / "sweep.yaml").write_text(yaml.safe_dump(content))
    settings = words(TINY | {"model.attention": "slow", "train.epochs": EPOCHS, "wandb.mode": "disabled"})
    return "sweep", "sweep.yaml", "--data", data.folder.url, "--out", "it's $out", *settings


def attempts(row):
    return json.loads(row.run.folder.read("checkpoint.json"))["attempts"]


def assert_finished_once(out):
    rows = launch.status(out).rows
    assert {row.status.state for row in rows} == {"done"}
    assert all([each["epoch"] for each in row.run.history()] == list(range(1, EPOCHS + 1)) for row in rows)
    return rows


def ray_folders():
    return set(Path("/tmp").glob("leafgrid-slurm-*"))


@pytest.mark.slow
def test_a_two_node_sweep_outlives_its_time_limit_beside_another_job(slurm, packed_leaves, tmp_path):
    before, out = ray_folders(), tmp_path / "it's $out"
    job = slurm.submit(tmp_path, "slurm", *held_sweep(tmp_path, packed_leaves, [0]), "cluster.workers=2", nodes=2)
    slurm.until(job, lambda _: len(list(tmp_path.glob("seen-*"))) == 2)
    assert {path.name.split("-")[1] for path in tmp_path.glob("seen-*")} == {"n1", "n2"}
    assert {path.readlink() for path in tmp_path.glob("seen-*")} == {Path.home()}

    family = slurm.init.children(recursive=True)
    (token,) = {each.environ()["RAY_AUTH_TOKEN"] for each in family if each.name() == "raylet"}
    assert not [each for each in family if token in " ".join(each.cmdline())]
    listening = {end.laddr for each in family for end in each.net_connections() if end.status == "LISTEN"}
    assert not {end.port for end in listening} & {6379, 8265, 10001, 10002, 44217, 44227}

    places = "--data", packed_leaves.folder.url, "--out", out
    other = slurm.ended(slurm.submit(tmp_path, "slurm", "doctor", "--json", *places, nodes=2, cpus=2))
    printed = Path(other["StdOut"]).read_text()
    assert other["JobState"] == "COMPLETED", printed
    checks = {(each["name"], each["where"]): each["detail"] for each in json.loads(printed.splitlines()[-1])}
    assert checks["devices", "n1"].startswith("2 CPU") and checks["devices", "n2"].startswith("2 CPU")
    assert checks["all-reduce", "n1, n2"].startswith("2 ranks")
    assert {("data", "n2"), ("output", "n2")} <= checks.keys()

    slurm.bring_to_its_limit(job)
    (row,) = launch.status(out).rows
    assert 0 < row.status.done < 1
    assert slurm.strays() == []
    (tmp_path / "hold").unlink()
    slurm.go_on(job)
    ended = slurm.ended(job)
    printed = Path(ended["StdOut"]).read_text()
    assert ended["JobState"] == "COMPLETED", printed
    (row,) = assert_finished_once(out)
    assert [sorted(each["hosts"].split()) for each in attempts(row)] == [["n1", "n2"]] * 2
    assert attempts(row)[1]["from_step"] > 0
    assert "Ray runtime started" in launch.logs(out) and "Ray runtime" not in printed
    assert token not in printed + launch.logs(out)
    assert slurm.strays() == [] and ray_folders() == before


@pytest.mark.slow
def test_an_array_shares_a_sweep_and_requeues_only_the_job_that_ran_out_of_time(slurm, packed_leaves, tmp_path):
    out = tmp_path / "it's $out"
    array = slurm.submit(tmp_path, "slurm-array", *held_sweep(tmp_path, packed_leaves, [0, 1, 2]), jobs=2)
    cancelled, requeued = f"{array}_1", f"{array}_2"  # The last job has the array's own id.
    slurm.until(requeued, lambda _: len(list(tmp_path.glob("seen-*"))) == 2)
    assert [row.status.state for row in launch.status(out).rows].count("running") == 2
    first_host = slurm.job(requeued)["BatchHost"]

    slurm.bring_to_its_limit(requeued)
    assert slurm.job(cancelled)["JobState"] == "RUNNING"
    slurm("scancel", cancelled)
    assert slurm.ended(cancelled)["Restarts"] == "0"
    assert slurm.strays() == []

    wait_for(lambda: time.sleep(1) or not any(lease.holders(row.run.folder) for row in launch.status(out).rows))
    (tmp_path / "hold").unlink()
    slurm.go_on(requeued, f"ExcNodeList={first_host}")
    ended = slurm.ended(requeued)
    assert ended["JobState"] == "COMPLETED", Path(ended["StdOut"]).read_text()
    assert ended["BatchHost"] != first_host
    hosts = [[each["hosts"] for each in attempts(row)] for row in assert_finished_once(out)]
    assert [first_host, ended["BatchHost"]] in hosts
    assert slurm.strays() == []


@pytest.mark.slow
def test_a_trial_larger_than_the_allocation_is_refused_before_ray_starts(slurm, packed_leaves, tmp_path):
    command = "train", "incept-ema-densenet", "--data", packed_leaves.folder.url, "--out", "run", *words(TINY)
    ended = slurm.ended(slurm.submit(tmp_path, "slurm", *command, "cluster.workers=3", nodes=2))
    assert (ended["ExitCode"], ended["Restarts"]) == ("2:0", "0")
    assert "cannot fit on 2 cores" in Path(ended["StdOut"]).read_text()
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_doctor_names_the_node_without_the_folder_and_a_killed_launch_leaves_no_ray(slurm, tmp_path):
    before = ray_folders()
    (tmp_path / "ask.py").write_text(ASKED_AS_A_JOB)
    script = "#!/bin/sh\npython ask.py\ntouch killed\nsleep 600\n"
    job = slurm("sbatch", "--parsable", "--nodes=2", "--mem=4G", cwd=tmp_path, script=script)
    fields = slurm.until(job, lambda _: (tmp_path / "killed").exists())
    assert (tmp_path / "checks").exists(), Path(fields["StdOut"]).read_text()
    checks = json.loads((tmp_path / "checks").read_text())
    assert [(each["name"], each["where"]) for each in checks if not each["ok"]] == [("data", "n2"), ("output", "n2")]

    wait_for(lambda: time.sleep(1) or ray_folders() == before, 30)
    wait_for(lambda: time.sleep(1) or not [each for each in slurm.strays() if "ray" in " ".join(each)], 30)
    slurm("scancel", job)
    slurm.ended(job)


def test_outside_a_job_the_address_is_refused_with_the_mend(leaves, tmp_path):
    with pytest.raises(UserError, match="leafgrid template slurm"):
        launch.train("incept-ema-densenet", leaves, tmp_path / "run", TINY, address="slurm")
    assert not (tmp_path / "run").exists()


def test_a_wrong_key_is_refused_before_slurm_is_asked(leaves, tmp_path):
    command = "sweep", "densenet-ablation", "--data", leaves, "--out", tmp_path, "--address", "slurm"
    assert "train.epochs" in cli(*command, "train.epoch=1", status=2).stderr
