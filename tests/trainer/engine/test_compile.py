"""What can be shown of the compiled step without a GPU. `make gpu-check` shows the rest."""

import contextlib
import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from leafgrid.config import Config
from leafgrid.errors import UserError
from leafgrid.models.attention import ATTENTION
from leafgrid.models.registry import build_model, model_task
from leafgrid.shards.transforms.pipeline import Batch
from leafgrid.trainer.engine.compile import MIN_COMPILED_STEPS, compile_step, should_compile
from leafgrid.trainer.engine.distributed import Group
from leafgrid.trainer.engine.engine import Engine
from leafgrid.trainer.evaluate import OBJECTIVES
from leafgrid.trainer.preflight import check_configs

SMALL = {"blocks": [1], "growth": 8}
CLASSIFIERS = [SMALL | {"attention": name} for name in ATTENTION] + [SMALL | {"stem": "residual"}]
DETECTORS = [{"name": name} for name in ("yolov3", "yolov4", "mga-yolo", "btc-yolov5")]
DETECTORS.append({"name": "yolov5n", "head": "anchor-free"})
PAPERS = [
    SMALL | {"stem": "inception", "attention": "ema"},
    {"name": "yolov5n", "attention": "cbam", "transformer": True},
]
MODELS = [PAPERS[0], *(pytest.param(keys, marks=pytest.mark.slow) for keys in [PAPERS[1], *CLASSIFIERS, *DETECTORS])]


def batch_of(step, capacity):
    generator = torch.Generator().manual_seed(step)
    corners = torch.rand(4, capacity, 2, generator=generator) * 30
    labels = torch.randint(-1 if capacity > 1 else 0, 3, (4, capacity), generator=generator)
    images = torch.randn(4, 64, 64, 3, generator=generator).permute(0, 3, 1, 2)
    return Batch(images, torch.cat([corners, corners + 20], -1), labels)


def trained(keys, *, compiled, precision="fp32"):
    config = Config().updated({"model": keys, "train.precision": precision, "optim.name": "sgd"})
    task = model_task(config.model.name)
    torch.manual_seed(0)
    model, group = build_model(config.model, 3, 64), Group.alone()
    with (
        contextlib.closing(Engine(model, OBJECTIVES[task](), config, group)) as engine,
        compile_step(engine, None) if compiled else contextlib.nullcontext(),
    ):
        for step in range(4):
            engine.seed_step(step)
            batch = batch_of(step, 16 if task == "detect" else 1)
            assert engine.step(batch, torch.tensor(1e-4), torch.tensor(0), group.sum).is_finite
        return engine.snapshot()()


@pytest.mark.parametrize("keys", MODELS, ids=str)
def test_a_step_is_one_graph_for_the_network_and_one_for_the_loss(keys, monkeypatch):
    """With `fullgraph` a break raises. A host read is either a break, or one of these operations in the graph."""
    backend = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True))
    state = trained(keys, compiled=True)
    assert backend.frame_count == 2
    called = {getattr(node.target, "__name__", node.target) for graph in backend.graphs for node in graph.graph.nodes}
    assert not called & {"item", "tolist", "nonzero", "masked_select", "unique", "cpu", "new_tensor", "tensor"}
    torch.testing.assert_close(state, trained(keys, compiled=False), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("keys", [*PAPERS, *DETECTORS, *CLASSIFIERS], ids=str)
def test_forward_loss_and_backward_run_on_tensors_that_have_no_values_to_read(keys):
    config = Config().updated({"model": keys})
    task = model_task(config.model.name)
    real = batch_of(0, 16 if task == "detect" else 1)
    batch = Batch(real.images.to("meta"), real.boxes.to("meta"), real.labels.to("meta"))
    with torch.device("meta"):
        model = build_model(config.model, 3, 64)
    sum(total for total, _ in OBJECTIVES[task]().losses(model, model(batch.images), batch).values()).backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.slow
def test_inductor_gives_the_eager_weights_and_the_next_trial_finds_its_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.testing.assert_close(
        trained(PAPERS[0], compiled=True), trained(PAPERS[0], compiled=False), rtol=1e-2, atol=1e-3
    )
    counters.clear()
    trained(PAPERS[0], compiled=True)
    assert counters["inductor"]["fxgraph_cache_hit"] and not counters["inductor"]["fxgraph_cache_miss"]


def test_auto_compiles_only_a_long_run_on_a_gpu():
    auto, gpu = Config().updated({"train.compile": "auto"}), torch.device("cuda")
    assert should_compile(auto, gpu, MIN_COMPILED_STEPS)
    assert not should_compile(auto, gpu, MIN_COMPILED_STEPS - 1)
    assert not should_compile(auto, torch.device("cpu"), MIN_COMPILED_STEPS)
    assert not should_compile(Config(), gpu, MIN_COMPILED_STEPS)
    for changes in {"train.zero": 3}, {"train.compile": "none"}, {"train.cuda_graph": "emulate"}:
        assert not should_compile(auto.updated(changes), gpu, MIN_COMPILED_STEPS)
    with pytest.raises(UserError, match=r"train\.zero=0"):
        check_configs([Config().updated({"train.compile": "always", "train.zero": 1})])
