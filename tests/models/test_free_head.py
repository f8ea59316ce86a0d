import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from leafgrid.config import ModelConfig
from leafgrid.errors import UserError
from leafgrid.models.detectors.free_head import POSITIVES, FreeHead, align, windows
from leafgrid.models.detectors.interface import Targets
from leafgrid.models.registry import build_model, input_stats, model_task

GRIDS = [(8, 12), (4, 6), (2, 3)]  # of an image 96 px wide and 64 high
MIDDLES = torch.tensor(
    [
        [(column + 0.5) * (8 << level), (row + 0.5) * (8 << level)]
        for level, (rows, columns) in enumerate(GRIDS)
        for row in range(rows)
        for column in range(columns)
    ]
)


def blank(classes=3):
    return [torch.zeros(1, *grid, 4 + classes, requires_grad=True) for grid in GRIDS]


@given(st.floats(0, 96), st.floats(0, 64), st.floats(0.5, 90), st.floats(0.5, 60))
def test_every_box_has_candidates_and_each_lies_in_it_or_within_a_stride_of_its_centre(x, y, width, height):
    centre, size = torch.tensor([x, y]), torch.tensor([width, height])
    place, allowed = windows(centre.view(2, 1, 1, 1), size.view(2, 1, 1, 1), GRIDS)
    cells = place[allowed]
    assert len(cells) == len(cells.unique()) > 0
    assert ((MIDDLES[cells] - centre).abs() <= (size / 2).clamp(min=8) + 1e-3).all()


@pytest.mark.parametrize("box", [(40, 30, 42, 32), (0, 0, 3, 2), (93, 61, 96, 64), (10, 5, 90, 60)])
def test_a_box_of_any_size_is_learned_and_decoded(box):
    head, outputs = FreeHead([8] * 3, 3), blank()
    targets = Targets(torch.tensor([[box, (0, 0, 0, 0)]]).float(), torch.tensor([[2, -1]]))
    optimizer = torch.optim.Adam(outputs, 0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, 120)
    for _ in range(120):
        optimizer.zero_grad()
        sum(total / count.clamp(min=1) for total, count in head.losses(outputs, targets).values()).backward()
        optimizer.step()
        schedule.step()
    boxes, scores = head.candidates(outputs)
    cell, label = divmod(int(scores.argmax()), 3)
    assert label == 2 and box_iou(boxes[0, cell : cell + 1], torch.tensor([box])) > 0.8


def test_targets_follow_the_alignment_metric_and_a_shared_cell_goes_to_the_box_that_it_overlaps_most():
    generator = torch.Generator().manual_seed(0)
    scores, iou = torch.rand(2, 1, 2, 30, generator=generator) * 0.9 + 0.05
    place = torch.stack([torch.arange(30), torch.arange(30) + 5])[None]
    iou[0, 0, 7], iou[0, 1, 2], scores[0, 0, 7], scores[0, 1, 2] = 0.97, 0.99, 1, 1  # both are cell 7
    chosen, wanted = align(scores, iou, place, torch.ones_like(place, dtype=torch.bool), 40)

    metric = scores**0.5 * iou**6
    best = [{int(place[0, box, at]): int(at) for at in metric[0, box].topk(POSITIVES).indices} for box in (0, 1)]
    for box, other in (0, 1), (1, 0):
        own = [
            at
            for cell, at in best[box].items()
            if cell not in best[other] or iou[0, box, at] > iou[0, other, best[other][cell]]
        ]
        expected = torch.zeros(30)
        expected[own] = metric[0, box, own] / metric[0, box, own].max() * iou[0, box, own].max()
        torch.testing.assert_close(torch.zeros(30).scatter(0, chosen[0, box], wanted[0, box]), expected)
    assert wanted[0, 0][chosen[0, 0] == 7] == 0 < wanted[0, 1][chosen[0, 1] == 2]


def test_padding_changes_no_loss_and_an_empty_image_has_only_the_class_term():
    head, outputs, box = FreeHead([8] * 3, 3), blank(), [10.0, 10, 30, 40]
    alone = head.losses(outputs, Targets(torch.tensor([[box]]), torch.tensor([[1]])))
    padded = head.losses(outputs, Targets(torch.tensor([[[float("nan")] * 4, box]]), torch.tensor([[-1, 1]])))
    torch.testing.assert_close(padded, alone)
    empty = head.losses(outputs, Targets(torch.zeros(1, 2, 4), torch.full((1, 2), -1)))
    assert empty["box"].total == empty["box"].count == 0 < empty["cls"].total


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "densenet121", "efficientnet_b0", "yolov5n", "mga-yolo"])
@pytest.mark.parametrize("head", ["anchors", "anchor-free"])
def test_either_head_goes_on_a_yolo_or_a_timm_backbone(name, head):
    with torch.device("meta"):
        model = build_model(ModelConfig(name=name, head=head, attention="se"), 3, 64)
        boxes, scores = model.candidates(model(torch.empty(2, 3, 64, 64)))
    assert model_task(name, head) == "detect" and boxes.shape[:2] == scores.shape[:2] and scores.shape[2] == 3
    assert (input_stats(model)[0] == (0, 0, 0)) == ("yolo" in name)


@pytest.mark.parametrize(("name", "message"), [("ssd", "model.head is for"), ("vit_tiny_patch16_224", "must be a CNN")])
def test_a_model_that_cannot_take_a_head_says_so(name, message):
    with pytest.raises(UserError, match=message), torch.device("meta"):
        build_model(ModelConfig(name=name, head="anchor-free"), 3, 64)
