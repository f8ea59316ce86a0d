"""Images/s from a packed classification set to the staging buffer, at 224 px and batch 32, by thread count.

python benchmarks/staging.py PACKED

Each thread count runs on that many cores. "Decoding" is OpenCV alone on JPEGs in memory, on one core.
"""

import contextlib
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np
import torch
from common import spread, table_head, table_row
from streaming import rate

from leafgrid.launch.files import load_recipe
from leafgrid.shards.loading.loader import Loader
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.reader import ShardReader
from leafgrid.shards.transforms.pipeline import UNIT
from leafgrid.shards.transforms.resize import ResizeSpec
from leafgrid.shards.view import Samples
from leafgrid.trainer.engine.distributed import keep_freed_memory

ROUND_COUNT, SPEC = 3, ResizeSpec("classify", 224)


def measure_loader(samples, cache_gb):
    config = load_recipe("incept-ema-densenet").updated({"data.cache_gb": cache_gb, "data.on_device": False})
    with contextlib.closing(Loader(samples, config, UNIT, torch.device("cpu"))) as loader:
        sum(map(len, loader.evaluation(32)))
        return rate(lambda epoch: (raw.pixels for raw in loader.training(epoch)))


def measure_decoding(jpegs, *, resize):
    def decode(jpeg):
        pixels = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        return [SPEC.resize(pixels, (SPEC.size, SPEC.size)) if resize else pixels]

    return rate(lambda _: map(decode, jpegs))


def main(packed_path):
    keep_freed_memory()
    cv2.setNumThreads(1)
    samples, cores = Samples.of(PackedSet.open(packed_path), "train", "classify"), sorted(os.sched_getaffinity(0))
    with ThreadPoolExecutor(1) as pool:
        jpegs = ShardReader(samples.split, pool, 64, 0).jpegs(samples.rows[:2000].tolist())
    table_head("source", "threads", "images/s")
    for thread_count in (2**power for power in range(len(cores).bit_length())):
        os.sched_setaffinity(0, cores[:thread_count])
        torch.set_num_threads(thread_count)
        measurements = {"cache": partial(measure_loader, samples, 32), "shards": partial(measure_loader, samples, 0)}
        if thread_count == 1:
            measurements["decoding"] = partial(measure_decoding, jpegs, resize=False)
            measurements["decoding and resizing"] = partial(measure_decoding, jpegs, resize=True)
        rounds = [[measure() for measure in measurements.values()] for _ in range(ROUND_COUNT)]
        for name, rates in zip(measurements, zip(*rounds, strict=True), strict=True):
            table_row(name, thread_count, spread(rates, 0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LEAFGRID_SCRATCH"] = scratch
        main(sys.argv[1])
