"""The packed sets that `gpu_check.py` trains on."""

import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import yaml

from leafgrid.shards import arrange
from leafgrid.shards.ensure import is_packed
from leafgrid.shards.history import History
from leafgrid.shards.options import PackOptions
from leafgrid.shards.pack import Job
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.synthetic import BOX_CLASSES, write_synthetic
from leafgrid.storage import Folder

# (train image count, val image count, size in pixels)
SYNTHETIC_SHAPES = {"classify": (1920, 490, 224), "detect": (900, 260, 640)}
REHEARSAL_SHAPE = 40, 10, 64
DISTINCT_IMAGE_COUNT = 20


def write_synthetic_source(directory, task, train_count, validation_count, size):
    """Each split repeats `DISTINCT_IMAGE_COUNT` images, because copying a file is much faster than drawing one."""
    for seed, (split, image_count) in enumerate({"train": train_count, "val": validation_count}.items()):
        distinct_count = min(image_count, DISTINCT_IMAGE_COUNT)
        write_synthetic(directory / split, distinct_count, task=task, size=size, seed=seed)
        (directory / split / "data.yaml").unlink(missing_ok=True)
        for path in list((directory / split).glob("*/*")):
            for index in range(int(path.stem.rpartition("-")[2]) + distinct_count, image_count, distinct_count):
                path.with_stem(f"{path.stem}-{index}").write_bytes(path.read_bytes())
    if task == "detect":
        description = {"train": "train/images", "val": "val/images", "names": list(BOX_CLASSES)}
        (directory / "data.yaml").write_text(yaml.safe_dump(description))


def prepare_dataset(task, source, directory, *, rehearse):
    """Opens `source` if it is packed, and otherwise packs it under `directory`. None gives synthetic leaves."""
    is_synthetic = source is None
    if is_synthetic:
        source = directory / "source"
        write_synthetic_source(source, task, *REHEARSAL_SHAPE if rehearse else SYNTHETIC_SHAPES[task])
    elif is_packed(Path(source)):
        return PackedSet.open(Folder.at(source))
    find_groups = arrange.find_groups
    if is_synthetic or not importlib.util.find_spec("faiss"):  # Near-duplicate detection requires faiss.
        arrange.find_groups = lambda descriptors, *_: np.arange(len(descriptors))
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            job = Job.scan([source], PackOptions(), whole=is_synthetic)
            return job.run(Folder.at(directory / "packed"), History.read(None), map_fn=pool.map, progress=None)
    finally:
        arrange.find_groups = find_groups
