"""What scoring a split gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafgrid.trainer.runs import Metrics


@dataclass(frozen=True)
class Scores:
    """A metric that the samples leave undefined, such as the AUC of an absent class, is left out and never NaN."""

    metrics: Metrics
    per_class: dict[str, Metrics]
    confusion: list[list[int]]  # [true][predicted]; for boxes, the last row and column are background
    curves: dict[str, dict[str, list[float]]]  # per class: the ROC curve, or for boxes the precision-recall curve

    def flat(self, split: str, *, per_class: bool = False) -> Metrics:
        flat = {f"{split}/{name}": value for name, value in self.metrics.items()}
        for label, metrics in self.per_class.items() if per_class else ():
            flat |= {f"{split}/{name}/{label}": value for name, value in metrics.items()}
        return flat


def by_class(classes: Sequence[str], **columns: NDArray[Any]) -> dict[str, Metrics]:
    """A column holds a value per class, NaN where it is undefined."""
    return {
        label: {name: column[number].item() for name, column in columns.items() if not np.isnan(column[number])}
        for number, label in enumerate(classes)
    }


def macro(per_class: dict[str, Metrics], *names: str) -> Metrics:
    """Each metric's mean over the classes for which it is defined."""
    defined = {name: [metrics[name] for metrics in per_class.values() if name in metrics] for name in names}
    return {name: float(np.mean(values)) for name, values in defined.items() if values}
