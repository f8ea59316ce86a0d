"""The samples that a run trains or is scored on: rows of one split, with labels in the model's own numbering."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafgrid.config import Task
from leafgrid.errors import UserError
from leafgrid.shards.packed import PackedSet, Split


@dataclass(frozen=True)
class Samples:
    name: str  # train, val or test; with folds, val is a part of the train split
    split: Split
    task: Task
    rows: NDArray[np.int32]
    classes: tuple[str, ...]

    @classmethod
    def of(cls, packed: PackedSet, name: str, task: Task, fold: int | None = None) -> "Samples":
        manifest = packed.manifest
        if task == "detect" and manifest.task != "detect":
            raise UserError("A detector needs boxes, and this data has only class labels. Use a classifier's recipe.")
        if fold is not None and fold >= manifest.folds:
            raise UserError(f"data.fold={fold} needs data packed with --folds {max(2, fold + 1)} or more.")
        folded = manifest.folds > 0 and name != "test"
        split = packed.split("train" if folded else name)
        rows = np.arange(len(split), dtype=np.int32)
        if folded:
            rows = rows[(split.index["fold"] == (fold or 0)) == (name == "val")]
        return cls(name, split, task, rows, tuple(_own_classes(packed, task)))

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, mask: NDArray[np.bool_]) -> "Samples":
        return replace(self, rows=self.rows[mask])

    def labelled_as(self, classes: Sequence[str]) -> "Samples":
        """The same samples, numbered by another list of classes. A class that is not in the list becomes -1."""
        return replace(self, classes=tuple(classes))

    @cached_property
    def numbering(self) -> NDArray[np.int64]:
        loose = {_loosely(name): number for number, name in enumerate(self.classes)}
        own = _own_classes(self.split.packed, self.task)
        exact = {name: number for number, name in enumerate(self.classes)}
        return np.array([exact.get(name, loose.get(_loosely(name), -1)) for name in own], dtype=np.int64)

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        """Of whole photos. In detection they only steer balanced sampling, and keep the packed set's numbering."""
        labels: NDArray[np.int64] = self.split.index["label"][self.rows].astype(np.int64)
        return self.numbering[labels] if self.task == "classify" else labels

    def column(self, name: str) -> NDArray[Any]:
        values: NDArray[Any] = self.split.index[name][self.rows]
        return values

    def size(self, position: int) -> tuple[int, int]:
        """(width, height) as stored."""
        entry = self.split.index[self.rows[position]]
        return int(entry["width"]), int(entry["height"])

    def boxes(self, position: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """(n, 4) xyxy in stored pixels, and (n,) labels; those of known classes only."""
        boxes = self.split.boxes_of(self.rows[position])
        labels = self.numbering[boxes["label"]]
        return boxes["xyxy"][labels >= 0], labels[labels >= 0]

    def class_weights(self) -> NDArray[np.float64]:
        """Per label, the weight that gives every class an equal total; their mean over the samples is one."""
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return np.where(counts > 0, len(self) / np.count_nonzero(counts) / np.maximum(counts, 1), 1.0)


def split_names(packed: PackedSet) -> list[str]:
    return [*packed.manifest.splits, *(["val"] if packed.manifest.folds else [])]


def _own_classes(packed: PackedSet, task: Task) -> list[str]:
    return packed.manifest.box_classes if task == "detect" else packed.manifest.classes


def _loosely(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())
