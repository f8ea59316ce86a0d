"""Machines that are short of something, and clusters that can grow."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import LEAFGRID, TINY, words

from leafgrid import launch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="making namespaces needs root")]
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]

AUTOSCALING = """
import os, pathlib, subprocess, sys
from leafgrid.cluster import connect

os.environ.update(connect.own_environment(loopback=True), HOME=connect.decoy_home(pathlib.Path.cwd()))
os.environ.update(RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:1")
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
from ray.cluster_utils import AutoscalingCluster

COMMANDS = "initialization setup head_setup worker_setup head_start_ray worker_start_ray".split()
EMPTY = {f"{name}_commands": [] for name in COMMANDS} | {"auth": {}, "file_mounts": {}, "cluster_synced_files": []}

def config(*_, **__):
    # Ray's own autoscaler, with a provider that starts nodes as local processes. The wheel lacks its defaults.
    head, small = ({"resources": {"CPU": n}, "node_config": {}, "min_workers": 0, "max_workers": 2 * n} for n in (0, 1))
    module = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    provider = {"type": "external", "module": module, "use_node_id_as_ip": True, "disable_node_updaters": True}
    provider |= {"disable_launch_config_check": True, "launch_multiple": True, "head_node_id": FAKE_HEAD_NODE_ID}
    fields = {"cluster_name": "test", "max_workers": 2, "provider": provider}
    kinds = {"ray.head.default": head, "small": small}
    return fields | {"head_node_type": "ray.head.default", "available_node_types": kinds, **EMPTY}

AutoscalingCluster._generate_config = config
AutoscalingCluster({"CPU": 0}, {}, autoscaler_v2=True).start()
command = [*sys.argv[1:], "--address", "auto"]
refused = subprocess.run([*command, "cluster.workers=3"], capture_output=True, text=True)
assert refused.returncode == 2 and "cannot fit on 2 cores" in refused.stderr, refused.stderr
subprocess.run(command, check=True)
import ray
ray.init("auto")
assert ray.cluster_resources()["CPU"] == 2
"""


def sweep_command(packed, folder):
    (folder / "sweep.yaml").write_text("recipe: incept-ema-densenet\nparameters: {train.seed: {values: [0, 1]}}")
    return [LEAFGRID, "sweep", "sweep.yaml", "--data", packed.folder.url, "--out", "out", *words(TINY)]


def test_a_full_scratch_disk_and_a_small_dev_shm_only_make_it_stream(packed_leaves, tmp_path):
    (tmp_path / "scratch").mkdir()
    script = (
        "ip link set lo up && mount -t tmpfs -o size=64m none /dev/shm && mount -t tmpfs -o size=1m none scratch && "
        f"head -c 1m /dev/zero > scratch/filler && {shlex.join(sweep_command(packed_leaves, tmp_path))} && "
        'test -z "$(ls scratch/pixels)"'
    )
    environment = os.environ | {"LEAFGRID_SCRATCH": str(tmp_path / "scratch")}
    subprocess.run([*ISOLATED, script], cwd=tmp_path, env=environment, check=True, timeout=600)
    assert [row.status.state for row in launch.status(tmp_path / "out").rows] == ["done", "done"]


def test_an_autoscaling_cluster_grows_from_nothing_and_refuses_what_it_never_could_fit(packed_leaves, tmp_path):
    command = shlex.join([sys.executable, "-c", AUTOSCALING, *sweep_command(packed_leaves, tmp_path)])
    # Ray's own commands are found on PATH, and all that they start dies with the PID namespace.
    script = f"ip link set lo up && mkdir -p /tmp/ray && mount -t tmpfs none /tmp/ray && {command}; exit $?"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run([*ISOLATED, script], cwd=tmp_path, env=environment, check=True, timeout=600)
    assert [row.status.state for row in launch.status(tmp_path / "out").rows] == ["done", "done"]
