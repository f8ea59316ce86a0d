import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCENARIOS = ["packing_and_refusals", "one_worker_trials", "two_worker_trials", "elastic_trial_on_a_shared_disk"]


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="making namespaces needs root and iproute2")
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_work_survives_on_three_nodes(scenario, leaves, tmp_path):
    """With `-s`, prints the time to recover from each fault. Whatever it starts dies with its PID namespace."""
    isolated = [
        "unshare",
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        '"$@" & wait $!',
        "sh",
    ]
    script = [sys.executable, Path(__file__).with_name("faults.py"), tmp_path, leaves, scenario]
    assert subprocess.run([*isolated, *script], timeout=1800).returncode == 0
