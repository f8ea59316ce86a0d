"""Write a packed set back out in a layout that other tools read, so that they can train on the same splits."""

import csv
import json
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import yaml

from leafgrid.errors import UserError, unknown
from leafgrid.shards.packed import PackedSet, Split
from leafgrid.shards.sources.merge import SYNTHETIC


@dataclass(frozen=True)
class _Sample:
    name: str  # safe as a file name, and unique in its split; without an extension
    source: str
    jpeg: bytes
    entry: Any  # its row of the index
    boxes: list[tuple[int, list[float]]]


def unpack(packed: PackedSet, out: Path, layout: str) -> None:
    """Write the stored photos and their labels to the new folder `out`, in a layout of `WRITERS`."""
    if layout not in WRITERS:
        raise unknown("layout", layout, WRITERS)
    if layout != "folders" and packed.manifest.task != "detect":
        raise UserError(f"{packed.folder} has no boxes to write as {layout}. Use --layout folders.")
    out = Path(out).resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Name a new or empty folder.")
    partial = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.mkdir(parents=True)
        WRITERS[layout](packed, partial)
        if packed.manifest.synthetic:
            (partial / SYNTHETIC).touch()
        if packed.manifest.folds:
            _write_folds(packed.split("train"), partial)
        partial.replace(out)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _safe_names(names: list[str]) -> list[str]:
    """Names that stay in their folder, and differ from each other also where case does not count."""
    last_copy: dict[str, int] = {}
    safe = []
    for name in names:
        text = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", name).encode(errors="replace")[:200].decode(errors="ignore")
        unique = base = text.strip(". ") or "_"
        while unique.casefold() in last_copy:
            last_copy[base.casefold()] += 1
            unique = f"{base}-{last_copy[base.casefold()]}"
        last_copy[unique.casefold()] = 1
        safe.append(unique)
    return safe


def file_names(sources: list[str]) -> list[str]:
    return _safe_names([PurePosixPath(source).stem for source in sources])


def _samples(split: Split) -> Iterator[_Sample]:
    sources = [sample["source"] for sample in split.samples()]
    names, folder = file_names(sources), split.packed.folder
    starts = np.searchsorted(split.index["shard"], np.arange(len(split.shards) + 1)).tolist()
    for number, shard in enumerate(split.shards):
        content = folder.read(shard.name) if folder.exists(shard.name) else b""
        for row in range(starts[number], starts[number + 1]):
            entry = split.index[row]
            members = content[entry["offset"] : entry["offset"] + entry["length"]]
            if len(members) != entry["length"] or zlib.crc32(members) != entry["checksum"]:
                raise UserError(f"{folder.path(shard.name)} is missing or damaged. Copy or pack the set again.")
            jpeg = members[entry["image_start"] : entry["image_start"] + entry["image_length"]]
            boxes = [(int(box["label"]), box["xyxy"].tolist()) for box in split.boxes_of(row)]
            yield _Sample(names[row], sources[row], jpeg, entry, boxes)


def _put(path: Path, content: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def _write_folders(packed: PackedSet, out: Path) -> None:
    classes = _safe_names(packed.manifest.classes)
    for split in packed.manifest.splits:
        for sample in _samples(packed.split(split)):
            _put(out / split / classes[sample.entry["label"]] / f"{sample.name}.jpg", sample.jpeg)


def _write_yolo(packed: PackedSet, out: Path) -> None:
    for split in packed.manifest.splits:
        for sample in _samples(packed.split(split)):
            size = np.array([sample.entry["width"], sample.entry["height"]] * 2)
            lines = []
            for label, (x1, y1, x2, y2) in sample.boxes:
                fractions = np.array([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]) / size
                lines.append(f"{label} {' '.join(f'{value:.6f}' for value in fractions)}\n")
            _put(out / "images" / split / f"{sample.name}.jpg", sample.jpeg)
            _put(out / "labels" / split / f"{sample.name}.txt", "".join(lines))
    config: dict[str, Any] = {split: f"images/{split}" for split in packed.manifest.splits}
    config["names"] = dict(enumerate(packed.manifest.box_classes))
    _put(out / "data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False))


def _write_coco(packed: PackedSet, out: Path) -> None:
    categories = [{"id": number, "name": name} for number, name in enumerate(packed.manifest.box_classes, 1)]
    for split in packed.manifest.splits:
        images = []
        annotations: list[dict[str, Any]] = []
        for number, sample in enumerate(_samples(packed.split(split)), 1):
            _put(out / split / f"{sample.name}.jpg", sample.jpeg)
            size = {side: int(sample.entry[side]) for side in ("width", "height")}
            images.append({"id": number, "file_name": f"{sample.name}.jpg", **size, "source": sample.source})
            for label, (x1, y1, x2, y2) in sample.boxes:
                box = [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]
                ids = {"id": len(annotations) + 1, "image_id": number, "category_id": label + 1}
                annotations.append({**ids, "bbox": box, "area": round(box[2] * box[3], 3), "iscrowd": 0})
        fields = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        _put(out / "annotations" / f"instances_{split}.json", json.dumps(fields))


def _write_folds(train: Split, out: Path) -> None:
    names = [f"{name}.jpg" for name in file_names([sample["source"] for sample in train.samples()])]
    with (out / "folds.txt").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(zip(names, train.index["fold"].tolist(), strict=True))


WRITERS: dict[str, Callable[[PackedSet, Path], None]] = {
    "folders": _write_folders,
    "yolo": _write_yolo,
    "coco": _write_coco,
}
