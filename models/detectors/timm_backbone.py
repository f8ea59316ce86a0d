"""A YOLO detector on any timm CNN."""

from torch import Tensor, nn

from leafgrid.config import ModelConfig
from leafgrid.errors import UserError
from leafgrid.models.detectors.blocks import SPP, Conv
from leafgrid.models.detectors.yolo import Yolo
from leafgrid.models.detectors.yolov5 import PathAggregation, Skeleton
from leafgrid.models.library import create
from leafgrid.models.slots import Slot

STRIDES = (8, 16, 32)
NECK = Skeleton(width=16)


class Features(nn.Module):
    """timm's maps at `STRIDES`, each through an attention slot and narrowed for the neck; the last through SPP."""

    def __init__(self, network: nn.Module, indices: list[int], widths: list[int]) -> None:
        super().__init__()
        self.network, self.indices = network, indices
        self.outputs = nn.ModuleList(
            nn.Sequential(
                Slot(f"stage{number}", wide, default=number == 4), (SPP if number == 4 else Conv)(wide, narrow)
            )
            for number, (wide, narrow) in enumerate(zip(widths, NECK.levels, strict=True), 2)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.network(images)
        return [output(maps[index]) for output, index in zip(self.outputs, self.indices, strict=True)]


def timm_detector(config: ModelConfig, classes: int, size: int, download: bool) -> nn.Module:
    network = create(config, size, download, features_only=True)
    strides, widths = network.feature_info.reduction(), network.feature_info.channels()
    if not set(STRIDES) <= set(strides) or getattr(network, "output_fmt", "NCHW") != "NCHW":
        raise UserError(
            f"A detector's backbone must be a CNN with maps at strides 8, 16 and 32, and {config.name} is not. "
            "Use a model.name such as resnet18.a1_in1k."
        )
    indices = [len(strides) - 1 - strides[::-1].index(stride) for stride in STRIDES]
    backbone = Features(network, indices, [widths[index] for index in indices])
    model = Yolo(backbone, PathAggregation(NECK), NECK.levels, config.head, classes, size)
    vars(model).update({name: value for name, value in vars(network).items() if name in ("pixel_stats", "size_step")})
    return model
