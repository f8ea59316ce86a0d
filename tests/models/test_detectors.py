import pytest
import torch
from torch.nn import functional as F
from torchvision.ops import box_iou

from leafgrid.config import ModelConfig
from leafgrid.models.detectors.blocks import SPP, focus
from leafgrid.models.detectors.interface import Detector, Targets
from leafgrid.models.registry import MODELS, build_model, input_stats

DETECTORS = [name for name, model in MODELS.items() if model.task == "detect"]
BLOBS = [  # per image: label, then xyxy
    [(0, 4, 6, 28, 26), (1, 36, 30, 60, 58)],
    [(2, 10, 34, 40, 56), (0, 42, 4, 60, 28)],
    [(1, 8, 8, 30, 40)],
    [],
]


def build(name, classes=3, size=64, **keys):
    torch.manual_seed(0)
    return build_model(ModelConfig(name=name, **keys), classes, size)


def blobs():
    """Red, green and blue rectangles on dark noise."""
    images = 0.2 * torch.rand(len(BLOBS), 3, 64, 64)
    targets = Targets(torch.zeros(len(BLOBS), 16, 4), torch.full((len(BLOBS), 16), -1))
    for image, drawn in enumerate(BLOBS):
        for slot, (label, left, top, right, bottom) in enumerate(drawn, 3):
            images[image, label, top:bottom, left:right] = 1
            targets.boxes[image, slot], targets.labels[image, slot] = torch.tensor([left, top, right, bottom]), label
    return images.contiguous(memory_format=torch.channels_last), targets


def loss_of(terms):
    return sum(term.total / term.count.clamp(min=1) for term in terms.values())


@pytest.mark.parametrize(
    ("name", "classes", "fewest", "most"),
    [
        ("yolov5s", 80, 7_276_605, 7_276_605),
        ("yolov5s", 3, 7_068_936, 7_068_936),
        ("yolov3", 80, 61.85e6, 61.95e6),
        ("yolov4", 80, 64.35e6, 64.45e6),
        ("mga-yolo", 3, 5.3e6, 7.6e6),
    ],
)
def test_parameter_counts_are_the_published_ones(name, classes, fewest, most):
    with torch.device("meta"):
        model = build(name, classes)
    assert isinstance(model, Detector)
    assert fewest <= sum(parameter.numel() for parameter in model.parameters()) <= most


def test_focus_is_a_3x3_conv_on_stacked_2x2_patches():
    conv, x = focus(8)[0], torch.randn(2, 3, 12, 16)
    rearranged = F.pixel_unshuffle(conv.weight.permute(0, 3, 1, 2), 2)
    torch.testing.assert_close(conv(x), F.conv2d(F.pixel_unshuffle(x, 2), rearranged, padding=1))


def test_spp_pools_at_5_9_and_13():
    spp, x = SPP(8, 8), torch.randn(2, 8, 15, 17)
    pyramid = [F.max_pool2d(spp.enter(x), kernel, 1, kernel // 2) for kernel in (1, 5, 9, 13)]
    torch.testing.assert_close(spp(x), spp.join(torch.cat(pyramid, 1)))


def test_a_confident_cell_decodes_to_its_box_in_pixels():
    model = build("yolov5n", transformer=True).eval()
    outputs = [torch.full_like(output, -20) for output in model(torch.rand(2, 3, 64, 96))]
    outputs[1][1, 2, 3, 1] = torch.tensor([0.75, 0.25, 0.5, 0.25, 0.9, 0.01, 0.01, 0.8]).logit()
    nothing, found = model.detect(outputs, 0.1)
    assert nothing.boxes.shape == (0, 4) and found.labels.tolist() == [2]
    torch.testing.assert_close(found.scores, torch.tensor([0.72]))
    torch.testing.assert_close(found.boxes, torch.tensor([[64 - 31, 32 - 45 / 8, 64 + 31, 32 + 45 / 8]]))


def test_fitted_anchors_are_saved_with_the_weights():
    fitted, fresh = build("yolov5n"), build("yolov5n")
    fitted.fit_anchors(torch.tensor([[2.0, 60], [3, 200]]))
    assert not torch.equal(fresh.head.anchors, fitted.head.anchors)
    fresh.load_state_dict(fitted.state_dict())
    assert torch.equal(fresh.head.anchors, fitted.head.anchors)


@pytest.mark.parametrize("size", [32, 75, 256, 300, 640])
def test_ssd_has_a_default_box_for_each_output_at_any_size(size):
    with torch.device("meta"):
        model = build("ssd", size=size)
        offsets, logits = model(torch.empty(2, 3, size, size))
    assert offsets.shape[1] == logits.shape[1] == len(model.default_boxes)
    assert size != 300 or len(model.default_boxes) == 8732


@pytest.mark.parametrize(("name", "head"), [("yolov5n", None), ("yolov5n", "anchor-free"), ("ssd", None)])
def test_losses_add_up_over_images_and_an_untrained_model_keeps_to_the_limit(name, head):
    model, (images, targets) = build(name, head=head), blobs()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        outputs = model(images)
    whole, *parts = (
        model.losses([each[part] for each in outputs], Targets(targets.boxes[part], targets.labels[part]))
        for part in (slice(4), slice(3), slice(3, 4))
    )
    for key, term in whole.items():
        torch.testing.assert_close(torch.stack(term), sum(torch.stack(part[key]) for part in parts))
    assert loss_of(whole) > 0
    assert [len(found.scores) for found in model.detect(outputs, 0.001, limit=7)] == [7] * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", DETECTORS)
def test_every_detector_overfits_a_few_images(name):
    model = build(name, **({"attention": "cbam", "transformer": True} if name == "yolov5s" else {}))
    images, targets = blobs()
    mean, std = (torch.tensor(stat)[:, None, None] for stat in input_stats(model))
    images = (images - mean) / std
    steps = 60
    optimizer = torch.optim.Adam(model.parameters(), 3e-4 if name == "ssd" else 3e-3, betas=(0.8, 0.9), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model.losses(model(images), targets)).backward()
        optimizer.step()
        schedule.step()
    # Still in train mode: BatchNorm's running statistics would need several times as many steps to settle.
    with torch.no_grad():
        detections = model.detect(model(images), 0.001, iou=0.3)
    for drawn, found in zip(BLOBS, detections, strict=True):
        for label, *box in drawn:
            best = slice(len(drawn))
            hits = (box_iou(torch.tensor([box]), found.boxes[best])[0] > 0.5) & (found.labels[best] == label)
            assert hits.any(), f"{box} is not among the best boxes, {found.boxes[best]}"
    true_scores = torch.cat([found.scores[: len(drawn)] for drawn, found in zip(BLOBS, detections, strict=True)])
    assert (detections[-1].scores < true_scores.min()).all()
