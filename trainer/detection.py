"""Detection's loss and predictions, as the loop and the evaluator call them."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from leafgrid.config import Config
from leafgrid.models.detectors.interface import NMS_IOU, Detector, Targets
from leafgrid.models.detectors.nms import DeviceNms, NmsMixin
from leafgrid.shards.transforms.pipeline import Batch
from leafgrid.shards.transforms.resize import ResizeSpec
from leafgrid.shards.view import Samples
from leafgrid.trainer.box_metrics import MAX_DETECTIONS, score_boxes
from leafgrid.trainer.pending import DevicePredictions
from leafgrid.trainer.scores import Scores

_SCORED_CONFIDENCE = 0.001
_MOST_PREDICTED = 1000


class Detection:
    """A photo's prediction is (boxes, 6): xyxy in input pixels, score and label, the most confident first."""

    goal = "map"
    headline = ("map50", "map", "precision", "recall")
    metrics = (*headline, "f1", "diagnosis", "loss")

    def adapt(self, model: nn.Module, config: Config, training: Samples, device: torch.device) -> None:
        index, xyxy = training.split.index, training.split.boxes["xyxy"]
        photos = np.repeat(np.arange(len(index)), index["boxes"])
        scale = config.data.size / np.maximum(index["width"], index["height"]).astype(np.float32)
        sizes = ((xyxy[:, 2:] - xyxy[:, :2]) * scale[photos, None])[np.isin(photos, training.rows)]
        if len(sizes) and config.model.init is None:  # Starting weights were trained for the anchors that they bring.
            cast(Detector, model).fit_anchors(torch.from_numpy(sizes))

    def losses(self, model: nn.Module, outputs: list[Tensor], batch: Batch) -> Mapping[str, tuple[Tensor, Tensor]]:
        return cast(Detector, model).losses(outputs, Targets(batch.boxes, batch.labels))

    def count_targets(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor] | None:
        count_targets = getattr(model, "count_targets", None)
        return count_targets(Targets(batch.boxes, batch.labels), batch.images.shape[-1]) if count_targets else None

    def has_shared_count(self, model: nn.Module) -> bool:
        return getattr(model, "has_shared_count", False)

    def predict_batch(
        self, model: nn.Module, outputs: list[Tensor], confidence: float | None = None, *, on_device: bool = False
    ) -> DevicePredictions:
        """Without `confidence`, all boxes that the metrics take into account.

        `on_device` selects `DeviceNms`, unless the model has a `detect` of its own.
        """
        limit = MAX_DETECTIONS if confidence is None else _MOST_PREDICTED
        confidence = _SCORED_CONFIDENCE if confidence is None else confidence
        detect = cast(Detector, model).detect
        if on_device and getattr(detect, "__func__", None) is NmsMixin.detect:
            detector = cast(NmsMixin, model)
            nms = DeviceNms(
                *detector.candidates(outputs), detector.get_input_shape(outputs), confidence, NMS_IOU, limit
            )
            return DevicePredictions(nms.tensors, nms.finish)
        detections = detect(outputs, confidence, limit=limit)
        rows = [torch.column_stack([each.boxes, each.scores, each.labels]).float() for each in detections]
        ends = np.cumsum([len(each) for each in rows])
        # A plugin's `detect` may return host tensors, and a transfer takes tensors of one device.
        joined = torch.cat(rows).to(outputs[0].device)
        return DevicePredictions({"rows": joined}, lambda host: np.split(host["rows"].numpy(), ends[:-1]))

    def in_stored_pixels(self, samples: Samples, predictions: list[NDArray[Any]], size: int) -> list[NDArray[Any]]:
        """Returns new arrays. Images of equal stored size are converted together."""
        spec = ResizeSpec("detect", size)
        indices_by_size: dict[tuple[int, int], list[int]] = {}
        for index, stored_size in enumerate(
            zip(*(samples.column(name).tolist() for name in ("width", "height")), strict=True)
        ):
            indices_by_size.setdefault(stored_size, []).append(index)
        converted = list(predictions)
        for stored_size, indices in indices_by_size.items():
            rows = np.concatenate([predictions[index] for index in indices])
            rows[:, :4] = spec.to_photo(rows[:, :4], spec.shape(*stored_size), stored_size)
            for index in indices:
                count = len(predictions[index])
                converted[index], rows = rows[:count], rows[count:]
        return converted

    def score(self, samples: Samples, predictions: Sequence[NDArray[Any]]) -> Scores:
        return score_boxes([samples.boxes(position) for position in range(len(samples))], predictions, samples.classes)
