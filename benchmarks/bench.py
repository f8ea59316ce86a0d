"""leafgrid and its peers in turn, on the same data, split, model, size and batch. `make bench` runs this.

Each figure is a median with its range: over the rounds, or for training over the epochs after the first.
"""

import argparse
import json
import math
import os
import random
import shutil
import sys
import tempfile
import time
import uuid
from functools import cached_property
from pathlib import Path

import common
from common import LEAFGRID, PEER_PYTHON, PEERS, ratio, run, spread, table_head, table_row

from leafgrid import launch
from leafgrid.shards.photos import find_photos
from leafgrid.shards.synthetic import write_synthetic

CLASSIFIER, DETECTOR = "incept-ema-densenet", "yolov5-cbam-c3tr"
FIXED = {"model.stem": ["inception"], "train.batch": [32], "optim.schedule": ["exponential"]}
GRID = FIXED | {"data.size": [64], "train.epochs": [4], "train.seed": [0, 1]}
GRID |= {"model.attention": ["none", "eca", "ema"], "optim.schedule": ["exponential", "cosine"]}
EMPTY = FIXED | {"data.size": [32], "train.epochs": [1], "model.blocks": [[1]], "model.attention": ["none"]}
FEW, MANY = 2, 8
DETECTOR_SIZE, DETECTOR_BATCH, SAMPLE, LARGE_PHOTOS = 256, 8, 320, 300
ROWS = "peak", "grid", "trial", "classifier", "detector", "overhead", "predict", "eval", "attention"


class Bench:
    """A row is a method. `tunings` holds True for the peer's best flags, and False for its defaults."""

    def __init__(self, options, root):
        self.options, self.root = options, root
        self.tunings = [True] if options.skip_defaults else [True, False]

    def fresh(self):
        return self.root / uuid.uuid4().hex

    def packed(self, source, task="classify", count=2000, size=256):
        if source is None:
            write_synthetic(source := self.fresh(), count, task=task, size=size)
        return launch.pack(source, self.fresh()).folder.url

    @cached_property
    def leaves(self):
        return self.packed(self.options.leaves)

    @cached_property
    def lesions(self):
        return self.packed(self.options.lesions, "detect", 800)

    @cached_property
    def yolo(self):
        launch.unpack(self.lesions, folder := self.fresh(), "yolo")
        return folder / "data.yaml"

    @cached_property
    def sample(self):
        """Class folders of a few of the leaves, for the rows where a whole epoch would be slow."""
        launch.unpack(self.leaves, folder := self.fresh(), "folders")
        shutil.rmtree(folder / "test", ignore_errors=True)
        for split, count in ("train", SAMPLE), ("val", 32):
            photos = sorted((folder / split).glob("*/*"))
            for photo in random.Random(0).sample(photos, len(photos))[count:]:
                photo.unlink()
        return folder

    def report(self, what, target, ours, theirs, *, seconds=False, digits=1):
        cells = [f"{spread(each, digits)}: {ratio(each, ours) if seconds else ratio(ours, each)}" for each in theirs]
        table_row(what, target, spread(ours, digits), *[*cells, "not run", "not run"][:2])

    def in_turn(self, ours, theirs):
        """The rounds' results: ours, and a list for each tuning of the peer."""
        rounds = [[ours(), *map(theirs, self.tunings)] for _ in range(self.options.rounds)]
        first, *others = map(list, zip(*rounds, strict=True))
        return first, others

    def sweep(self, data, grid, out=None):
        path = self.fresh().with_suffix(".yaml")
        parameters = {key: {"values": values} for key, values in grid.items()}
        path.write_text(json.dumps({"recipe": CLASSIFIER, "parameters": parameters}))
        return common.leafgrid("sweep", path, data, out or self.fresh(), {}).seconds

    def stock(self, data, grid, tuned):
        done = run(PEER_PYTHON, PEERS / "stock_stack.py", data, json.dumps(grid), *["tuned"] * tuned)
        assert len(done.result) == math.prod(map(len, grid.values()))
        return done.seconds

    def speeds(self, recipe, data, settings, out=None):
        common.leafgrid("train", recipe, data, out := out or self.fresh(), settings | {"train.epochs": self.epochs})
        return [row["train/images_per_s"] for row in common.epochs_of(out)[1:]]

    @property
    def epochs(self):
        return 1 + max(2, self.options.rounds)

    def peak(self):
        import torch

        matrix, rates = torch.randn(2048, 2048).bfloat16(), []
        for _ in range(21):
            began = time.perf_counter()
            matrix @ matrix
            rates.append(2 * len(matrix) ** 3 / (time.perf_counter() - began) / 1e9)
        table_row("a bf16 matrix product, GFLOP/s", "", spread(rates[1:], 0), "", "")

    def grid(self):
        times = self.in_turn(lambda: self.sweep(self.leaves, GRID), lambda tuned: self.stock(self.leaves, GRID, tuned))
        self.report("a 12-trial grid, s; the stock stack", "3x", *times, seconds=True, digits=0)

    def trial(self):
        data = self.packed(None, count=64, size=32)

        def one_more(sweep):
            few, many = (sweep(EMPTY | {"train.seed": list(range(count))}) for count in (FEW, MANY))
            return (many - few) / (MANY - FEW)

        times = self.in_turn(
            lambda: one_more(lambda grid: self.sweep(data, grid)),
            lambda tuned: one_more(lambda grid: self.stock(data, grid, tuned)),
        )
        self.report("one more near-empty trial, s; the stock stack", "5x", *times, seconds=True, digits=2)

    def classifier(self):
        for name in self.options.models:
            ours = self.speeds(CLASSIFIER, self.sample, {"model.name": name, "model.attention": "none"})
            flags = "--model", name, "--device", "cpu", "-b", 32, "--opt", "adam", "--lr", 1e-3, "--epochs", self.epochs
            flags += "--input-size", 3, 224, 224, "--color-jitter", 0, "--warmup-epochs", 0, "--log-interval", 1
            theirs = [
                common.timm_speeds(
                    common.timm(self.options.timm, self.sample, self.fresh(), *flags, *common.TIMM_TUNED * tuned)
                )[1:]
                for tuned in (self.tunings if self.options.timm else ())
            ]
            self.report(f"training `{name}`, images/s; timm", "1.3x", ours, theirs)

    @cached_property
    def detectors(self):
        """Our run's folder and speeds, and what Ultralytics' runs returned."""
        ours = self.speeds(DETECTOR, self.lesions, {"data.size": DETECTOR_SIZE}, folder := self.fresh())
        arguments = {"data": self.yolo, "imgsz": DETECTOR_SIZE, "batch": DETECTOR_BATCH, "epochs": self.epochs}
        theirs = [
            common.ultralytics("train", tuned, self.root, device="cpu", timed_only=True, **arguments).result
            for tuned in self.tunings
        ]
        return folder, ours, theirs

    def detector(self):
        folder, ours, theirs = self.detectors
        self.report("training a YOLOv5s, images/s; Ultralytics", "2x", ours, [each["speeds"][1:] for each in theirs])
        gflops = json.loads((folder / "result.json").read_text())["model/flops"] / 1e9
        theirs = [[3 * each["gflops"] * speed for speed in each["speeds"][1:]] for each in theirs]
        self.report("the same in GFLOP/s", "2x", [3 * gflops * speed for speed in ours], theirs, digits=0)

    def overhead(self):
        for data, size in (self.packed(self.sample), 224), (self.leaves, 64):
            settings, ours, bare = {"data.size": size, "train.epochs": 3}, [], []
            for _ in range(self.options.rounds):
                self.sweep(data, {key: [value] for key, value in settings.items()}, out := self.fresh())
                (metrics,) = out.glob("**/metrics.jsonl")
                ours += [row["train/images_per_s"] for row in common.epochs_of(metrics.parent)[1:]]
                bare += common.contender(PEERS / "plain_loop.py", CLASSIFIER, data, json.dumps(settings), "bare")[1:]
            self.report(f"a sweep's trial at {size} px, images/s; a bare step", "0.91x", ours, [bare])

    def predict(self):
        if (source := self.options.photos) is None:
            write_synthetic(source := self.fresh(), 10, size=2048)
        originals, photos = find_photos(Path(source)), self.fresh()
        photos.mkdir()
        for number in range(LARGE_PHOTOS):
            shutil.copy(originals[number % len(originals)], photos / f"{number}.jpg")
        command = ["predict", photos, "--confidence", 0.25]
        self.using_the_detectors(f"`predict` on {LARGE_PHOTOS} large photos", command, source=photos, conf=0.25)

    def eval(self):
        self.using_the_detectors("`eval`", ["eval", "--data", self.lesions, "--split", "val"], data=self.yolo)

    def using_the_detectors(self, what, command, **arguments):
        (action, *rest), (folder, _, theirs) = command, self.detectors
        arguments |= {"weights": theirs[0]["weights"], "imgsz": DETECTOR_SIZE, "device": "cpu"}
        times = self.in_turn(
            lambda: run(*LEAFGRID, action, folder, *rest, "--json").seconds,
            lambda tuned: common.ultralytics(action, tuned, self.root, **arguments).seconds,
        )
        self.report(f"{what}, s; Ultralytics", "2x", *times, seconds=True)

    def attention(self):
        print("\n" + run(sys.executable, Path(__file__).with_name("attention.py")).output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help=f"of {', '.join(ROWS)}")
    parser.add_argument("--leaves", help="a classification set; without one, synthetic leaves")
    parser.add_argument("--lesions", help="a detection set; without one, synthetic leaves")
    parser.add_argument("--photos", help="a folder of 2048 px photos; without one, synthetic leaves")
    parser.add_argument("--timm", help="the path of timm's train.py; without it, timm is not run")
    parser.add_argument("--models", nargs="+", default=["densenet121", "resnet50"], help="for the classifier row")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip-defaults", action="store_true", help="run the peers at their best flags only")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as root:
        os.environ.update(LEAFGRID_CACHE=f"{root}/cache", LEAFGRID_SCRATCH=f"{root}/scratch")
        print(f"On {common.hardware()}\n")
        table_head("what; the peer", "target", "leafgrid", "the peer at its best flags", "at its defaults")
        bench = Bench(options, Path(root))
        for row in options.rows:
            getattr(bench, row)()


if __name__ == "__main__":
    main()
