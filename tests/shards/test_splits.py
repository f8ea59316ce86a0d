import numpy as np
import pytest

from leafgrid.errors import UserError
from leafgrid.shards.splits import NONE, TEST, TRAIN, VAL, WITHDRAWN, assign_splits, parse_ratios

SEEDS = range(25)
SOURCES = [(NONE,), (TRAIN,), (TRAIN, TRAIN, VAL), (TRAIN, TRAIN, TEST), (TRAIN, TRAIN, VAL, TEST), (NONE, TRAIN, VAL)]


def random_set(seed, photos=600):
    """Labels, groups of about three photos, and source splits that ignore the groups."""
    rng = np.random.default_rng(seed)
    groups = rng.integers(photos // 3, size=photos)
    labels = rng.choice(4, photos, p=[0.4, 0.3, 0.2, 0.1])[groups]
    return labels, groups, rng.choice(SOURCES[seed % len(SOURCES)], photos)


def table(labels, places, count=3):
    return np.array([np.bincount(labels[places == place], minlength=labels.max() + 1) for place in range(count)])


def undivided(groups, places):
    return len(set(zip(groups, places, strict=True))) == len(set(groups))


@pytest.mark.parametrize(
    ("text", "shares"), [("7:2:1", (0.7, 0.2, 0.1)), ("80:20", (0.8, 0.2, 0)), (".5: .5:0", (0.5, 0.5, 0))]
)
def test_ratios_become_shares(text, shares):
    assert parse_ratios(text) == pytest.approx(shares)


@pytest.mark.parametrize("text", ["", "7", "7/2/1", "7:2:1:1", "0:1:1", "9:0:1", "7:2:-1", "nan:1", "inf:1"])
def test_bad_ratios_are_quoted_with_an_example(text):
    with pytest.raises(UserError, match=f"'{text}'.*7:2:1"):
        parse_ratios(text)


@pytest.mark.parametrize("folds", [0, 4])
def test_a_group_lands_in_one_split_and_fold_and_barred_photos_are_never_evaluated(folds):
    for seed in SEEDS:
        labels, groups, source = random_set(seed)
        barred = np.arange(len(labels)) % 50 == 0
        result = assign_splits(labels, groups, source_split=source, barred=barred, folds=folds, seed=seed)
        assert undivided(groups, result.split) and undivided(groups, result.fold)
        assert not result.leaky and not result.withdrawn.any()
        assert (result.split[barred] == TRAIN).all() and (result.fold[barred] == NONE).all()


def test_the_seed_alone_decides_a_new_split():
    labels, groups, _ = random_set(0)
    first, again, other = (assign_splits(labels, groups, seed=seed).split for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


def test_new_splits_are_stratified():
    for seed in SEEDS:
        labels, groups, _ = random_set(seed)
        counts = table(labels, assign_splits(labels, groups, seed=seed).split)
        assert np.abs(counts - np.outer([0.7, 0.2, 0.1], np.bincount(labels)))[VAL:].max() <= 2


def test_large_groups_of_mixed_classes_are_split_near_the_ratios():
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        labels, orchards = rng.integers(4, size=3000), rng.integers(30, size=3000)
        split = assign_splits(labels, orchards, seed=seed).split
        assert undivided(orchards, split)
        assert np.bincount(split) / 3000 == pytest.approx([0.7, 0.2, 0.1], abs=0.04)


def test_mending_leaks_keeps_each_splits_size_and_class_mix():
    for seed in SEEDS:
        labels, groups, _ = random_set(seed)
        source = np.random.default_rng(seed + 100).choice(3, len(labels), p=[0.6, 0.25, 0.15])
        result = assign_splits(labels, groups, source_split=source, seed=seed)
        assert np.abs(table(labels, result.split) - table(labels, source))[VAL:].max() <= 3
        assert (result.moved == (result.split != source)).all()


def test_splits_that_do_not_leak_are_left_alone():
    labels, groups, _ = random_set(0)
    assert (assign_splits(labels, groups, source_split=groups % 3).split == groups % 3).all()


def test_mending_moves_no_more_photos_than_it_must():
    groups = np.r_[0, 0, 0, 0, 1, 1, 1, 1, 2:22]
    source = np.array([TRAIN, VAL, VAL, VAL] + [TRAIN, TRAIN, TRAIN, VAL] + [TRAIN] * 15 + [VAL] * 5)
    assert np.flatnonzero(assign_splits(np.zeros(28), groups, source_split=source).moved).tolist() == [0, 7]


@pytest.mark.parametrize("keep_splits", [False, True])
@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({NONE: 100}, [70, 20, 10]),
        ({TRAIN: 100}, [70, 20, 10]),
        ({TRAIN: 60, VAL: 40}, [60, 40, 0]),
        ({TRAIN: 90, TEST: 10}, [70, 20, 10]),
        ({TRAIN: 5, VAL: 5, NONE: 90}, [75, 25, 0]),
    ],
)
def test_a_source_gains_only_the_splits_that_it_needs(given, sizes, keep_splits):
    source = np.repeat(list(given), list(given.values()))
    result = assign_splits(np.zeros(100), np.arange(100), source_split=source, keep_splits=keep_splits)
    assert np.bincount(result.split, minlength=3).tolist() == sizes
    assert (result.split[source > TRAIN] == source[source > TRAIN]).all()
    assert not result.moved.any()


def test_kept_splits_stay_and_are_marked_leaky_only_if_they_leak():
    labels, groups, source = random_set(4)
    result = assign_splits(labels, groups, source_split=source, keep_splits=True)
    assert (result.split == source).all() and result.leaky
    assert not assign_splits(labels, groups, source_split=groups % 3, keep_splits=True).leaky


def test_kept_splits_still_withdraw_barred_photos_from_evaluation():
    result = assign_splits([0, 1, 0], [0, 0, 1], source_split=[TRAIN, VAL, VAL], barred=[1, 1, 0], keep_splits=True)
    assert result.split.tolist() == [TRAIN, WITHDRAWN, VAL]
    assert result.withdrawn.tolist() == [False, True, False]


@pytest.mark.parametrize("folds", [0, 3])
def test_a_class_of_one_group_is_only_trained_on(folds):
    labels, groups = np.r_[np.zeros(30), np.ones(8)], np.r_[0:30, np.full(8, 30)]
    result = assign_splits(labels, groups, folds=folds)
    assert (result.split[30:] == TRAIN).all() and (result.fold[30:] == NONE).all()


def test_a_tiny_set_gets_validation_whenever_a_class_can_spare_a_group():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        groups = rng.integers(5, size=rng.integers(1, 12))
        labels = rng.integers(4, size=5)[groups]
        split = assign_splits(labels, groups, ratios=tuple(rng.dirichlet([3, 1, 1])), seed=seed).split
        assert set(labels[split == TRAIN]) == set(labels)
        assert (split == VAL).any() == (len(set(groups)) > len(set(labels)))


def test_folds_are_stratified_replace_val_and_leave_test_alone():
    for seed in SEEDS:
        labels, groups, _ = random_set(seed)
        source = np.array([TRAIN, TRAIN, TRAIN, VAL, TEST])[groups % 5]
        result = assign_splits(labels, groups, source_split=source, folds=5, seed=seed)
        assert (result.split == np.where(source == TEST, TEST, TRAIN)).all()
        assert ((result.fold == NONE) == (source == TEST)).all()
        assert np.ptp(table(labels, result.fold, 5), axis=0).max() <= 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "2 or more"),
        ({"folds": 9}, "fewer folds"),
        ({"folds": 2, "earlier_split": [TRAIN, TRAIN, TRAIN, VAL]}, "new folder"),
        ({"folds": 0, "earlier_split": TRAIN, "earlier_fold": [0, 1, 0, 1]}, "new folder"),
        ({"folds": 3, "earlier_split": TRAIN, "earlier_fold": [0, 1, 0, 1]}, "new folder"),
    ],
)
def test_impossible_folds_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        assign_splits(np.zeros(4), np.arange(4), **options)


@pytest.mark.parametrize("folds", [0, 3])
def test_growing_never_moves_an_old_photo_and_never_leaks(folds):
    for seed in SEEDS:
        labels, groups, source = random_set(seed)
        rng = np.random.default_rng(seed)
        split, fold = np.full((2, len(labels)), NONE)
        for size in (200, 400, 600):
            for joined, into in rng.choice(groups, (10, 2)):
                groups[groups == joined] = into
            old_split, old_fold = split[:size], fold[:size]
            result = assign_splits(
                labels[:size],
                groups[:size],
                source_split=source[:size],
                earlier_split=old_split,
                earlier_fold=old_fold,
                folds=folds,
                seed=size,
            )
            changed = (old_split != NONE) & ((result.split != old_split) | (result.fold != old_fold))
            assert (changed == result.withdrawn).all()
            assert (result.split == np.where(old_split == TRAIN, TRAIN, WITHDRAWN))[changed].all()
            assert (result.fold[changed] == NONE).all()
            placed = result.split != WITHDRAWN
            assert undivided(groups[:size][placed], (10 * result.split + result.fold)[placed])
            split[:size], fold[:size] = result.split, result.fold


def test_growing_keeps_the_ratios():
    earlier = np.r_[assign_splits(np.zeros(100), np.arange(100)).split, np.full(100, NONE)]
    split = assign_splits(np.zeros(200), np.arange(200), earlier_split=earlier).split
    assert np.bincount(split).tolist() == [140, 40, 20]


@pytest.mark.parametrize(("seen", "unseen"), [(TRAIN, VAL), (TRAIN, TEST), (VAL, TEST)])
def test_a_new_photo_that_links_two_splits_withdraws_the_less_seen_one(seen, unseen):
    result = assign_splits([0, 0, 0], [5, 5, 5], earlier_split=[seen, unseen, NONE])
    assert result.split.tolist() == [seen, WITHDRAWN, seen]
    assert result.withdrawn.tolist() == [False, True, False]
