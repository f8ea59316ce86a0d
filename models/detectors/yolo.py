"""What all YOLO detectors share: a backbone, a neck, and one of two heads."""

from collections.abc import Sequence

from torch import Tensor, nn

from leafgrid.errors import UserError
from leafgrid.models.detectors.anchor_head import AnchorHead
from leafgrid.models.detectors.free_head import FreeHead
from leafgrid.models.detectors.interface import FINEST_STRIDE, LossTerm, Targets
from leafgrid.models.detectors.loss import count_targets
from leafgrid.models.detectors.nms import NmsMixin
from leafgrid.models.slots import Slot

HEADS: dict[str, type[AnchorHead | FreeHead]] = {"anchors": AnchorHead, "anchor-free": FreeHead}


class Yolo(NmsMixin, nn.Module):
    """`backbone` gives maps at strides 8, 16 and 32. `neck` makes levels of `widths` from them, from stride 8 up."""

    pixel_stats = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)

    def __init__(
        self, backbone: nn.Module, neck: nn.Module, widths: Sequence[int], head: str | None, classes: int, size: int
    ) -> None:
        super().__init__()
        self.size_step = stride = FINEST_STRIDE << len(widths) - 1
        if size % stride:
            nearest = " or ".join(str(each) for each in (size - size % stride, size - size % stride + stride) if each)
            raise UserError(f"data.size={size} is not a multiple of the model's stride, {stride}. Use {nearest}.")
        self.backbone, self.neck = backbone, neck
        self.neck_slots = nn.ModuleList(Slot("neck", width, default=False) for width in widths)
        self.head = HEADS[head or "anchors"](widths, classes)
        self.has_shared_count = isinstance(self.head, FreeHead)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Per level, (batch, height, width, ...) in the head's form."""
        levels = zip(self.neck_slots, self.neck(self.backbone(images)), strict=True)
        outputs: list[Tensor] = self.head([slot(x) for slot, x in levels])
        return outputs

    def losses(self, outputs: list[Tensor], targets: Targets) -> dict[str, LossTerm]:
        return self.head.losses(outputs, targets)

    def count_targets(self, targets: Targets, size: int) -> dict[str, Tensor] | None:
        return count_targets(targets, self.head.anchors, size) if isinstance(self.head, AnchorHead) else None

    def candidates(self, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        return self.head.candidates(outputs)

    def get_input_shape(self, outputs: list[Tensor]) -> tuple[int, int]:
        return outputs[0].shape[1] * FINEST_STRIDE, outputs[0].shape[2] * FINEST_STRIDE

    def fit_anchors(self, sizes: Tensor) -> None:
        if isinstance(self.head, AnchorHead):
            self.head.fit_anchors(sizes)


class Backbone(nn.ModuleList):
    """Stages that end at strides 4, 8, 16 and 32."""

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for each in self:
            maps.append(each(maps[-1]))
        return maps[-3:]


def stage(number: int, channels: int, *layers: nn.Module, default: bool = False) -> nn.Module:
    """Backbone layers, followed by their attention slot."""
    return nn.Sequential(*layers, Slot(f"stage{number}", channels, default=default))
