"""Fixed-seed losses of each built-in recipe. They change with the sample order, augmentation, loss or optimizer."""

import pytest

from leafgrid import launch
from leafgrid.storage import Folder
from leafgrid.trainer.runs import Run

COMMON = {"train.epochs": 2, "train.batch": 16, "train.precision": "fp32", "wandb.mode": "disabled", "optim.lr": 1e-4}
RESNET = {"model.name": "resnet10t", "model.pretrained": False, "data.size": 128}
OVERRIDES = {
    "incept-ema-densenet": {"model.blocks": [1, 1], "model.growth": 8, "data.size": 64},
    "yolov5-cbam-c3tr": {"model.name": "yolov5n", "data.size": 64},
    "classify": RESNET,
    "detect": RESNET,
}
# train/loss and val/loss of the first epoch, then of the second.
EXPECTED = {
    "incept-ema-densenet": [1.609267, 1.638965, 1.639917, 1.639874],
    "yolov5-cbam-c3tr": [0.089933, 0.12143, 0.120107, 0.121423],
    "classify": [1.62831, 1.612547, 1.585862, 1.617763],
    "detect": [11.060763, 10.534099, 11.210759, 10.535159],
}


@pytest.mark.parametrize("recipe", OVERRIDES)
def test_recipe_losses_match_the_pinned_values(recipe, packed_leaves, packed_lesions, tmp_path):
    packed = packed_lesions if recipe in ("detect", "yolov5-cbam-c3tr") else packed_leaves
    launch.train(recipe, packed.folder.url, tmp_path / "run", COMMON | OVERRIDES[recipe])
    losses = [row[name] for row in Run(Folder.at(tmp_path / "run")).history() for name in ("train/loss", "val/loss")]
    assert losses == pytest.approx(EXPECTED[recipe], rel=1e-3)
