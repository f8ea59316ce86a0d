"""How well copies are found, on photos whose true identity is the part of their name before `___`.

    python benchmarks/copies.py DATA [--make-copies] [--distractors N]

DATA holds class folders, with or without split folders. The names only score the result; grouping sees pixels alone.
"""

import argparse
import io
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps

from leafgrid.shards.copies import describe_photo, find_groups
from leafgrid.shards.splits import NONE, TEST, TRAIN, VAL, assign_splits
from leafgrid.shards.synthetic import CLASSES, draw_leaf

SPLIT_FOLDERS = {"train": TRAIN, "val": VAL, "valid": VAL, "test": TEST}


def make_copy(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Turned by any angle (same canvas, expanded or cropped), maybe mirrored, resized, brightened and re-encoded."""
    canvas = rng.choice(["same", "expanded", "cropped"])
    fill = str(rng.choice(["black", "white"]))
    copy = photo.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR, canvas == "expanded", fillcolor=fill)
    if canvas == "cropped":
        copy = ImageOps.crop(copy, round(0.15 * min(copy.size)))
    if rng.random() < 0.5:
        copy = ImageOps.mirror(copy)
    copy = ImageEnhance.Brightness(ImageOps.scale(copy, rng.uniform(0.4, 1.2))).enhance(rng.uniform(0.6, 1.5))
    encoded = io.BytesIO()
    copy.save(encoded, "JPEG", quality=int(rng.integers(50, 95)))
    return Image.open(encoded)


def read(data: Path, make_copies: bool, rng: np.random.Generator) -> Iterator[tuple[NDArray[np.uint8], str, str, int]]:
    """Each image's descriptor, true identity, class and split."""
    for path in sorted(data.rglob("*")):
        if path.suffix.lower() in (".jpg", ".jpeg", ".png"):
            photo = Image.open(path).convert("RGB")
            identity = path.name.split("___")[0] if "___" in path.name else str(path)
            split = SPLIT_FOLDERS.get(path.parent.parent.name.lower(), NONE)
            for image in (photo, make_copy(photo, rng)) if make_copies else (photo,):
                yield describe_photo(np.asarray(image)), identity, path.parent.name, split


def leaked(identity: NDArray[np.int64], split: NDArray[np.integer]) -> str:
    return share(np.isin(identity[split != TRAIN], identity[split == TRAIN]))


def spans_several(values: NDArray[np.int64], others: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each distinct value, from 0 up, whether it occurs with more than one of `others`."""
    return np.bincount(np.unique([values, others], axis=1)[0]) > 1


def share(mask: NDArray[np.bool_]) -> str:
    return f"{mask.sum():,} of {len(mask):,} ({mask.sum() / max(len(mask), 1):.2%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--make-copies", action="store_true", help="add one randomly altered copy of every image")
    parser.add_argument("--distractors", type=int, default=0, help="group among this many synthetic 32 px leaves")
    options = parser.parse_args()
    rng = np.random.default_rng(0)

    descriptors, names, labels, source = map(np.array, zip(*read(options.data, options.make_copies, rng), strict=True))
    identity = np.unique(names, return_inverse=True)[1]
    leaves = (draw_leaf(rng, CLASSES[number % len(CLASSES)], 32) for number in range(options.distractors))
    descriptors = np.stack([*descriptors, *(describe_photo(leaf.pixels) for leaf in leaves)])

    wall, cpu = time.perf_counter(), time.process_time()
    all_groups = find_groups(descriptors)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    groups, distractor_groups = np.split(all_groups, [len(identity)])
    split = assign_splits(labels, groups, source_split=source).split
    sizes = np.bincount(all_groups)
    merged = spans_several(groups, identity)[groups] | np.isin(groups, distractor_groups)

    print(f"grouped {len(descriptors):,} images in {wall:.1f} s ({cpu:.1f} CPU s); largest group {sizes.max()}")
    if (source != NONE).all():
        print(f"evaluation images with a copy in train, as given: {leaked(identity, source)}")
    print(f"evaluation images with a copy in train, as split: {leaked(identity, split)}")
    print(f"distinct photos merged with another: {share(np.bincount(identity, merged) > 0)}")
    print(f"distinct photos with a copy left unfound: {share(spans_several(identity, groups))}")
    if options.distractors:
        print(f"distractors merged with anything: {share(sizes[distractor_groups] > 1)}")


if __name__ == "__main__":
    main()
