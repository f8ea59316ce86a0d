"""`template`: the files that clusters are started with, with the user's sizes and command filled in."""

import json
import math
import re
import shlex
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import jinja2
import yaml

from leafgrid.errors import UserError, unknown

# Each kind's file, and the settings that it has a use for.
_SIZES = {"gpus", "cpus", "memory", "time", "name"}
_SLURM = _SIZES | {"partition", "account", "warning"}
KINDS = {
    "slurm": ("job.sbatch", _SLURM | {"nodes"}),
    "slurm-array": ("job.sbatch", _SLURM | {"jobs"}),
    "kuberay": ("rayjob.yaml", _SIZES | {"nodes", "image", "volume"}),
    "dockerfile": ("Dockerfile", {"gpus"}),
}
_EXAMPLE = ("sweep", "densenet-ablation", "--data", "leaves", "--out", "runs/densenet-ablation")
_CORES_PER_GPU = 8
_GIB_PER_CORE = 4
_EARLY_SECONDS = 60  # Slurm may signal this much earlier than it is asked to.
# #SBATCH lines have no quoting, and Kubernetes has rules of its own.
_PATTERNS = {
    "name": (r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", "up to 40 lower-case letters, digits and -, starting with a letter"),
    "volume": (r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", "a PersistentVolumeClaim's name"),
    "image": (r"\w[\w.:/@-]*", "an image's name, such as registry.example.org/leafgrid:1"),
    "partition": (r"\w[\w.,+-]*", "names that `sinfo` lists, joined by commas"),
    "account": (r"\w[\w.@+-]*", "the name of a Slurm account"),
}


def template(
    kind: str,
    arguments: Sequence[str] = (),
    *,
    nodes: int | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory: int | None = None,
    time: str | None = None,
    jobs: int | None = None,
    warning: int | None = None,
    name: str | None = None,
    partition: str | None = None,
    account: str | None = None,
    image: str | None = None,
    volume: str | None = None,
) -> str:
    """The file that runs `leafgrid ARGUMENTS`. `gpus`, `cpus` and `memory`, in GiB, are per node."""
    if kind not in KINDS:
        raise unknown("template", kind, KINDS)
    file, usable = KINDS[kind]
    counts = {"nodes": nodes, "gpus": gpus, "cpus": cpus, "memory": memory, "jobs": jobs, "warning": warning}
    names = {"name": name, "partition": partition, "account": account, "image": image, "volume": volume}
    given = {key: value for key, value in {**counts, **names, "time": time}.items() if value is not None}
    for key, value in given.items():
        _check(kind, key, value, usable)

    gpus = 1 if gpus is None else gpus
    cpus = cpus or _CORES_PER_GPU * max(gpus, 1)
    if cpus < gpus:
        raise UserError(f"Each GPU needs a core. Give --cpus {gpus} or more.")
    seconds, warning = _seconds(time or "4:00:00"), warning or 180
    if "warning" in usable and seconds <= warning + _EARLY_SECONDS:
        raise UserError(
            f"--time {time or '4:00:00'} leaves no time to train: the job is told to save {warning} s before its "
            f"limit, and up to {_EARLY_SECONDS} s earlier. Give a longer --time, or a shorter --warning."
        )
    defaults = {"nodes": 1, "jobs": 4, "name": "leafgrid", "image": "leafgrid", "volume": "leafgrid"}
    worked_out = {"gpus": gpus, "cpus": cpus, "memory": memory or _GIB_PER_CORE * cpus, "warning": warning}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"shell": shlex.join, "yaml": _yaml_text, "json": json.dumps}
    return environment.get_template(f"{file}.jinja").render(
        dict.fromkeys([*names, "time"]) | defaults | given | worked_out,
        array=kind == "slurm-array",
        seconds=seconds,
        arguments=_command(kind, list(arguments), nodes or 1),
        python=sys.executable,
        ray=version("ray"),
    )


def _check(kind: str, key: str, value: object, usable: set[str]) -> None:
    if key not in usable:
        others = " and ".join(other for other, (_, keys) in KINDS.items() if key in keys)
        raise UserError(f"--{key} is for {others}, not {kind}. Leave it out.")
    if isinstance(value, int) and value < (least := int(key != "gpus")):
        raise UserError(f"--{key} must be {least} or more.")
    if key in _PATTERNS and not re.fullmatch(_PATTERNS[key][0], str(value), re.ASCII):
        raise UserError(f"--{key} {value!r} cannot be used. Give {_PATTERNS[key][1]}.")


def _seconds(time: str) -> int:
    """Of a time limit as Slurm writes it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time, re.ASCII):
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        if seconds := int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False)):
            return seconds
    raise UserError(f"--time {time!r} is not a time limit. Give minutes, H:MM:SS or DAYS-HOURS, such as 4:00:00.")


def _command(kind: str, arguments: list[str], nodes: int) -> list[str]:
    arguments = arguments[1:] if arguments[:1] == ["leafgrid"] else arguments
    if kind == "dockerfile":
        return arguments or ["--help"]
    arguments = arguments or list(_EXAMPLE)
    allowed = ("sweep",) if kind == "slurm-array" else ("sweep", "train", "doctor")
    if arguments[0] not in allowed:
        raise UserError(f"{kind} runs {' or '.join(allowed)}, not {arguments[0]!r}. End with: -- {' '.join(_EXAMPLE)}")
    options = {word.partition("=")[0] for word in arguments}
    if clash := options & {"--address", "--detach"}:
        raise UserError(f"Leave out {min(clash)}: the template says where the command runs.")
    if arguments[0] != "doctor" and (missing := {"--data", "--out"} - options):
        raise UserError(f"The {arguments[0]} command needs {' and '.join(sorted(missing))}.")
    if kind == "slurm-array":
        return arguments + ["--no-wait"] * ("--wait" not in options)
    return arguments + (["--address", "auto"] if kind == "kuberay" else ["--address", "slurm"] if nodes > 1 else [])


def _yaml_text(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', width=math.inf).strip()
