import json
import os
import subprocess

import pytest
import yaml
from support import LEAFGRID, cli, words

from leafgrid import launch
from leafgrid.errors import UserError
from leafgrid.trainer import plugins

# Two models whose download is a line in a file.
PLUGIN = """
from pathlib import Path
from torch import nn
from leafgrid.models.registry import MODELS, Model

def build(config, classes, size, download):
    if config.pretrained and download:
        with Path({log!r}).open("a") as log:
            print(config.name, file=log)
    return nn.Linear(1, classes)

MODELS["oak"] = MODELS["elm"] = Model("classify", build, pretrained=True)
"""
BOTH = {"model.name": {"values": ["oak", "elm"]}, "model.pretrained": {"values": [False, True]}}


@pytest.fixture
def fetched(tmp_path):
    """The models that `weights` downloads for a file with this content."""
    log = tmp_path / "log"
    log.touch()
    (tmp_path / "plugin.py").write_text(PLUGIN.format(log=str(log)))

    def run(content, overrides=()):
        base = {"recipe": "incept-ema-densenet", "plugin": "plugin.py"}
        (tmp_path / "file.yaml").write_text(yaml.safe_dump(base | content, sort_keys=False))
        names = launch.weights(tmp_path / "file.yaml", ["model.attention=none", *overrides])
        assert names == log.read_text().split()
        return names

    yield run
    plugins.activate(None)


def test_each_pretrained_model_of_a_grid_is_fetched_once(fetched):
    assert fetched({"parameters": BOTH | {"train.seed": {"values": [0, 1, 2]}}}) == ["oak", "elm"]


def test_a_search_gets_every_model_that_it_may_propose(fetched):
    assert fetched({"method": "bayes", "parameters": BOTH | {"optim.lr": {"min": 0.001, "max": 0.1}}}) == ["oak", "elm"]


def test_a_variant_that_trains_from_scratch_needs_nothing(fetched):
    variants = {"scratch": {"model.name": "oak"}, "tuned": {"model.name": "elm", "model.pretrained": True}}
    assert fetched({"variants": variants}) == ["elm"]


def test_a_recipe_takes_overrides(fetched):
    assert fetched({"model.name": "oak"}, ["model.pretrained=true"]) == ["oak"]


@pytest.mark.parametrize("name", ["yolo-ablation", "incept-ema-densenet"])
def test_built_in_names_of_both_kinds_are_known(name):
    assert launch.weights(name) == []


def test_a_wrong_name_gets_the_nearest_of_either_kind():
    with pytest.raises(UserError, match="Did you mean 'yolo-ablation'"):
        launch.weights("yolo-ablaton")


@pytest.mark.slow
def test_a_node_with_no_network_trains_on_what_the_login_node_fetched(packed_leaves, tmp_path):
    offline = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*offline, "true"]).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    environment = os.environ | {"HF_HOME": str(tmp_path / "hub")}
    model = {"model.name": "resnet18.a1_in1k", "model.pretrained": True, "model.attention": "none", "data.size": 32}
    recipe = ["incept-ema-densenet", *words(model | {"train.epochs": 1, "wandb.mode": "disabled"})]
    assert cli("weights", *recipe, env=environment).stdout == "resnet18.a1_in1k\n"

    command = [*offline, LEAFGRID, "train", *recipe, "--data", packed_leaves.folder.url, "--out", tmp_path / "run"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "val/accuracy" in json.loads((tmp_path / "run/result.json").read_text())
    assert "Retrying" not in done.stderr + launch.logs(tmp_path / "run")
