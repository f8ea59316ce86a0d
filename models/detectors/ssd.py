"""SSD (Liu et al., 2016), assembled from the parts of torchvision's SSD300-VGG16.

Two departures: VGG has BatchNorm, because it starts from random weights here; and an unpadded 3x3 conv is padded
when its map is too small for it, so that sizes below 300 px work.
"""

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.ssd import SSD, SSDFeatureExtractorVGG
from torchvision.models.vgg import cfgs, make_layers
from torchvision.ops import box_iou

from leafgrid.config import ModelConfig
from leafgrid.models.detectors.interface import LossTerm, Targets
from leafgrid.models.detectors.nms import NmsMixin
from leafgrid.models.slots import Slot

WIDTHS = (512, 1024, 512, 256, 256, 256)
ASPECT_RATIOS = [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
SCALES = [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05]


class SingleShot(NmsMixin, nn.Module):
    """Takes only the size that it was built for."""

    default_boxes: Tensor
    size_step = None
    has_shared_count = True

    def __init__(self, classes: int, size: int) -> None:
        super().__init__()
        self.size = size
        vgg = make_layers(cfgs["D"], batch_norm=True)
        backbone = SSDFeatureExtractorVGG(vgg, highres=False)
        backbone.out_channels = list(WIDTHS)
        generator = DefaultBoxGenerator(ASPECT_RATIOS, scales=SCALES)
        self.network = SSD(backbone, generator, (size, size), classes + 1)

        self.slots = nn.ModuleList()
        for number, layers in enumerate((backbone.features, backbone.extra[0]), 1):
            self.slots.append(slot := Slot(f"stage{number}", WIDTHS[number - 1], default=number == 2))
            slot.follow(layers)

        with torch.device("cpu"):  # the generator mixes in CPU tensors, whatever the default device
            maps = [torch.empty(0, 0, side, side) for side in _fit_maps(backbone.extra, size)]
            boxes = generator(ImageList(torch.empty(1, 0, size, size), [(size, size)]), maps)[0]
        self.register_buffer("default_boxes", boxes.to(torch.get_default_device()))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Offsets (batch, default boxes, 4) and logits (batch, default boxes, 1 + classes), background first."""
        outputs = self.network.head(list(self.network.backbone(images).values()))
        return [outputs["bbox_regression"], outputs["cls_logits"]]

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Its shapes follow each image's boxes.
    def losses(self, outputs: list[Tensor], targets: Targets) -> dict[str, LossTerm]:
        offsets, logits = (output.float() for output in outputs)
        real = (targets.labels >= 0) & (targets.boxes[..., 2:] > targets.boxes[..., :2]).all(-1)
        images = [
            {"boxes": boxes[keep].float(), "labels": labels[keep] + 1}
            for boxes, labels, keep in zip(targets.boxes, targets.labels, real, strict=True)
        ]
        matched = [self._match(image["boxes"]) for image in images]
        means = self.network.compute_loss(
            images, {"bbox_regression": offsets, "cls_logits": logits}, [self.default_boxes] * len(images), matched
        )
        count = (torch.stack(matched) >= 0).sum().float()
        names = {"box": "bbox_regression", "cls": "classification"}
        return {name: LossTerm(means[theirs] * count, count) for name, theirs in names.items()}

    def _match(self, boxes: Tensor) -> Tensor:
        """For each default box, the index of its true box, or -1."""
        if not len(boxes):
            return boxes.new_full((len(self.default_boxes),), -1, dtype=torch.int64)
        matched: Tensor = self.network.proposal_matcher(box_iou(boxes, self.default_boxes))
        return matched

    def candidates(self, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        offsets, logits = (output.float() for output in outputs)
        defaults = self.default_boxes.expand_as(offsets).flatten(0, 1)
        boxes = self.network.box_coder.decode_single(offsets.flatten(0, 1), defaults)
        return boxes.view_as(offsets), logits.softmax(-1)[..., 1:]

    def get_input_shape(self, outputs: list[Tensor]) -> tuple[int, int]:
        return self.size, self.size

    def fit_anchors(self, sizes: Tensor) -> None:
        """SSD's default boxes are fixed."""


def _fit_maps(extra: nn.ModuleList, size: int) -> list[int]:
    """The sides of the six maps. Pads each of the last two blocks' 3x3 convs if its input is smaller than that."""
    sides = [(size // 4 + 1) // 2]
    sides.append(sides[-1] // 2)
    for _ in range(2):
        sides.append((sides[-1] + 1) // 2)
    for block in extra[-2:]:
        conv = block.get_submodule("2")
        assert isinstance(conv, nn.Conv2d)
        padding = int(sides[-1] < 3)
        conv.padding = (padding, padding)
        sides.append(sides[-1] - 2 + 2 * padding)
    return sides


def ssd(config: ModelConfig, classes: int, size: int, download: bool) -> nn.Module:
    return SingleShot(classes, size)
