"""The GPU path of validation. It runs on a GPU if there is one, and otherwise under `train.cuda_graph=emulate`."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import TINY
from transfers import count_transfers

from leafgrid.config import Config
from leafgrid.errors import RunError
from leafgrid.models.detectors import nms
from leafgrid.models.detectors.interface import Detections
from leafgrid.models.registry import build_model
from leafgrid.trainer import evaluate as evaluate_module
from leafgrid.trainer.batch_size import get_batch_size
from leafgrid.trainer.engine.distributed import Group, local_device
from leafgrid.trainer.engine.transfer import HostCopy
from leafgrid.trainer.evaluate import OBJECTIVES, evaluate, forward_inference, run_inference

SETTINGS = {
    "classify": TINY,
    "detect": {"task": "detect", "model.name": "yolov5n", "data.size": 64},
    "anchor-free": {"task": "detect", "model.name": "yolov5n", "model.head": "anchor-free", "data.size": 64},
}
SAMPLE_COUNT, BATCH_COUNT = 5, 2
BOX = [8.0, 8.0, 40.0, 48.0]


class FakeSamples:
    """Each image has one box. Packing a real set needs faiss, which GPU images often lack."""

    name, classes, labels = "val", ("a", "b", "c"), np.arange(SAMPLE_COUNT) % 3

    def __len__(self):
        return SAMPLE_COUNT

    def column(self, name):
        return 64 + 32 * self.labels

    def boxes(self, index):
        return np.float32([BOX]), self.labels[index : index + 1]


@pytest.fixture
def arguments(request):
    """The arguments of `evaluate` for an untrained model. The batches are preloaded, so no loader work is counted."""
    config = Config().updated(SETTINGS[getattr(request, "param", "detect")] | {"train.cuda_graph": "emulate"})
    samples, device, size = FakeSamples(), local_device(), config.data.size
    torch.manual_seed(0)
    model = build_model(config.model, len(samples.classes), size).to(device).eval()
    batches = [
        SimpleNamespace(
            images=torch.rand(len(labels), size, size, 3, device=device).permute(0, 3, 1, 2),
            boxes=torch.tensor(BOX, device=device).repeat(len(labels), 1, 1),
            labels=labels[:, None],
        )
        for labels in torch.tensor(samples.labels, device=device).chunk(BATCH_COUNT)
    ]
    loader = SimpleNamespace(config=config, samples=samples, evaluation=lambda *_: iter(batches))
    return model, OBJECTIVES[config.task](), loader, Group(device)


def assert_equal_evaluations(actual, expected):
    assert actual.scores == expected.scores
    for pair in zip(actual.predictions, expected.predictions, strict=True):
        np.testing.assert_array_equal(*pair)


def test_count_transfers_counts_each_kind_of_host_read():
    tensor = torch.arange(4.0, device=local_device())
    reads = (
        lambda: tensor.sum().item(),
        lambda: bool(tensor[0]),
        lambda: tensor.tolist(),
        lambda: tensor.cpu().numpy(),
        lambda: tensor[tensor > 1],
        lambda: tensor.nonzero(),
        lambda: tensor.new_tensor([1]),
        lambda: torch.tensor([1], device=tensor.device),
        lambda: (HostCopy({"a": tensor, "b": tensor + 1}).wait()["b"] * 2).sum().item(),
    )
    for read in reads:
        with count_transfers() as transfers:
            read()
        assert len(transfers) == 1


@pytest.mark.parametrize("arguments", SETTINGS, indirect=True)
def test_a_validation_batch_makes_one_transfer(arguments):
    with count_transfers() as transfers:
        evaluate(*arguments)
    assert transfers == ["to"] * BATCH_COUNT


def test_a_validation_batch_makes_two_transfers_if_nms_falls_back_to_the_host(arguments, monkeypatch):
    expected = evaluate(*arguments)
    monkeypatch.setattr(nms, "POOL_SIZE", 8)
    with count_transfers() as transfers:
        actual = evaluate(*arguments)
    assert len(transfers) == 2 * BATCH_COUNT
    assert_equal_evaluations(actual, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("arguments", SETTINGS, indirect=True)
def test_run_inference_does_not_synchronize_with_the_gpu(arguments):
    evaluate(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_inference(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("arguments", ["classify", "detect"], indirect=True)
def test_scoring_in_another_thread_ignores_later_weight_changes(arguments, monkeypatch):
    expected = evaluate(*arguments)
    monkeypatch.setattr(evaluate_module, "_MAX_PENDING_BATCHES", 1)
    finish_evaluation = run_inference(*arguments)
    for parameter in arguments[0].parameters():
        parameter.detach().fill_(torch.nan)
    finish_diverged = run_inference(*arguments)
    with ThreadPoolExecutor(1) as pool:
        assert_equal_evaluations(pool.submit(finish_evaluation).result(), expected)
    with pytest.raises(RunError, match="loss is not finite"):
        finish_diverged()


def test_a_detector_with_its_own_detect_is_scored_through_it(arguments):
    model, expected = arguments[0], evaluate(*arguments)
    assert all(len(prediction) for prediction in expected.predictions)
    model.detect = lambda *args, **kwargs: nms.NmsMixin.detect(model, *args, **kwargs)
    assert_equal_evaluations(evaluate(*arguments), expected)
    empty = Detections(torch.empty(0, 4), torch.empty(0), torch.empty(0, dtype=torch.int64))
    model.detect = lambda outputs, confidence, limit: [empty] * len(outputs[0])
    assert [len(prediction) for prediction in evaluate(*arguments).predictions] == [0] * SAMPLE_COUNT


@pytest.mark.parametrize("wrap", [lambda images: images, lambda images: [images, -images]])
def test_inference_halves_the_batch_when_out_of_memory_and_never_benchmarks(wrap, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)

    def run_model(images):
        assert not torch.backends.cudnn.benchmark
        if len(images) > max_batch_size:
            raise torch.OutOfMemoryError
        return wrap(images)

    images, max_batch_size = torch.rand(7, 3), 2
    torch.testing.assert_close(forward_inference(run_model, images, Config()), wrap(images))
    max_batch_size = 0
    with pytest.raises(torch.OutOfMemoryError):
        forward_inference(run_model, images, Config())
    assert torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("memory_gib", "image_size", "sample_count", "expected"),
    [(80, 640, None, 102), (80, 640, 261, 87), (80, 224, 491, 246), (15, 640, None, 19), (15, 4096, 9, 1)],
)
def test_gpu_batch_size_follows_total_memory(monkeypatch, memory_gib, image_size, sample_count, expected):
    properties = SimpleNamespace(total_memory=memory_gib * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert get_batch_size(image_size, torch.device("cuda"), sample_count) == expected
