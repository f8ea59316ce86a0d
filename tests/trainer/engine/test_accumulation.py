"""Gradient accumulation gives the loss and the update of the whole batch."""

import contextlib

import pytest
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from leafgrid.config import Config
from leafgrid.models.registry import build_model
from leafgrid.shards.transforms.pipeline import Batch
from leafgrid.trainer.detection import Detection
from leafgrid.trainer.engine.distributed import Group
from leafgrid.trainer.engine.engine import Engine


class UndeclaredCounts(Detection):
    """Treats the model like a plugin that has neither `count_targets` nor `has_shared_count`."""

    def count_targets(self, model, batch):
        return None

    def has_shared_count(self, model):
        return False


def take_step(model_keys, objective, train_keys):
    """Returns the loss terms and the gradient of one SGD step on four images, of which the first two have boxes."""
    config = Config().updated({"model": model_keys, "optim.name": "sgd", "train": train_keys | {"precision": "fp32"}})
    torch.manual_seed(0)
    model, group = build_model(config.model, 3, 64), Group.alone()
    corners, labels = torch.rand(4, 5, 2) * 30, torch.randint(3, (4, 5))
    labels[1, 2:] = labels[2:] = -1
    batch = Batch(torch.randn(4, 64, 64, 3).permute(0, 3, 1, 2), torch.cat([corners, corners + 20], -1), labels)
    with contextlib.closing(Engine(model, objective, config, group)) as engine:
        for module in model.modules():
            if isinstance(module, _BatchNorm):  # Batch statistics depend on the micro-batch by design.
                module.eval()
        losses = engine.step(batch, torch.tensor(0.0), torch.tensor(0.0), group.sum).losses
        state = engine.snapshot()()
    return losses, torch.cat([tensor.flatten() for name, tensor in state.items() if "momentum_buffer" in name])


@pytest.mark.parametrize("model_keys", [{"name": "yolov5n"}, {"name": "yolov5n", "head": "anchor-free"}], ids=str)
@pytest.mark.parametrize(
    ("objective", "train_keys"),
    [(Detection, {}), (Detection, {"clip": 0.01}), (Detection, {"zero": 3}), (UndeclaredCounts, {})],
    ids=["default", "clipped", "zero3", "plugin"],
)
def test_accumulation_does_not_change_the_detection_loss(model_keys, objective, train_keys):
    expected_losses, expected = take_step(model_keys, objective(), train_keys)
    losses, gradient = take_step(model_keys, objective(), train_keys | {"accumulation": 2})
    torch.testing.assert_close(losses, expected_losses)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()
