import contextlib
import json
import os
import shutil
import signal
import subprocess
import threading

import numpy as np
import pytest
import torch
from support import LEAFGRID, TINY, wait_for, words

from leafgrid import launch
from leafgrid.config import Config
from leafgrid.errors import Interrupted, RunError, UserError
from leafgrid.shards.transforms.pipeline import Batch
from leafgrid.storage import Folder
from leafgrid.trainer import lease
from leafgrid.trainer.classification import Classification
from leafgrid.trainer.engine.distributed import Group
from leafgrid.trainer.engine.engine import Engine
from leafgrid.trainer.runs import Run

RECIPE = "incept-ema-densenet"
PLUGIN = """
import os, signal, torch
from leafgrid.models.attention import ATTENTION

class Faulty(torch.nn.Module):
    steps = 0

    def __init__(self, channels):
        super().__init__()
        self.dropout = torch.nn.Dropout(0.2)

    def forward(self, x):
        if self.training and not x.is_meta:
            Faulty.steps += 1
            if Faulty.steps == int(os.environ.get("KILL_AT", 0)):
                os.kill(os.getpid(), signal.SIGKILL)
            if len(x) > int(os.environ.get("FITS", 99)):
                raise torch.OutOfMemoryError("CUDA out of memory")
        return self.dropout(x)

ATTENTION["faulty"] = Faulty
"""


@pytest.fixture
def faulty(tmp_path):
    (tmp_path / "faulty.py").write_text(PLUGIN)
    return TINY | {"plugin": str(tmp_path / "faulty.py"), "model.attention": "faulty", "model.attention_at": "stage1"}


def rows(run):
    timed = ("train/seconds", "train/images_per_s", "train/data_wait")
    return [pytest.approx({k: v for k, v in row.items() if k not in timed}) for row in Run(Folder.at(run)).history()]


def test_a_run_killed_in_mid_epoch_ends_on_the_same_weights(packed_leaves, faulty, tmp_path):
    data, settings = packed_leaves.folder.url, faulty | {"train.checkpoint_minutes": 1e-9, "train.average": 0.9}
    command = [LEAFGRID, "train", RECIPE, "--data", data, "--out", tmp_path / "killed", *words(settings)]
    assert subprocess.run(command, env=os.environ | {"KILL_AT": "8"}).returncode == -signal.SIGKILL
    assert json.loads((tmp_path / "killed/checkpoint.json").read_text())["step"] in (6, 7)  # of 4 an epoch
    for name in "killed", "whole":
        launch.train(RECIPE, data, tmp_path / name, settings)
    for name in "checkpoint-8.safetensors", "model.safetensors":
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert [row.expected for row in rows(tmp_path / "killed")] == rows(tmp_path / "whole")
    assert not list((tmp_path / "killed").glob("lease-*"))


def test_a_signal_saves_and_stops_and_a_second_writer_is_refused(packed_leaves, tmp_path):
    arguments = RECIPE, packed_leaves.folder.url, tmp_path / "run", TINY | {"train.epochs": 5000}
    refusals = []

    def interrupt():
        wait_for((tmp_path / "run/checkpoint.json").exists)
        try:
            launch.train(*arguments)
        except UserError as error:
            refusals.append(str(error))
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=interrupt).start()
    with pytest.raises(Interrupted):
        launch.train(*arguments)
    assert "is being trained by" in refusals[0]
    assert launch.status(tmp_path / "run").rows[0].status.state == "interrupted"


def test_a_finished_run_is_not_redone_and_another_is_refused_with_the_difference(classifier_run, packed_leaves):
    before = (classifier_run / "model.safetensors").stat().st_mtime_ns
    result = launch.train(RECIPE, packed_leaves.folder.url, classifier_run, TINY | {"train.zero": 1})
    assert result == json.loads((classifier_run / "result.json").read_text())
    with pytest.raises(UserError, match=r"(?s)optim.lr: 0.001 there, 0.1 here.*model.init="):
        launch.train(RECIPE, packed_leaves.folder.url, classifier_run, TINY | {"optim.lr": 0.1})
    assert (classifier_run / "model.safetensors").stat().st_mtime_ns == before


def test_the_result_is_the_best_epochs_and_eval_repeats_it(classifier_run, packed_leaves):
    result = json.loads((classifier_run / "result.json").read_text())
    assert result["val/accuracy"] == max(row.expected["val/accuracy"] for row in rows(classifier_run))
    for split in "val", "test":
        again = launch.eval(classifier_run, packed_leaves.folder.url, split).flat()
        assert again[f"{split}/loss"] == pytest.approx(result[f"{split}/loss"], abs=1e-3)


@pytest.mark.parametrize("balance", ["none", "sample", "weights"])
def test_a_set_smaller_than_a_batch_trains_with_a_class_missing_from_validation(leaves, tmp_path, balance):
    for folder, count in zip(sorted(path for path in leaves.iterdir() if path.is_dir()), (6, 4, 1), strict=False):
        (tmp_path / "few" / folder.name).mkdir(parents=True)
        for photo in sorted(folder.iterdir())[:count]:
            shutil.copy(photo, tmp_path / "few" / folder.name)
    result = launch.train(
        RECIPE, tmp_path / "few", tmp_path / "run", TINY | {"train.batch": 64, "data.balance": balance}
    )
    assert result["train/batchnorm_batch"] < 11
    assert np.isfinite([result[f"val/{name}"] for name in ("loss", "accuracy", "f1", "auc", "fpr")]).all()


def test_a_diverging_run_ends_as_failed(packed_leaves, tmp_path):
    with pytest.raises(RunError, match="diverged"):
        launch.train(RECIPE, packed_leaves.folder.url, tmp_path / "run", TINY | {"optim.lr": 1e30})
    assert "diverged" in launch.status(tmp_path / "run").rows[0].status.error


def test_running_out_of_memory_accumulates_and_is_recorded(packed_leaves, faulty, tmp_path, monkeypatch):
    monkeypatch.setenv("FITS", "4")
    assert launch.train(RECIPE, packed_leaves.folder.url, tmp_path / "run", faulty)["train/batchnorm_batch"] == 4
    monkeypatch.setenv("FITS", "0")
    with pytest.raises(RunError, match="Out of GPU memory"):
        launch.train(RECIPE, packed_leaves.folder.url, tmp_path / "never", faulty)


def test_a_plugin_in_a_strangers_run_is_not_run_until_it_is_trusted(packed_leaves, faulty, tmp_path, monkeypatch):
    launch.train(RECIPE, packed_leaves.folder.url, tmp_path / "run", faulty)
    monkeypatch.setenv("LEAFGRID_CACHE", str(tmp_path / "another-user"))
    with pytest.raises(UserError, match="leafgrid trust"):
        launch.eval(tmp_path / "run", packed_leaves.folder.url)
    launch.trust(tmp_path / "run")
    assert launch.eval(tmp_path / "run", packed_leaves.folder.url).photos == len(packed_leaves.split("test"))


def test_accumulation_gives_the_whole_batchs_step_and_averaging_its_formula():
    def trained(**train):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 3))
        batch = Batch(torch.randn(7, 3, 2, 2), torch.zeros(7, 1, 4), torch.randint(3, (7, 1)))
        config = Config().updated({"optim.name": "sgd", "train": train | {"precision": "fp32"}})
        before = model[1].weight.detach().clone()
        with contextlib.closing(Engine(model, Classification(), config, Group.alone())) as engine:
            loss = engine.step(batch, torch.tensor(0.1), torch.tensor(0.1), engine.group.sum).losses
            return before, engine.evaluated()[1].weight, loss

    before, after, loss = trained()
    torch.testing.assert_close(trained(accumulation=3)[1:], (after, loss))
    torch.testing.assert_close(trained(average=0.9)[1], 0.9 * before + 0.1 * after)


def test_of_many_claimants_one_holds_the_lease(tmp_path):
    start, end, held = threading.Barrier(6), threading.Barrier(6), []

    def claim():
        start.wait()
        try:
            with lease.hold(Folder.at(tmp_path)) as name:
                held.append(name)
                end.wait()
        except lease.Busy:
            end.wait()

    threads = [threading.Thread(target=claim) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(held) == 1
    assert not list(tmp_path.iterdir())


def test_an_expired_lease_is_taken_over_and_its_holder_may_not_commit(tmp_path):
    folder, other = Folder.at(tmp_path), {"host": "elsewhere", "pid": 1, "started": 0}
    folder.write("lease-old.json", json.dumps(other | {"expires": 1e12}))
    with pytest.raises(lease.Busy, match="elsewhere"), lease.hold(folder):
        pass
    folder.write("lease-old.json", json.dumps(other | {"expires": 0}))
    with lease.hold(folder), pytest.raises(RunError, match="taken over"):
        lease.confirm(folder, "lease-old.json")
