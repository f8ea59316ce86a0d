import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from leafgrid.shards.loading.sampler import WINDOW_BLOCKS, plan_epoch, split_evenly

counts, batches, seeds = st.integers(1, 20_000), st.integers(1, 300), st.integers(0, 2**32 - 1)


@given(counts, batches, seeds)
def test_no_sample_comes_twice_and_less_than_a_batch_sits_out(count, batch, seed):
    order = plan_epoch(count, batch, seed, epoch=3).order
    assert len(np.unique(order)) == order.size > count - batch
    assert order.min() >= 0 and order.max() < count
    assert order.shape[1] == min(batch, count)


def test_the_plan_is_a_function_of_seed_and_epoch():
    first, again, later, other = (plan_epoch(5000, 32, *key).order for key in ((0, 0), (0, 0), (0, 1), (1, 0)))
    assert (first == again).all()
    assert (first != later).mean() > 0.99 < (first != other).mean()


def test_every_sample_gets_its_turn_over_a_few_epochs():
    assert len(np.unique([plan_epoch(100, 32, 0, epoch).order for epoch in range(5)])) == 100


@given(st.integers(0, 1000), st.integers(1, 70))
def test_shares_cover_everything_once_and_evenly(count, parts):
    pieces = [range(count)[share] for share in split_evenly(count, parts)]
    assert [item for piece in pieces for item in piece] == list(range(count))
    assert max(map(len, pieces)) - min(map(len, pieces)) <= 1


def test_a_rank_touches_little_more_than_its_share_of_the_blocks():
    plan = plan_epoch(100_000, 64, 0, 0)
    for lanes in split_evenly(64, 3):
        own = plan.order[:, lanes]
        assert len(np.unique(own // plan.block)) * plan.block < 1.05 * own.size


@given(seeds)
def test_mosaic_partners_come_from_the_lanes_own_window(seed):
    plan = plan_epoch(3000, 8, seed, 0)
    window = plan.block * WINDOW_BLOCKS
    step = seed % len(plan.order)
    for lane, partners in enumerate(plan.partners(step, 3)):
        assert set(partners) <= set(plan.order[step - step % window :][:window, lane])


def test_weights_balance_the_classes():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [900, 90, 10]))
    order = plan_epoch(1000, 20, 0, 0, 1 / np.bincount(labels)[labels]).order
    assert np.abs(np.bincount(labels[order].ravel()) - 1000 / 3).max() < 25
    assert set(np.flatnonzero(labels > 0)) <= set(order.ravel())
