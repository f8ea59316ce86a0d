import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import iterate_batches
from torch.nn import functional

from leafgrid.config import Config, DataConfig
from leafgrid.shards.loading.loader import Loader
from leafgrid.shards.transforms.pipeline import UNIT
from leafgrid.shards.transforms.progressive import get_input_size
from leafgrid.shards.view import Samples


@given(st.integers(32, 1280), st.floats(0.01, 1), st.sampled_from([32, 64]))
def test_sizes_only_grow_keep_to_the_models_stride_and_end_at_the_full_size(size, start, step):
    config = DataConfig(size=size, start_size=start)
    sizes = [get_input_size(config, done / 100, step) for done in range(100)]
    assert sizes == sorted(sizes) and sizes[80:] == [size] * 20
    least = min(size, max(96, size * start))
    assert least <= sizes[0] < least + step and all((size - each) % step == 0 for each in sizes)
    assert get_input_size(config, 0, None) == size


@pytest.mark.parametrize("augment", [{"enabled": False}, {"mosaic": 0.5, "rotate": 20, "shift": 0.1}])
def test_a_smaller_batch_is_the_full_one_shrunk_with_its_boxes(packed_lesions, augment):
    def first(start):
        config = Config().updated({"task": "detect", "data": {"size": 192, "start_size": start}, "augment": augment})
        samples = Samples.of(packed_lesions, "train", "detect")
        with contextlib.closing(Loader(samples, config, UNIT, torch.device("cpu"))) as loader:
            return next(iterate_batches(loader, 0))

    full, half = first(1), first(0.5)
    assert (functional.avg_pool2d(full.images, 2) - half.images).abs().mean() < 0.005
    torch.testing.assert_close(half.boxes, full.boxes / 2)
    assert torch.equal(half.labels, full.labels)
