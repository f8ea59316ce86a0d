"""The metrics of a detector: COCO's mAP, and what a user sees at the best single confidence."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from leafgrid.trainer.scores import Scores, by_class, macro

MAX_DETECTIONS = 100
_MATCH_IOU = 0.5
_CONFIDENCES = np.linspace(0.001, 1, 1000)
_COCO_IOUS = np.linspace(0.5, 0.95, 10)
_COCO_RECALLS = np.linspace(0, 1, 101)
_PAIRS_PER_CHUNK = 2**18

Truth = tuple[NDArray[np.float32], NDArray[np.int64]]  # (boxes, 4) xyxy, and their labels
Found = NDArray[np.float32]  # (boxes, 6): xyxy, score and label, the most confident first


class _Boxes(NamedTuple):
    """The boxes of all images, concatenated in order."""

    edges: NDArray[np.float32]  # (4, boxes): xyxy
    labels: NDArray[np.int64]
    images: NDArray[np.int64]  # the index of each box's image
    counts: NDArray[np.int64]  # of boxes, per image


def score_boxes(truths: Sequence[Truth], founds: Sequence[Found], classes: Sequence[str]) -> Scores:
    """Means run over the classes that have a true box. With no true box at all, mAP is zero.

    Each of `founds` has at most `MAX_DETECTIONS` boxes.
    """
    count = len(classes)
    true_boxes, true_labels = zip(*truths, strict=True)
    targets = _index_boxes(np.concatenate(true_boxes), np.concatenate(true_labels), true_labels)
    rows = np.concatenate(founds)
    detections, scores = _index_boxes(rows[:, :4], rows[:, 5], founds), rows[:, 4]
    true = np.bincount(targets.labels, minlength=count)
    absent = np.where(true > 0, 0, np.nan)

    pairs = _find_overlapping_pairs(detections, targets)
    same_class_pairs = pairs[:, detections.labels[pairs[0]] == targets.labels[pairs[1]]]
    coco = _compute_coco_precision(detections, scores, targets, same_class_pairs, true)

    def match_pairs(pairs: NDArray[np.int64]) -> NDArray[np.int64]:
        return _match_at_default_iou(pairs, _compute_pair_ious(detections, targets, pairs))

    hits = match_pairs(same_class_pairs)[0]
    predicted = _count_above(scores, detections.labels, count)
    right = _count_above(scores[hits], detections.labels[hits], count)
    f1 = 2 * right / np.maximum(predicted + true[:, None], 1)
    tied = np.flatnonzero(f1.sum(axis=0) == f1.sum(axis=0).max())
    best = tied[len(tied) // 2]

    is_shown = scores >= _CONFIDENCES[best]
    matches = match_pairs(pairs[:, is_shown[pairs[0]]])
    matched_labels = np.full(len(scores), count)
    matched_labels[matches[0]] = targets.labels[matches[1]]
    confusion = np.zeros((count + 1, count + 1), np.int64)
    np.add.at(confusion, (matched_labels[is_shown], detections.labels[is_shown]), 1)
    np.add.at(confusion[:, count], np.delete(targets.labels, matches[1]), 1)

    # An image with lesions is judged by its most confident box, and a healthy one by showing none.
    has_class = np.zeros((len(truths), count), bool)
    has_class[targets.images, targets.labels] = True
    images = np.flatnonzero(detections.counts)
    top_boxes = (detections.counts.cumsum() - detections.counts)[images]
    is_correct = targets.counts == 0
    is_correct[images] = np.where(
        is_correct[images], ~is_shown[top_boxes], has_class[images, detections.labels[top_boxes]]
    )

    per_class = by_class(
        classes,
        boxes=true,
        map50=coco[0].mean(axis=0) + absent,
        map=coco.mean(axis=(0, 1)) + absent,
        precision=right[:, best] / np.maximum(predicted[:, best], 1) + absent,
        recall=right[:, best] / np.maximum(true, 1) + absent,
        f1=f1[:, best] + absent,
        diagnosis=has_class[is_correct].sum(axis=0) / np.maximum(has_class.sum(axis=0), 1) + absent,
    )
    metrics = {"map50": 0.0, "map": 0.0} | macro(per_class, "map50", "map", "precision", "recall", "f1")
    metrics |= {"diagnosis": float(is_correct.mean()), "confidence": round(float(_CONFIDENCES[best]), 3)}
    recalls = _COCO_RECALLS.tolist()
    curves = {classes[n]: {"recall": recalls, "precision": coco[0, :, n].tolist()} for n in range(count) if true[n]}
    return Scores(metrics, per_class, confusion.tolist(), curves)


def overlaps_of(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    """The IoU of each pair of xyxy boxes."""
    return np.asarray(_compute_iou(first.T[:, :, None], second.T[:, None]), np.float32)


def match_boxes(overlap: NDArray[Any]) -> NDArray[np.int64]:
    """Each found box in turn takes the free true box that it overlaps most. Returns that box's index, or -1."""
    pairs = np.stack(np.nonzero(overlap))
    detection_indices, target_indices = _match_at_default_iou(pairs, overlap[pairs[0], pairs[1]])
    matched = np.full(len(overlap), -1)
    matched[detection_indices] = target_indices
    return matched


def _index_boxes(xyxy: NDArray[np.float32], labels: NDArray[Any], per_image: Sequence[NDArray[Any]]) -> _Boxes:
    """`xyxy` and `labels` are concatenated over images, and `per_image` has one row per box of each image."""
    counts = np.array([len(each) for each in per_image])
    return _Boxes(np.ascontiguousarray(xyxy.T), labels.astype(np.int64), np.arange(len(counts)).repeat(counts), counts)


def _count_above(scores: NDArray[np.float32], labels: NDArray[np.int64], class_count: int) -> NDArray[np.int64]:
    """(classes, confidences): how many boxes score at least each confidence."""
    bin_count = len(_CONFIDENCES) + 1
    bins = labels * bin_count + np.searchsorted(_CONFIDENCES, scores, side="right")
    counts = np.bincount(bins, minlength=class_count * bin_count).reshape(class_count, bin_count)
    return counts[:, ::-1].cumsum(axis=1)[:, -2::-1]


def _compute_iou(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """The element-wise IoU of xyxy boxes given as (4, ...), in their own dtype."""
    width, height = np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0)
    intersection = width * height
    first_area, second_area = ((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in (first, second))
    return np.asarray(intersection / np.maximum(first_area + second_area - intersection, 1e-9))


def _compute_pair_ious(
    detections: _Boxes, targets: _Boxes, pairs: NDArray[np.int64], dtype: DTypeLike = np.float32
) -> NDArray[Any]:
    first, second = detections.edges.take(pairs[0], 1), targets.edges.take(pairs[1], 1)
    return _compute_iou(first.astype(dtype, copy=False), second.astype(dtype, copy=False))


def _find_overlapping_pairs(detections: _Boxes, targets: _Boxes) -> NDArray[np.int64]:
    """(2, pairs): detection and target indices, including all pairs in an image whose IoU reaches `_MATCH_IOU`."""
    pair_counts = targets.counts[detections.images]
    first_targets = (targets.counts.cumsum() - targets.counts)[detections.images]
    chunk_starts = np.flatnonzero(np.diff(pair_counts.cumsum() // _PAIRS_PER_CHUNK)) + 1
    chunks = []
    for start, stop in pairwise([0, *chunk_starts, len(pair_counts)]):
        counts = pair_counts[start:stop]
        target_indices = np.arange(counts.sum()) + (first_targets[start:stop] - counts.cumsum() + counts).repeat(counts)
        left, right = detections.edges[::2, start:stop].repeat(counts, 1)
        intersects_in_x = (left < targets.edges[2].take(target_indices)) & (
            right > targets.edges[0].take(target_indices)
        )
        pairs = np.stack([np.arange(start, stop).repeat(counts), target_indices]).compress(intersects_in_x, 1)
        # The margin covers float32 rounding, since COCO's matching uses float64.
        chunks.append(pairs.compress(_compute_pair_ious(detections, targets, pairs) >= _MATCH_IOU - 1e-3, 1))
    return np.concatenate(chunks, axis=1)


def _match_at_default_iou(pairs: NDArray[np.int64], ious: NDArray[Any]) -> NDArray[np.int64]:
    """Each detection in turn takes the free target with the highest IoU from `_MATCH_IOU`, the first one on a tie."""
    order = np.lexsort((pairs[1], -ious, pairs[0]))
    return _match_greedily(pairs[:, order[ious[order] >= _MATCH_IOU]])


def _match_greedily(pairs: NDArray[np.int64]) -> NDArray[np.int64]:
    """The `pairs` (2, n), sorted by detection, that a scan accepts if it skips those with a box already matched.

    Each round accepts all pairs that are the first remaining one of both their detection and their target.
    """
    accepted = [pairs[:, :0]]
    while pairs.size:
        first_of_target = np.unique(pairs[1], return_index=True)[1]
        is_first_of_detection = np.concatenate([[True], pairs[0, 1:] != pairs[0, :-1]])
        accepted.append(matches := pairs[:, first_of_target[is_first_of_detection[first_of_target]]])
        is_matched = np.zeros((2, pairs.max() + 1), bool)
        is_matched[0, matches[0]] = is_matched[1, matches[1]] = True
        pairs = pairs.compress(~(is_matched[0].take(pairs[0]) | is_matched[1].take(pairs[1])), 1)
    return np.concatenate(accepted, axis=1)


def _compute_coco_precision(
    detections: _Boxes,
    scores: NDArray[np.float32],
    targets: _Boxes,
    pairs: NDArray[np.int64],
    target_counts: NDArray[np.int64],
) -> NDArray[np.float64]:
    """(IoU thresholds, recalls, classes), as COCO's evaluation accumulates it. `pairs` have equal labels."""
    ious = _compute_pair_ious(detections, targets, pairs, np.float64)
    order = np.lexsort((-pairs[1], -ious, pairs[0]))  # On equal IoU, COCO takes the last target.
    pairs, ious = pairs[:, order], ious[order]

    ranks = np.empty(len(scores), np.int64)  # by class, and then by descending score
    narrow_labels = detections.labels.astype(np.min_scalar_type(len(target_counts)))  # NumPy radix-sorts these.
    ranks[np.lexsort((-scores, narrow_labels))] = np.arange(len(scores))
    class_starts = np.append(0, np.bincount(detections.labels, minlength=len(target_counts)).cumsum())
    # Per class, the index of the first true positive that reaches each recall.
    hit_indices = {
        label: np.searchsorted(np.arange(1, count + 1) / count, _COCO_RECALLS)
        for label, count in enumerate(target_counts.tolist())
        if count
    }
    precision = np.zeros((len(_COCO_IOUS), len(_COCO_RECALLS), len(target_counts)))
    for curves, threshold in zip(precision, _COCO_IOUS, strict=True):
        hit_ranks = np.sort(ranks[_match_greedily(pairs.compress(ious >= threshold, 1))[0]])
        bounds = np.searchsorted(hit_ranks, class_starts)
        for label, indices in hit_indices.items():
            detection_counts = hit_ranks[bounds[label] : bounds[label + 1]] - class_starts[label] + 1
            at_hits = np.append(np.arange(1, len(detection_counts) + 1) / detection_counts, 0)
            curves[:, label] = np.maximum.accumulate(at_hits[::-1])[::-1].take(indices, mode="clip")
    return precision
