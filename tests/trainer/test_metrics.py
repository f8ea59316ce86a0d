import contextlib
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics

from leafgrid.trainer import box_metrics
from leafgrid.trainer.box_metrics import score_boxes
from leafgrid.trainer.classification import score_labels

NAMES = ["a", "b", "c", "d"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1), st.integers(1, 60), st.integers(1, 4))
def test_classification_metrics_equal_scikit_learns_even_with_classes_missing(seed, count, present):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, present, count)
    probabilities = (rng.dirichlet(np.ones(4), count) + np.eye(4)[labels] * 0.3).round(1).astype(np.float32)
    predicted = probabilities.argmax(axis=1)
    scores = score_labels(labels, probabilities, NAMES)

    expected = metrics.precision_recall_fscore_support(labels, predicted, average="macro", zero_division=0)
    assert [scores.metrics[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected[:3])
    assert scores.metrics["accuracy"] == metrics.accuracy_score(labels, predicted)
    assert scores.confusion == metrics.confusion_matrix(labels, predicted, labels=range(4)).tolist()
    tables = metrics.multilabel_confusion_matrix(labels, predicted)
    assert scores.metrics["fpr"] == pytest.approx(np.mean(tables[:, 0, 1] / tables[:, 0].sum(axis=1).clip(min=1)))
    defined = [n for n in range(4) if 0 < (labels == n).sum() < count]
    aucs = {NAMES[n]: metrics.roc_auc_score(labels == n, probabilities[:, n]) for n in defined}
    assert {name: each["auc"] for name, each in scores.per_class.items() if "auc" in each} == pytest.approx(aucs)
    for label in defined:
        fpr, tpr, _ = metrics.roc_curve(labels == label, probabilities[:, label])
        assert scores.curves[NAMES[label]] == {"fpr": fpr.tolist(), "tpr": tpr.tolist()}
    assert np.isfinite(list(scores.flat("val", per_class=True).values())).all()


def random_photo(rng):
    count = rng.integers(0, 7)
    corners = rng.uniform(0, 200, (count, 2))
    boxes = np.float32(np.column_stack([corners, corners + rng.uniform(8, 60, (count, 2))]))
    labels = rng.integers(0, 3, count)
    near = np.repeat(np.arange(count), rng.integers(0, 4, count))
    found = np.concatenate([boxes[near] + rng.uniform(-3.5, 3.5, (len(near), 4)), [[1, 1, 30, 30]]])
    guessed = np.where(rng.random(len(found)) < 0.8, np.append(labels[near], 3), rng.integers(0, 4, len(found)))
    confidences = rng.random(len(found)).round(2) + 0.005  # with ties
    return (boxes, labels), np.float32(np.column_stack([found, confidences, guessed])[np.argsort(-confidences)])


def pycocotools_map(truths, founds):
    def annotation(photo, box, label):
        x1, y1, x2, y2 = map(float, box)
        return {"image_id": photo, "category_id": int(label), "bbox": [x1, y1, x2 - x1, y2 - y1]}

    true = [annotation(photo, *pair) for photo, truth in enumerate(truths) for pair in zip(*truth, strict=True)]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": photo} for photo in range(len(truths))],
        "categories": [{"id": label} for label in range(10)],
        "annotations": [
            a | {"id": n + 1, "iscrowd": 0, "area": a["bbox"][2] * a["bbox"][3]} for n, a in enumerate(true)
        ],
    }
    results = [
        annotation(n, row[:4], row[5]) | {"score": float(row[4])} for n, rows in enumerate(founds) for row in rows
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"map": evaluation.stats[0], "map50": evaluation.stats[1]}


@pytest.mark.parametrize("seed", range(4))
def test_map_equals_pycocotools(seed):
    rng = np.random.default_rng(seed)
    truths, founds = zip(*(random_photo(rng) for _ in range(40)), strict=True)
    ours = score_boxes(truths, founds, NAMES).metrics
    assert 0.2 < ours["map50"] < 0.9
    assert {name: ours[name] for name in ("map", "map50")} == pytest.approx(pycocotools_map(truths, founds), abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_map_equals_pycocotools_for_crowded_boxes_with_equal_ious(seed, monkeypatch):
    monkeypatch.setattr(box_metrics, "_PAIRS_PER_CHUNK", 100)
    rng = np.random.default_rng(seed)

    def make_boxes(count):
        corners = rng.integers(0, 4, (count, 2))
        return np.float32(np.column_stack([corners, corners + rng.integers(6, 9, (count, 2))]))

    truths = [(make_boxes(10), rng.integers(0, 2, 10)) for _ in range(8)]
    scores = np.linspace(0.9, 0.1, 20).round(1)
    founds = [np.float32(np.column_stack([make_boxes(20), scores, rng.integers(0, 2, 20)])) for _ in truths]
    actual = score_boxes(truths, founds, NAMES).metrics
    assert {name: actual[name] for name in ("map", "map50")} == pytest.approx(pycocotools_map(truths, founds), abs=1e-9)


def test_the_figures_at_the_best_confidence_on_a_worked_example():
    one, two, nowhere = [0, 0, 10, 10], [20, 20, 30, 30], [50, 50, 60, 60]
    truths = [(np.float32([one, two]), np.array([0, 1])), (np.float32([one]), np.array([1]))]
    truths.append((np.empty((0, 4), np.float32), np.empty(0, int)))
    founds = [[[*one, 0.9, 0], [*one, 0.8, 0], [*two, 0.7, 1]], [[*one, 0.75, 0]], [[*nowhere, 0.1, 1]]]
    scores = score_boxes(truths, list(map(np.float32, founds)), ["a", "b"])
    assert 0.1 < scores.metrics["confidence"] <= 0.7
    assert scores.metrics["precision"] == pytest.approx((1 / 3 + 1) / 2)
    assert scores.metrics["recall"] == pytest.approx((1 + 1 / 2) / 2)
    assert scores.metrics["diagnosis"] == pytest.approx(2 / 3)
    assert scores.confusion == [[1, 0, 0], [1, 1, 0], [1, 0, 0]]


@pytest.mark.parametrize(("true", "found"), [(0, 0), (1, 0), (0, 1)])
def test_no_boxes_break_no_metric(true, found):
    truth = np.float32([[0, 0, 9, 9]])[:true], np.array([0])[:true]
    scores = score_boxes([truth], [np.float32([[0, 0, 9, 9, 0.5, 0]])[:found]], ["a"])
    assert scores.metrics["map50"] == 0
    assert np.isfinite(list(scores.flat("val", per_class=True).values())).all()
