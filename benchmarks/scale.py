"""How packing and streaming grow with the number of samples: 32 px synthetic leaves, in plain WebDataset tars.

python benchmarks/scale.py FOLDER [COUNT ...]

The leaves are drawn once into FOLDER and kept. Streaming is measured without the decoded cache.
"""

import io
import json
import os
import resource
import shutil
import sys
import tarfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

from common import contender, hardware

PER_TAR, SIZE, BATCH, NODES = 20_000, 32, 256, 3


def draw_tar(path):
    import cv2
    import numpy as np

    from leafgrid.shards.synthetic import CLASSES, draw_leaf

    if path.exists():
        return
    cv2.setNumThreads(1)
    rng = np.random.default_rng(int(path.stem))
    with tarfile.open(partial := path.with_suffix(".partial"), "w", format=tarfile.USTAR_FORMAT) as tar:
        for number in range(PER_TAR):
            pixels = draw_leaf(rng, CLASSES[label := number % len(CLASSES)], SIZE).pixels
            for kind, content in ("cls", b"%d" % label), ("jpg", cv2.imencode(".jpg", pixels[..., ::-1])[1].tobytes()):
                member = tarfile.TarInfo(f"{path.stem}-{number}.{kind}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    partial.rename(path)


def measure_pack(source, out):
    from leafgrid.shards.pack import pack

    starts = {}
    packed = pack([source], out, progress=lambda stage, *_: starts.setdefault(stage, time.perf_counter()))
    marks = [*starts.values(), time.perf_counter()]
    stages = {stage: round(end - start) for stage, (start, end) in zip(starts, pairwise(marks), strict=True)}
    return {"seconds": marks[-1] - marks[0], "stages": stages, "peak": peak(), "train": len(packed.split("train"))}


def measure_stream(out):
    import torch

    from leafgrid.launch.files import load_recipe
    from leafgrid.shards.loading.loader import Loader
    from leafgrid.shards.packed import PackedSet
    from leafgrid.shards.transforms.pipeline import UNIT
    from leafgrid.shards.view import Samples
    from leafgrid.storage import Folder

    read, plain_read = Counter(), Folder.read

    def counted(folder, name, *span):
        content = plain_read(folder, name, *span)
        read[node] += len(content)
        return content

    Folder.read = counted
    config = load_recipe("incept-ema-densenet").updated({"data.size": SIZE, "train.batch": BATCH, "data.cache_gb": 0})
    firsts, began = [], time.perf_counter()
    for node in range(NODES):
        opened = time.perf_counter()
        samples = Samples.of(PackedSet.open(out), "train", "classify")
        stream = Loader(samples, config, UNIT, torch.device("cpu"))
        batches = stream.training(0, 0, node, NODES)
        next(batches)
        firsts.append(time.perf_counter() - opened)
        sum(1 for _ in batches)
        stream.close()
        share = sum(shard.size for shard in samples.split.shards) / NODES
        del samples, stream, batches
    return {
        "seconds": time.perf_counter() - began,
        "first": max(firsts),
        "peak": peak(),
        "read": max(read.values()) / share,
    }


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(folder, counts):
    (folder / "leaves").mkdir(parents=True, exist_ok=True)
    tars = [folder / f"leaves/{number:06}.tar" for number in range(max(counts) // PER_TAR)]
    with ProcessPoolExecutor() as pool:
        list(pool.map(draw_tar, tars))
    print(f"On {hardware()}")
    for count in counts:
        source, out = folder / "source", folder / "packed"
        source.mkdir()
        try:
            for tar in tars[: count // PER_TAR]:
                os.link(tar, source / tar.name)
            pack, stream = contender(__file__, "--pack", source, out), contender(__file__, "--stream", out)
        finally:
            for path in source, out:
                shutil.rmtree(path, ignore_errors=True)
        print(f"{count:,}: pack {pack['seconds']:.0f} s {pack['stages']}, {pack['peak']:.0f} MB")
        print(
            f"  an epoch of {pack['train']:,}, as {NODES} nodes in turn: {stream['seconds']:.1f} s, "
            f"{stream['peak']:.0f} MB, "
            f"first batch in {stream['first']:.2f} s, at most {stream['read']:.2f}x a node's share of the bytes",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1] in ("--pack", "--stream"):
        print(json.dumps((measure_pack if sys.argv[1] == "--pack" else measure_stream)(*sys.argv[2:])))
    else:
        main(Path(sys.argv[1]), list(map(int, sys.argv[2:])) or [100_000, 1_000_000])
