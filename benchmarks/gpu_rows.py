"""The rows of `gpu_check.py`, and the command of each row's contenders."""

import importlib.resources
import importlib.util
import itertools
import json
import re
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import accuracy
import common
import gpu_measurements as measurements
import yaml
from gpu_schedule import Contender

from leafgrid import launch
from leafgrid.config import parse_overrides
from leafgrid.launch.files import load_recipe

RECIPES = {"classify": "incept-ema-densenet", "detect": "yolov5-cbam-c3tr"}
# The rows in order of importance: (task, target ratio).
ROWS = {
    "detector": ("detect", 3),
    "classifier": ("classify", 2),
    "classify": ("classify", 3),
    "grid": ("classify", 5),
    "classifier-128": ("classify", 1),
    "detector-128": ("detect", 1),
}
EPOCH_COUNTS = {"classify": 12, "detect": 7}
LARGE_BATCH_SIZE, REHEARSAL_LARGE_BATCH_SIZE = 128, 16
REHEARSAL_SETTINGS = {
    "classify": {"data.size": 32, "model.blocks": [1]},
    "detect": {"data.size": 64, "model.name": "yolov5n"},
}
SWEEP = "attention-x-schedule"
REFERENCE_COMMIT = "9a2bdde"


@dataclass(frozen=True)
class Row:
    name: str
    description: str
    target_ratio: float
    contenders: list[Contender] = field(default_factory=list)
    skip_reason: str | None = None


class RowBuilder:
    """`datasets` maps a task to its packed set. Runs and logs go to `output_directory`."""

    def __init__(self, options, datasets, temporary_directory, output_directory):
        self.options, self.datasets = options, datasets
        self.temporary_directory, self.output_directory = temporary_directory, output_directory
        self.scratch_indices = itertools.count()

    def build_rows(self, name):
        if name == "classify":
            return [self._build_accuracy_row(epoch_count) for epoch_count in self.options.classify_epochs]
        return [self._build_grid_row() if name == "grid" else self._build_epoch_row(name)]

    def _build_epoch_row(self, name):
        (task, target_ratio), is_large = ROWS[name], name.endswith("-128")
        settings = self._get_settings(task, EPOCH_COUNTS[task])
        if is_large:
            settings["train.batch"] = REHEARSAL_LARGE_BATCH_SIZE if self.options.rehearse else LARGE_BATCH_SIZE
        config = load_recipe(RECIPES[task]).updated(settings)
        description = f"{RECIPES[task]}, {config.data.size} px, batch {config.train.batch}, s per epoch"
        contenders = []
        for label, changes in ("leafgrid", {}), ("leafgrid compiled", {"train.compile": "always"}):
            reader = measurements.read_leafgrid_epochs
            contenders.append(self._build_leafgrid(name, label, "train", RECIPES[task], settings | changes, reader))
        if task == "classify":
            contenders += self._build_plain_loops(name, [settings], measurements.read_peer_epochs)
        elif importlib.util.find_spec("ultralytics"):
            # CUDA graphs save launch overhead, which matters only at the small batch size.
            modes = [False, "default"] + ([] if is_large else ["reduce-overhead"])
            contenders += [self._build_ultralytics(name, config, mode) for mode in modes]
        else:
            description += " (Ultralytics is not installed)"
        for contender in contenders:
            # One card cannot hold every large-batch detector at once.
            contender.shares_warmup = not self.options.serial and (name != "detector-128" or contender.is_compiled)
        if self.options.reference:
            contenders.append(self._build_reference(name, task, settings))
        return Row(name, description, target_ratio, contenders)

    def _build_accuracy_row(self, epoch_count):
        name, options, target_ratio = f"classify-{epoch_count}-epochs", self.options, ROWS["classify"][1]
        description = f"{accuracy.CLASSIFY_MODEL}, s from start to exit"
        if not (options.leaves and options.timm):
            return Row(name, description, target_ratio, skip_reason="it needs --leaves and --timm")
        arguments = accuracy.CLASSIFY_MODEL, epoch_count, options.weights
        settings = accuracy.build_classify_settings(*arguments) | ({"data.size": 64} if options.rehearse else {})
        flags = accuracy.build_timm_flags(*arguments) + (["--img-size", 64] if options.rehearse else [])
        reader = measurements.read_leafgrid_accuracy
        contenders = [self._build_leafgrid(name, "leafgrid", "train", "classify", settings, reader)]
        compile_flags = ["--torchcompile", "inductor", "--torchcompile-mode", "reduce-overhead"]
        for label, extra_flags in ("timm eager", []), ("timm compiled", compile_flags):
            directory = self._get_directory(name, label)
            command = common.build_timm_command(sys.executable, options.timm, self.class_directories, directory, *flags)
            peer = Contender(name, label, "peer", command + extra_flags, directory, measurements.read_timm_accuracy)
            peer.is_deferred = bool(extra_flags)  # Compilation takes longer than a short eager run.
            contenders.append(peer)
        return Row(name, description, target_ratio, contenders)

    def _build_grid_row(self):
        sweep = yaml.safe_load((importlib.resources.files(launch) / "sweeps" / f"{SWEEP}.yaml").read_text())
        epoch_count = self.options.grid_epochs or (1 if self.options.rehearse else None)
        settings = self._get_settings("classify", epoch_count or load_recipe(sweep["recipe"]).train.epochs)
        axes = {key: parameter["values"] for key, parameter in sweep["parameters"].items()}
        trials = [settings | dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
        description = f"{SWEEP}, {len(trials)} trials of {settings['train.epochs']} epochs, s from start to exit"
        if not importlib.util.find_spec("ray"):
            return Row("grid", description, ROWS["grid"][1], skip_reason="Ray is not installed")
        contenders = [self._build_leafgrid("grid", "leafgrid", "sweep", SWEEP, settings, measurements.read_grid)]
        contenders += self._build_plain_loops("grid", trials, measurements.read_grid)
        for contender in contenders:
            contender.trial_count = len(trials)
        return Row("grid", description, ROWS["grid"][1], contenders)

    def _build_leafgrid(self, row_name, label, command_name, recipe, settings, reader):
        directory = self._get_directory(row_name, label)
        settings = settings | parse_overrides(self.options.overrides) | {"wandb.mode": "disabled"}
        data = self.datasets["detect" if recipe == RECIPES["detect"] else "classify"].folder.url
        command = common.build_leafgrid_command(command_name, recipe, data, directory, settings)
        # A scratch directory of its own, so that no contender starts with another's decoded images.
        environment = {"LEAFGRID_SCRATCH": self.temporary_directory / f"scratch-{next(self.scratch_indices)}"}
        contender = Contender(row_name, label, "leafgrid", command, directory, reader, environment)
        contender.metrics_path = directory / "metrics.jsonl"
        contender.is_compiled = settings.get("train.compile") == "always"
        return contender

    def _build_plain_loops(self, row_name, trials, reader):
        arguments = RECIPES["classify"], self.datasets["classify"].folder.url, json.dumps(trials)
        for mode in "eager", "compiled":
            directory = self._get_directory(row_name, label := f"plain loop {mode}")
            command = [sys.executable, common.PEERS / "plain_loop.py", *arguments, mode, directory]
            contender = Contender(row_name, label, "peer", command, directory, reader)
            contender.metrics_path, contender.is_compiled = directory / "0/metrics.jsonl", mode == "compiled"
            yield contender

    def _build_ultralytics(self, row_name, config, compile_mode):
        label = f"Ultralytics compiled {compile_mode}" if compile_mode else "Ultralytics eager"
        directory = self._get_directory(row_name, label)
        # Each has its own copy, because Ultralytics writes a label cache into the dataset without a lock.
        launch.unpack(self.datasets["detect"].folder.url, data := self.temporary_directory / directory.name, "yolo")
        arguments = {"data": data / "data.yaml", "imgsz": config.data.size, "compile": compile_mode}
        arguments |= {"batch": config.train.batch, "epochs": config.train.epochs}
        command = common.build_ultralytics_command(sys.executable, "epochs", False, directory, **arguments)
        reader, environment = measurements.read_peer_epochs, {"YOLO_CONFIG_DIR": directory}
        contender = Contender(row_name, label, "peer", command, directory, reader, environment)
        contender.metrics_path, contender.is_compiled = directory / "metrics.jsonl", bool(compile_mode)
        return contender

    def _build_reference(self, row_name, task, settings):
        case = {"recipe": RECIPES[task], "data": self.datasets[task].folder.url, "settings": settings}
        case |= {"train": True, "cudnn_benchmark": True}
        command = [sys.executable, self.options.reference / "time_graph.py", json.dumps([case])]
        directory, reader = self._get_directory(row_name, "reference"), measurements.read_reference_epochs
        environment = common.prepend_python_path(self.reference_import_directory)
        environment["LEAFGRID_SCRATCH"] = self.temporary_directory / "scratch-reference"
        return Contender(row_name, "reference", "reference", command, directory, reader, environment, is_deferred=True)

    @cached_property
    def reference_import_directory(self):
        """A directory in which `leafgrid` is the package at `REFERENCE_COMMIT`."""
        package = self.temporary_directory / "reference/leafgrid"
        package.mkdir(parents=True)
        if (source := self.options.reference_source) is None:
            (source := self.temporary_directory / "reference-source").mkdir()
            archive = source / "source.tar"
            common.run("git", "-C", Path(__file__).parents[1], "archive", "--output", archive, REFERENCE_COMMIT)
            common.run("tar", "-xf", archive, "-C", source)
        subpackages = [source / name for name in ("cluster", "launch", "models", "shards", "trainer")]
        for path in *source.glob("core/*.py"), *subpackages:
            (package / path.name).symlink_to(path)
        return package.parent

    @cached_property
    def class_directories(self):
        launch.unpack(self.datasets["classify"].folder.url, path := self.temporary_directory / "classes", "folders")
        return path

    def _get_settings(self, task, epoch_count):
        return (REHEARSAL_SETTINGS[task] if self.options.rehearse else {}) | {"train.epochs": epoch_count}

    def _get_directory(self, row_name, label):
        return self.output_directory / re.sub(r"\W", "-", f"{row_name} {label}".lower())
