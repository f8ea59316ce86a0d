"""Classification's loss, predictions and metrics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from leafgrid.config import Config
from leafgrid.shards.transforms.pipeline import Batch
from leafgrid.shards.view import Samples
from leafgrid.trainer.pending import DevicePredictions
from leafgrid.trainer.scores import Scores, by_class, macro

_CURVE_POINTS = 200


class Classification:
    """A photo's prediction is its (classes,) probabilities."""

    goal = "accuracy"
    headline = ("accuracy", "f1", "loss")
    metrics = (*headline, "precision", "recall", "fpr", "auc")

    def __init__(self) -> None:
        self._weights: Tensor | None = None
        self._smoothing = 0.0

    def adapt(self, model: nn.Module, config: Config, training: Samples, device: torch.device) -> None:
        self._smoothing = config.train.label_smoothing
        if config.data.balance == "weights":
            self._weights = torch.tensor(training.class_weights(), dtype=torch.float32, device=device)

    def losses(self, model: nn.Module, outputs: Tensor, batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
        """Evaluation takes the plain cross-entropy, so that it compares across runs that train with other losses."""
        labels = batch.labels[:, 0]
        smoothing = self._smoothing if model.training else 0.0
        each = functional.cross_entropy(outputs.float(), labels, reduction="none", label_smoothing=smoothing)
        if model.training and self._weights is not None:
            each = each * self._weights[labels]
        return {"loss": (each.sum(), each.new_full((), len(each)))}

    def count_targets(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return {"loss": torch.full((), float(len(batch)), device=batch.labels.device)}

    def has_shared_count(self, model: nn.Module) -> bool:
        return True

    def predict_batch(
        self, model: nn.Module, outputs: Tensor, confidence: float | None = None, *, on_device: bool = False
    ) -> DevicePredictions:
        probabilities = outputs.float().softmax(dim=1)
        # The copy releases the transfer's pinned buffer.
        return DevicePredictions(
            {"probabilities": probabilities}, lambda host: list(host["probabilities"].numpy().copy())
        )

    def in_stored_pixels(self, samples: Samples, predictions: list[NDArray[Any]], size: int) -> list[NDArray[Any]]:
        return predictions

    def score(self, samples: Samples, predictions: Sequence[NDArray[Any]]) -> Scores:
        return score_labels(samples.labels, np.stack(predictions), samples.classes)


def score_labels(labels: NDArray[np.int64], probabilities: NDArray[np.float32], classes: Sequence[str]) -> Scores:
    """As in scikit-learn, macro means run over the classes that occur among the labels or the predictions."""
    count = len(classes)
    confusion = np.bincount(labels * count + probabilities.argmax(axis=1), minlength=count**2).reshape(count, count)
    right, true, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)

    def ratio(numerator: NDArray[Any], denominator: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray(np.where(true + predicted > 0, numerator / np.maximum(denominator, 1), np.nan))

    auc, curves = np.full(count, np.nan), {}
    for number in np.flatnonzero((true > 0) & (true < len(labels))).tolist():
        fpr, tpr = _compute_roc_curve(labels == number, probabilities[:, number])
        auc[number] = np.trapezoid(tpr, fpr)
        kept = np.linspace(0, len(fpr) - 1, min(len(fpr), _CURVE_POINTS)).round().astype(int)
        curves[classes[number]] = {"fpr": fpr[kept].tolist(), "tpr": tpr[kept].tolist()}
    per_class = by_class(
        classes,
        photos=true,
        precision=ratio(right, predicted),
        recall=ratio(right, true),
        f1=ratio(2 * right, true + predicted),
        fpr=ratio(predicted - right, len(labels) - true),
        auc=auc,
    )
    overall = {"accuracy": float(right.sum() / len(labels))} | macro(
        per_class, "precision", "recall", "f1", "fpr", "auc"
    )
    return Scores(overall, per_class, confusion.tolist(), curves)


def _compute_roc_curve(
    is_positive: NDArray[np.bool_], scores: NDArray[np.float32]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The false and true positive rates that scikit-learn's `roc_curve` gives. Both classes must occur."""
    order = np.argsort(-scores)
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)  # of the runs of equal scores
    true_positives = is_positive[order].cumsum()[ends]
    counts = np.stack([ends + 1 - true_positives, true_positives])
    is_corner = np.ones(len(ends), bool)
    is_corner[1:-1] = np.diff(counts, 2).any(axis=0)
    fpr, tpr = np.concatenate([np.zeros((2, 1)), counts[:, is_corner] / counts[:, -1:]], axis=1)
    return fpr, tpr
