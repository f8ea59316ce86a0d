"""YOLO text labels, as Darknet, labelImg, Ultralytics and Roboflow lay them out."""

import posixpath
import re
from typing import Any

import yaml

from leafgrid.errors import UserError
from leafgrid.shards.sources.records import FRACTIONS, BadLabel, Box, Labels, bounds, numbers
from leafgrid.shards.sources.tree import PHOTO_FOLDERS, PhotoNotFound, Tree, fold, split_named, split_of_folder, stem

_NAME_FILES = ("classes.txt", "labels.txt", "class_names.txt", "_darknet.labels")
_BOX_LINE = re.compile(rb"^\W*\w+(\s+[-+\d.,eE]+){4}", re.M)


def read(tree: Tree) -> Labels | None:
    texts = [file for file in tree.ending(".txt") if fold(posixpath.basename(file)) not in _NAME_FILES]
    label_files = [file for file in texts if tree.namesakes(stem(file))]
    if not label_files:
        return None
    config_file, config = _config(tree)
    listed = [file for file in tree.others if fold(posixpath.basename(file)) in _NAME_FILES or file.endswith(".names")]
    if not config and not any(_BOX_LINE.search(tree.read(file)) for file in label_files):
        return None
    labels = Labels([config_file] if config else listed[:])
    names = _config_names(tree, config_file, config) if config else None
    names_in = {posixpath.dirname(file): _listed_names(tree, file) for file in ([] if config else listed)}
    if not config and len({tuple(found.items()) for found in names_in.values()}) == 1:
        names = next(iter(names_in.values()))
    split_of = _splits(tree, config, labels)

    for file in label_files:
        labels.files.append(file)
        try:
            record = tree.record(tree.find_twin(file, None), boxes=[], canvas=FRACTIONS)
        except PhotoNotFound as error:
            labels.note("unreadable", file, error)
            continue
        known = names or (_nearest(tree, file, names_in) if names_in else None)
        boxes = []
        for number, line in tree.lines(file):
            try:
                boxes.append(Box(*_parse(line, known), file, number))
            except BadLabel as error:
                labels.skip_box(record, file, error, number)
        record.boxes = boxes
        labels.records.append(record)
    for file in texts:
        if not tree.namesakes(stem(file)) and _BOX_LINE.search(tree.read(file)):
            labels.note("unreadable", file, "there is no photo of this name")

    _add_backgrounds(tree, labels, split_of)
    for record in labels.records:
        record.split = split_of.get(record.source, record.split)
    if not names and not names_in:
        for number_name in sorted({box.label for record in labels.records for box in record.boxes or ()}):
            labels.note("unnamed", number_name, "add a classes.txt or data.yaml, or use --rename")
    return labels


def _parse(line: str, names: dict[int, str] | None) -> tuple[str, tuple[float, float, float, float]]:
    """`class x y width height` or `class x1 y1 x2 y2 x3 y3 ...`, all in fractions of the photo."""
    first, *rest = line.split()
    if len(rest) != 4 and (len(rest) < 6 or len(rest) % 2):
        raise BadLabel(f"{len(rest) + 1} values, where a class and x, y, width, height belong")
    number, *values = numbers([first, *rest])
    if number < 0 or not number.is_integer() or (names is not None and int(number) not in names):
        raise BadLabel(f"unknown class {first}" + (f"; the classes are {min(names)} to {max(names)}" if names else ""))
    if max(values) > 2:
        raise BadLabel("pixel values where fractions of the image belong")
    name = names[int(number)] if names else str(int(number))
    if len(values) > 4:
        return name, bounds(values)
    x, y, width, height = values
    return name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def _config(tree: Tree) -> tuple[str, dict[str, Any]]:
    """The YAML file that names the classes, and its contents. All values are text: a class may be called `no`."""
    found = {}
    for file in tree.ending(".yaml", ".yml"):
        try:
            fields = yaml.load(tree.read(file), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"{tree.root / file} is not valid YAML: {' '.join(str(error).split())}") from None
        if isinstance(fields, dict) and "names" in fields:
            found[file] = fields
    if not found:
        return "", {}
    first, *others = sorted(found, key=lambda file: (file.count("/"), posixpath.basename(file) != "data.yaml"))
    for other in others:
        if _config_names(tree, other, found[other]) != _config_names(tree, first, found[first]):
            raise UserError(f"{tree.root}: {first} and {other} name different classes. Give one of them as the source.")
    return first, found[first]


def _config_names(tree: Tree, file: str, config: dict[str, Any]) -> dict[int, str]:
    names = config["names"]
    pairs = list(enumerate(names) if isinstance(names, list) else names.items() if isinstance(names, dict) else ())
    if not pairs or not all(str(key).isdecimal() and isinstance(name, str) and name.strip() for key, name in pairs):
        raise UserError(f"{tree.root / file}: `names` must list the classes, like names: [rust, scab].")
    return {int(key): name.strip() for key, name in pairs}


def _listed_names(tree: Tree, file: str) -> dict[int, str]:
    names = [name for _, name in tree.lines(file)]
    if not names:
        raise UserError(f"{tree.root / file} is empty. Write one class name on each line.")
    return dict(enumerate(names))


def _nearest(tree: Tree, file: str, names_in: dict[str, dict[int, str]]) -> dict[int, str]:
    """labelImg leaves a list of classes in each folder, and the lists may differ."""
    above = [folder for folder in names_in if not folder or file.startswith(f"{folder}/")]
    if not above:
        raise UserError(
            f"{tree.root} has several lists of classes, and none is beside {file}. Put the right one there."
        )
    return names_in[max(above, key=len)]


def _splits(tree: Tree, config: dict[str, Any], labels: Labels) -> dict[str, str]:
    """The split of each photo that the YAML file, or a `train.txt` and its like, assigns. Train wins a dispute."""
    entries = [
        (split, entry)
        for key, value in config.items()
        if (split := split_named(key))
        for entry in (value if isinstance(value, list) else [value])
        if isinstance(entry, str) and entry
    ]
    texts = tree.ending(".txt")
    entries = entries or [(split, file) for file in texts if (split := split_named(posixpath.basename(stem(file))))]
    in_folder: dict[str, list[str]] = {}
    for photo in tree.photos:
        for depth in range(1, photo.count("/") + 1):
            in_folder.setdefault(photo.rsplit("/", depth)[0], []).append(photo)

    split_of: dict[str, str] = {}
    for split, entry in sorted(entries, key=lambda pair: ("train", "val", "test").index(pair[0])):
        place = _locate(entry, [*in_folder, *(texts if fold(entry).endswith(".txt") else ())])
        photos = in_folder.get(place, []) if place in in_folder or not place else tree.listed(place, labels)
        for photo in photos:
            split_of.setdefault(photo, split)
    return split_of


def _locate(entry: str, places: list[str]) -> str:
    """The place that ends as `entry` does, for these files hold paths of other machines, and Roboflow's stray `../`."""
    parts = [part for part in fold(entry).split("/") if part not in ("", ".", "..")]
    for start in range(len(parts)):
        matches = [place for place in places if f"/{fold(place)}".endswith("/" + "/".join(parts[start:]))]
        if len(matches) == 1 and (start < len(parts) - 1 or not start or parts[-1] not in PHOTO_FOLDERS):
            return matches[0]
    return ""


def _add_backgrounds(tree: Tree, labels: Labels, split_of: dict[str, str]) -> None:
    """By YOLO's convention a photo without a file has no objects, unless its whole split or folder has none."""
    labelled = {record.source for record in labels.records}

    def part(photo: str) -> str:
        return split_of.get(photo) or split_of_folder(photo) or "/" + posixpath.dirname(photo)

    labelled_parts = {part(photo) for photo in labelled}
    doubtful = {photo for f in labels.findings if f.kind == "unreadable" for photo in tree.namesakes(stem(f.file))}
    for photo in tree.photos:
        if photo not in labelled and photo not in doubtful and part(photo) in labelled_parts:
            labels.records.append(tree.record(photo, boxes=[]))
            labels.note("background", photo, "it has no label file")
