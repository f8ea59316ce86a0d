"""A split's predictions beside its true labels, kept in the run folder for reports and statistics."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafgrid.shards.view import Samples
from leafgrid.storage import Folder
from leafgrid.trainer.box_metrics import match_boxes, overlaps_of


@dataclass(frozen=True)
class Predictions:
    """Each list has an entry per photo, in the objective's form."""

    rows: NDArray[np.int32]  # in the packed split
    groups: NDArray[np.uint64]  # shared by a photo and its copies
    labels: NDArray[np.int64]  # of whole photos
    predicted: list[NDArray[Any]]  # (classes,) probabilities, or (boxes, 6) with xyxy in stored pixels
    boxes: list[NDArray[np.float32]]  # (boxes, 5): the true xyxy in stored pixels, and the label

    @classmethod
    def of(cls, samples: Samples, predicted: Sequence[NDArray[Any]]) -> "Predictions":
        count = len(samples) if samples.task == "detect" else 0
        boxes = [np.column_stack(samples.boxes(position)).astype(np.float32) for position in range(count)]
        return cls(samples.rows, samples.column("group"), samples.labels, list(predicted), boxes)

    def hits(self) -> list[NDArray[np.bool_]]:
        """For each predicted box, whether mAP@0.5 counts it as right."""
        return [
            match_boxes(overlaps_of(found[:, :4], true[:, :4]) * (found[:, 5:] == true[:, 4])) >= 0
            for found, true in zip(self.predicted, self.boxes, strict=True)
        ]

    def save(self, folder: Folder, split: str) -> None:
        arrays: dict[str, Any] = {"rows": self.rows, "groups": self.groups, "labels": self.labels}
        for name, parts in ("predicted", self.predicted), ("boxes", self.boxes):
            if parts:
                arrays |= {name: np.concatenate(parts), f"{name}_ends": np.cumsum([len(part) for part in parts])}
        content = io.BytesIO()
        np.savez_compressed(content, **arrays)
        folder.write(f"{split}-predictions.npz", content.getvalue())

    @classmethod
    def load(cls, folder: Folder, split: str) -> "Predictions":
        arrays = np.load(io.BytesIO(folder.read(f"{split}-predictions.npz")), allow_pickle=False)
        predicted, boxes = (
            np.split(arrays[name], arrays[f"{name}_ends"][:-1]) if name in arrays else []
            for name in ("predicted", "boxes")
        )
        return cls(arrays["rows"], arrays["groups"], arrays["labels"], predicted, boxes)
