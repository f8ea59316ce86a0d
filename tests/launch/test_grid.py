import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import TINY

from leafgrid import launch
from leafgrid.errors import UserError
from leafgrid.launch.files import built_in
from leafgrid.launch.grid import EarlyTerminate, load_grid
from leafgrid.launch.space import read_space
from leafgrid.trainer.preflight import check_configs
from leafgrid.trainer.runs import Stopping
from leafgrid.trainer.stopping import outclassed

HEAD = "recipe: incept-ema-densenet\n"
GRID = HEAD + "parameters:\n  model.attention: {values: [none, eca]}\n"


@pytest.fixture
def written(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "sweep.yaml").write_text(text, encoding)
        return tmp_path / "sweep.yaml"

    return write


@pytest.mark.parametrize("name", built_in("sweep"))
def test_every_built_in_sweep_can_be_trained(name):
    grid = load_grid(name, {})
    cells = grid.cells()
    check_configs([cell.config for cell in cells])
    assert len({cell.config.model_dump_json() for cell in cells}) == len(cells) >= 6
    assert any(grid.baseline(cells).items() <= cell.values.items() for cell in cells)


def test_a_file_written_for_wandb_needs_only_a_recipe(written):
    text = """
program: train.py
method: random
metric: {name: val_acc, goal: maximize}
run_cap: 30
early_terminate: {type: hyperband, min_iter: 2}
parameters:
  learning_rate: {distribution: log_uniform_values, min: 1e-4, max: 1e-2}
  batch_size: {distribution: q_log_uniform_values, q: 8, min: 16, max: 64}
  epochs: {value: 7}
  model:
    parameters:
      attention: {values: [None, ECA], probabilities: [0.5, 0.5]}
"""
    grid = load_grid(written(HEAD + text), {})
    configs = [cell.config for cell in grid.cells()]
    assert (grid.metric, len(configs), grid.early.rungs(7)) == ("val/accuracy", 30, [2, 6])
    assert all(
        1e-4 <= each.optim.lr <= 1e-2 and each.train.batch % 8 == 0 and each.train.epochs == 7 for each in configs
    )
    assert {each.model.attention for each in configs} == {"none", "eca"}
    assert [cell.config for cell in load_grid(written(HEAD + text.replace("30", "40")), {}).cells()][:30] == configs


@pytest.mark.parametrize(
    ("spec", "low", "median", "high"),
    [
        ({"min": 1, "max": 3}, 1, 2, 3),
        ({"min": 1.0, "max": 2}, 1, 1.5, 2),
        ({"distribution": "log_uniform", "min": math.log(1e-4), "max": math.log(1e-2)}, 1e-4, 1e-3, 1e-2),
        ({"distribution": "log_uniform_values", "min": 1e-4, "max": 1e-2}, 1e-4, 1e-3, 1e-2),
        ({"distribution": "inv_log_uniform", "min": math.log(1e2), "max": math.log(1e4)}, 1e-4, 1e-3, 1e-2),
        ({"distribution": "q_uniform", "min": 0, "max": 1, "q": 0.25}, 0, 0.5, 1),
    ],
)
def test_distributions_are_wandbs(spec, low, median, high):
    ((_, parameter),) = read_space({"optim.lr": spec})
    assert sorted(map(parameter.at, (0, 0.5, 1))) == pytest.approx([low, median, high], rel=1e-3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_cells(written, encoding):
    expected = load_grid(written(GRID), {}).cells()
    assert load_grid(written(GRID.title().replace("\n", "\r\n"), encoding), {}).cells() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GRID + "  model.attention: {values: [se]}\n", "line 4: 'model.attention' is given twice"),
        (GRID + "  optim.lr: {min: 0.1, max: 0.2}\n", "optim.lr is a range"),
        (GRID + "  optim.lr: {distribution: beta, a: 1}\n", "`a` is not supported"),
        (GRID + "  optim.rate: {values: [1]}\n", "Unknown key 'optim.rate'"),
        (GRID + "  data.balance:\n", "line 4: 'data.balance' has no value"),
        (GRID + "method: custom\n", "method: custom` is not supported"),
        (GRID + "controller: {type: local}\n", "Unknown sweep key 'controller'"),
        (GRID + "metric: {name: val/loss, target: 0.1}\n", "`metric.target` is not supported"),
        (GRID + "metric: {name: test/accuracy}\n", "may not be ranked by test/accuracy"),
        (GRID + "baseline: {model.attention: se}\n", "not in the sweep"),
        (GRID + "  train.seed: {min: 0, max: 9000}\n", "18,002 trials"),
        (GRID.removeprefix(HEAD), "Add the recipe"),
        (HEAD + "\tparameters: 3", "line 2"),
    ],
)
def test_what_is_wrong_or_unsupported_is_refused_by_name(written, leaves, tmp_path, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        launch.sweep(written(text), leaves, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_grown_grid_keeps_its_runs_and_new_labels_or_plugins_give_new_ones(written, leaves, tmp_path):
    source = shutil.copytree(leaves, tmp_path / "leaves")
    (tmp_path / "plugin.py").write_text("")

    def folders(text):
        plan = launch.plan_sweep(written(text + "plugin: plugin.py\n"), source, tmp_path / "out", TINY)
        plan.save()
        for trial in plan.trials:
            plan.ground.prepare(trial)
        return {trial.folder for trial in plan.trials}

    first = folders(GRID)
    grown = folders(GRID + "  train.seed: {values: [0, 1]}\n")
    assert first < grown and len(grown) == 4
    (tmp_path / "plugin.py").write_text("# edited\n")
    edited = folders(GRID)
    one, other = sorted(path for path in source.iterdir() if path.is_dir())[:2]
    shutil.move(min(one.iterdir()), other / "corrected.jpg")
    assert len(first | edited | folders(GRID)) == 6


def test_successive_halving_keeps_the_best_and_spends_under_half(tmp_path):
    rungs = EarlyTerminate(min_iter=1).rungs(27)
    assert rungs == EarlyTerminate(max_iter=27, s=3).rungs(27) == [1, 3, 9]
    rule = Stopping(metric="val/loss", maximize=False, rungs=rungs, eta=3, folder=str(tmp_path))

    def epochs(loss):
        return next((n for n in range(27) if outclassed(rule, str(loss), [{"val/loss": float(loss)}] * n)), 27)

    spent = {loss: epochs(loss) for loss in np.random.default_rng(0).permutation(24)}
    assert spent[0] == 27
    assert sum(spent.values()) < 24 * 27 / 2
    assert {loss: epochs(loss) for loss in spent} == spent


def test_the_plugin_in_the_docs_trains(packed_leaves, tmp_path):
    page = (Path(__file__).parents[2] / "docs/plugins.md").read_text()
    plugin, sweep = (re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "yaml"))
    assert len(plugin.strip().splitlines()) < 15
    (tmp_path / "mine.py").write_text(plugin)
    (tmp_path / "sweep.yaml").write_text(sweep)
    config = load_grid(tmp_path / "sweep.yaml", TINY).cells()[-1].config
    assert (config.model.attention, config.optim.schedule) == ("gate", "sqrt")
    result = launch.train("incept-ema-densenet", packed_leaves.folder.url, tmp_path / "run", config.flat())
    assert result["train/epochs"] == 2
