"""WebDataset shards, ours or anyone's. Photos are read where they lie, and no member is ever unpickled."""

import json
import posixpath
import tarfile
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from leafgrid.errors import UserError
from leafgrid.shards.packed import MANIFEST, PackedSet
from leafgrid.shards.photos import is_junk, is_photo
from leafgrid.shards.sources import archives
from leafgrid.shards.sources.records import BadLabel, Box, Labels, Record, class_name, combination, numbers
from leafgrid.shards.sources.tree import Tree, split_of_file

_LABEL_MEMBERS = ("cls", "class", "label", "cls.txt", "label.txt")
_LABEL_FIELDS = ("class_name", "label_name", "label", "labels", "class", "category", "cls")
_NAME_FILES = ("classes.txt", "classnames.txt", "labels.txt")

Sample = dict[str, tarfile.TarInfo]  # its members, by extension


def is_shard(path: Path) -> bool:
    """Whether a tar starts with labelled samples, as against being an archive of some other layout."""
    with archives.blaming(path), tarfile.open(path) as tar:
        for _, sample in islice(_samples(tar, path), 20):
            try:
                if _photo(sample) and _fields(tar, sample).keys() & {*_LABEL_FIELDS, "boxes"}:
                    return True
            except BadLabel:
                continue
    return False


def read(tree: Tree) -> Labels | None:
    files = tree.ending(*archives.TARS)
    if not any(is_shard(tree.root / file) for file in files):
        return None
    labels = Labels(list(files))
    names = []
    if listed := [file for file in tree.others if posixpath.basename(file) in _NAME_FILES]:
        labels.files.append(listed[0])
        names = [name for _, name in tree.lines(listed[0])]
    for file in files:
        with archives.blaming(tree.root / file):
            _read_shard(tree, file, names, labels)
    if len({record.boxes is None for record in labels.records}) > 1:
        raise UserError(f"{tree.root}: only some samples have `boxes`. Give those without lesions an empty list.")
    for number in sorted({record.label for record in labels.records if record.label.isdecimal()}):
        labels.note("unnamed", number, "add a classes.txt, or use --rename")
    if MANIFEST in tree.files and any(file.endswith(".index.npy") for file in tree.others):
        _adopt(PackedSet.open(tree.root), labels)
    return labels


def _adopt(packed: PackedSet, labels: Labels) -> None:
    """A packed set as a source must be complete, and its photos keep their splits."""
    if sum(split.samples for split in packed.manifest.splits.values()) != len(labels.records):
        raise UserError(f"The shards of {packed.folder} do not match its manifest. Copy the set again.")
    labels.files += [MANIFEST, *packed.manifest.files]
    labels.synthetic = packed.manifest.synthetic
    for record in labels.records:
        record.settled = not packed.manifest.folds


def _samples(tar: tarfile.TarFile, path: Path) -> Iterator[tuple[str, Sample]]:
    """Adjoining members whose names agree up to the first dot are a sample. webdataset's parser gives no offsets."""

    def named() -> Iterator[tuple[str, str, tarfile.TarInfo]]:
        for member in archives.members(tar, path):
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header of a huge shard.
            folder, slash, name = member.name.rpartition("/")
            if member.isfile() and not is_junk(name):
                key, _, extension = name.partition(".")
                yield folder + slash + key, extension.lower(), member

    for key, parts in groupby(named(), key=lambda part: part[0]):
        yield key, {extension: member for _, extension, member in parts}


def _photo(sample: Sample) -> tarfile.TarInfo | None:
    photos = [extension for extension in sample if is_photo(f".{extension}")]
    return sample[min(photos, key=lambda extension: ("." in extension, extension))] if photos else None  # not seg.png


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    tar.fileobj.seek(member.offset_data)
    return tar.fileobj.read(member.size)


def _fields(tar: tarfile.TarFile, sample: Sample) -> dict[str, Any]:
    """The sample's JSON, with its class member under `cls`."""
    try:
        fields = json.loads(_content(tar, sample["json"])) if "json" in sample else {}
        fields = fields if isinstance(fields, dict) else {}
        for extension in _LABEL_MEMBERS:
            if extension in sample:
                fields["cls"] = _content(tar, sample[extension]).decode("utf-8-sig")
    except (ValueError, RecursionError) as error:
        raise BadLabel(f"its label cannot be read ({error})") from None
    return fields


def _read_shard(tree: Tree, file: str, names: list[str], labels: Labels) -> None:
    path, split = tree.root / file, split_of_file(file)
    plain = str(path if file.lower().endswith(".tar") else archives.decompress(path, tree.spill(file)))
    with tarfile.open(plain, "r:") as tar:
        for key, sample in _samples(tar, path):
            if (photo := _photo(sample)) is None:
                labels.note("unreadable", file, f"the sample {key} has no photo")
                continue
            record = Record(f"{file}/{photo.name}", plain, photo.size, photo.offset_data, split=split)
            try:
                _label(record, _fields(tar, sample), names, labels)
            except BadLabel as error:
                labels.note("bad_label", record.source, error)


def _label(record: Record, fields: dict[str, Any], names: list[str], labels: Labels) -> None:
    where = record.source
    if isinstance(fields.get("boxes"), list):
        record.boxes = []
        for box in fields["boxes"]:
            try:
                if not isinstance(box, dict) or not isinstance(box.get("xyxy"), list) or len(box["xyxy"]) != 4:
                    raise BadLabel('a box is not {"label": NAME, "xyxy": [x1, y1, x2, y2]}')
                x1, y1, x2, y2 = numbers(box["xyxy"])
                record.boxes.append(Box(_name(box.get("label"), names), (x1, y1, x2, y2), where))
            except BadLabel as error:
                labels.skip_box(record, where, error)
    elif (value := next((fields[key] for key in _LABEL_FIELDS if fields.get(key) is not None), None)) is not None:
        record.label = combination(_name(part, names) for part in (value if isinstance(value, list) else [value]))
    else:
        labels.note("unlabelled", where, "it has no .cls, and no label in a .json")
        return
    if isinstance(fields.get("source"), str) and is_photo(fields["source"]):
        record.source = fields["source"]
    if isinstance(fields.get("tags"), dict):
        record.tags = {key: str(value) for key, value in fields["tags"].items()}
    labels.records.append(record)


def _name(value: Any, names: list[str]) -> str:
    name = class_name(value)
    if name.removeprefix("-").isdecimal() and (names or name.startswith("-")):
        if not 0 <= int(name) < len(names):
            raise BadLabel(f"unknown class {name}")
        return names[int(name)]
    return name
