"""How much of a figure is owed to which photos happen to be in the split: a bootstrap over them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from leafgrid.launch.statistics import Replicate, Variant
from leafgrid.launch.statistics_methods import ALPHA
from leafgrid.trainer.predictions import Predictions

RESAMPLES = 1000
_RECALLS = np.linspace(0, 1, 101)

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Spread:
    value: float  # on the photos as they are
    low: float
    high: float

    @classmethod
    def of(cls, figures: Floats) -> "Spread":
        low, high = np.nanquantile(figures[1:], [ALPHA / 2, 1 - ALPHA / 2])
        return cls(float(figures[0]), float(low), float(high))


def bootstrap(
    runs: Mapping[Variant, Mapping[Replicate, Predictions]], baseline: Variant | None
) -> dict[Variant, tuple[Spread, Spread | None]]:
    """Each variant's accuracy or mAP@0.5, averaged over its replicates, and its difference from the baseline's.

    A photo is drawn together with its copies, and every run is scored on the same draws.
    """
    groups = np.unique(np.concatenate([each.groups for own in runs.values() for each in own.values()]))
    draws = np.random.default_rng(0).multinomial(len(groups), np.full(len(groups), 1 / len(groups)), RESAMPLES)
    weights = np.vstack([np.ones(len(groups)), draws]).T
    figures = {
        variant: {key: weighted_score(each, weights[np.searchsorted(groups, each.groups)]) for key, each in own.items()}
        for variant, own in runs.items()
    }
    spreads = {}
    for variant, own in figures.items():
        theirs = figures.get(baseline, {}) if baseline and variant is not baseline else {}
        differences = [own[key] - theirs[key] for key in own if key in theirs]
        difference = Spread.of(np.mean(differences, axis=0)) if differences else None
        spreads[variant] = Spread.of(np.mean(list(own.values()), axis=0)), difference
    return spreads


def weighted_score(predictions: Predictions, weights: Floats) -> Floats:
    """`weights`: (photos, draws), how often each photo counts. A draw with nothing to score gives NaN."""
    with np.errstate(invalid="ignore", divide="ignore"):
        if not predictions.boxes:
            right = np.stack(predictions.predicted).argmax(axis=1) == predictions.labels
            return np.asarray(right @ weights / weights.sum(axis=0))
        return _map50(predictions, weights)


def _map50(predictions: Predictions, weights: Floats) -> Floats:
    found, hits = np.concatenate(predictions.predicted), np.concatenate(predictions.hits())
    truth = np.concatenate(predictions.boxes)[:, 4]
    found_in, true_in = (
        np.repeat(np.arange(len(each)), [len(boxes) for boxes in each])
        for each in (predictions.predicted, predictions.boxes)
    )
    order = np.argsort(-found[:, 4], kind="stable")
    total, classes = np.zeros(weights.shape[1]), np.zeros(weights.shape[1])
    for label in np.unique(truth):
        true = weights[true_in[truth == label]].sum(axis=0)
        ranked = order[found[order, 5] == label]
        hit, photos = hits[ranked], found_in[ranked]
        # Precision matters only at a hit, so each box is counted with the first hit that does not rank above it.
        shape = (hit.sum() + 1, len(weights))
        shown = sparse.csr_array((np.ones(len(hit)), (hit.cumsum() - hit, photos)), shape)[:-1] @ weights
        right = weights[photos[hit]].cumsum(axis=0)
        precision = np.maximum.accumulate((right / np.maximum(shown.cumsum(axis=0), 1))[::-1], axis=0)[::-1]
        reached = np.searchsorted(_RECALLS, right / np.maximum(true, 1), side="right")
        total += (precision * np.diff(reached, axis=0, prepend=0)).sum(axis=0) / len(_RECALLS)
        classes += true > 0
    return total / classes
