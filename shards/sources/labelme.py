"""LabelMe: a JSON file of shapes per photo, which may embed the photo. Each shape becomes the box around it."""

import base64
import math
from typing import Any

from leafgrid.shards.sources.records import BadLabel, Box, Labels, Record, bounds, canvas, class_name, numbers
from leafgrid.shards.sources.tree import PhotoNotFound, Tree, split_of_folder, stem


def read(tree: Tree) -> Labels | None:
    labels = Labels()
    for file in tree.ending(".json"):
        try:
            fields = tree.json(file)
        except BadLabel as error:
            if tree.namesakes(stem(file)):
                labels.note("bad_label", file, error)
            continue
        if not isinstance(fields, dict) or not isinstance(fields.get("shapes"), list):
            continue
        labels.files.append(file)
        try:
            record = _photo(tree, file, fields)
        except PhotoNotFound as error:
            labels.note("unreadable", file, error)
            continue
        record.canvas, record.boxes = canvas(fields.get("imageWidth"), fields.get("imageHeight")), []
        for number, shape in enumerate(fields["shapes"], 1):
            try:
                corners = _corners(shape)
                record.boxes.append(Box(class_name(shape.get("label")), corners, file))
            except BadLabel as error:
                labels.skip_box(record, file, f"shape {number}: {error}")
        labels.records.append(record)
    return labels if labels.files else None


def _photo(tree: Tree, file: str, fields: dict[str, Any]) -> Record:
    """The photo of the file's own name; else the one that it embeds; else the one that it names."""
    embedded = fields.get("imageData")
    try:
        return tree.record(tree.find_twin(file, None if embedded else str(fields.get("imagePath") or "")))
    except PhotoNotFound:
        if not embedded:
            raise
    try:
        content = base64.b64decode(embedded)
    except (TypeError, ValueError):
        raise PhotoNotFound("there is no photo of this name, and its imageData is damaged") from None
    spilled = tree.spill(file)
    spilled.write_bytes(content)
    return Record(file, str(spilled), len(content), split=split_of_folder(file))


def _corners(shape: Any) -> tuple[float, float, float, float]:
    points = shape.get("points") if isinstance(shape, dict) else None
    if not isinstance(points, list) or not all(isinstance(point, list) and len(point) == 2 for point in points):
        raise BadLabel("its points are not a list of [x, y]")
    values = numbers(value for point in points for value in point)
    if shape.get("shape_type") == "circle" and len(points) == 2:
        x, y, radius = *values[:2], math.dist(values[:2], values[2:])
        return x - radius, y - radius, x + radius, y + radius
    return bounds(values)
