"""The order of an epoch: a pure function of the sample count, seed, epoch and global batch.

Each slot of the global batch is a lane. A lane reads blocks of adjoining samples and shuffles them within a window of
a few blocks. A rank owns whole lanes, so it reads its own share of the bytes, in long runs, at any number of ranks.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

WINDOW_BLOCKS = 4


@dataclass(frozen=True)
class Plan:
    order: NDArray[np.int32]  # (steps, batch) positions among the samples
    block: int
    key: tuple[int, int]

    def rng(self, step: int) -> np.random.Generator:
        """The source of one step's random draws. Draw for the whole global batch, then slice."""
        return np.random.default_rng((*self.key, 1, step))

    def partners(self, step: int, count: int) -> NDArray[np.int32]:
        """(batch, count) samples to join with those of `step`, each from its own lane's window."""
        steps, batch = self.order.shape
        window = self.block * WINDOW_BLOCKS
        start = step - step % window
        picks = np.random.default_rng((*self.key, 2, step)).integers(start, min(start + window, steps), (batch, count))
        return self.order[picks, np.arange(batch)[:, None]]


def get_epoch_shape(samples: int, batch: int) -> tuple[int, int]:
    """(steps, batch). Every step is full: the remainder, another each epoch, sits out. A tiny set is one batch."""
    batch = min(batch, samples)
    return samples // batch, batch


def plan_epoch(samples: int, batch: int, seed: int, epoch: int, weights: NDArray[np.float64] | None = None) -> Plan:
    """With `weights`, each sample appears in proportion to its weight, to within one appearance."""
    steps, batch = get_epoch_shape(samples, batch)
    rng = np.random.default_rng((seed, epoch, 0))
    # Long blocks make reads cheap. They shrink to keep a short epoch well mixed, and a wide batch's windows small.
    block = max(1, min(steps // 16, 32, max(4, 1024 // batch)))
    blocks = rng.permutation(-(-samples // block)).astype(np.int32)
    order: NDArray[Any] = (blocks[:, None] * block + np.arange(block, dtype=np.int32)).ravel()
    order = order[order < samples]
    if weights is not None:
        reach = np.cumsum(weights[order])
        order = order[np.searchsorted(reach, (np.arange(steps * batch) + rng.random()) * reach[-1] / (steps * batch))]
    lanes = order[: steps * batch].reshape(batch, steps)
    for start in range(0, steps, block * WINDOW_BLOCKS):
        window = lanes[:, start : start + block * WINDOW_BLOCKS]
        rng.permuted(window, axis=1, out=window)
    return Plan(lanes.T, block, (seed, epoch))


def split_evenly(count: int, parts: int) -> list[slice]:
    """`count` items cut into `parts` adjoining slices whose lengths differ by at most one."""
    return [slice(*ends) for ends in pairwise(count * part // parts for part in range(parts + 1))]
