"""Images/s on one core to augmented 224 px batches, beside stock webdataset with torchvision transforms.

python benchmarks/streaming.py DATA

The stock pipeline reads tars of the photos as they are. leafgrid reads its own pack of them, whose cost is shown too.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from common import contender

SIZE, BATCH, SECONDS = 224, 16, 3


def rate(epoch):
    began, images, number = time.perf_counter(), 0, 0
    while time.perf_counter() - began < SECONDS:
        images += sum(map(len, epoch(number := number + 1)))
    return images / (time.perf_counter() - began)


def iterate_batches(loader, epoch):
    return (loader.transform.apply(raw.pixels, raw.table, raw.size) for raw in loader.training(epoch))


def measure(data, root):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import torch
    import webdataset
    from torchvision.transforms import v2

    from leafgrid import launch
    from leafgrid.launch.files import load_recipe
    from leafgrid.shards.loading.loader import Loader
    from leafgrid.shards.view import Samples
    from leafgrid.trainer.engine.distributed import keep_freed_memory

    torch.set_num_threads(1)
    began = time.perf_counter()
    packed = launch.pack(data, root / "packed")
    results = {"pack": sum(split.samples for split in packed.manifest.splits.values()) / (time.perf_counter() - began)}

    with webdataset.TarWriter(str(root / "stock.tar")) as tar:
        for number, sample in enumerate(packed.split("train").samples()):
            tar.write({"__key__": str(number), "jpg": (Path(data) / sample["source"]).read_bytes(), "cls": 0})
    stats = [0.45] * 3, [0.225] * 3
    steps = [v2.Resize((SIZE, SIZE)), v2.RandomHorizontalFlip(), v2.RandomRotation(180), v2.ToImage()]
    transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(*stats)])
    stock = webdataset.WebDataset(str(root / "stock.tar"), shardshuffle=False).shuffle(100).decode("pil")
    stock = stock.to_tuple("jpg", "cls").map_tuple(transform, None).batched(BATCH)
    results["stock"] = rate(lambda _: (images for images, _ in stock))

    keep_freed_memory()
    cpu = torch.device("cpu")
    for name, cache in ("streamed", 0), ("cached", 32):
        config = load_recipe("incept-ema-densenet").updated({"train.batch": BATCH, "data.cache_gb": cache})
        with contextlib.closing(Loader(Samples.of(packed, "train", "classify"), config, stats, cpu)) as loader:
            sum(map(len, loader.evaluation(BATCH)))
            results[name] = rate(partial(iterate_batches, loader))
    return results


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        print(json.dumps(measure(sys.argv[2], Path(sys.argv[3]))))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            rates = contender(__file__, "--measure", sys.argv[1], temporary, env={"LEAFGRID_SCRATCH": temporary})
        print(f"stock: {rates['stock']:.0f} images/s\npack, once: {rates['pack']:.0f} images/s")
        for name in "streamed", "cached":
            print(f"leafgrid, {name}: {rates[name]:.0f} images/s, {rates[name] / rates['stock']:.1f}x")
