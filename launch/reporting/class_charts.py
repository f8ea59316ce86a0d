"""Charts of a few runs' classes: confusion matrices, and ROC and precision-recall curves."""

from collections.abc import Mapping

import numpy as np

from leafgrid.launch.reporting.blocks import Figure
from leafgrid.launch.reporting.canvas import COLOURS, GREENS, HALF, WIDE, finished, label, panels
from leafgrid.launch.statistics import Variant
from leafgrid.trainer.predictions import Predictions
from leafgrid.trainer.scores import Scores

_MOST_WRITTEN, _MOST_NAMED = 14, 40
_CURVE_POINTS = 200

Curves = dict[str, dict[str, list[float]]]  # by class: x and y, by name


def confusion(scores: Mapping[Variant, Scores]) -> Figure:
    count = len(next(iter(scores.values())).confusion)
    charts = panels(len(scores), HALF if len(scores) == 1 else WIDE, 3.4 if count <= _MOST_WRITTEN else 5.6)
    rows = []
    for axes, (variant, own) in zip(charts, scores.items(), strict=True):
        counts, names = np.array(own.confusion), [*own.per_class, "background"][:count]
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        axes.imshow(shares, cmap=GREENS, vmin=0, vmax=1, aspect="auto", interpolation="none")
        for true, predicted in np.argwhere(counts).tolist():
            rows.append([variant.name, names[true], names[predicted], int(counts[true, predicted])])
            if count <= _MOST_WRITTEN:
                colour = "white" if shares[true, predicted] > 0.6 else "black"
                axes.text(predicted, true, f"{counts[true, predicted]}", ha="center", va="center", color=colour)
        if count <= _MOST_NAMED:
            size = 9 if count <= _MOST_WRITTEN else 5
            axes.set_xticks(range(count), map(label, names), rotation=35, ha="right", size=size)
            axes.set_yticks(range(count), map(label, names), size=size)
        axes.set(title=label(variant.name), xlabel="predicted", ylabel="true", frame_on=False)
        axes.tick_params(length=0)
    caption = "Confusion matrices. The shade is the share of the true class."
    return finished(charts, "confusion", caption, (["variant", "true", "predicted", "count"], rows))


def precision_recall(predictions: Predictions, classes: list[str]) -> Curves:
    """A classifier's, each class against the rest."""
    from sklearn.metrics import precision_recall_curve

    curves, probabilities = {}, np.stack(predictions.predicted)
    for number in np.unique(predictions.labels):
        precision, recall, _ = precision_recall_curve(predictions.labels == number, probabilities[:, number])
        kept = np.unique(np.linspace(0, len(recall) - 1, _CURVE_POINTS).round().astype(int))
        curves[classes[number]] = {"recall": recall[kept].tolist(), "precision": precision[kept].tolist()}
    return curves


def class_curves(curves: Mapping[Variant, Curves], weakest_first: list[str], name: str, caption: str) -> Figure:
    shown = weakest_first[: len(COLOURS)]
    charts = panels(len(curves), HALF if len(curves) == 1 else WIDE, 3.2)
    lines, rows = {}, []
    for axes, (variant, own) in zip(charts, curves.items(), strict=True):
        for each, curve in own.items():
            (x_name, x), (y_name, y) = curve.items()
            rows += [[variant.name, each, *point] for point in zip(x, y, strict=True)]
            if each in shown:
                (lines[each],) = axes.plot(x, y, color=COLOURS[shown.index(each)], linewidth=1.4)
        axes.set(title=label(variant.name), xlabel=x_name, ylabel=y_name, xlim=(-0.01, 1.01), ylim=(-0.01, 1.02))
        axes.grid()
    charts[0].figure.legend(list(lines.values()), list(map(label, lines)), loc="outside right center")
    caption += f" The {len(shown)} weakest classes are drawn." if len(shown) < len(weakest_first) else ""
    return finished(charts, name, caption, (["variant", "class", x_name, y_name], rows))
