import time

import numpy as np
import pytest
import torch
from torch import nn

from leafgrid.config import ModelConfig
from leafgrid.errors import UserError
from leafgrid.models.registry import build_model
from leafgrid.storage import Folder
from leafgrid.trainer.explain import grad_cam, heat_map, latency, layer_cam
from leafgrid.trainer.inference import Trained
from leafgrid.trainer.runs import Run


def test_grad_cam_of_a_linear_head_is_its_class_activation_map():
    torch.manual_seed(0)
    features, head = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU()), nn.Linear(8, 4)
    model, image = nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head), torch.randn(1, 3, 16, 16)
    expected = torch.einsum("c,chw->hw", head.weight[model(image).argmax()], features(image)[0]).relu() / 16**2
    assert expected.max() > 0
    torch.testing.assert_close(grad_cam(model, image), expected)


def test_grad_cam_says_when_there_is_no_feature_map():
    with pytest.raises(UserError, match="convolutional"):
        grad_cam(nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), torch.zeros(1, 3, 2, 2))


def test_layer_cam_peaks_where_the_detector_responds():
    model = build_model(ModelConfig(name="yolov5n"), 2, 128).eval()
    for module in model.modules():
        if isinstance(module, nn.Conv2d):  # Each layer averages, so the score is highest on the brightest place.
            nn.init.constant_(module.weight, 1.5 / module.weight[0].numel())
    image = torch.zeros(1, 3, 128, 128)
    image[..., 16:48, 80:112] = 1
    y, x = np.unravel_index(int(layer_cam(model, image).argmax()), (128, 128))
    assert 16 <= y < 48
    assert 80 <= x < 112


@pytest.mark.parametrize(("name", "explain"), [("resnet18", grad_cam), ("yolov3", layer_cam), ("ssd", layer_cam)])
def test_other_families_are_explained_and_left_unchanged(name, explain):
    torch.manual_seed(0)
    model = build_model(ModelConfig(name=name, attention="se"), 3, 64).eval()
    hooks = [len(module._forward_hooks) for module in model.modules()]
    heat = explain(model, torch.rand(1, 3, 64, 64))
    assert heat.shape == (64, 64)
    assert heat.min() >= 0
    assert heat.max() > 0
    assert all(parameter.grad is None for parameter in model.parameters())
    assert [len(module._forward_hooks) for module in model.modules()] == hooks


def test_a_heat_map_leaves_out_the_letterbox(detector_run, monkeypatch):
    bright_row = torch.zeros(64, 64)
    bright_row[16], bright_row[:16] = 3, 9  # A photo twice as wide as high starts at row 16.
    monkeypatch.setattr("leafgrid.trainer.explain.layer_cam", lambda *_: bright_row)
    heat = heat_map(Trained(Run(Folder.at(detector_run))), np.zeros((32, 64, 3), np.uint8))
    assert heat.shape == (32, 64)
    assert (heat[0] == 1).all()
    assert not heat[1:].any()


def test_latency_is_the_time_of_one_pass_on_one_image(classifier_run):
    trained, shapes = Trained(Run(Folder.at(classifier_run))), set()

    def slow(module, inputs):
        shapes.add(inputs[0].shape)
        time.sleep(0.03)

    trained.model.register_forward_pre_hook(slow)
    assert 0.03 < latency(trained) < 0.1
    assert shapes == {(1, 3, 32, 32)}
