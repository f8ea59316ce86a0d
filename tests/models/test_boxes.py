import pytest
import torch
from torchvision.ops import box_convert, box_iou, complete_box_iou_loss

from leafgrid.models.detectors.anchors import ANCHORS, coverage, fitted
from leafgrid.models.detectors.boxes import complete_iou
from leafgrid.models.detectors.nms import suppress

PUBLISHED = torch.tensor(ANCHORS[:3]).float()


def test_complete_iou_equals_torchvisions_for_boxes_apart_crossing_and_nested():
    torch.manual_seed(0)
    pair = torch.rand(2, 2000, 4, dtype=torch.float64) * 50 + 1
    ours = complete_iou(*pair[0].T.chunk(2), *pair[1].T.chunk(2))
    theirs = 1 - complete_box_iou_loss(*box_convert(pair, "cxcywh", "xyxy"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("spread", "confidence", "limit"), [(90, 0.001, 10), (4, 0.001, 10), (30, 0.9, 100), (9, 1, 5)]
)
def test_nms_equals_greedy_suppression_of_every_candidate(spread, confidence, limit):
    torch.manual_seed(0)
    low = torch.rand(2, 150, 2) * spread
    boxes, scores = torch.cat([low, low + 20 + torch.rand(2, 150, 2) * 5], 2), torch.rand(2, 150, 3)
    for image, found in enumerate(suppress(boxes, scores, (200, 200), confidence, 0.5, limit)):
        overlaps, kept = box_iou(boxes[image], boxes[image]).tolist(), []
        for box, label in (divmod(index, 3) for index in scores[image].flatten().argsort(descending=True).tolist()):
            rivals = [other for other, its_label in kept if its_label == label]
            if scores[image, box, label] > confidence and all(overlaps[box][other] <= 0.5 for other in rivals):
                kept.append((box, label))
        which, labels = torch.tensor(kept[:limit], dtype=torch.int64).reshape(-1, 2).T
        assert torch.equal(found.boxes, boxes[image, which]) and torch.equal(found.labels, labels)
        assert torch.equal(found.scores, scores[image, which, labels])


def test_detections_are_clipped_to_the_image_and_never_empty_or_nan():
    boxes = torch.tensor([[[-5.0, 10, 90, 70], [85, 0, 95, 9], [torch.nan, 0, 5, 5], [0, 0, 5, 5]]])
    (found,) = suppress(boxes, torch.tensor([[[0.5], [0.9], [0.9], [torch.nan]]]), (60, 80), 0.1, 0.6, 100)
    assert found.boxes.tolist() == [[0, 10, 80, 60]]


@pytest.mark.parametrize("sizes", [torch.tensor([[20.0, 30], [200, 100]]), torch.zeros(0, 2), torch.zeros(5, 2)])
def test_anchors_stay_unless_they_cover_real_boxes_badly(sizes):
    assert torch.equal(fitted(PUBLISHED, sizes), PUBLISHED)


@pytest.mark.parametrize("count", [1, 5, 3000])
def test_refitted_anchors_cover_thin_boxes_in_order_of_area_whatever_the_order_of_the_data(count):
    torch.manual_seed(0)
    sizes = torch.tensor([2.0, 150]) * (torch.rand(count, 2) * 1.5).exp()
    anchors = fitted(PUBLISHED, sizes)
    assert coverage(sizes, PUBLISHED) < 0.9 and coverage(sizes, anchors) == 1
    assert (anchors.prod(2).flatten().diff() >= 0).all()
    assert torch.equal(anchors, fitted(PUBLISHED, sizes[torch.randperm(count)]))
