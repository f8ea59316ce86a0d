"""`--address slurm`: a Ray of this launch's own on the nodes of the batch job that it runs in.

One job step runs this module once on each node. The launch's lines reach all of them on standard input, and their
answers come back on standard output. When that input closes, however the launch ended, each node clears up.
"""

import contextlib
import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from leafgrid.cluster import connect
from leafgrid.cluster.cleanup import leave
from leafgrid.cluster.nodes import Facts, local_facts
from leafgrid.cluster.placement import Node, this_machine
from leafgrid.errors import RunError, UserError

ADDRESS = "slurm"
_ANSWER = "leafgrid answers: "  # A site's prolog may print lines too.
_START_SECONDS = 600
# srun would take these from the job, and give the node's one task only a task's share of it.
_PER_TASK = ("NTASKS", "NPROCS", "PER_TASK", "GPU_BIND", "TRES_BIND")
# With 0 the system picks a free port. Ray's defaults are fixed, and clash with any other Ray on the node.
_PORTS = ("min-worker", "max-worker", "dashboard-agent-listen")


def check_in_job() -> None:
    if not {"SLURM_JOB_NUM_NODES", "SLURMD_NODENAME"} <= os.environ.keys():
        raise UserError(
            "--address slurm works only on a node of a Slurm job. "
            "Print a script with `leafgrid template slurm`, and submit it with sbatch."
        )
    if not shutil.which("srun"):
        raise UserError("--address slurm needs srun. Add Slurm's folder to PATH in the batch script.")


def gather_facts(paths: Sequence[str]) -> list[Facts]:
    """As `nodes.gather_facts`, but without Ray, so that a launch can be refused before it starts one."""
    check_in_job()
    done = subprocess.run(
        _srun("facts", *paths), stdin=subprocess.DEVNULL, capture_output=True, text=True, env=_step_environment()
    )
    if done.returncode:
        causes = "\n".join(done.stderr.strip().splitlines()[-4:])
        raise UserError(f"leafgrid must be installed at {sys.prefix} on every node of the job, and:\n{causes}")
    answers = sorted(_answers(done.stdout.splitlines()), key=lambda each: each["host"])
    return [Facts(**each | {"node": Node(**each["node"])}) for each in answers]


@contextlib.contextmanager
def cluster(log: Path) -> Iterator[str]:
    """Yields the head's address. Within the block, this process's environment holds what a driver needs to join."""
    check_in_job()
    count, head = int(os.environ["SLURM_JOB_NUM_NODES"]), os.environ["SLURMD_NODENAME"]
    own = connect.own_environment(loopback=count == 1)
    # The nodes run under a decoy HOME, and workers need the real one for W&B, S3 and model caches.
    job = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"env_vars": {"HOME": str(Path.home())}}})}
    with log.open("ab") as output:
        step = subprocess.Popen(
            _srun("ray", head),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            env=_step_environment() | own,
            text=True,
            start_new_session=True,  # Ctrl-C is for the launch, which saves its trials first.
        )
    with step, _exported(own | job):
        yield _start(step, count, head, log)


def _start(step: "subprocess.Popen[str]", count: int, head: str, log: Path) -> str:
    assert step.stdin and step.stdout
    answers = _answers(step.stdout)

    def hear(nodes: int) -> list[Any]:
        heard = []
        for _ in range(nodes):
            if not (answer := next(answers, None)):
                ending = log.read_text(errors="replace")[-1500:]
                raise RunError(f"Ray did not start on the job's nodes. Its log ends:\n{ending}")
            heard.append(answer)
        return heard

    timer = threading.Timer(_START_SECONDS, step.stdin.close)
    timer.start()
    try:
        seen_as = [answer["launcher"] for answer in hear(count) if answer["host"] != head]
        # A node's own name often resolves to loopback, so the head takes the address at which the others saw srun.
        outward = [each for each in seen_as if not ipaddress.ip_address(each).is_loopback]
        print(outward[0] if outward else "127.0.0.1", file=step.stdin, flush=True)
        (address,) = hear(1)
        print(address, file=step.stdin, flush=True)
        hear(count - 1)
    finally:
        timer.cancel()
    return str(address)


def _srun(*arguments: str) -> list[str]:
    count = os.environ["SLURM_JOB_NUM_NODES"]
    shape = [f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--whole", "--overlap", "--cpu-bind=none"]
    streams = ["--input=all", "--export=ALL", "--mpi=none", "--kill-on-bad-exit=0", "--wait=0"]
    return ["srun", "--job-name=leafgrid-ray", *shape, *streams, sys.executable, "-P", "-m", __name__, *arguments]


def _step_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(("SLURM_", "SRUN_")) and any(part in name for part in _PER_TASK))
    }


def _answers(lines: Iterable[str]) -> Iterator[Any]:
    return (json.loads(line.partition(_ANSWER)[2]) for line in lines if _ANSWER in line)


@contextlib.contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _answer(content: object) -> None:
    print(_ANSWER + json.dumps(content), flush=True)


def _tell_facts(paths: Sequence[str]) -> None:
    versions, _, unreachable = local_facts(paths, False)
    _answer(asdict(Facts(os.environ["SLURMD_NODENAME"], this_machine(), versions, unreachable)))


def _serve(head: str) -> NoReturn:
    """Reads the head's host and then its address, runs this node's Ray, and stays until its input closes."""
    host, node = os.environ["SLURMD_NODENAME"], this_machine()
    directory = Path(tempfile.mkdtemp(prefix="leafgrid-slurm-", dir="/tmp"))  # short, for Ray's sockets
    signal.signal(signal.SIGTERM, lambda *_: leave(directory, 0))
    try:
        _answer({"host": host, "launcher": os.environ["SLURM_LAUNCH_NODE_IPADDR"]})
        head_ip = input()
        if host == head:
            role = ["--head", f"--node-ip-address={head_ip}", "--port=0", "--no-monitor", "--include-dashboard=true"]
            role += ["--dashboard-host=127.0.0.1", "--dashboard-port=0", f"--ray-client-server-port={_free_port()}"]
        else:
            role = [f"--address={input()}"]
        threading.Thread(target=_run_ray, args=(role, node, directory), daemon=True).start()
        sys.stdin.read()
    finally:
        leave(directory, 0)


def _free_port() -> int:
    """For Ray Client's server, which `ray start` neither leaves out nor lets pick its own."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _run_ray(role: Sequence[str], node: Node, directory: Path) -> None:
    """Answers with the head's address once this node is up, or with false if it never is."""
    limits = [f"--num-cpus={node.cores}", f"--num-gpus={node.gpus}", f"--object-store-memory={100 * 2**20}"]
    own = [f"--temp-dir={directory}", *(f"--{name}-port=0" for name in _PORTS)]
    environment = {
        "HOME": connect.decoy_home(directory),
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0",  # `ray start` reports even that statistics are off.
        "DASHBOARD_METRIC_PORT": "0",
    }
    ray = subprocess.Popen(
        [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", *role, *limits, *own],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        cwd=directory,
        env=os.environ | environment,
    )
    written = directory / "ray_current_cluster"  # the last thing that `ray start` does
    while not (address := written.exists() and written.read_text()) and ray.poll() is None:
        time.sleep(0.1)
    _answer(address)


if __name__ == "__main__":
    if sys.argv[1] == "facts":
        _tell_facts(sys.argv[2:])
    else:
        _serve(sys.argv[2])
