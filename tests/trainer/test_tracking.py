"""What a run logs, read back from W&B's own files."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import TINY, wandb_records

from leafgrid import launch
from leafgrid.storage import Folder
from leafgrid.trainer.predictions import Predictions
from leafgrid.trainer.runs import Run, Trial
from leafgrid.trainer.tracking import Card, Tracker


class Logged:
    def __init__(self, folder):
        self.folder, self.run, self.records = folder, Run(Folder.at(folder)), wandb_records(folder)
        self.rows = [each["item"] for each in self.all("history")]
        self.epochs = [row["epoch"] for row in self.rows if "epoch" in row]
        (self.described,) = self.all("run")

    def all(self, kind):
        return [record[kind] for record in self.records if record["type"] == kind]

    def file(self, name):
        (path,) = self.folder.glob(f"wandb/*/files/{name}")
        return path

    def table(self, key):
        table = json.loads(self.file(self.rows[-1][f"{key}.path"]).read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


@pytest.fixture(scope="module")
def classifier(classifier_run):
    return Logged(classifier_run)


@pytest.fixture(scope="module")
def detector(detector_run):
    return Logged(detector_run)


@pytest.fixture(params=["classifier", "detector"])
def logged(request):
    return request.getfixturevalue(request.param)


def tracker(run, url, history, **changes):
    config = run.config().updated(changes)
    trial = Trial(config=config, data="", folder=str(url), name="attention=ema seed=3", group="grid")
    return Tracker(trial, run.record(), history)


def test_curves_and_summary_equal_the_run_folder(logged):
    history, result = logged.run.history(), logged.run.json("result.json")
    assert logged.epochs == [1, 2]
    for row, expected in zip(logged.rows, history, strict=False):
        assert {name: row[name] for name in expected} == expected
    summary = {name: value for each in logged.all("summary") for name, value in each["update"].items()}
    assert {name: summary[name] for name in result} == result


@pytest.mark.parametrize("split", ["val", "test"])
def test_tables_and_charts_equal_the_scores(logged, split):
    scores = logged.run.json(f"{split}-scores.json")
    per_class = {row.pop("class"): row for row in logged.table(f"{split}/per_class")}
    assert {name: {k: v for k, v in row.items() if v is not None} for name, row in per_class.items()} == scores[
        "per_class"
    ]
    assert [row["nPredictions"] for row in logged.table(f"{split}/confusion_table")] == np.ravel(
        scores["confusion"]
    ).tolist()
    chart = f"{split}/{'roc' if logged.run.config().task == 'classify' else 'pr'}"
    points = logged.table(f"{chart}_table")
    for name, curve in scores["curves"].items():
        assert {axis: [row[axis] for row in points if row["class"] == name] for axis in curve} == curve
    assert chart in json.dumps(logged.all("config"))


def test_sample_photos_carry_their_predictions(classifier):
    row, classes = classifier.rows[-1], classifier.run.record().classes
    assert {Image.open(classifier.file(name)).size for name in row["val/samples.filenames"]} == {(64, 64)}
    kept = Predictions.load(classifier.run.folder, "val")
    captions = {
        f"{classes[each.argmax()]} {each.max():.2f} (true: {classes[label]})"
        for each, label in zip(kept.predicted, kept.labels, strict=True)
    }
    assert len(row["val/samples.captions"]) == 8
    assert set(row["val/samples.captions"]) <= captions


def test_box_overlays_lie_on_the_true_boxes(detector):
    layers = detector.rows[-1]["val/samples.all_boxes"]
    assert all(set(layer) == {"truth", "predictions"} for layer in layers)
    drawn = [
        box for layer in layers for box in json.loads(detector.file(layer["truth"]["path"]).read_text())["box_data"]
    ]
    true = np.concatenate(Predictions.load(detector.run.folder, "val").boxes)
    assert drawn
    for box in drawn:
        found = [*(box["position"][edge] * 64 for edge in ("minX", "minY", "maxX", "maxY")), box["class_id"]]
        assert np.isclose(true, found, atol=1e-3).all(axis=1).any()


def test_the_model_is_an_artifact_with_the_fingerprint_and_nothing_is_staged(logged):
    (artifact,) = logged.all("artifact")
    assert logged.run.record().identity["data"] in json.dumps(artifact["metadata"])
    (entry,) = artifact["manifest"]["contents"]
    assert entry["ref"] == f"file://{logged.folder}/model.safetensors"
    assert not [path for path in Path(os.environ["WANDB_DATA_DIR"]).rglob("*") if path.is_file()]


def test_a_continued_run_is_one_wandb_run_with_each_row_once(classifier, tmp_path):
    run = classifier.run
    first, second = run.history()
    broken = tracker(run, tmp_path, [first])
    broken.log(second | {"val/loss": 99})  # an epoch that its checkpoint did not outlive
    broken.finish(None, {})
    assert Logged(tmp_path).all("exit")[0]["exit_code"] == 1
    continued = tracker(run, tmp_path, [first])
    continued.log(second)
    continued.finish(None, {})
    logged = Logged(tmp_path)
    assert logged.described["run_id"] == classifier.described["run_id"]
    assert [row["val/loss"] for row in logged.rows] == [first["val/loss"], second["val/loss"]]


def test_config_groups_seeds_and_holds_no_list_or_password(classifier, tmp_path):
    tracker(classifier.run, tmp_path, [], **{"model.init": "sftp://ann:hunter2@store/run"}).finish(None, {})
    described = Logged(tmp_path).described
    assert (described["display_name"], described["run_group"]) == ("attention=ema seed=3", "grid")
    config = described["config"]["update"]
    assert (config["cell"], config["model"]["blocks"], config["model"]["init"]) == (
        "attention=ema",
        "1,1",
        "sftp://store/run",
    )
    assert config["data"]["fingerprint"] == classifier.run.record().identity["data"]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_run_on_a_url_keeps_its_wandb_files_there(classifier, tmp_path):
    remote = Folder.at(f"memory://{tmp_path.name}/run")
    for path in classifier.folder.iterdir():
        if path.is_file():
            remote.write(path.name, path.read_bytes())
    tracker(classifier.run, remote, classifier.run.history()).finish(classifier.run.json("result.json"), {})
    remote.fs.get(remote.url, str(tmp_path / "copy"), recursive=True)
    copy = Logged(tmp_path / "copy")
    assert copy.epochs == [1, 2]
    assert copy.table("val/per_class") == classifier.table("val/per_class")


def test_a_failure_inside_wandb_does_not_reach_the_run(classifier, tmp_path, caplog):
    shutil.copy(classifier.folder / "run.json", tmp_path)
    (tmp_path / "wandb").write_text("a file where W&B wants its folder")
    tracker(classifier.run, tmp_path, classifier.run.history()).finish(classifier.run.json("result.json"), {})
    assert "W&B failed" in caplog.text


def test_without_wandb_a_run_trains_and_keeps_what_sync_needs(packed_leaves, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "val/accuracy" in launch.train("incept-ema-densenet", packed_leaves.folder.url, tmp_path / "run", TINY)
    assert [path.name for path in (tmp_path / "run" / "wandb").iterdir()] == ["samples.json"]
    assert Card.read(Folder.at(tmp_path / "run")).name == "run"
    assert "W&B failed" not in caplog.text


def test_disabled_writes_nothing(classifier, tmp_path):
    tracker(classifier.run, tmp_path, classifier.run.history(), **{"wandb.mode": "disabled"}).finish({"epoch": 1}, {})
    assert not list(tmp_path.iterdir())
