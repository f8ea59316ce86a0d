import json

import numpy as np
import pytest
from fabricated import ACCURACY, in_memory, product
from scipy import stats

from leafgrid.launch.results import Results, Row
from leafgrid.launch.statistics import Ablation, Variant, ablation_table
from leafgrid.launch.statistics_bootstrap import bootstrap, weighted_score
from leafgrid.launch.statistics_methods import MOST_SEEDS, holm, paired_test, seeds_needed
from leafgrid.launch.statistics_text import conclusion
from leafgrid.storage import Folder
from leafgrid.trainer.box_metrics import score_boxes
from leafgrid.trainer.predictions import Predictions
from leafgrid.trainer.runs import Run, Status


def grid(blocks, seeds, replicate="train.seed"):
    return product({"model.attention": blocks, replicate: range(seeds)})


def table(results):
    header, rows = ablation_table(results)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


@pytest.mark.parametrize("replicate", ["train.seed", "data.fold"])
def test_intervals_and_paired_tests_equal_scipys(replicate):
    figures = np.random.default_rng(0).normal([[0.8], [0.83], [0.81]], 0.01, (3, 5))
    cells, order = grid(["none", "eca", "ema"], 5, replicate), np.random.default_rng(1).permutation(15)
    rows = table(in_memory([cells[at] for at in order], figures.ravel()[order], baseline=cells[0]))
    tests = {name: stats.ttest_rel(own, figures[0]) for name, own in (("eca", figures[1]), ("ema", figures[2]))}
    for name, own in zip(("none", "eca", "ema"), figures, strict=True):
        interval = stats.ttest_1samp(own, 0).confidence_interval()
        assert (rows[name][f"{ACCURACY} low"], rows[name][f"{ACCURACY} high"]) == pytest.approx(interval)
    for name, test in tests.items():
        assert (rows[name]["difference low"], rows[name]["difference high"]) == pytest.approx(
            test.confidence_interval()
        )
    assert rows["eca"]["p (Holm)"] == pytest.approx(2 * tests["eca"].pvalue)
    assert rows["ema"]["p (Holm)"] == pytest.approx(tests["ema"].pvalue)


def test_holm_steps_down_and_never_reorders():
    assert holm([0.04, 0.01, 0.03, 0.9, 0.005]) == pytest.approx([0.09, 0.04, 0.09, 0.9, 0.025])


@pytest.mark.parametrize(("seeds", "photos"), [(2, 160), (3, 160), (5, None)])
def test_equal_variants_are_told_apart_in_at_most_one_sweep_in_twenty(seeds, photos):
    random, cells, sweeps = np.random.default_rng(seeds), grid(list("abcdef"), seeds), 1500
    told = winners = 0
    for _ in range(sweeps):
        figures = 0.85 + random.normal(0, 0.01, seeds) + random.normal(0, 0.01, (6, seeds))
        figures = (figures * photos).round() / photos if photos else figures
        ablation = Ablation(in_memory(cells, figures.ravel()))
        told += any(each.verdict in ("better", "worse") for each in ablation.comparisons.values())
        winners += conclusion(ablation)[0].startswith("Winner")
    print(f"{seeds} seeds: a difference in {told / sweeps:.1%}, a winner in {winners / sweeps:.1%}")
    assert winners <= told <= stats.binom.ppf(0.99, sweeps, 0.05)
    assert photos or told > 0.025 * sweeps, "without ties, the test should use most of its 5%"


@pytest.mark.parametrize(("maximize", "up", "down"), [(True, "better", "worse"), (False, "worse", "better")])
def test_real_differences_get_their_verdict_in_the_metrics_direction(maximize, up, down):
    figures = np.random.default_rng(0).normal([[0.8], [0.9], [0.7], [0.8]], 0.005, (4, 4))
    results = in_memory(grid(["none", "up", "down", "same"], 4), figures.ravel(), maximize=maximize)
    verdicts = {name: row["verdict"] for name, row in table(results).items()}
    assert verdicts == {"none": "baseline", "up": up, "down": down, "same": "not distinguishable"}
    assert conclusion(Ablation(results))[0] == f"Winner on validation: {'up' if maximize else 'down'}."


def test_identical_differences_are_not_taken_for_certainty():
    assert paired_test([0.91, 0.93], [0.90, 0.92])[1] == pytest.approx(stats.ttest_ind([91, 93], [90, 92]).pvalue)
    assert paired_test([0.9] * 3, [0.8] * 3)[1] == stats.binomtest(3, 3).pvalue
    assert paired_test([0.9] * 3, [0.9] * 3)[1] == 1


def test_the_seeds_needed_are_the_fewest_that_find_the_difference_four_times_in_five():
    needed, random = seeds_needed(0.015, 0.01, 3), np.random.default_rng(0)

    def power(seeds):
        return (stats.ttest_1samp(random.normal(0.015, 0.01, (20_000, seeds)), 0, axis=1).pvalue < 0.05 / 3).mean()

    assert power(needed - 1) < 0.8 < power(needed)
    assert seeds_needed(0, 0.01, 1) > MOST_SEEDS
    assert seeds_needed(1, 1e-6, 1) == 2


def test_one_seed_cannot_tell_and_says_how_many_would(tmp_path):
    epochs = [0.78, 0.80, 0.79, 0.81, 0.80]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps({ACCURACY: each}) + "\n" for each in epochs))
    made = in_memory(grid(["none", "ema"], 1), [0.81, 0.83])
    results = Results(made.folder, made.sweep, [Row(Run(Folder.at(tmp_path)), r.values, r.status) for r in made.rows])
    row = table(results)["ema"]
    assert (row["verdict"], row["p (Holm)"], row["difference low"]) == ("cannot tell", None, None)
    assert row["seeds needed"] == seeds_needed(0.02, np.std(epochs, ddof=1) * 2**0.5, 1)
    assert f"about {row['seeds needed']} seeds" in conclusion(Ablation(results))[1]


def test_a_main_effect_averages_over_the_other_axes_within_each_seed():
    cells = product({"model.attention": ["none", "ema"], "optim.schedule": ["a", "b", "c"], "train.seed": range(4)})
    figures = np.random.default_rng(0).normal(0.8, 0.01, (2, 3, 4)) + np.array([0, 0.05])[:, None, None]
    effects = {(each.axis, each.value): each.comparison for each in Ablation(in_memory(cells, figures.ravel())).effects}
    assert list(effects) == [("model.attention", "ema"), ("optim.schedule", "b"), ("optim.schedule", "c")]
    test, attention = stats.ttest_rel(figures[1].mean(0), figures[0].mean(0)), effects["model.attention", "ema"]
    assert attention.difference.interval == pytest.approx(test.confidence_interval())
    assert (attention.p, attention.verdict) == (pytest.approx(3 * test.pvalue), "better")
    assert effects["optim.schedule", "c"].difference.mean == pytest.approx((figures[:, 2] - figures[:, 0]).mean())


def test_only_seeds_that_both_sides_finished_are_paired():
    running = Status("running", 0.5, {ACCURACY: 0.1})
    row = table(in_memory(grid(["none", "ema"], 3), [0.5, 0.8, 0.7, running, 0.82, 0.73]))["ema"]
    assert (row["runs"], row["difference"], row["note"]) == (2, pytest.approx(0.025), "best on validation; 1 running")


def test_a_trial_stopped_early_is_marked_and_never_averaged_or_chosen():
    stopped = {ACCURACY: 0.99, "train/stopped_early": 1, "train/epochs": 3}
    header, rows = ablation_table(in_memory(grid(["none", "ema"], 2), [0.8, 0.82, 0.7, stopped]))
    assert [[row[header.index(name)] for name in ("variant", ACCURACY, "verdict", "note")] for row in rows] == [
        ["none", pytest.approx(0.81), "baseline", "best on validation"],
        ["ema", 0.7, "cannot tell", "leaves out 1 stopped early"],
        ["ema", 0.99, "stopped early", "stopped after epoch 3"],
    ]


def test_test_figures_do_not_choose():
    outcomes = [{ACCURACY: 0.8, "test/accuracy": 0.99}, {ACCURACY: 0.81, "test/accuracy": 0.1}]
    assert Ablation(in_memory(grid(["none", "ema"], 1), outcomes)).best.name == "ema"


@pytest.mark.parametrize(("axis", "flagged"), [("cluster.workers", True), ("train.batch", False)])
def test_a_batchnorm_batch_that_nobody_asked_for_is_flagged(axis, flagged, capsys):
    results = in_memory(product({axis: [8, 16]}), [{ACCURACY: 0.8, "train/batchnorm_batch": n} for n in (8, 16)])
    results.print()
    assert ("BatchNorm batch 16" in table(results)["16"]["note"]) == flagged
    assert ("BatchNorm's batch differs" in capsys.readouterr().out) == flagged


def test_a_search_is_ranked_without_verdicts(capsys):
    cells = [{"optim.lr": rate} for rate in np.geomspace(1e-4, 1e-1, 30).tolist()]
    results = in_memory(cells, np.linspace(0.9, 0.5, 30), method="random", baseline={})
    assert {row["verdict"] for row in table(results).values()} == {""}
    results.print()
    printed = capsys.readouterr().out
    assert "Best on validation: 0.0001." in printed
    assert "10 more are in results.csv" in printed


def test_the_printed_table_fits_80_columns_and_gives_each_failures_cause(capsys, monkeypatch):
    cells = product({"variant": ["plain", "[bold]a-variant-with-a-very-long-name-indeed"], "train.seed": range(3)})
    outcomes = [{ACCURACY: each, "test/accuracy": 0.5} for each in (0.8, 0.81, 0.83, 0.82, 0.81)]
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "dumb")
    in_memory(cells, [*outcomes, Status("failed", 0.2, {}, "Training diverged.\nDetails")]).print()
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 80
    for whole in "0.8133 ± 0.0379", "not distinguishable", "run-5 failed: Training diverged.", "[bold]", "2/3":
        assert whole in printed


def answers(right, groups):
    labels = np.zeros(len(right), np.int64)
    return Predictions(np.arange(len(right)), groups, labels, list(np.eye(2)[1 - right.astype(int)]), [])


def test_the_bootstrap_agrees_with_scipys_and_pairs_variants_on_the_same_photos():
    right, first, second = np.random.default_rng(0).random(400) < 0.8, Variant("a", {}), Variant("b", {})
    same = {(): answers(right, np.arange(400))}
    spreads = bootstrap({first: same, second: same}, first)
    theirs = stats.bootstrap([right], np.mean, method="percentile", random_state=0).confidence_interval
    (own, _), (_, gap) = spreads[first], spreads[second]
    assert (own.value, own.low, own.high) == pytest.approx((right.mean(), *theirs), abs=0.006)
    assert (gap.low, gap.high) == (0, 0)


def test_copies_of_photos_do_not_narrow_the_bootstrap():
    right, variant = np.random.default_rng(0).random(100) < 0.8, Variant("a", {})
    once, copied = answers(right, np.arange(100)), answers(np.tile(right, 4), np.tile(np.arange(100), 4))
    assert bootstrap({variant: {(): once}}, None) == bootstrap({variant: {(): copied}}, None)


def test_a_draws_map_is_cocos_on_the_drawn_photos():
    random, true, found = np.random.default_rng(0), [], []
    for _ in range(30):
        corners = random.uniform(0, 80, (random.integers(4), 2))
        true.append(np.column_stack([corners, corners + 20, random.integers(3, size=len(corners))]).astype("f4"))
        near = np.repeat(true[-1], 2, axis=0)
        scores = np.sort(random.random(len(near)))[::-1]
        found.append(np.column_stack([near[:, :4] + random.normal(0, 3, (len(near), 4)), scores, near[:, 4]]))
    found = [each.astype("f4") for each in found]
    predictions = Predictions(np.arange(30), np.arange(30), np.zeros(30), found, true)
    draws = [np.arange(30), *random.integers(30, size=(3, 30))]
    weights = np.stack([np.bincount(draw, minlength=30) for draw in draws], axis=1).astype(float)
    expected = [
        score_boxes([(true[n][:, :4], true[n][:, 4].astype(int)) for n in draw], [found[n] for n in draw], "abc")
        for draw in draws
    ]
    assert weighted_score(predictions, weights) == pytest.approx([each.metrics["map50"] for each in expected])
