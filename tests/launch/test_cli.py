import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import TINY, cli, words

from leafgrid import launch
from leafgrid.launch.cli import main
from leafgrid.models.detectors.interface import Detections
from leafgrid.models.registry import build_model
from leafgrid.storage import Folder
from leafgrid.trainer.runs import Run


@pytest.fixture
def run(monkeypatch, capfd):
    """The CLI in this process. Returns its exit status, standard output and standard error."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["leafgrid", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capfd.readouterr()

    return call


def test_help_imports_nothing_heavy():
    script = "import sys, leafgrid.launch.cli; print(*{'torch', 'numpy', 'pydantic', 'ray'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.strip() == b""
    assert "sweep" in cli("--help").stdout


def test_a_command_that_imports_timm_ends_quietly():
    assert cli("models").stderr == ""


@pytest.mark.parametrize("command", [("train", "incept-ema-densenet"), ("sweep", "densenet-ablation")])
@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["train.epoch=3"], "Did you mean 'train.epochs'"),
        (["train.epochs=many"], "train.epochs='many'"),
        (["optim.schedule=cosin"], "Did you mean 'cosine'"),
        (["model.attention_at=stage9"], "stage9"),
        (["cluster.workers=4096", "train.batch=65536"], "cluster.workers=4096 cannot fit"),
        (["--data", "no/such/folder"], "does not exist"),
        (["--data", "empty"], "empty"),
        (["--address", "127.0.0.1:1"], "No Ray cluster answers"),
        (["--out", "/proc/run"], "Cannot write to /proc"),
        (["--detach"], "--address"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(run, leaves, tmp_path, monkeypatch, command, extra, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    status, out, error = run(*command, "--data", leaves, "--out", "out", *extra)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not (tmp_path / "out").exists()


def test_a_varied_key_cannot_be_overridden_and_a_used_folder_is_not_written_to(run, leaves, tmp_path):
    sweep = "sweep", "attention-x-schedule", "--data", leaves, "--out", tmp_path
    assert "varies model.attention" in run(*sweep, "model.attention=se")[2]
    (tmp_path / "thesis.tex").touch()
    assert "already holds something else" in run(*sweep)[2]


def test_a_detector_needs_boxes(run, leaves, tmp_path):
    assert "needs boxes" in run("train", "yolov5-cbam-c3tr", "--data", leaves, "--out", tmp_path / "out")[2]


def test_pixels_that_pack_threw_away_are_never_made_up(run, leaves, tmp_path):
    launch.pack(leaves, tmp_path / "small", launch.PackOptions(max_side=32))
    status, _, error = run("train", "incept-ema-densenet", "--data", tmp_path / "small", "--out", tmp_path / "out")
    assert status == 2 and "--max-side" in error
    plan = launch.plan_sweep(
        "attention-x-schedule", leaves, tmp_path / "out", {"data.size": 48}, options=launch.PackOptions(max_side=32)
    )
    assert plan.ground.packed.split("train").index["width"].min() >= 48


def test_a_dry_run_lists_the_trials_and_writes_nothing(run, leaves, tmp_path):
    arguments = "--data", leaves, "--out", tmp_path / "out", "--dry-run", "--json", "--seeds", 2, *words(TINY)
    plan = json.loads(run("sweep", "attention-x-schedule", *arguments)[1])
    assert len(plan["trials"]) == plan["to_train"] == 12
    assert plan["seconds"] > 0 and plan["placement"]
    assert not (tmp_path / "out").exists()


def test_models_are_listed_with_computed_sizes(run):
    rows = {row["name"]: row for row in json.loads(run("models", "--json")[1])}
    assert rows["yolov5s"]["parameters"] == 7_276_605
    assert rows["resnet50"]["flops"] == pytest.approx(8.2e9, rel=0.01)


def test_predict_agrees_with_eval_and_reports_an_unreadable_photo(run, classifier_run, packed_leaves, leaves, tmp_path):
    sources = [sample["source"] for sample in packed_leaves.split("test").samples()]
    for source in sources:
        (tmp_path / source).parent.mkdir(exist_ok=True)
        shutil.copy(leaves / source, tmp_path / source)
    (tmp_path / "broken.jpg").write_text("not a photo")
    status, out, error = run("predict", classifier_run, tmp_path, "--json")
    assert status == 2 and "broken.jpg" in error
    lines = [json.loads(line) for line in out.splitlines()]
    loss = np.mean([-np.log(line["scores"][line["path"].split("/")[-2]]) for line in lines])
    scores = json.loads(run("eval", classifier_run, "--data", packed_leaves.folder.url, "--json")[1])
    assert (len(lines), loss) == (scores["test/photos"], pytest.approx(scores["test/loss"], abs=2e-3))


def test_eval_on_another_set_leaves_out_copies_of_training_photos(classifier_run, packed_leaves, leaves, tmp_path):
    for split in "train", "test":
        for sample in packed_leaves.split(split).samples()[:10]:
            target = tmp_path / sample["source"].upper()
            target.parent.mkdir(exist_ok=True)
            Image.open(leaves / sample["source"]).transpose(Image.Transpose.TRANSVERSE).save(target, quality=92)
    scores = launch.eval(classifier_run, tmp_path).flat()
    assert (scores["test/copies_left_out"], scores["test/photos"]) == (10, min(10, len(packed_leaves.split("test"))))


def test_a_fold_is_scored_on_photos_that_it_did_not_train_on(leaves, tmp_path):
    options = launch.PackOptions(folds=3)
    result = launch.train("incept-ema-densenet", leaves, tmp_path / "run", TINY | {"data.fold": 2}, options=options)
    scored = launch.eval(tmp_path / "run", leaves, "val")
    assert scored.flat()["val/loss"] == pytest.approx(result["val/loss"], abs=1e-3)
    assert scored.photos + launch.eval(tmp_path / "run", leaves, "train").photos == 90


@pytest.mark.parametrize("seed", range(4))
def test_predicted_boxes_come_back_in_the_photos_own_pixels(detector_run, tmp_path, monkeypatch, seed):
    """The network is replaced by one that finds the red patch, so that only the geometry around it is on trial."""

    def detect(self, outputs, confidence, limit):
        rows, columns = torch.nonzero(outputs[0][0, 0] - outputs[0][0, 1] > 0, as_tuple=True)
        box = torch.tensor([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]).float()
        return [Detections(box, torch.ones(1), torch.zeros(1, dtype=torch.int64))]

    kind = type(build_model(Run(Folder.at(detector_run)).config().model, 1, 64))
    monkeypatch.setattr(kind, "forward", lambda self, images: [images])
    monkeypatch.setattr(kind, "detect", detect)
    rng = np.random.default_rng(seed)
    size = rng.integers(500, 1600, 2)
    box = np.concatenate([size * rng.uniform(0.05, 0.4, 2), size * rng.uniform(0.6, 0.95, 2)]).astype(int).tolist()
    photo, exif = Image.new("RGB", size.tolist(), (0, 200, 0)), Image.Exif()
    photo.paste((200, 0, 0), box)
    if seed % 2:
        photo, exif[0x0112] = photo.transpose(Image.Transpose.ROTATE_90), 6
    photo.save(tmp_path / "photo.jpg", exif=exif)
    (prediction,) = launch.predict(detector_run, tmp_path / "photo.jpg", pictures=tmp_path / "pictures")
    assert prediction.boxes[0].xyxy == pytest.approx(box, abs=size.max() / 64)
    assert Image.open(tmp_path / "pictures/photo.jpg.jpg").size == tuple(size)


def test_inspect_counts_and_draws(run, lesions, tmp_path):
    status, out, _ = run("inspect", lesions, "--picture", tmp_path / "batch.png", "data.size=64")
    assert status == 0 and "box side" in out and "synthetic" in out
    assert Image.open(tmp_path / "batch.png").size == (256, 256)
