"""The graph executor under `train.cuda_graph=emulate`. `make gpu-check` runs it on real CUDA graphs."""

import json
import os
import signal
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from support import LEAFGRID, TINY, TINY_DETECTOR, cli, words
from torch.utils._python_dispatch import TorchDispatchMode
from transfers import count_transfers

from leafgrid import launch
from leafgrid.launch.files import load_recipe
from leafgrid.models.attention import ATTENTION
from leafgrid.models.registry import MODELS
from leafgrid.shards.loading.loader import Loader
from leafgrid.shards.view import Samples
from leafgrid.trainer import attempt, plugins
from leafgrid.trainer.dry_run import run_steps
from leafgrid.trainer.engine import cuda_graph
from leafgrid.trainer.engine.cuda_graph import WARMUP_STEP_COUNT, ReplayMismatchError, StepExecutor
from leafgrid.trainer.engine.distributed import Group
from leafgrid.trainer.engine.engine import Engine
from leafgrid.trainer.engine.graphs import RecordedGraph
from leafgrid.trainer.optim import OPTIMIZERS, SCHEDULES

CLASSIFIER, DETECTOR, STEP_COUNT = "incept-ema-densenet", "yolov5-cbam-c3tr", 7
EMULATE, EAGER = {"train.cuda_graph": "emulate"}, {"train.cuda_graph": "none"}
PLAIN = {"model.attention": "none", "model.transformer": False, "train.batch": 2, "data.size": 64}
PLUGIN = """
import os, signal
import numpy as np
import torch
from leafgrid.models.attention import ATTENTION
from leafgrid.trainer.optim import SCHEDULES

class Block(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.calls, self.rng = 0, np.random.default_rng(0)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        return self.transform(x) if self.training and not x.is_meta else x

def register(function):
    ATTENTION[function.__name__] = type("Custom", (Block,), {"transform": function})

@register
def dropout(self, x):
    return torch.nn.functional.dropout(x, 0.2)

@register
def overflow(self, x):
    return x / (torch.rand(()) > 0.4)

@register
def item(self, x):
    return x / (1 + x.abs().max().item())

@register
def tolist(self, x):
    return x * len(x.mean((0, 2, 3)).tolist())

@register
def branch(self, x):
    return x if x.mean() > 0 else -x

@register
def mask(self, x):
    return x + x[x > 0].mean()

@register
def upload(self, x):
    return x * torch.tensor([2.0], device=x.device)

@register
def ramp(self, x):
    self.calls += 1
    return x * min(1, self.calls / 10)

@register
def delayed(self, x):
    self.calls += 1
    return x * 2 if self.calls > 5 else x

@register
def numpy_scale(self, x):
    return x * self.rng.uniform(0.5, 1)

@register
def numpy_rare(self, x):
    return x * 0 if np.random.rand() < 1e-9 else x

@register
def rebind(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
    return x - self.mean

def kill_at(config, epoch, epochs):
    if epoch >= float(os.environ.get("KILL_AT", "inf")):
        os.kill(os.getpid(), signal.SIGKILL)
    return 1 / (1 + epoch)

SCHEDULES["kill_at"] = kill_at
"""


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "mine.py").write_text(PLUGIN)
    plugins.activate(PLUGIN, str(path))
    yield {"plugin": str(path), "model.attention_at": "stage1"}
    plugins.activate(None)


@pytest.fixture
def run(packed_leaves, packed_lesions):
    def run_recipe(recipe, changes, step_count=STEP_COUNT):
        base = {CLASSIFIER: TINY, DETECTOR: TINY_DETECTOR | {"train.batch": 4}}.get(recipe, {})
        config = load_recipe(recipe).updated(base | changes)
        samples = Samples.of(packed_lesions if config.task == "detect" else packed_leaves, "train", config.task)
        return run_steps(config, samples, Group.alone(), step_count)

    return run_recipe


def assert_equal_states(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_replay_equals_eager(run, recipe, changes, step_count=STEP_COUNT):
    replayed, eager = (run(recipe, changes | mode, step_count) for mode in (EMULATE, EAGER))
    assert (replayed.fallback_reason, replayed.replayed_count) == (None, step_count - WARMUP_STEP_COUNT)
    assert eager.replayed_count == 0 and eager.sums["applied"] > 0
    assert_equal_states(replayed.state, eager.state)
    assert replayed.sums == eager.sums
    return replayed


@pytest.mark.parametrize(
    "changes",
    [
        *({"model.attention": name} for name in ATTENTION),
        *({"optim.name": name, "train.clip": 0.5, "optim.weight_decay": 0.1} for name in OPTIMIZERS),
        *({"optim.schedule": name, "optim.step_epochs": 1, "optim.warmup": 0.5} for name in SCHEDULES),
        {"train.accumulation": 3, "train.average": 0.9, "data.balance": "weights", "train.label_smoothing": 0.1},
        {"train.precision": "bf16"},
        {"train.precision": "fp16", "train.clip": 0.5},
        {"data.on_device": False},
        {"augment.enabled": False},
    ],
    ids=str,
)
def test_replayed_classifier_steps_equal_eager_ones(run, changes):
    assert_replay_equals_eager(run, CLASSIFIER, changes)


@pytest.mark.parametrize(
    "changes",
    [{"data.on_device": False}, {"train.accumulation": 2}, {"train.accumulation": 2, "model.head": "anchor-free"}],
    ids=str,
)
def test_replayed_detector_steps_equal_eager_ones(run, changes):
    assert_replay_equals_eager(run, DETECTOR, changes, 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*(name for name in MODELS if name != "ssd"), "vit_tiny_patch16_224", "efficientnet_b0"]
)
def test_replayed_steps_equal_eager_ones_for_every_model(run, name):
    if name in MODELS and MODELS[name].task == "detect":
        assert_replay_equals_eager(run, DETECTOR, PLAIN | {"model.name": name, "data.size": 128}, 6)
    else:
        changes = {"model.name": name, "model.pretrained": name != "densenet22"}  # This only freezes layers.
        assert_replay_equals_eager(run, "classify", PLAIN | changes, 6)


@pytest.mark.slow
def test_ssd_trains_eagerly(run):
    result = run(DETECTOR, PLAIN | EMULATE | {"model.name": "ssd"}, 4)
    assert result.replayed_count == 0 and "ssd.py" in result.fallback_reason


def test_replay_follows_a_change_of_size(run, monkeypatch):
    sizes, capture = [], StepExecutor._capture
    monkeypatch.setattr(StepExecutor, "_capture", lambda self, size: sizes.append(size) or capture(self, size))
    changes = {"data.size": 160, "data.start_size": 0.5, "train.epochs": 3, "model.attention": "none"}
    assert_replay_equals_eager(run, CLASSIFIER, changes, 12)
    assert sizes == [96, 128, 160]


def test_replay_draws_new_dropout_masks(run, plugin):
    assert_replay_equals_eager(run, CLASSIFIER, plugin | {"model.attention": "dropout"})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_replay_skips_a_step_that_is_not_finite(run, plugin, precision):
    changes = plugin | {"model.attention": "overflow", "train.precision": precision}
    result = assert_replay_equals_eager(run, CLASSIFIER, changes, 12)
    warmup = run(CLASSIFIER, changes | EAGER, WARMUP_STEP_COUNT)
    assert 0 < result.sums["applied"] - warmup.sums["applied"] < result.replayed_count
    assert all(tensor.isfinite().all() for tensor in result.state.values())
    if precision == "fp16":
        assert result.state["optimizer/loss_scaler/scale"] == 2 ** (10 - (12 - result.sums["applied"]))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("item", "Tensor.item reads a tensor on the host"),
        ("tolist", "Tensor.tolist reads a tensor on the host"),
        ("branch", "reads a tensor on the host"),
        ("mask", "aten.index.Tensor has a shape that depends on tensor values"),
        ("upload", "copies host data to the device"),
        ("ramp", "the arguments of aten.mul.Tensor change"),
        ("delayed", "`calls` of"),
        ("numpy_scale", "the arguments of aten.mul.Tensor change"),
        ("numpy_rare", "NumPy's global generator"),
        ("rebind", "`mean` of"),
    ],
)
def test_a_block_that_depends_on_the_host_trains_eagerly(run, plugin, name, expected):
    result, eager = (run(CLASSIFIER, plugin | {"model.attention": name} | mode) for mode in (EMULATE, EAGER))
    assert result.replayed_count == 0
    assert expected in result.fallback_reason and "\n" not in result.fallback_reason
    assert name == "numpy_rare" or "features.attention1.block (Custom)" in result.fallback_reason
    assert_equal_states(result.state, eager.state)


def skip_input_copy(monkeypatch, field, first_step=0):
    """Breaks the executor: from `first_step` on, the graph keeps reading the previous value of `field`."""
    overwrite = cuda_graph._Inputs.overwrite

    def overwrite_others(inputs, request):
        previous = getattr(inputs, field).clone()
        overwrite(inputs, request)
        if request.step >= first_step:
            getattr(inputs, field).copy_(previous)

    monkeypatch.setattr(cuda_graph._Inputs, "overwrite", overwrite_others)


@pytest.mark.parametrize("first_step", [0, 5])
@pytest.mark.parametrize(
    ("field", "expected"),
    [("learning_rate", "learning rate"), ("table", "loss"), ("pixels", "loss"), ("average_weight", "weight average")],
)
def test_the_self_check_catches_a_stale_input(run, monkeypatch, field, expected, first_step):
    skip_input_copy(monkeypatch, field, first_step)
    changes = EMULATE | {"optim.schedule": "cosine", "train.average": 0.9, "data.on_device": False}
    with pytest.raises(ReplayMismatchError, match=f"at step {STEP_COUNT if first_step else 4}, .*{expected}"):
        run(CLASSIFIER, changes)


def assert_same_checkpoint(actual, expected):
    (path,) = expected.glob("checkpoint-*.safetensors")
    for name in path.name, "model.safetensors":
        assert_equal_states(load_file(actual / name), load_file(expected / name))


def test_a_mismatch_continues_eagerly_from_the_last_verified_checkpoint(packed_leaves, tmp_path, monkeypatch, capfd):
    data, settings = packed_leaves.folder.url, TINY | {"train.epochs": 3}
    launch.train(CLASSIFIER, data, tmp_path / "eager", settings | EAGER)
    skip_input_copy(monkeypatch, "table", first_step=5)
    result = launch.train(CLASSIFIER, data, tmp_path / "run", settings | EMULATE)
    assert_same_checkpoint(tmp_path / "run", tmp_path / "eager")
    assert result["train/graph_fraction"] == 1 / 12
    assert [each["from_step"] for each in json.loads((tmp_path / "run/checkpoint.json").read_text())["attempts"]] == [
        0,
        4,
    ]
    assert capfd.readouterr().err.count("without a CUDA graph: at step 8") == 1


def test_a_failed_capture_continues_eagerly_in_a_new_process(packed_leaves, classifier_run, tmp_path, monkeypatch):
    def fail_capture(_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(attempt, "_has_failed_capture", False)
    monkeypatch.setattr(RecordedGraph, "capture", fail_capture)
    result = launch.train(CLASSIFIER, packed_leaves.folder.url, tmp_path / "run", TINY | EMULATE)
    assert result["train/graph_fraction"] == 0
    assert "not permitted" in json.loads((tmp_path / "run/graph-fallback.json").read_text())["reason"]
    assert json.loads((tmp_path / "run/checkpoint.json").read_text())["attempts"][-1]["pid"] != os.getpid()
    assert_same_checkpoint(tmp_path / "run", classifier_run)


def test_a_killed_run_resumes_to_the_eager_bits(packed_leaves, plugin, tmp_path):
    data = packed_leaves.folder.url
    settings = TINY | plugin | {"model.attention": "dropout", "optim.schedule": "kill_at", "train.average": 0.9}
    settings |= {"train.epochs": 4, "train.checkpoint_minutes": 1e-9}
    command = [LEAFGRID, "train", CLASSIFIER, "--data", data, "--out", tmp_path / "run", *words(settings | EMULATE)]
    assert subprocess.run(command, env=os.environ | {"KILL_AT": "1.7"}).returncode == -signal.SIGKILL
    assert json.loads((tmp_path / "run/checkpoint.json").read_text())["step"] in (6, 7)
    result = launch.train(CLASSIFIER, data, tmp_path / "run", settings | EMULATE)
    assert result["train/graph_fraction"] == 1 - 2 * WARMUP_STEP_COUNT / 16
    launch.train(CLASSIFIER, data, tmp_path / "eager", settings | EAGER)
    assert_same_checkpoint(tmp_path / "run", tmp_path / "eager")


def test_a_dry_run_names_the_operation_that_prevents_capture(packed_leaves, plugin, tmp_path):
    sweep = {"recipe": CLASSIFIER, "parameters": {"model.attention": {"values": ["dropout", "item"]}}}
    (path := tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    arguments = "--data", packed_leaves.folder.url, "--out", tmp_path / "out", *words(TINY | plugin | EMULATE)
    *_, problem, summary = cli("sweep", path, "--dry-run", *arguments).stdout.splitlines()
    assert "item will train eagerly" in problem and "Tensor.item" in problem and "mine.py:" in problem
    assert summary.endswith("1 of 2.")
    assert not (tmp_path / "out").exists()


class OperationLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(str(operation))
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("recipe", [CLASSIFIER, DETECTOR])
def test_a_replayed_step_issues_at_most_ten_operations_and_no_host_read(run, recipe, monkeypatch):
    load_batch, run_step, logs = Loader._load_batch, StepExecutor.run_step, []

    def log_calls(function):
        def logged(*arguments, **options):
            if len(logs) // 2 != WARMUP_STEP_COUNT + 1:
                logs.append(None)
                return function(*arguments, **options)
            with count_transfers() as transfers, OperationLog() as operations:
                logs.append((operations.names, transfers))
                return function(*arguments, **options)

        return logged

    monkeypatch.setattr(Loader, "_load_batch", log_calls(load_batch))
    monkeypatch.setattr(StepExecutor, "run_step", log_calls(run_step))
    assert run(recipe, EMULATE, WARMUP_STEP_COUNT + 3).replayed_count == 3
    (loader_operations, loader_transfers), (step_operations, step_transfers) = filter(None, logs)
    assert 0 < len(loader_operations + step_operations) <= 10
    assert loader_transfers + step_transfers == []


def test_a_checkpoint_makes_at_most_eight_transfers(run, monkeypatch):
    snapshot, counts = Engine.snapshot, []

    def count_snapshot(engine):
        with count_transfers() as transfers:
            state = snapshot(engine)()
        counts.append(len(transfers))
        return lambda: state

    monkeypatch.setattr(Engine, "snapshot", count_snapshot)
    assert len(run(DETECTOR, EAGER, 1).state) > 1000
    assert 0 < counts[0] <= 8
