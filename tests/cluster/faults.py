"""Three Ray nodes and an S3 server in network namespaces, and what goes wrong with them.

test_faults.py runs this in namespaces of its own, which play the switch, the S3 host and the user's laptop:
`python faults.py FOLDER LEAVES SCENARIO...`. It prints the seconds from each fault to the first step beyond it.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import yaml

sys.path.append(str(Path(__file__).parents[1]))
from support import LEAFGRID, TINY, S3Server, cli, wait_for, words

from leafgrid import launch
from leafgrid.cluster import connect
from leafgrid.storage import Folder
from leafgrid.trainer import lease

LAPTOP, HEAD = "10.77.0.100", "10.77.0.1"
NODES = {"head": HEAD, "one": "10.77.0.2", "two": "10.77.0.3"}
DASHBOARD = f"http://{HEAD}:8265"
WANDB_KEY = secrets.token_hex(20)
EPOCHS, STEPS = 40, 4


def sh(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


class Cluster:
    def __init__(self, root):
        self.root, self.control = root, root / "control"
        self.control.mkdir()
        (root / "shared").mkdir()
        sh(f"mount -t tmpfs -o size=60m none {root}/shared && mkdir -p /run/netns && mount -t tmpfs none /run/netns")
        sh(f"ip link set lo up && ip link add br0 type bridge && ip addr add {LAPTOP}/24 dev br0 && ip link set br0 up")
        for name, address in NODES.items():
            sh(f"ip netns add {name} && ip link add to-{name} type veth peer eth0 netns {name}")
            sh(f"ip link set to-{name} master br0 up && ip -n {name} addr add {address}/24 dev eth0")
            sh(f"ip -n {name} link set eth0 up && ip -n {name} link set lo up")
        os.environ.update(S3Server(LAPTOP).environment | connect.own_environment(loopback=False))
        os.environ.update(FAULT_CONTROL=str(self.control), WANDB_API_KEY=WANDB_KEY, WANDB_MODE="offline")
        os.environ.update(RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:1", OMP_NUM_THREADS="1")
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def on(self, name, command):
        """With the node's own host name, home and /tmp."""
        home = self.root / name
        (home / "tmp").mkdir(parents=True, exist_ok=True)
        own = {
            "HOME": connect.decoy_home(home),
            "LEAFGRID_SCRATCH": f"{home}/scratch",
            "LEAFGRID_CACHE": f"{home}/cache",
        }
        kept = [path for path in (self.root.parent, Path(sys.prefix).parent) if path.is_relative_to("/tmp")]
        mounts = [f"mkdir -p {home}{path} && mount --rbind {path} {home}{path}" for path in kept]
        script = " && ".join([f"hostname {name}", *mounts, f"mount --rbind {home}/tmp /tmp", command])
        with (home / "log").open("a") as log:
            arguments = ["ip", "netns", "exec", name, "unshare", "--uts", "sh", "-c", script]
            subprocess.run(arguments, env=os.environ | own, check=True, stdout=log, stderr=log)

    def start(self, *names):
        for name in names:
            role = (
                f"--head --dashboard-host {HEAD} --num-cpus 0"
                if name == "head"
                else f"--address {HEAD}:6379 --num-cpus 1"
            )
            self.on(name, f"ray start {role} --node-ip-address {NODES[name]} --object-store-memory 100000000")

    def processes(self, name):
        return [int(pid) for pid in sh(f"ip netns pids {name}").split()]

    def kill(self, *names):
        for name in names:
            while pids := self.processes(name):
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)

    def assert_clean(self):
        self.on("head", f"python {__file__} --idle")


def assert_idle():
    """On a node: no actor of a trial is alive, and no placement group is held."""
    import ray
    from ray.util import state

    def idle():
        actors = {actor.class_name for actor in state.list_actors(filters=[("state", "=", "ALIVE")])}
        groups = {group["state"] for group in ray.util.placement_group_table().values()}
        print(actors, groups, flush=True)
        time.sleep(1)
        return groups == {"REMOVED"} and actors <= {"TrainStateActor", "_AutoscalingCoordinatorActor"}

    ray.init("auto")
    wait_for(idle, 60)


class Sweep:
    """Seed 0 runs at full speed, so that there is a finished trial to protect. The others are slow until `finish`."""

    def __init__(self, cluster, out, variants, **settings):
        self.cluster, self.out, self.log = cluster, Folder.at(out), cluster.control / "steps"
        self.log.write_text("")
        (cluster.control / "slow").touch()
        path = cluster.root / "sweep.yaml"
        plugin = str(Path(__file__).with_name("fault_plugin.py"))
        path.write_text(yaml.safe_dump({"recipe": "incept-ema-densenet", "plugin": plugin, "variants": variants}))
        settings = words(TINY | {"train.epochs": EPOCHS} | settings)
        self.command = ["sweep", path, "--data", "s3://leaves/data", "--out", out, "--address", DASHBOARD, *settings]
        self.submit()

    def submit(self):
        self.job = cli(*self.command, "--detach").stdout.strip()

    def steps(self, seed):
        lines = [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]
        return [line for line in lines if line["seed"] == seed]

    def last(self, seed):
        return wait_for(lambda: time.sleep(0.5) or self.steps(seed), 300)[-1]

    @contextlib.contextmanager
    def fault(self, name, seed=1):
        """Strikes in mid-epoch, after a checkpoint."""
        wait_for(lambda: (step := self.last(seed)["step"]) > STEPS and step % STEPS == 1)
        before, began = self.last(seed), time.time()
        yield before

        def beyond():
            time.sleep(0.5)
            later = [line for line in self.steps(seed) if line["time"] > began and line["pid"] not in pids]
            return [line for line in later if line["step"] > before["step"]]

        pids = {line["pid"] for line in self.steps(seed) if line["time"] <= began}
        print(f"{name}: {wait_for(beyond, 400)[0]['time'] - began:.0f} s", flush=True)

    def finish(self):
        (self.cluster.control / "slow").unlink()
        from ray.job_submission import JobSubmissionClient

        client = JobSubmissionClient(DASHBOARD)
        wait_for(lambda: time.sleep(2) or client.get_job_status(self.job).is_terminal(), 600)
        assert client.get_job_status(self.job) == "SUCCEEDED", client.get_job_logs(self.job) + launch.logs(self.out.url)
        rows = launch.status(self.out.url).rows
        for row in rows:
            assert row.status.state == "done"
            assert [epoch["epoch"] for epoch in row.run.history()] == list(range(1, EPOCHS + 1))
            assert not [name for name in row.run.folder.names() if name.startswith("lease-")]
            self._assert_one_wandb_run(row.run.folder)
        keys = [os.environ[name].encode() for name in ("RAY_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY", "WANDB_API_KEY")]
        for content in [
            client.get_job_logs(self.job).encode(),
            *map(self.out.fs.cat_file, self.out.fs.find(self.out.url)),
        ]:
            assert not any(key in content for key in keys)
        self.cluster.assert_clean()
        return {row.values["variant"]: row.run for row in rows}

    def _assert_one_wandb_run(self, folder):
        from support import wandb_records

        copy = self.cluster.root / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        folder.fs.get(folder.path("wandb"), str(copy / "wandb"), recursive=True)
        points = [record["history"]["item"] for record in wandb_records(copy) if record["type"] == "history"]
        assert [point["epoch"] for point in points if "train/loss" in point] == list(range(1, EPOCHS + 1))


def final_state(run):
    return run.folder.read(f"checkpoint-{EPOCHS * STEPS}.safetensors")


def one_worker_trials(cluster):
    variants = {"a-quick": {"train.seed": 0}, "b-struck": {"train.seed": 1}}
    sweep = Sweep(cluster, "s3://leaves/alone", variants)
    wait_for(lambda: time.sleep(1) or launch.status(sweep.out.url).rows[0].status.state == "done", 400)
    assert sweep.last(0)["host"] != sweep.last(1)["host"]
    assert "running" in cli("status", sweep.out.url, "--address", DASHBOARD).stdout

    with sweep.fault("kill -9 of a worker") as before:
        os.kill(before["pid"], signal.SIGKILL)
    with sweep.fault("a kill in the middle of a checkpoint write") as before:
        (cluster.control / "die-saving").write_text(str(before["pid"]))
    with sweep.fault("a link cut for a minute") as before:
        sh(f"ip link set to-{before['host']} down")
        time.sleep(60)
        sh(f"ip link set to-{before['host']} up")
    with sweep.fault("kill -9 of the head, a new cluster and the same command"):
        cluster.kill(*NODES)
        cluster.start(*NODES)
        sweep.submit()
    runs = sweep.finish()
    assert len(sweep.steps(0)) == EPOCHS * STEPS

    calm = cluster.root / "calm"
    settings = words(TINY | {"train.epochs": EPOCHS, "train.seed": 1})
    cli("train", "incept-ema-densenet", "--data", "s3://leaves/data", "--out", calm, *settings)
    assert final_state(runs["b-struck"]) == final_state(launch.status(calm).rows[0].run)


def two_worker_trials(cluster):
    # The twins differ only in a key that has no bearing on results.
    variants = {"a-struck": {"train.checkpoint_minutes": 0.01}, "b-calm": {"train.checkpoint_minutes": 10}}
    sweep = Sweep(cluster, "s3://leaves/pairs", variants, **{"cluster.workers": 2, "train.seed": 1, "train.zero": 1})
    with sweep.fault("kill -9 of one of two ranks") as before:
        assert {line["host"] for line in sweep.steps(1)} == {"one", "two"}
        os.kill(before["pid"], signal.SIGKILL)
    with sweep.fault("kill -9 of a trial's driver"):
        run = launch.status(sweep.out.url).rows[0].run
        (held,) = lease.holders(run.folder)
        os.kill(run.json(held)["pid"], signal.SIGKILL)
    runs = sweep.finish()
    assert final_state(runs["a-struck"]) == final_state(runs["b-calm"])


def elastic_trial_on_a_shared_disk(cluster):
    shared = cluster.root / "shared"
    variants = {"a": {"train.seed": 1}}
    sweep = Sweep(cluster, str(shared / "elastic"), variants, **{"cluster.workers": [1, 2]})
    wait_for(lambda: sweep.last(1)["step"] > STEPS)
    with contextlib.suppress(OSError):
        (shared / "filler").write_bytes(bytes(60 * 2**20))
    time.sleep(25)
    stalled = sweep.last(1)["step"]
    (shared / "filler").unlink()
    freed = time.time()
    wait_for(lambda: sweep.last(1)["step"] > stalled, 300)
    print(f"a full disk, once freed: {time.time() - freed:.0f} s", flush=True)

    with sweep.fault("kill -9 of a node, going on with one worker of two"):
        cluster.kill("two")
    (run,) = sweep.finish().values()
    assert [attempt["workers"] for attempt in run.json("checkpoint.json")["attempts"]][-2:] == [2, 1]
    assert run.json("result.json")["train/batchnorm_batch"] == 8

    from leafgrid.shards.loading.sampler import plan_epoch

    count = launch.inspect("s3://leaves/data")["splits"]["train"]["photos"]
    seen = {(line["step"], line["size"], line["rank"]): line["samples"] for line in sweep.steps(1)}
    for step in range(EPOCHS * STEPS):
        batch = seen.get((step, 1, 0)) or seen[step, 2, 0] + seen[step, 2, 1]
        assert batch == plan_epoch(count, 16, 1, step // STEPS).order[step % STEPS].tolist()
    cluster.start("two")


def packing_and_refusals(cluster):
    cluster.on("head", f"{LEAFGRID} pack {cluster.leaves} s3://leaves/spread --address auto")
    assert launch.inspect("s3://leaves/spread")["fingerprint"] == launch.inspect("s3://leaves/data")["fingerprint"]
    command = (
        "train",
        "incept-ema-densenet",
        "--data",
        "s3://leaves/data",
        "--out",
        "s3://leaves/no",
        "--address",
        DASHBOARD,
    )
    assert "cannot fit" in cli(*command, "cluster.workers=3", "--detach", status=2).stderr
    assert "RAY_AUTH_TOKEN" in cli(*command, status=2, env=os.environ | {"RAY_AUTH_TOKEN": "wrong"}).stderr
    assert not Folder.at("s3://leaves/no").names()
    assert "cannot reach /tmp" in cli(*command, "--out", "/tmp/on-the-head-alone", "--detach", status=2).stderr


def main(root, leaves, *scenarios):
    cluster = Cluster(Path(root))
    cluster.leaves = leaves
    launch.pack(leaves, "s3://leaves/data")
    cluster.start(*NODES)
    for scenario in scenarios:
        globals()[scenario](cluster)


if __name__ == "__main__":
    assert_idle() if sys.argv[1] == "--idle" else main(*sys.argv[1:])
