import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file

from leafgrid import launch
from leafgrid.config import ModelConfig
from leafgrid.errors import RunError, UserError
from leafgrid.models.attention import ATTENTION
from leafgrid.models.registry import build_model, input_stats
from leafgrid.storage import Folder
from leafgrid.trainer.export import Portable, check, to_onnx
from leafgrid.trainer.inference import Trained
from leafgrid.trainer.runs import Run

DOCS = Path(__file__).parents[2] / "docs" / "export.md"
SMALL = {"classify": {"blocks": (1, 1), "growth": 8}, "detect": {"name": "yolov5n"}}
SIZE = 64


def photos(count, size):
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(7))
    return (torch.nn.functional.interpolate(coarse, size, mode="bicubic").clamp(0, 1) * 255).byte().permute(0, 2, 3, 1)


def normalised(model, images):
    mean, deviation = map(torch.tensor, input_stats(model))
    return ((images / 255 - mean) / deviation).permute(0, 3, 1, 2)


@torch.no_grad()
def enliven(model, size):
    """A barely trained model answers the same for every photo, which would hide a wrong layer or a wrong resize."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.05)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(normalised(model, photos(16, size)))
    return model.eval()


def lively_copy(run, folder):
    shutil.copytree(run, folder)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["train"]["precision"] = "fp32"
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    model = enliven(Trained(Run(Folder.at(folder))).model, config["data"]["size"])
    weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    if config["task"] == "detect":
        for name in (name for name in weights if name.startswith("head.") and name.endswith(".bias")):
            weights[name].view(3, -1)[:, 4:] = 0.5
    save_file(weights, folder / "model.safetensors")
    # Sizes that `predict` shrinks in one step, as the docs' lines do.
    width, height = (120, 77) if config["task"] == "detect" else (150, 97)
    Image.fromarray(photos(1, width)[0, :height].numpy()).save(folder / "leaf.jpg")
    return folder


def run_the_docs(number, folder):
    lines = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[number]
    without_leafgrid = f"import sys; sys.modules['leafgrid'] = sys.modules['torch'] = None\n{lines}"
    done = subprocess.run([sys.executable, "-c", without_leafgrid], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture(scope="module")
def exported(classifier_run, tmp_path_factory):
    folder = lively_copy(classifier_run, tmp_path_factory.mktemp("export") / "run")
    assert launch.export(folder) == str(folder / "model.onnx")
    return folder


def test_the_docs_classify_as_predict_does(exported):
    (line,) = run_the_docs(0, exported)
    (expected,) = launch.predict(exported, exported / "leaf.jpg")
    label, score = line.rsplit(" ", 1)
    assert label == expected.label
    assert float(score) == pytest.approx(expected.scores[label], abs=1e-5)


@pytest.mark.slow
def test_the_docs_detect_as_predict_does(detector_run, tmp_path):
    folder = lively_copy(detector_run, tmp_path / "run")
    launch.export(folder, tmp_path / "elsewhere" / "model.onnx")
    shutil.copy(folder / "leaf.jpg", tmp_path / "elsewhere")
    found = [line.rsplit(" ", 5) for line in run_the_docs(1, tmp_path / "elsewhere")]
    (expected,) = launch.predict(folder, folder / "leaf.jpg")
    assert len(expected.boxes) > 3
    assert [label for label, *_ in found] == [box.label for box in expected.boxes]
    figures = np.array([rest for _, *rest in found], float)
    np.testing.assert_allclose(figures[:, 0], [box.score for box in expected.boxes], atol=1e-4)
    np.testing.assert_allclose(figures[:, 1:], [box.xyxy for box in expected.boxes], atol=0.05)


def test_the_file_stands_alone_and_names_no_path(exported):
    assert [path.name for path in exported.glob("model.onnx*")] == ["model.onnx"]
    assert not re.search(rb"site-packages|densenet\.py", (exported / "model.onnx").read_bytes())


def test_a_graph_that_differs_from_the_model_is_refused(exported, classifier_run):
    other = Trained(Run(Folder.at(classifier_run)))
    with pytest.raises(RunError, match="differ from PyTorch's"):
        check((exported / "model.onnx").read_bytes(), Portable(other.model, "classify"), other.config.data.size)


def test_a_wrong_run_or_target_is_refused(classifier_run, tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        launch.export(tmp_path)
    with pytest.raises(UserError, match=r"ends in \.onnx"):
        launch.export(classifier_run, classifier_run / "model.safetensors")
    with pytest.raises(UserError, match="part of that path is a file"):
        launch.export(classifier_run, classifier_run / "run.json" / "model.onnx")


@torch.no_grad()
def assert_same_outputs(task, **settings):
    torch.manual_seed(0)
    model = enliven(build_model(ModelConfig(**SMALL[task] | settings), 3, SIZE, download=False), SIZE)
    images = photos(5, SIZE).contiguous()
    theirs = onnxruntime.InferenceSession(to_onnx(model, task, SIZE, {})).run(None, {"images": images.numpy()})
    outputs = model(normalised(model, images))
    assert np.ptp(theirs[-1], axis=0).max() > 1e-3, "the outputs must depend on the photo"
    if task == "classify":
        np.testing.assert_allclose(theirs[0], outputs.softmax(1), atol=1e-4)
        return
    for boxes, scores, ours in zip(*theirs, model.detect(outputs, 0.0, limit=20), strict=True):
        assert len(ours.boxes) == 20
        for box, score, label in zip(ours.boxes.numpy(), ours.scores.numpy(), ours.labels, strict=True):
            assert ((np.abs(boxes - box).max(1) < 0.02) & (np.abs(scores[:, label] - score) < 1e-4)).any()


@pytest.mark.slow
@pytest.mark.parametrize("task", SMALL)
@pytest.mark.parametrize("attention", ATTENTION)
def test_onnx_runtime_gives_pytorchs_outputs_for_every_attention_block(task, attention):
    assert_same_outputs(task, attention=attention)


@pytest.mark.slow
def test_onnx_runtime_gives_pytorchs_outputs_for_the_anchor_free_head():
    assert_same_outputs("detect", name="resnet10t", head="anchor-free", transformer=False)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "name"), [("classify", "resnet18"), ("detect", "ssd")])
def test_onnx_runtime_gives_pytorchs_outputs_for_library_models(task, name):
    assert_same_outputs(task, name=name, attention="se")
