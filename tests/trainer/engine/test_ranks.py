"""Two real ranks on DeepSpeed, with a batch of seven that they cannot share evenly."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

stages = pytest.mark.parametrize("stage", range(4))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, packed_lesions, detector_run):
    folder = tmp_path_factory.mktemp("ranks")
    script = [sys.executable, Path(__file__).with_name("ranks.py")]
    ranks = [subprocess.Popen([*script, rank, "2", folder, packed_lesions.folder.url, detector_run]) for rank in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


def assert_same(folder, ours, expected, tolerance=0.0, only=""):
    ours, expected = load_file(folder / ours), load_file(folder / expected)
    names = [name for name in expected if name.startswith(only) and "num_batches" not in name]
    assert len(names) > 20
    torch.testing.assert_close({n: ours[n] for n in names}, {n: expected[n] for n in names}, atol=tolerance, rtol=0)


@stages
def test_each_stage_gives_plain_ddps_weights(folder, stage):
    assert_same(folder, f"stage{stage}", "ddp", 2e-6)


@stages
def test_each_stage_accumulates_alike(folder, stage):
    assert_same(folder, f"accumulated{stage}", "accumulated0", 2e-6, "model/")


@stages
def test_a_resumed_run_ends_on_the_same_bits(folder, stage):
    assert_same(folder, f"resumed{stage}", f"whole{stage}")


@stages
def test_frozen_weights_stay_and_such_a_run_resumes(folder, stage):
    trained, frozen = load_file(folder / f"frozen{stage}"), load_file(folder / "frozen-start")
    assert frozen and all(torch.equal(weight, trained[name]) for name, weight in frozen.items())
    assert not any(torch.equal(weight, load_file(folder / f"half{stage}")[name]) for name, weight in frozen.items())
    assert_same(folder, f"frozen-resumed{stage}", f"frozen{stage}")


@stages
def test_a_checkpoint_loads_whole_into_another_stage(folder, stage):
    assert_same(folder, f"moved{stage}", f"half{stage}")


@stages
@pytest.mark.parametrize("part", ["model/", "optimizer/"])
def test_a_step_that_is_not_finite_on_one_rank_changes_nothing(folder, stage, part):
    assert_same(folder, f"poisoned{stage}", f"half{stage}", only=part)


def test_evaluation_does_not_depend_on_the_number_of_ranks(folder):
    shared, alone, same_predictions = json.loads((folder / "scores.json").read_text())
    assert shared == alone
    assert same_predictions


@pytest.mark.parametrize("suffix", ["", "-deferred"])
def test_graphs_between_collectives_give_the_eager_bits(folder, suffix):
    assert json.loads((folder / "replayed.json").read_text())[f"replayed{suffix}"] == 3
    assert_same(folder, f"replayed{suffix}", f"eager{suffix}")


@stages
def test_a_scaled_and_clipped_fp16_step_is_close_to_the_fp32_step(folder, stage):
    start, actual, expected = (load_file(folder / name) for name in ("start", f"fp16-{stage}", "fp32"))
    names = [name for name in start if name.startswith("model/") and name.endswith(("weight", "bias"))]
    actual, expected = (torch.cat([(state[n] - start[n]).flatten() for n in names]) for state in (actual, expected))
    assert (actual - expected).norm() < 0.1 * expected.norm()
