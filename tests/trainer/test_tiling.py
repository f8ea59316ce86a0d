from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from transfers import count_transfers

from leafgrid import launch
from leafgrid.errors import UserError
from leafgrid.models.detectors import nms
from leafgrid.storage import Folder
from leafgrid.trainer import inference
from leafgrid.trainer.pending import DevicePredictions
from leafgrid.trainer.runs import Run
from leafgrid.trainer.tiling import OVERLAP, windows


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(64, 2000), st.floats(0, 1), st.floats(0, 1))
def test_a_lesion_no_wider_than_the_overlap_lies_whole_in_some_tile(width, height, tile, across, down):
    whole, *tiles = windows((width, height), tile)
    assert whole == (0, 0, width, height)
    assert all(0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height for x0, y0, x1, y1 in tiles)
    sides = [min(length, int(tile * OVERLAP) - 1) for length in (width, height)]
    x, y = int(across * (width - sides[0])), int(down * (height - sides[1]))
    assert any(x0 <= x <= x1 - sides[0] and y0 <= y <= y1 - sides[1] for x0, y0, x1, y1 in tiles or [whole])


def test_tiles_find_each_small_lesion_once_in_the_photos_own_pixels(detector_run, tmp_path, monkeypatch):
    """The network is replaced by one that boxes every white patch, so that only the geometry is under test."""
    lesions = [(0, 0, 8, 8), (60, 44, 68, 52), (122, 90, 130, 98), (392, 292, 400, 300), (200, 100, 380, 260)]
    pixels = np.zeros((300, 400, 3), np.uint8)
    for x0, y0, x1, y1 in lesions:
        pixels[y0:y1, x0:x1] = 255
    Image.fromarray(pixels).save(tmp_path / "photo.png")

    def patches(model, images, confidence, on_device):
        found = (ndimage.find_objects(ndimage.label(image[0] > 0.6)[0]) for image in images.cpu())
        boxes = [[[x.start, y.start, x.stop, y.stop, 0.9, 0] for y, x in each] for each in found]
        rows = [np.array([box for box in each if box[2] - box[0] > 3], np.float32).reshape(-1, 6) for each in boxes]
        return DevicePredictions({}, lambda _: rows)

    trained = inference.Trained(Run(Folder.at(detector_run)))
    trained.model = torch.nn.Identity()
    trained.model.pixel_stats = (0, 0, 0), (1, 1, 1)
    monkeypatch.setattr(trained.objective, "predict_batch", patches)
    (plain,), (tiled,) = (trained.predict([tmp_path / "photo.png"], 0.5, tile) for tile in (None, 64))
    assert len(plain.boxes) == 1
    *small, large = sorted((box.xyxy for box in tiled.boxes), key=lambda box: (box[2] - box[0], box))
    assert small == lesions[:4]
    assert large == pytest.approx(lesions[4], abs=7)


@pytest.mark.parametrize("tile", [None, 64])
def test_overlapped_prediction_keeps_the_order_with_one_transfer_per_batch(detector_run, tmp_path, monkeypatch, tile):
    paths = [tmp_path / f"{index}.png" for index in range(6)]
    for index in 1, 2, 4:  # The other paths are unreadable.
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (60, 40 * index, 3), np.uint8)).save(paths[index])
    monkeypatch.setattr(inference, "get_batch_size", lambda *_: 2)
    trained = inference.Trained(Run(Folder.at(detector_run)))
    expected = list(trained.predict(paths, 0.001, tile))
    assert [(each.path, bool(each.boxes)) for each in expected] == [(str(path), path.exists()) for path in paths]
    trained.config = trained.config.updated({"train.cuda_graph": "emulate"})
    assert list(trained.predict(paths, 0.001, tile)) == expected
    monkeypatch.setattr(nms, "MAX_STEPS", 1)
    with count_transfers() as transfers:
        list(trained.predict(paths, 1.0, tile))
    assert transfers.count("to") == (4 if tile else 2)


def test_tiles_are_resized_only_shortly_before_their_batch(detector_run, tmp_path, monkeypatch):
    Image.new("RGB", (2000, 2000)).save(tmp_path / "large.png")
    trained, resize_crop = inference.Trained(Run(Folder.at(detector_run))), Mock(wraps=inference._resize_crop)
    monkeypatch.setattr(inference, "get_batch_size", lambda *_: 4)
    monkeypatch.setattr(inference, "_resize_crop", resize_crop)
    monkeypatch.setattr(trained, "_start_batch", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        next(trained.predict([tmp_path / "large.png"], 0.5, 64))
    assert resize_crop.call_count <= 3 * 4


def test_a_tile_is_refused_where_it_makes_no_sense(classifier_run, detector_run, leaves):
    with pytest.raises(UserError, match="for detectors"):
        launch.predict(classifier_run, leaves, tile=256)
    with pytest.raises(UserError, match="at least 64"):
        launch.predict(detector_run, leaves, tile=4)
