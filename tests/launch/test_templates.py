"""What can be checked without a cluster. `tests/cluster/test_slurm.py` runs the Slurm scripts."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest
import yaml
from support import cli

from leafgrid import launch
from leafgrid.errors import UserError

AWKWARD = ["a b", "it's", '"x"', "$(touch hit)", "`touch hit`", "; touch hit", "*", "a: b # c", "{{ 1 }}", "葉🍃", ""]
AWKWARD += ["one\n#SBATCH --nodes=9\nRUN touch hit", "back\\slash", "$HOME"]
SWEEP = ["sweep", "s.yaml", "--data", "leaves", "--out", "runs"]


def directives(script):
    """As sbatch reads them: up to the first command."""
    head = re.match(r"(?:(?:#.*)?\n)*", script)[0]
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", head, re.MULTILINE))


def printer(folder, name):
    """A program that prints the arguments that reach it."""
    path = folder / name
    path.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    path.chmod(0o755)
    return path


def linted(linter, text, *options):
    if not (path := shutil.which(linter, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")):
        pytest.skip(f"{linter} is not installed")
    done = subprocess.run([path, *options, "-"], input=text, capture_output=True, text=True)
    return done.returncode, done.stdout


def test_the_command_fills_in_sizes_and_arguments():
    sizes = "--nodes", 3, "--gpus", 4, "--cpus", 16, "--time", "1-12", "--partition", "a100", "--warning", 300
    script = cli("template", "slurm", *sizes, "--", "leafgrid", *SWEEP, "--seeds", 3).stdout
    wanted = {"nodes": "3", "gres": "gpu:4", "cpus-per-task": "16", "mem": "64G", "time": "36:00:00"}
    assert directives(script).items() >= (wanted | {"partition": "a100", "signal": "B:USR1@300"}).items()
    assert f"{shlex.join(SWEEP)} --seeds 3 --address slurm &" in script


def test_one_node_needs_no_cluster_and_no_gpu_is_asked_for_unless_wanted():
    script = launch.template("slurm", SWEEP, gpus=0)
    assert "--address" not in script and "gres" not in directives(script)


def test_an_array_job_leaves_when_there_is_nothing_to_claim():
    script = launch.template("slurm-array", SWEEP, jobs=7)
    assert directives(script)["array"] == "1-7" and "--no-wait &" in script


@pytest.mark.parametrize(
    ("time", "written"),
    [("90", "1:30:00"), ("10:30", "0:10:30"), ("2:03:04", "2:03:04"), ("2-1", "49:00:00"), ("1-0:30", "24:30:00")],
)
def test_time_limits_mean_what_they_mean_to_slurm(time, written):
    assert directives(launch.template("slurm", time=time))["time"] == written


def test_text_reaches_the_command_unchanged_through_a_slurm_script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(printer(tmp_path, "my python")))
    script = launch.template("slurm", [*SWEEP, *AWKWARD])
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == ["-P", "-m", "leafgrid.launch", *SWEEP, *AWKWARD]
    assert directives(script)["nodes"] == "1" and not (tmp_path / "hit").exists()


def test_text_reaches_the_command_unchanged_through_a_rayjob(tmp_path):
    printer(tmp_path, "leafgrid")
    entrypoint = yaml.safe_load(launch.template("kuberay", [*SWEEP, *AWKWARD]))["spec"]["entrypoint"]
    done = subprocess.run(entrypoint, shell=True, cwd=tmp_path, env={"PATH": str(tmp_path)}, capture_output=True)
    assert json.loads(done.stdout) == [*SWEEP, *AWKWARD, "--address", "auto"]


def test_text_stays_one_instruction_in_a_dockerfile():
    last = launch.template("dockerfile", AWKWARD).splitlines()[-1]
    assert json.loads(last.removeprefix("CMD ")) == ["leafgrid", *AWKWARD]


def test_a_rayjob_has_the_sizes_and_keeps_names_as_text():
    text = launch.template("kuberay", nodes=3, gpus=2, memory=50, time="90", name="no", image="1.0", volume="123")
    job = yaml.safe_load(text)
    (group,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    pod = group["template"]["spec"]
    assert (job["metadata"]["name"], job["spec"]["activeDeadlineSeconds"], group["replicas"]) == ("no", 5400, 3)
    assert pod["containers"][0]["resources"]["limits"] == {"cpu": "16", "memory": "50Gi", "nvidia.com/gpu": "2"}
    assert (pod["containers"][0]["image"], pod["volumes"][0]["persistentVolumeClaim"]["claimName"]) == ("1.0", "123")


def test_a_rayjob_fits_kuberays_schema():
    if not (path := os.environ.get("KUBERAY_CRD")):
        pytest.skip("set KUBERAY_CRD to a copy of KubeRay's ray.io_rayjobs.yaml")

    def closed(schema):
        """Kubernetes refuses unknown fields, which JSON Schema allows."""
        if not isinstance(schema, dict):
            return schema
        schema = {key: closed(value) for key, value in schema.items()}
        return {"additionalProperties": False} | schema if {"properties", "type"} <= schema.keys() else schema

    versions = yaml.load(Path(path).read_text(), yaml.CSafeLoader)["spec"]["versions"]
    (schema,) = [each["schema"]["openAPIV3Schema"] for each in versions if each["name"] == "v1"]
    validator = jsonschema.Draft4Validator(closed(schema))
    for sizes in {"gpus": 0}, {"nodes": 4, "gpus": 8, "time": "90"}:
        job = yaml.safe_load(launch.template("kuberay", [*SWEEP, *AWKWARD], **sizes))
        validator.validate(job)
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replica"] = 1
    assert not validator.is_valid(job)


@pytest.mark.parametrize("kind", ["slurm", "slurm-array"])
def test_the_scripts_pass_shellcheck(kind):
    assert linted("shellcheck", launch.template(kind)) == (0, "")


@pytest.mark.parametrize("gpus", [0, 1])
def test_the_dockerfile_passes_hadolint(gpus):
    assert linted("hadolint", launch.template("dockerfile", AWKWARD, gpus=gpus)) == (0, "")


def test_the_dockerfile_copies_all_that_the_package_is_built_from():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    needed = {*project["tool"]["setuptools"]["package-dir"].values(), "pyproject.toml", project["project"]["readme"]}
    lines = re.findall(r"^COPY (.*) \S+$", launch.template("dockerfile"), re.MULTILINE)
    assert set(" ".join(lines).split()) >= needed


@pytest.mark.parametrize(
    ("kind", "arguments", "settings", "message"),
    [
        ("slurn", [], {}, "Did you mean 'slurm'"),
        ("slurm", [], {"jobs": 2}, "--jobs is for slurm-array"),
        ("slurm-array", [], {"nodes": 2}, "--nodes is for slurm and kuberay"),
        ("slurm", [], {"nodes": 0}, "--nodes must be 1 or more"),
        ("slurm", [], {"gpus": -1}, "--gpus must be 0 or more"),
        ("slurm", [], {"gpus": 4, "cpus": 2}, "--cpus 4 or more"),
        ("slurm", [], {"time": "4h"}, "not a time limit"),
        ("slurm", [], {"time": "0"}, "not a time limit"),
        ("slurm", [], {"time": "4:00"}, "leaves no time to train"),
        ("slurm", [], {"partition": "gpu\ntouch hit"}, "--partition"),
        ("kuberay", [], {"name": "My Sweep"}, "lower-case"),
        ("slurm", ["densenet-ablation"], {}, "runs sweep or train"),
        ("slurm-array", ["train", *SWEEP[1:]], {}, "runs sweep, not 'train'"),
        ("slurm", SWEEP[:4], {}, "needs --out"),
        ("kuberay", [*SWEEP, "--address=auto"], {}, "Leave out --address"),
    ],
)
def test_a_mistake_is_named_with_its_mend(kind, arguments, settings, message):
    with pytest.raises(UserError, match=message):
        launch.template(kind, arguments, **settings)
