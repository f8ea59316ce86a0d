import itertools
import math

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torchvision.ops import box_convert, complete_box_iou_loss

from leafgrid.models.detectors.anchors import ANCHORS
from leafgrid.models.detectors.interface import Targets
from leafgrid.models.detectors.loss import yolo_losses

HEIGHT, WIDTH, CLASSES = 64, 128, 4


def case(seed, levels=3, batch=2):
    """Random logits and boxes, with padding that holds NaN scattered among them."""
    torch.manual_seed(seed)
    shapes = [(batch, HEIGHT // (8 << level), WIDTH // (8 << level), 3, 5 + CLASSES) for level in range(levels)]
    corners = torch.rand(batch, 16, 2, 2).sort(2).values * torch.tensor([WIDTH, HEIGHT])
    labels = torch.randint(-2 * CLASSES, CLASSES, (batch, 16)).clamp(min=-1)
    targets = Targets(torch.where(labels[..., None] >= 0, corners.flatten(2), torch.nan), labels)
    return [torch.randn(shape, requires_grad=True) for shape in shapes], targets, torch.tensor(ANCHORS[:levels]).float()


def values(terms):
    summed = {}
    for name, term in terms.items():
        prefix = name.partition("/")[0]
        summed[prefix] = summed.get(prefix, 0) + term.total / term.count.clamp(min=1)
    return summed


def one_match_at_a_time(outputs, targets, anchors):
    losses = dict.fromkeys(("box", "cls", "obj"), 0)
    for level, output in enumerate(outputs):
        stride, wanted, box_errors, class_errors = 8 << level, torch.zeros(output.shape[:-1]), [], []
        for (image, slot), kind in itertools.product((targets.labels >= 0).nonzero().tolist(), range(3)):
            true, anchor = targets.boxes[image, slot], anchors[level, kind]
            ratio = (true[2:] - true[:2]) / anchor
            if max(*ratio, *(1 / ratio)) >= 4:
                continue
            x, y = ((true[:2] + true[2:]) / 2 / stride).tolist()
            nearest = (int(x) + (1 if x % 1 >= 0.5 else -1), int(y)), (int(x), int(y) + (1 if y % 1 >= 0.5 else -1))
            for column, row in (int(x), int(y)), *nearest:
                if not (0 <= column < WIDTH // stride and 0 <= row < HEIGHT // stride):
                    continue
                logits = output[image, row, column, kind]
                centre = (2 * logits[:2].sigmoid() - 0.5 + torch.tensor([column, row])) * stride
                box = box_convert(torch.cat([centre, (2 * logits[2:4].sigmoid()) ** 2 * anchor]), "cxcywh", "xyxy")
                box_errors.append(complete_box_iou_loss(box, true))
                class_errors.append(bce(logits[5:], torch.eye(CLASSES)[targets.labels[image, slot]]))
                wanted[image, row, column, kind] = max(wanted[image, row, column, kind], 1 - box_errors[-1].item())
        losses["box"] += 0.05 * sum(box_errors) / max(len(box_errors), 1)
        losses["cls"] += 0.5 * CLASSES / 80 * sum(class_errors) / max(len(class_errors), 1)
        losses["obj"] += HEIGHT * WIDTH / 640**2 * (4, 1, 0.4, 0.1)[level] * bce(output[..., 4], wanted)
    return losses


@pytest.mark.parametrize(("seed", "levels"), [(0, 3), (1, 3), (2, 3), (3, 4)])
def test_the_loss_and_its_gradient_equal_a_loop_over_matches(seed, levels):
    outputs, targets, anchors = case(seed, levels)
    both = values(yolo_losses(outputs, targets, anchors)), one_match_at_a_time(outputs, targets, anchors)
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-7)
    gradients = [torch.autograd.grad(sum(losses.values()), outputs) for losses in both]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-7)


def test_totals_and_counts_add_up_over_any_split_of_the_batch():
    outputs, targets, anchors = case(0, batch=3)
    whole, *parts = (
        yolo_losses([each[part] for each in outputs], Targets(targets.boxes[part], targets.labels[part]), anchors)
        for part in (slice(3), slice(1), slice(1, 3))
    )
    for name, term in whole.items():
        torch.testing.assert_close(torch.stack(term), sum(torch.stack(part[name]) for part in parts))


def test_a_batch_of_background_trains_only_objectness():
    outputs, targets, anchors = case(0)
    losses = values(yolo_losses(outputs, Targets(targets.boxes, torch.full_like(targets.labels, -1)), anchors))
    assert losses["box"] == losses["cls"] == 0 < losses["obj"] < math.inf
    for gradient in torch.autograd.grad(sum(losses.values()), outputs):
        assert (gradient[..., 4] > 0).all() and gradient.count_nonzero() == gradient[..., 4].numel()


def test_the_loss_and_its_backward_read_no_value_on_the_host():
    outputs, targets, anchors = case(0)
    outputs = [output.to("meta", torch.bfloat16) for output in outputs]  # reading a meta tensor raises
    terms = yolo_losses(outputs, Targets(targets.boxes.to("meta"), targets.labels.to("meta")), anchors.to("meta"))
    assert all(part.shape == () and part.dtype == torch.float32 for term in terms.values() for part in term)
    gradients = torch.autograd.grad(sum(values(terms).values()), outputs)
    assert [each.shape for each in gradients] == [each.shape for each in outputs]
