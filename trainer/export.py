"""A trained model as one ONNX file that needs nothing of leafgrid."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from leafgrid.config import Task
from leafgrid.errors import RunError
from leafgrid.models.detectors.interface import NMS_IOU, Detector
from leafgrid.models.registry import input_stats
from leafgrid.shards.transforms.resize import PADDING_VALUE
from leafgrid.trainer.inference import Trained

FORMAT = 1
OPSET = 18
OUTPUTS = {"classify": ["probabilities"], "detect": ["boxes", "scores"]}
_TOLERANCE = 1e-3  # of a probability, and of the image's side for a box


class Portable(nn.Module):
    """From RGB bytes (batch, size, size, 3) to `OUTPUTS`.

    `probabilities`: (batch, classes). `boxes`: (batch, n, 4), xyxy in input pixels, before NMS. `scores`: (batch, n,
    classes).
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task
        for name, values in zip(("mean", "deviation"), input_stats(model), strict=True):
            self.register_buffer(name, torch.tensor(values) * 255)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(((images.float() - self.mean) / self.deviation).permute(0, 3, 1, 2))
        if self.task == "classify":
            return (outputs.softmax(1),)
        boxes, scores = cast(Detector, self.model).candidates(outputs)
        return boxes.clamp(0, images.shape[1]), scores


def export_run(trained: Trained) -> bytes:
    config, record = trained.config, trained.record
    metadata: dict[str, Any] = {
        "format": FORMAT,
        "task": config.task,
        "classes": record.classes,
        "size": config.data.size,
        "resize": "stretch" if config.task == "classify" else "letterbox",
        "max_side": record.max_side,
        "fingerprint": record.identity["data"],
    }
    if config.task == "detect":
        metadata |= {"pad": PADDING_VALUE, "confidence": trained.best_confidence(), "iou": NMS_IOU}
    return to_onnx(trained.model, config.task, config.data.size, metadata)


def to_onnx(model: nn.Module, task: Task, size: int, metadata: Mapping[str, Any]) -> bytes:
    """Each value of `metadata` is stored as JSON. Raises unless ONNX Runtime gives the model's own outputs."""
    portable = Portable(model, task).cpu().eval()
    example = _photos(2, size)
    with torch.no_grad():
        portable(example)  # The exporter would bury a mistake in the model under its own report.
        try:
            with _quiet():
                program = torch.onnx.export(
                    portable,
                    (example,),
                    dynamo=True,
                    opset_version=OPSET,
                    input_names=["images"],
                    output_names=OUTPUTS[task],
                    dynamic_shapes=({0: "batch"},),
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise RunError(f"This model cannot be written as ONNX: {cause}") from error
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # Stack traces, with the paths of the user's files.
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
    content: bytes = proto.SerializeToString()
    check(content, portable, size)
    return content


@torch.no_grad()
def check(content: bytes, portable: Portable, size: int) -> None:
    """At other batch sizes than the one traced."""
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch in 1, 3:
        images = _photos(batch, size)
        outputs = session.run(None, {"images": images.numpy()})
        for name, theirs, ours in zip(OUTPUTS[portable.task], outputs, portable(images), strict=True):
            gap = np.abs(theirs - ours.numpy()).max() if theirs.shape == ours.shape else np.inf
            if not gap <= _TOLERANCE * (size if name == "boxes" else 1):
                raise RunError(f"ONNX Runtime's {name} differ from PyTorch's by {gap:.2g}, so no file was written.")


def _photos(count: int, size: int) -> Tensor:
    """Smooth patches of colour, which drive a network more as photos do than noise would."""
    coarse = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(count))
    return (nn.functional.interpolate(coarse, size, mode="bilinear") * 255).byte().permute(0, 2, 3, 1).contiguous()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter prints, logs and warns about its own internals."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)
