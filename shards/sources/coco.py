"""COCO JSON: one file, or one for each split."""

from typing import Any

from leafgrid.errors import UserError
from leafgrid.shards.sources.records import BadLabel, Box, Labels, Record, bounds, canvas, class_name, numbers
from leafgrid.shards.sources.tree import PhotoNotFound, Tree, split_of_file, stem


def read(tree: Tree) -> Labels | None:
    labels = Labels()
    for file in tree.ending(".json"):
        if tree.namesakes(stem(file)):
            continue
        try:
            fields = tree.json(file)
        except BadLabel as error:
            if file == tree.chosen or any(key in tree.read(file) for key in (b'"annotations"', b'"file_name"')):
                raise UserError(f"{tree.root / file}: {error}. Export it again.") from None
            continue
        # Captions have no categories, and a test set whose labels are withheld has no annotations.
        if isinstance(fields, dict) and all(fields.get(key) for key in ("images", "annotations", "categories")):
            labels.files.append(file)
            try:
                _read_file(tree, file, fields, labels)
            except (KeyError, TypeError, BadLabel) as error:
                raise UserError(
                    f"{tree.root / file} is not laid out as COCO ({error}): each image needs an id and a file_name, "
                    "and each category an id and a name."
                ) from None
    return labels if labels.files else None


def _id(value: Any) -> str:
    """1, 1.0 and "1" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _read_file(tree: Tree, file: str, fields: dict[str, Any], labels: Labels) -> None:
    for key in ("images", "categories"):
        if len({_id(entry["id"]) for entry in fields[key]}) < len(fields[key]):
            raise UserError(f"{tree.root / file}: two of its {key} share an id, so its boxes cannot be placed.")
    names = {_id(category["id"]): class_name(category["name"]) for category in fields["categories"]}
    split = split_of_file(file)
    records: dict[str, Record | None] = {}
    for image in fields["images"]:
        try:
            record = tree.record(tree.find(str(image["file_name"]), file), boxes=[])
        except PhotoNotFound as error:
            labels.note("unreadable", file, error)
            records[_id(image["id"])] = None
            continue
        record.canvas, record.split = canvas(image.get("width"), image.get("height")), split or record.split
        records[_id(image["id"])] = record
        labels.records.append(record)

    for number, annotation in enumerate(fields["annotations"], 1):
        if not isinstance(annotation, dict) or _id(annotation.get("image_id")) not in records:
            labels.note("bad_label", file, f"annotation number {number} has an image_id that no image has")
            continue
        owner, where = records[_id(annotation["image_id"])], f"annotation {annotation.get('id', number)}"
        if owner is None or owner.boxes is None:
            continue
        if annotation.get("iscrowd") in (1, "1"):
            owner.has_bad_boxes = True
            labels.note("crowd", file, f"{where}, on {owner.source}")
            continue
        try:
            if _id(annotation.get("category_id")) not in names:
                raise BadLabel(f"unknown class {annotation.get('category_id')!r}")
            owner.boxes.append(Box(names[_id(annotation["category_id"])], _corners(annotation), file))
        except BadLabel as error:
            labels.skip_box(owner, file, f"{where}: {error}, on {owner.source}")


def _corners(annotation: dict[str, Any]) -> tuple[float, float, float, float]:
    box, outline = annotation.get("bbox"), annotation.get("segmentation")
    if not box and outline and isinstance(outline, list):
        return bounds(value for part in outline for value in (part if isinstance(part, list) else [part]))
    if not isinstance(box, list) or len(box) != 4:
        raise BadLabel("its bbox is not [x, y, width, height]")
    x, y, width, height = numbers(box)
    return x, y, x + width, y + height
