"""What every layout's reader returns: labelled photos, and what was wrong with the rest."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

BACKGROUND = "background"
FRACTIONS = (1, 1)  # the canvas of boxes that are given in fractions of their photo
NO_TAGS: Mapping[str, str] = {}

# Kinds of finding, each with the words that follow its count.
FINDINGS = {
    "unreadable": "photos left out as missing or unreadable",
    "bad_label": "labels skipped as bad",
    "no_good_label": "photos left out because all their boxes are bad",
    "unlabelled": "photos left out because they have no label",
    "withdrawn": "photos taken out of evaluation because training has a copy or a relative of them",
    "conflict": "photos kept out of evaluation because an identical one has another label",
    "moved": "photos placed in another split than the source's",
    "copy": "photos that are copies of another",
    "gone": "photos of the earlier pack that the sources no longer hold",
    "unmatched": "lines of a split's list that name no photo",
    "repeated": "repeated listings of a photo counted once",
    "relabelled": "photos listed again with other labels",
    "clipped": "boxes clipped to the edge of their photo",
    "crowd": "crowd regions skipped",
    "background": "photos without a label file taken as background",
    "turned": "photos whose boxes were turned with their EXIF rotation",
    "assumed_upright": "photos with an EXIF rotation whose boxes were taken as drawn upright (see --box-frame)",
    "rescaled": "photos whose boxes were scaled from the size that their labels state",
    "other_size": "photos of another shape than their labels state, with boxes used as written",
    "merged": "class names merged with another spelling",
    "nested": "subfolders merged into the class folder above them",
    "unnamed": "classes named by their number",
    "ungrouped": "photos that --group-by gives no group",
    "ignored": "files passed over as neither photos nor labels",
}


class Finding(NamedTuple):
    """Something that `pack` left out or changed. `kind` is a key of `FINDINGS`."""

    kind: str
    file: str
    cause: str
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}{f', line {self.line}' if self.line else ''}: {self.cause}"


class BadLabel(ValueError):
    """One label, or one photo's label file, cannot be used. The message is the cause."""


class Box(NamedTuple):
    label: str
    xyxy: tuple[float, float, float, float]
    file: str  # where it was written
    line: int | None = None


@dataclass(slots=True)
class Record:
    """A labelled photo. There may be millions, so it holds shared strings and no pixels."""

    source: str  # its path under the source
    file: str  # where its bytes are
    length: int
    offset: int = 0
    label: str = ""
    boxes: list[Box] | None = None  # None in a classification set
    canvas: tuple[float, float] | None = None  # the width and height that the labels state, or FRACTIONS
    has_bad_boxes: bool = False
    split: str | None = None
    settled: bool = False  # the split comes from an earlier pack, so it must not change
    tags: Mapping[str, str] = field(default_factory=lambda: NO_TAGS)


@dataclass
class Labels:
    """A source as read in one layout."""

    files: list[str] = field(default_factory=list)  # the label files that were read
    records: list[Record] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    synthetic: bool = False

    def note(self, kind: str, file: str, cause: object, line: int | None = None) -> None:
        self.findings.append(Finding(kind, file, str(cause), line))

    def skip_box(self, record: Record, file: str, cause: object, line: int | None = None) -> None:
        record.has_bad_boxes = True
        self.note("bad_label", file, cause, line)


def combination(names: Iterable[str]) -> str:
    """The one class of a photo that has several labels, or none."""
    return "+".join(sorted(set(names))) or BACKGROUND


def numbers(values: Iterable[Any]) -> list[float]:
    parsed = []
    for value in values:
        try:
            parsed.append(float(value))
        except (TypeError, ValueError, OverflowError):
            raise BadLabel("a coordinate is missing" if value is None else f"{value!r} is not a number") from None
        if not math.isfinite(parsed[-1]):
            raise BadLabel(f"{value!r} is not a finite number")
    return parsed


def bounds(points: Iterable[Any]) -> tuple[float, float, float, float]:
    """The box around the points x, y, x, y, ..."""
    values = numbers(points)
    if len(values) < 4 or len(values) % 2:
        raise BadLabel(f"{len(values)} coordinates do not make a box")
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def canvas(width: Any, height: Any) -> tuple[float, float] | None:
    """The size that a label file states. Tools write 0 or nothing when they do not know it."""
    try:
        across, down = numbers([width, height])
    except BadLabel:
        return None
    return (across, down) if across > 1 and down > 1 else None


def class_name(value: Any) -> str:
    name = "" if value is None else str(value).strip()
    if not name:
        raise BadLabel("the class name is empty")
    return name
