"""Checks that training on this machine's GPU gives the right results. Part of gpu_check.py.

python gpu_results.py CLASSIFY_PACKED DETECT_PACKED [NAME_FILTER]

Without a GPU, it runs the same checks under `train.cuda_graph=emulate`.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import torch

from leafgrid import launch
from leafgrid.launch.files import load_recipe
from leafgrid.models.attention import ATTENTION
from leafgrid.shards.loading.loader import Loader
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.transforms.pipeline import UNIT, Batch
from leafgrid.shards.view import Samples
from leafgrid.trainer.dry_run import run_steps
from leafgrid.trainer.engine import cuda_graph
from leafgrid.trainer.engine.cuda_graph import WARMUP_STEP_COUNT, ReplayMismatchError, StepExecutor
from leafgrid.trainer.engine.distributed import Group, local_device
from leafgrid.trainer.engine.engine import Engine
from leafgrid.trainer.evaluate import OBJECTIVES
from leafgrid.trainer.loop import Session
from leafgrid.trainer.weights import starting_model

CLASSIFIER, DETECTOR = "incept-ema-densenet", "yolov5-cbam-c3tr"
CPU, STEP_COUNT, LEARNING_RATE, HAS_GPU = torch.device("cpu"), 8, 1e-3, torch.cuda.is_available()
COMMON = {"data.size": 128 if HAS_GPU else 64, "train.batch": 8, "train.cuda_graph": "auto" if HAS_GPU else "emulate"}
COMMON |= {"model.pretrained": False, "wandb.mode": "disabled"}
SMALL_MODELS = {CLASSIFIER: {"model.blocks": [1, 1]}, DETECTOR: {"model.name": "yolov5n"}}
FP32_SGD = {"train.precision": "fp32", "optim.name": "sgd"}
UNCAPTURABLE_PLUGIN = """
import torch
from leafgrid.models.attention import ATTENTION

class Block(torch.nn.Identity):
    def forward(self, x):
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            x.sum().item()
        return x

ATTENTION["uncapturable"] = lambda channels: Block()
"""


class LoopbackGroup(Group):
    """Claims to have two ranks, so that one GPU exercises the graphs between the collectives."""

    def sum(self, tensor):
        return tensor.mul_(2)

    def gather(self, value):
        return [value]

    def from_leader(self, value):
        return value


class Checks:
    """Each `check_` method raises unless its property holds."""

    def __init__(self, recipe, changes, data_by_task, directory):
        self.recipe, self.settings = recipe, COMMON | SMALL_MODELS.get(recipe, {}) | changes
        self.config, self.directory = load_recipe(recipe).updated(self.settings), directory
        self.data = data_by_task[self.config.task]
        self.samples = Samples.of(PackedSet.open(self.data), "train", self.config.task)

    def check_batches_equal_the_cpus(self):
        resident, streamed = (self._load(local_device(), {"data.on_device": flag}) for flag in (True, False))
        for batch, streamed_batch, expected in zip(resident, streamed, self._load(CPU, {}), strict=True):
            assert torch.equal(batch.images, streamed_batch.images)
            assert (batch.images.cpu() - expected.images).abs().mean() < 1 / 255
            torch.testing.assert_close(batch.boxes.cpu(), expected.boxes, atol=0.01, rtol=0)

    def check_steps_equal_a_plain_loop_on_the_cpu(self):
        batches, objective, group = self._load(local_device(), {}), OBJECTIVES[self.config.task](), Group.alone()
        model, reference = (starting_model(self.config, self.samples.classes, resuming=False) for _ in range(2))
        initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        optimizer = torch.optim.SGD(reference.parameters(), LEARNING_RATE, momentum=0.9)
        scalars = torch.tensor([LEARNING_RATE, 1], device=group.device)
        with contextlib.closing(Engine(model, objective, self.config, group)) as engine:
            for batch in batches:
                engine.step(batch, *scalars, group.sum)
                host_batch = Batch(batch.images.cpu(), batch.boxes.cpu(), batch.labels.cpu())
                terms = objective.losses(reference, reference(host_batch.images), host_batch)
                optimizer.zero_grad()
                sum(total / count.clamp(min=1) for total, count in terms.values()).backward()
                optimizer.step()
        # Weights are compared apart from statistics, which move far more.
        for names in dict(model.named_parameters()), [name for name in initial if "running" in name]:
            gap = measure_gap(model.state_dict(), reference.state_dict(), initial, names)
            assert gap < 0.05, f"they differ by {gap:.1%} of their update"

    def check_replay_equals_eager(self, group=None):
        """The tolerance comes from two eager runs, since some kernels are not deterministic."""
        group, eager_config = group or Group.alone(), self.config.updated({"train.cuda_graph": "none"})
        replayed = run_steps(self.config, self.samples, group, STEP_COUNT)
        assert replayed.fallback_reason is None, replayed.fallback_reason
        assert replayed.replayed_count == STEP_COUNT - WARMUP_STEP_COUNT and replayed.sums["applied"] > 0
        initial, eager, repeated = (
            run_steps(eager_config, self.samples, group, count).state for count in (1, STEP_COUNT, STEP_COUNT)
        )
        names = [name for name in eager if name.startswith("model/") and name.endswith(("weight", "bias"))]
        gap, noise = (measure_gap(state, eager, initial, names) for state in (replayed.state, repeated))
        assert gap <= max(0.01, 3 * noise), f"gap {gap:.2g}, noise {noise:.2g}"
        return f"gap {gap:.2g}, noise {noise:.2g}"

    def check_replay_between_collectives_equals_eager(self):
        return self.check_replay_equals_eager(LoopbackGroup(Group.alone().device, size=2))

    def check_a_replayed_step_never_waits_for_the_gpu(self):
        replay = StepExecutor._replay

        def replay_without_waiting(*arguments):
            with forbid_synchronization():
                return replay(*arguments)

        with patch.object(StepExecutor, "_replay", replay_without_waiting):
            assert run_steps(self.config, self.samples, Group.alone(), STEP_COUNT).replayed_count

    def check_the_self_check_catches_a_skipped_input_copy(self):
        with patch.object(cuda_graph._Inputs, "overwrite"):
            try:
                run_steps(self.config, self.samples, Group.alone(), STEP_COUNT)
            except ReplayMismatchError as error:
                return str(error)
        raise AssertionError("no ReplayMismatchError")

    def check_a_resumed_run_ends_where_a_whole_one_does(self):
        whole, train_epoch = self._train("whole", {}), Session.train_epoch
        with (
            patch.object(Session, "train_epoch", lambda self, epoch: sys.exit() if epoch else train_epoch(self, epoch)),
            contextlib.suppress(SystemExit),
        ):
            self._train("resumed", {})
        resumed = self._train("resumed", {})
        attempts = json.loads((self.directory / "resumed/checkpoint.json").read_text())["attempts"]
        assert attempts[-1]["from_step"] > 0 and whole["train/graph_fraction"] > 0
        losses = [self._read_last_loss(name) for name in ("resumed", "whole")]
        torch.testing.assert_close(*losses, rtol=0.02, atol=0)
        return f"graph_fraction {whole['train/graph_fraction']:.2f} and {resumed['train/graph_fraction']:.2f}"

    def check_a_failed_capture_continues_in_a_new_process(self):
        (plugin := self.directory / "plugin.py").write_text(UNCAPTURABLE_PLUGIN)
        result = self._train("run", {"plugin": str(plugin), "model.attention": "uncapturable"})
        attempts = json.loads((self.directory / "run/checkpoint.json").read_text())["attempts"]
        assert result["train/graph_fraction"] == 0 and attempts[-1]["pid"] != os.getpid()

    def _load(self, device, changes):
        with contextlib.closing(Loader(self.samples, self.config.updated(changes), UNIT, device)) as loader:
            raws = islice(loader.training(0), 4)
            return [loader.transform.apply(raw.pixels, raw.table.to(device), raw.size) for raw in raws]

    def _train(self, name, changes):
        settings = self.settings | {"train.epochs": 2, "train.batch": max(8, len(self.samples) // 16)} | changes
        return launch.train(self.recipe, self.data, self.directory / name, settings)

    def _read_last_loss(self, name):
        return json.loads((self.directory / name / "metrics.jsonl").read_text().splitlines()[-1])["train/loss"]


def list_cases():
    """(check, recipe, changes), the most important first."""
    for recipe in CLASSIFIER, DETECTOR:
        yield Checks.check_replay_equals_eager, recipe, {}
        yield Checks.check_batches_equal_the_cpus, recipe, {}
        yield Checks.check_steps_equal_a_plain_loop_on_the_cpu, recipe, FP32_SGD | {"model.transformer": False}
        yield Checks.check_a_replayed_step_never_waits_for_the_gpu, recipe, {}
        yield Checks.check_the_self_check_catches_a_skipped_input_copy, recipe, {}
        yield Checks.check_a_resumed_run_ends_where_a_whole_one_does, recipe, FP32_SGD
        yield Checks.check_replay_between_collectives_equals_eager, recipe, {}
        if HAS_GPU:
            for changes in {"data.on_device": False}, {"train.precision": "fp16"}, {"train.accumulation": 2}:
                yield Checks.check_replay_equals_eager, recipe, changes
    if HAS_GPU:
        yield Checks.check_a_failed_capture_continues_in_a_new_process, CLASSIFIER, {}
        for recipe in "classify", "detect":
            yield Checks.check_replay_equals_eager, recipe, FP32_SGD | {"train.clip": 1}
            yield Checks.check_a_resumed_run_ends_where_a_whole_one_does, recipe, {"optim.lr": 1e-5}
        for name in sorted(ATTENTION.keys() - {"none", "ema"}):
            yield Checks.check_replay_equals_eager, CLASSIFIER, {"model.attention": name}


def measure_gap(actual, expected, initial, names):
    """The distance between two states' tensors `names`, as a fraction of the update from `initial` to `expected`."""
    actual, expected, initial = (
        torch.cat([state[name].flatten().cpu() for name in names]) for state in (actual, expected, initial)
    )
    return ((actual - expected).norm() / (expected - initial).norm()).item()


@contextlib.contextmanager
def forbid_synchronization():
    with contextlib.ExitStack() as stack:
        if HAS_GPU:
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def run_case(check, recipe, changes, data_by_task):
    """Returns whether the check passed, and its line of output."""
    torch.backends.cudnn.allow_tf32 = False
    torch.set_num_threads(2 if HAS_GPU else 1)
    name = (
        f"{recipe}: {check.__name__.removeprefix('check_').replace('_', ' ')} {json.dumps(changes) if changes else ''}"
    )
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stderr(io.StringIO()):
        try:
            details = check(Checks(recipe, changes, data_by_task, Path(directory)))
        except Exception:
            return False, f"FAILED {name}\n{traceback.format_exc(-4)}"
    return True, f"ok     {name.strip()} ({time.perf_counter() - start_time:.0f} s) {details or ''}"


def main(classify_data, detect_data, name_filter=""):
    data_by_task, passed = {"classify": classify_data, "detect": detect_data}, True
    with ProcessPoolExecutor(min(12, os.cpu_count()), get_context("spawn")) as pool:
        cases = [case for case in list_cases() if name_filter in case[0].__name__]
        # A failed capture changes how its process trains from then on, so that check starts last.
        cases.sort(key=lambda case: case[0] is Checks.check_a_failed_capture_continues_in_a_new_process)
        for future in as_completed([pool.submit(run_case, *case, data_by_task) for case in cases]):
            is_ok, line = future.result()
            print(line, flush=True)
            passed &= is_ok
    sys.exit(not passed)


if __name__ == "__main__":
    main(*sys.argv[1:])
