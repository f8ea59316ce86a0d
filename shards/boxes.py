"""From boxes as they were written to boxes on the stored, upright pixels."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from leafgrid.shards.sources.records import FRACTIONS, BadLabel, Labels, Record

OVERSHOOT = 0.05  # of the photo's side; a box that reaches further out is a mistake, not a slip of the hand

Corners = tuple[float, float, float, float]


def place_boxes(records: Sequence[Record], facts: NDArray[Any], box_frame: str, labels: Labels) -> None:
    """Change the records' boxes to stored pixels, and note in `labels` what is turned, clipped or skipped.

    Labelling tools differ in whether they apply EXIF rotation. Where a photo's own labels do not show which kind made
    them, it follows the photos of its source that do.
    """
    sizes, stored, orientations = (facts[name].tolist() for name in ("size", "stored", "orientation"))
    shown = [
        _drawn_before_turning(record, *size) if orientation >= 5 and record.boxes else None
        for record, size, orientation in zip(records, sizes, orientations, strict=True)
    ]
    votes: dict[str | None, int] = {}
    for record, before in zip(records, shown, strict=True):
        if before is not None:
            source = record.tags.get("source")
            votes[source] = votes.get(source, 0) + (1 if before else -1)

    for record, size, target, orientation, before in zip(records, sizes, stored, orientations, shown, strict=True):
        if not record.boxes or not orientation:
            continue
        if box_frame != "auto":
            before = box_frame == "stored"
        elif before is None and orientation != 1:
            before = votes.get(record.tags.get("source"), 0) > 0
            if not before:
                labels.note("assumed_upright", record.source, f"EXIF orientation {orientation}")
        turn = orientation if before else 1
        if turn != 1:
            labels.note("turned", record.source, f"EXIF orientation {orientation}")
        canvas = _canvas(record, size[::-1] if turn >= 5 else size, labels)
        placed = []
        for box in record.boxes:
            try:
                corners, clipped = _as_fractions(box.xyxy, canvas)
            except BadLabel as error:
                labels.skip_box(record, box.file, f"{error}, on {record.source}", box.line)
                continue
            if clipped:
                labels.note("clipped", box.file, f"{_show(box.xyxy)} on {record.source}", box.line)
            x1, y1, x2, y2 = _turn(corners, turn)
            placed.append(box._replace(xyxy=(x1 * target[0], y1 * target[1], x2 * target[0], y2 * target[1])))
        record.boxes = placed


def _drawn_before_turning(record: Record, width: int, height: int) -> bool | None:
    """For a photo whose rotation swaps its sides: which of its two shapes the labels fit, if only one."""
    if width == height or record.canvas == FRACTIONS:
        return None
    if record.canvas in (None, (width, height), (height, width)):
        right, bottom = (max(box.xyxy[side] for box in record.boxes or ()) / (1 + OVERSHOOT) for side in (2, 3))
        fits_upright, fits_stored = right <= width and bottom <= height, right <= height and bottom <= width
        if fits_upright != fits_stored:
            return fits_stored
    return None if record.canvas is None else (record.canvas[0] > record.canvas[1]) != (width > height)


def _canvas(record: Record, size: Sequence[int], labels: Labels) -> tuple[float, float]:
    """The size that the coordinates refer to. A photo that was resized after labelling keeps its shape."""
    width, height = size
    stated = record.canvas or (width, height)
    if stated in (FRACTIONS, (width, height)):
        return stated
    same_shape = abs(stated[0] * height / (stated[1] * width) - 1) < 0.02
    cause = f"labelled as {stated[0]:g}x{stated[1]:g}, but is {width}x{height}"
    labels.note("rescaled" if same_shape else "other_size", record.source, cause)
    return stated if same_shape else (width, height)


def _as_fractions(xyxy: Corners, canvas: tuple[float, float]) -> tuple[Corners, bool]:
    """The box in fractions of the canvas, and whether it had to be clipped."""
    x1, y1, x2, y2 = xyxy[0] / canvas[0], xyxy[1] / canvas[1], xyxy[2] / canvas[0], xyxy[3] / canvas[1]
    if x2 <= x1 or y2 <= y1:
        raise BadLabel(f"the box {_show(xyxy)} has no {'width' if x2 <= x1 else 'height'}")
    if canvas != FRACTIONS and max(xyxy) <= 1:
        raise BadLabel(f"the box {_show(xyxy)} has fractions where pixels belong")
    overshoot = max(-x1, -y1, x2 - 1, y2 - 1)
    allowed = OVERSHOOT if canvas == FRACTIONS else max(OVERSHOOT, 2 / min(canvas))
    if overshoot > allowed or x1 >= 1 or y1 >= 1 or x2 <= 0 or y2 <= 0:
        raise BadLabel(f"the box {_show(xyxy)} reaches outside the image")
    return (max(x1, 0), max(y1, 0), min(x2, 1), min(y2, 1)), overshoot > 1e-5  # less is a rounded decimal


def _turn(corners: Corners, orientation: int) -> Corners:
    x1, y1, x2, y2 = corners
    if orientation >= 5:
        x1, y1, x2, y2 = y1, x1, y2, x2
    if orientation in (2, 3, 6, 7):
        x1, x2 = 1 - x2, 1 - x1
    if orientation in (3, 4, 7, 8):
        y1, y2 = 1 - y2, 1 - y1
    return x1, y1, x2, y2


def _show(xyxy: Corners) -> str:
    return "(" + ", ".join(f"{value:g}" for value in xyxy) + ")"
