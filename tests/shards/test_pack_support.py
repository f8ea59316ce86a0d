"""Small sources for the tests of `pack`, and a plain view of what it wrote."""

import io
import json
import tarfile

import numpy as np
from PIL import Image

from leafgrid.shards.report import read_findings

WIDTH, HEIGHT = 64, 48
LESION = (8, 6, 24, 18)


def picture(seed):
    """Green noise that no other seed resembles, with a red lesion."""
    noise = np.random.default_rng(seed).integers(0, 256, (HEIGHT // 3, WIDTH // 3, 3), np.uint8) // np.uint8([4, 1, 1])
    image = Image.fromarray(noise).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    image.paste((255, 100, 100), LESION)
    return image


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **{"quality": 95, **options})
    return buffer.getvalue()


def jpeg(seed):
    return encoded(picture(seed))


def write(root, files):
    """`files` maps a path to bytes, text, or something to save as JSON."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, bytes | str) else json.dumps(content)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def class_folders(seeds=range(30), prefix=""):
    return {f"{prefix}{('rust', 'scab')[seed % 2]}/{seed}.jpg": jpeg(seed) for seed in seeds}


def tar_of(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def contents(packed):
    """By source: the split, label, boxes, tags, index row and JPEG of each sample."""
    found = {}
    for name in packed.manifest.splits:
        split = packed.split(name)
        for row, (entry, sample) in enumerate(zip(split.index, split.samples(), strict=True)):
            start = int(entry["offset"] + entry["image_start"])
            found[sample["source"]] = {
                "split": name,
                "label": packed.manifest.classes[entry["label"]],
                "boxes": [
                    (packed.manifest.box_classes[box["label"]], tuple(round(v, 2) for v in box["xyxy"].tolist()))
                    for box in split.boxes_of(row)
                ],
                "tags": sample["tags"],
                "entry": entry,
                "jpeg": packed.folder.read(
                    split.shards[entry["shard"]].name, start, start + int(entry["image_length"])
                ),
            }
    return found


def each(packed, field):
    return {source: sample[field] for source, sample in contents(packed).items()}


def findings(packed, kind):
    return [finding for finding in read_findings(packed) if finding.kind == kind]
