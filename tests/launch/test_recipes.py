"""`classify` and `detect`, with weights from a file, so that nothing is downloaded."""

import itertools
import json
import os

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support import cli

from leafgrid import launch
from leafgrid.config import ModelConfig
from leafgrid.errors import UserError
from leafgrid.models.registry import build_model

SHORT = {"model.name": "resnet10t", "data.size": 128, "train.epochs": 2, "train.batch": 16, "optim.lr": 1e-9}


def weights_file(path, name="resnet10t", seed=5):
    torch.manual_seed(seed)
    save_file(timm.create_model(name).state_dict(), path)
    return str(path)


@pytest.mark.parametrize(("recipe", "prefix"), [("classify", ""), ("detect", "backbone.network.")])
def test_a_recipe_starts_from_a_local_file_and_its_run_outlives_that_file(recipe, prefix, leaves, lesions, tmp_path):
    data, file = leaves if recipe == "classify" else lesions, tmp_path / "weights.safetensors"
    settings = SHORT | {"model.weights": weights_file(file), "wandb.mode": "disabled"}
    result = launch.train(recipe, data, tmp_path / "run", settings)
    kept = load_file(tmp_path / "run/model.safetensors")[f"{prefix}layer4.0.conv1.weight"]
    torch.testing.assert_close(kept, load_file(file)["layer4.0.conv1.weight"])

    weights_file(file, seed=6)
    with pytest.raises(UserError, match=r"model\.weights: its content differs"):
        launch.train(recipe, data, tmp_path / "run", settings)
    file.unlink()
    assert launch.eval(tmp_path / "run", data, "val").flat()["val/loss"] == pytest.approx(result["val/loss"], rel=1e-2)


@pytest.mark.parametrize(
    ("name", "pretrained", "expected"),
    [
        ("resnet18", True, {"conv1", "bn1", "layer1"}),
        ("googlenet", True, {"conv1", "conv2", "conv3"}),
        ("test_vit", True, set()),
        ("resnet18", False, set()),
    ],
)
def test_only_pretrained_layers_up_to_the_stride_are_frozen(name, pretrained, expected):
    attention = "none" if name == "test_vit" else "se"
    config = ModelConfig(name=name, pretrained=pretrained, freeze=4, attention=attention)
    for path, weight in build_model(config, 3, 64, download=False).named_parameters():
        assert weight.requires_grad == (path.partition(".")[0] not in expected), path


def test_a_model_of_one_size_is_not_resized(leaves, tmp_path):
    settings = SHORT | {"model.name": "test_vit", "model.pretrained": False, "train.epochs": 1, "data.size": 160}
    assert launch.train("classify", leaves, tmp_path / "run", settings)["train/skipped_steps"] == 0


def test_a_file_of_other_weights_or_none_is_refused_with_nothing_written(leaves, lesions, tmp_path):
    wrong = {"absent": "is not a file", weights_file(tmp_path / "other.safetensors", "test_resnet"): "does not hold"}
    for (recipe, data), file in itertools.product([("classify", leaves), ("detect", lesions)], wrong):
        with pytest.raises(UserError, match=wrong[file]):
            launch.train(recipe, data, tmp_path / "run", SHORT | {"model.weights": file})
    assert not (tmp_path / "run").exists()


def test_weights_that_cannot_be_downloaded_never_mean_a_start_from_scratch(lesions, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    said = cli("train", "detect", "--data", lesions, "--out", tmp_path / "run", "data.size=64", status=2, env=offline)
    assert "model.weights=PATH" in said.stderr and "model.pretrained=false" in said.stderr
    assert not (tmp_path / "run").exists()


def test_models_lists_a_timm_backbone_with_a_head_as_a_detector():
    (row,) = json.loads(cli("models", "model.name=resnet18", "model.head=anchor-free", "--json").stdout)
    assert row["task"] == "detect"
