import contextlib
import os
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from support import iterate_batches

from leafgrid.config import Config
from leafgrid.errors import UserError
from leafgrid.shards import writer
from leafgrid.shards.loading import device_cache
from leafgrid.shards.loading.cache import PixelCache
from leafgrid.shards.loading.decoder import Decoder
from leafgrid.shards.loading.loader import Loader
from leafgrid.shards.pack import pack
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.transforms.pipeline import UNIT
from leafgrid.shards.view import Samples

EVERYTHING = {"mirror": 0.5, "rotate": 20, "scale": 0.2, "mosaic": 0.5, "hue": 0.1, "noise": 0.1}


def opened(packed, split="train", **changes):
    task = packed.manifest.task
    augment = EVERYTHING | {"mosaic": 0.5 * (task == "detect")}
    config = Config().updated({"task": task, "data.size": 32, "train.batch": 7, "augment": augment} | changes)
    return contextlib.closing(Loader(Samples.of(packed, split, task), config, UNIT, torch.device("cpu")))


def epoch(packed, **changes):
    with opened(packed, **changes) as loader:
        return torch.cat([batch.images for batch in iterate_batches(loader, 0)])


@pytest.fixture(scope="module")
def uneven(leaves, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "SHARD_BYTES", 70_000)
        packed = pack([leaves], tmp_path_factory.mktemp("uneven") / "packed")
    assert len({shard.samples for shard in packed.split("train").shards}) > 1
    return packed


@pytest.fixture(params=["uneven", "packed_leaves", "packed_lesions"])
def packed(request):
    """Uneven shards; one shard, which is fewer than the ranks; and boxes."""
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("ranks", [2, 3])
def test_global_batches_are_the_same_on_any_number_of_ranks(packed, ranks):
    with opened(packed) as loader:
        alone = list(iterate_batches(loader, 1))
        split = list(zip(*(list(iterate_batches(loader, 1, 0, rank, ranks)) for rank in range(ranks)), strict=True))
        indices = np.stack([raw.indices for raw in loader.training(1)])
        rank_indices = [np.stack([raw.indices for raw in loader.training(1, 0, rank, ranks)]) for rank in range(ranks)]
    assert len(np.unique(indices)) == indices.size == len(loader.samples) // 7 * 7
    assert np.array_equal(np.concatenate(rank_indices, axis=1), indices)
    for whole, parts in zip(alone, split, strict=True):
        assert torch.allclose(torch.cat([part.images for part in parts]), whole.images, atol=1e-6)
        assert torch.equal(
            torch.cat([part.labels[part.labels >= 0] for part in parts]), whole.labels[whole.labels >= 0]
        )
        assert torch.allclose(
            torch.cat([part.boxes[part.labels >= 0] for part in parts]), whole.boxes[whole.labels >= 0]
        )


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("batch", [3, 100])
def test_every_sample_is_evaluated_once_on_any_number_of_ranks(packed, ranks, batch):
    with opened(packed, "val") as loader:
        images = torch.cat([each.images for rank in range(ranks) for each in loader.evaluation(batch, rank, ranks)])
        assert torch.equal(images, torch.cat([each.images for each in loader.evaluation(1)]))
    assert len(images.unique(dim=0)) == len(images) == len(packed.split("val"))


def test_an_epoch_continues_at_the_same_sample(packed):
    with opened(packed) as loader:
        for later, resumed in zip(
            list(iterate_batches(loader, 2))[3:], iterate_batches(loader, 2, start=3), strict=True
        ):
            assert torch.equal(later.images, resumed.images)


def test_the_cache_changes_no_pixel_and_is_really_used(packed_lesions, monkeypatch):
    streamed = epoch(packed_lesions, **{"data.cache_gb": 0})
    assert torch.equal(epoch(packed_lesions), streamed)
    monkeypatch.setattr(Decoder, "_decode_jpeg", lambda *_: pytest.fail("decoded again"))
    assert torch.equal(epoch(packed_lesions), streamed)


def test_a_damaged_cache_costs_only_a_decode(packed_leaves, tmp_path, monkeypatch):
    monkeypatch.setenv("LEAFGRID_SCRATCH", str(tmp_path))
    expected = epoch(packed_leaves)
    (cache,) = (tmp_path / "pixels").iterdir()
    content = bytearray(cache.read_bytes())
    content[100::1000] = bytes(len(content[100::1000]))
    cache.write_bytes(content)
    assert torch.equal(epoch(packed_leaves), expected)


def test_the_cache_is_bounded_and_spares_those_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAFGRID_SCRATCH", str(tmp_path))
    limit = 2.5 * 100 * 32 * 32 * 3
    used, idle = (PixelCache.open(key, 100, 32, limit) for key in ("used", "idle"))
    assert PixelCache.open("third", 100, 32, limit) is None
    idle.close()
    PixelCache.open("third", 100, 32, limit).close()
    used.close()
    assert sorted(path.name for path in (tmp_path / "pixels").iterdir()) == ["third", "used"]
    assert PixelCache.open("huge", 1000, 32, limit) is None


def flip_a_byte(path, other):
    times, content = path.stat(), bytearray(path.read_bytes())
    content[2000] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


DAMAGE = {
    "cut": lambda path, other: os.truncate(path, 10240),
    "corrupt": flip_a_byte,
    "missing": lambda path, other: path.unlink(),
    "swapped": lambda path, other: path.write_bytes(other.read_bytes().ljust(size := path.stat().st_size)[:size]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("cached", [False, True])
def test_a_damaged_shard_is_named_even_behind_a_cache(uneven, tmp_path, damage, cached):
    copy = PackedSet.open(shutil.copytree(uneven.folder.local, tmp_path / "copy"))
    if cached:
        epoch(copy, **{"train.batch": 1})
    DAMAGE[damage](tmp_path / "copy/train-000001.tar", tmp_path / "copy/train-000000.tar")
    with pytest.raises(UserError, match=r"train-000001\.tar"):
        epoch(copy, **{"train.batch": 1})


def test_a_model_with_other_classes_gets_labels_by_name(packed_leaves):
    own = Samples.of(packed_leaves, "val", "classify")
    other = own.labelled_as([name.upper() for name in reversed(own.classes[1:])])
    assert np.array_equal(other.labels, np.where(own.labels == 0, -1, len(own.classes) - 1 - own.labels))


def test_the_device_cache_gives_the_same_pixels_and_outlasts_its_loader(packed, monkeypatch):
    resident, expected = {"data.on_device": True, "data.cache_gb": 0}, epoch(packed)
    assert torch.equal(epoch(packed, **resident), expected)
    monkeypatch.setattr(Decoder, "_decode_jpeg", lambda *_: pytest.fail("decoded again"))
    assert torch.equal(epoch(packed, **resident), expected)


def test_a_split_that_does_not_fit_the_device_is_streamed(packed_lesions, monkeypatch):
    device_cache.clear_entries()
    monkeypatch.setattr(device_cache, "MAX_MEMORY_FRACTION", 0)
    with opened(packed_lesions, **{"data.on_device": True}) as loader:
        assert not next(loader.training(0)).is_resident


def test_the_device_cache_evicts_only_entries_that_are_not_open(monkeypatch):
    device_cache.clear_entries()
    limit_bytes, filled = 2.5 * 100 * 32 * 32 * 3, []
    monkeypatch.setattr(device_cache, "MAX_MEMORY_FRACTION", limit_bytes / psutil.virtual_memory().total)

    def open_entry(key):
        return device_cache.open_entry(key, 100, 32, torch.device("cpu"), lambda _: filled.append(key))

    with open_entry("used"):
        with open_entry("idle"), open_entry("third") as pixels:
            assert pixels is None
        for key in "third", "used", "idle":
            with open_entry(key) as pixels:
                assert pixels is not None
    assert filled == ["used", "idle", "third", "idle"]


def test_streaming_from_the_cache_runs_no_python_per_image(packed_lesions):
    def count_lines(batch_size):
        """The lines of `leafgrid.shards` that run while one cached batch is loaded."""
        counts = Counter()

        def trace(frame, event, _):
            counts[frame.f_code, frame.f_lineno] += event == "line"
            return trace if frame.f_globals["__name__"].startswith("leafgrid.shards") else None

        with opened(packed_lesions, **{"train.batch": batch_size}) as loader:
            list(loader.evaluation(8))
            last_step = len(loader.samples) // batch_size - 1
            loader._pool = ThreadPoolExecutor(1, initializer=sys.settrace, initargs=(trace,))
            list(loader.training(0, last_step))
        return counts.total()

    assert count_lines(32) == count_lines(4) > 0


def test_boxes_are_scaled_and_letterboxed_like_their_images(packed_lesions):
    with opened(packed_lesions, "val") as loader:
        (batch,) = loader.evaluation(100)
    for index, (boxes, labels) in enumerate(zip(batch.boxes.numpy(), batch.labels.numpy(), strict=True)):
        expected_boxes, expected_labels = loader.samples.boxes(index)
        stored_shape = loader.samples.size(index)
        restored = loader.spec.to_photo(boxes[labels >= 0], loader.spec.shape(*stored_shape), stored_shape)
        assert np.allclose(restored, expected_boxes, atol=1e-3)
        assert np.array_equal(labels[labels >= 0], expected_labels)
