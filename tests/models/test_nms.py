"""`DeviceNms` runs on a GPU if there is one, and is compared with OpenCV's NMS on the host."""

import numpy as np
import pytest
import torch
from transfers import count_transfers

from leafgrid.models.detectors import nms
from leafgrid.trainer.engine.distributed import local_device
from leafgrid.trainer.engine.transfer import HostCopy

SHAPE = 400, 500


def make_candidates(seed, box_count, class_count, spread, *, quantized=False):
    """Quantized candidates have equal scores, duplicate boxes, and IoUs that equal the threshold exactly."""
    generator = torch.Generator().manual_seed(seed)
    low = torch.rand(3, box_count, 2, generator=generator) * spread - 10
    boxes = torch.cat([low, low + 15 + torch.rand(3, box_count, 2, generator=generator) * 15], 2)
    scores = torch.rand(3, box_count, class_count, generator=generator)
    return ((boxes / 5).round() * 5, (scores * 4).round() / 4) if quantized else (boxes, scores)


def assert_equals_host_nms(boxes, scores, confidence=0.001, iou=0.6, limit=100):
    """Returns the results, and the number of transfers that they took."""
    arguments = SHAPE, confidence, iou, limit
    candidates = boxes.to(local_device()), scores.to(local_device())
    with count_transfers() as transfers:
        device_nms = nms.DeviceNms(*candidates, *arguments)
        assert not transfers
        results = device_nms.finish(HostCopy(device_nms.tensors).wait())
    for actual, expected in zip(results, nms.suppress(boxes, scores, *arguments), strict=True):
        np.testing.assert_array_equal(actual, torch.column_stack([expected.boxes, expected.scores, expected.labels]))
    return results, len(transfers)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_device_nms_equals_host_nms_in_one_transfer(seed, quantized):
    rng = np.random.default_rng(seed)
    class_count = int(rng.choice([1, 3, 80]))
    box_count = int(rng.integers(1, 2000 // class_count))
    candidates = make_candidates(seed, box_count, class_count, (12, 60, 520)[seed % 3], quantized=quantized)
    confidence, iou = float(rng.choice([0, 0.001, 0.9])), (0.6, 0.5, 0.25, 0.0)[seed % 4]
    assert assert_equals_host_nms(*candidates, confidence, iou, (7, 30, 100)[seed // 4])[1] == 1


@pytest.mark.parametrize(("spread", "limit", "transfer_count"), [(400, 10, 1), (1, 30, 2)])
def test_host_redoes_an_image_only_if_the_pool_is_too_small(monkeypatch, spread, limit, transfer_count):
    monkeypatch.setattr(nms, "POOL_SIZE", 32)
    monkeypatch.setattr(nms, "_MAX_SORT_KEYS", 1000)
    boxes, scores = make_candidates(0, 200, 2, spread)
    scores[1] = 0
    assert assert_equals_host_nms(boxes, scores, limit=limit)[1] == transfer_count


@pytest.mark.parametrize(("confidence", "transfer_count"), [(0.95, 1), (0.001, 2)])
def test_host_redoes_an_image_only_if_it_has_more_survivors_than_steps(confidence, transfer_count):
    assert assert_equals_host_nms(*make_candidates(0, 300, 2, 400), confidence, limit=1000)[1] == transfer_count


def test_a_long_suppression_chain_keeps_every_second_box():
    left = torch.arange(199.0) * 2
    boxes = torch.stack([left, 0 * left, left + 10, 0 * left + 10], 1)[None]
    (result,), transfer_count = assert_equals_host_nms(boxes, torch.full((1, 199, 1), 0.5))
    assert result[:, 0].tolist() == left[::2].tolist() and transfer_count == 1


def test_empty_nan_and_low_scoring_candidates_are_dropped():
    boxes = torch.tensor([[-5.0, 10, 900, 700], [600, 0, 700, 9], [torch.nan, 0, 5, 5], [0, 0, 5, 5]]).expand(2, 4, 4)
    scores = torch.tensor([[0.5, 0.9, 0.9, torch.nan], [0, 0, 0, 0]])[..., None]
    (clipped, empty), _ = assert_equals_host_nms(boxes, scores)
    assert clipped.tolist() == [[0, 10, 500, 400, 0.5, 0]] and empty.shape == (0, 6)
