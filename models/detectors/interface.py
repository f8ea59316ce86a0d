"""What passes between a detector and the code that trains or runs it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

NMS_IOU = 0.6
FINEST_STRIDE = 8


@dataclass(frozen=True)
class Targets:
    """`boxes`: (batch, capacity, 4), xyxy in input pixels. `labels`: (batch, capacity) int64, -1 for padding."""

    boxes: Tensor
    labels: Tensor


class LossTerm(NamedTuple):
    """Two 0-dim float32 tensors that add up over images. The term's value is `total / max(count, 1)`."""

    total: Tensor
    count: Tensor  # type: ignore[assignment]  # it hides tuple.count


@dataclass(frozen=True)
class Detections:
    """One image's boxes, best first. `boxes`: (n, 4), xyxy in input pixels. `scores` and `labels`: (n,)."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


@runtime_checkable
class Detector(Protocol):
    """Under gradient accumulation, the loss is normalized by the counts of the whole batch. A detector spares a second
    forward pass for them with either of two optional members:

    - `count_targets(targets, size) -> dict[str, Tensor] | None`: each term's count, for square images of side `size`.
    - `has_shared_count = True`, if all terms have the same count.
    """

    def forward(self, images: Tensor) -> list[Tensor]:
        """Raw outputs, of the same form in train and eval mode. Each has the batch as its first axis."""

    def losses(self, outputs: list[Tensor], targets: Targets) -> dict[str, LossTerm]:
        """Terms whose values add up to the loss, gains included. It reads no parameter.

        The names are `box`, `obj` and `cls`, or `box/0`, `box/1` and so on where each level is normalised apart.
        """

    def candidates(self, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Before NMS: boxes (batch, n, 4), xyxy in input pixels, and their scores (batch, n, classes)."""

    def detect(
        self, outputs: list[Tensor], confidence: float, iou: float = NMS_IOU, limit: int = 100
    ) -> list[Detections]:
        """For each image, the `limit` best boxes that score above `confidence` and survive per-class NMS at `iou`."""

    def fit_anchors(self, sizes: Tensor) -> None:
        """Refit the anchors if they cover `sizes` badly: (n, 2), box widths and heights in input pixels."""
