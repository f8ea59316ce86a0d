"""The layouts that `pack` reads, and how a source's is recognised."""

from collections.abc import Callable

from leafgrid.errors import UserError
from leafgrid.shards.sources import coco, folders, labelme, table, tars, voc, yolo
from leafgrid.shards.sources.records import Labels
from leafgrid.shards.sources.tree import Tree

# A reader returns None when the source shows no sign of its layout.
LAYOUTS: dict[str, Callable[[Tree], Labels | None]] = {
    "folders": folders.read,
    "yolo": yolo.read,
    "coco": coco.read,
    "voc": voc.read,
    "labelme": labelme.read,
    "csv": table.read,
    "webdataset": tars.read,
}

_EXPECTED = (
    "Put the photos in a folder per class, or add YOLO, COCO, VOC or LabelMe labels, or a CSV table with a column of "
    "file names and a column of labels."
)


def read_layout(tree: Tree, layout: str | None, name: str) -> tuple[str, Labels]:
    """The source's layout and labels. `name` is what the user calls the source."""
    if layout:
        if (labels := LAYOUTS[layout](tree)) is None:
            raise UserError(f"{name} has no labels in the layout {layout!r}. Leave --layout out to have it recognised.")
        return layout, labels
    by_folder = None if tree.chosen else folders.read(tree)
    try:
        found = {key: labels for key, read in LAYOUTS.items() if key != "folders" and (labels := read(tree))}
    except UserError as error:
        if by_folder and _has_classes(by_folder):
            raise UserError(f"{error} To take the classes from the folders instead, add --layout folders.") from None
        raise
    if tree.chosen:
        found = {key: labels for key, labels in found.items() if tree.chosen in labels.files}
    elif by_folder and all(_competes(by_folder, labels) for labels in found.values()):
        found["folders"] = by_folder
    if len(found) > 1:
        choices = "".join(
            f"\n  --layout {key}: {len(labels.records):,} photos, by {labels.files[0] if labels.files else 'folder'}"
            for key, labels in found.items()
        )
        raise UserError(f"{name} can be read in more than one way. Choose one:{choices}")
    if found:
        return found.popitem()
    if tree.chosen:
        raise UserError(f"{name} labels none of the photos under {tree.root}. Name the folder that holds both.")
    if tree.photos:
        tried = tree.ending(".csv", ".tsv", ".json", ".xml", ".txt", ".xlsx")
        looked = f" (none were found in {', '.join(tried[:3])})" if tried else ""
        raise UserError(f"{name} has {len(tree.photos):,} photos but no labels for them{looked}. {_EXPECTED}")
    archives = tree.ending(".zip", ".tar", ".tgz", ".tar.gz")
    raise UserError(f"{name} has no photos. " + (f"Did you mean {tree.root / archives[0]}?" if archives else _EXPECTED))


def _has_classes(labels: Labels) -> bool:
    return len({record.label for record in labels.records}) > 1


def _competes(by_folder: Labels, other: Labels) -> bool:
    """Whether the folders look like classes, and the label files cover few of their photos or contradict them."""
    if not _has_classes(by_folder):
        return False
    if 2 * (len(other.records) + len(other.findings)) < len(by_folder.records):
        return True
    folder_of = {record.source: record.label for record in by_folder.records}
    pairs = {(folder_of[r.source], r.label) for r in other.records if r.boxes is None and r.source in folder_of}
    return len(pairs) > min(len({folder for folder, _ in pairs}), len({label for _, label in pairs}))
