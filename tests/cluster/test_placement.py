import pytest
from hypothesis import given
from hypothesis import strategies as st

from leafgrid.cluster.placement import Node, place, this_machine
from leafgrid.config import Config
from leafgrid.errors import UserError
from leafgrid.trainer.estimate import step_bytes

GB = 2**30


def placed(nodes, trials, need=0, **cluster):
    placement = place([Config().updated({"cluster": cluster})], nodes, trials, need)
    return placement.concurrent, placement.most, placement.cores, placement.gpus


def test_cores_are_shared_among_the_trials_that_fit():
    machine = [Node(16, 0, 64 * GB)]
    assert placed(machine, 100) == (16, 1, 1, 0)
    assert placed(machine, 3) == (3, 1, 5, 0)
    assert placed(machine, 100, need=20 * GB) == (2, 1, 8, 0)
    assert placed(machine, 100, workers=2, concurrent=2) == (2, 2, 4, 0)


def test_small_trials_share_a_gpu_and_ranks_never_do():
    cluster = [Node(4, 0, 8 * GB), Node(32, 4, 40 * GB), Node(32, 4, 40 * GB)]
    assert placed(cluster, 100, need=GB) == (32, 1, 2, 0.25)
    assert placed(cluster, 100, need=12 * GB) == (16, 1, 4, 0.5)
    assert placed(cluster, 8, need=GB) == (8, 1, 8, 1)
    assert placed(cluster, 1, need=GB, workers=4) == (1, 4, 8, 1)
    assert placed(cluster, 5, workers="2:20") == (1, 8, 8, 1)


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(UserError, match=r"cluster\.workers=3 cannot fit on 32 cores and 2 GPUs"):
        placed([Node(32, 2, 40 * GB)], 1, workers=3)


nodes = st.builds(Node, st.integers(1, 64), st.integers(0, 8), st.integers(1, 80).map(lambda n: n * GB))


@given(st.lists(nodes, min_size=1, max_size=4), st.integers(1, 200), st.integers(1, 8))
def test_what_is_placed_fits_on_the_nodes(nodes, trials, workers):
    try:
        placement = place([Config().updated({"cluster.workers": workers})], nodes, trials, GB)
    except UserError:
        return
    assert 1 <= placement.concurrent <= trials and placement.cores >= 1
    assert sum(placement.workers_on(node.cores, node.gpus) for node in nodes) >= placement.concurrent * workers


def test_a_slurm_job_keeps_to_its_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    assert this_machine().cores == 1


def test_a_steps_memory_grows_with_the_workers_own_pixels():
    def need(**changes):
        return step_bytes(Config().updated({"model.blocks": [1, 1], "train.batch": 64} | changes))

    assert need() / need(**{"cluster.workers": 2}) == pytest.approx(2, rel=0.02)
    assert need() / need(**{"data.size": 112}) == pytest.approx(4, rel=0.02)
    assert need() > 64 * 64 * 112 * 112 * 4  # the stem's output alone
