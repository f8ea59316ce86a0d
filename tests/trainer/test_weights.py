import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import TINY

from leafgrid import launch
from leafgrid.errors import UserError
from leafgrid.storage import Folder
from leafgrid.trainer.runs import Run
from leafgrid.trainer.weights import starting_model


def fresh_tensors(folder, classes):
    """The names of the tensors that a new run does not take from the run in `folder`."""
    config = Run(Folder.at(folder)).config().updated({"model.init": str(folder), "train.seed": 1})
    started = starting_model(config, tuple(classes), resuming=False).state_dict()
    earlier = load_file(folder / "model.safetensors")
    assert started.keys() == earlier.keys()
    return {name for name in started if not torch.equal(started[name], earlier[name])}


@pytest.mark.parametrize(("fixture", "output_layers"), [("classifier_run", 1), ("detector_run", 3)])
def test_only_the_output_layers_start_afresh_and_only_for_other_classes(request, fixture, output_layers):
    folder = request.getfixturevalue(fixture)
    classes = Run(Folder.at(folder)).record().classes
    assert fresh_tensors(folder, classes) == set()
    fresh = fresh_tensors(folder, ["one", "two"])
    assert len(fresh) == 2 * output_layers
    assert fresh_tensors(folder, classes[::-1]) == fresh


def test_a_run_on_other_classes_trains_from_the_earlier_weights(classifier_run, leaves, tmp_path):
    for name, source in zip(("pear", "plum"), sorted(path for path in leaves.iterdir() if path.is_dir()), strict=False):
        shutil.copytree(source, tmp_path / "data" / name)
    settings = TINY | {"model.init": str(classifier_run), "train.epochs": 1, "optim.lr": 1e-9, "wandb.mode": "disabled"}
    launch.train("incept-ema-densenet", tmp_path / "data", tmp_path / "run", settings | {"train.seed": 1})
    earlier, later = (load_file(folder / "model.safetensors") for folder in (classifier_run, tmp_path / "run"))
    convs = [name for name in earlier if earlier[name].dim() == 4]
    assert convs
    for name in convs:
        torch.testing.assert_close(later[name], earlier[name], atol=1e-6, rtol=0)
    (prediction,) = launch.predict(tmp_path / "run", next((tmp_path / "data" / "pear").iterdir()))
    assert list(prediction.scores) == ["pear", "plum"]


@pytest.mark.parametrize("change", [{"model.growth": 12}, {"model.attention": "none"}])
def test_another_architecture_is_refused_before_anything_is_written(classifier_run, packed_leaves, tmp_path, change):
    settings = TINY | {"model.init": str(classifier_run)} | change
    with pytest.raises(UserError, match="another architecture"):
        launch.train("incept-ema-densenet", packed_leaves.folder.url, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()
