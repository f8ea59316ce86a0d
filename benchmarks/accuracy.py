"""Wall time from command to saved model, and validation accuracy, of `classify` and `detect` beside the peers.

python benchmarks/accuracy.py classify DATA --timm TRAIN_PY [--model NAME] [--weights FILE] [--epochs 6]
python benchmarks/accuracy.py detect DATA [--size 256] [--epochs 20] [--pretrained]

Run `make peers` first. leafgrid starts from the photos, so its time includes packing. The peers get the split that
`pack` made, and their best flags. Detectors start from scratch, and pycocotools scores both sides' predictions.
"""

import argparse
import contextlib
import csv
import io
import json
import os
import tempfile
from pathlib import Path

import common
import torch
from common import table_head, table_row

from leafgrid import launch

CLASSIFY_MODEL, CLASSIFY_EPOCH_COUNT = "resnet18.a1_in1k", 6


def get_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def build_classify_settings(model, epoch_count, weights):
    """leafgrid's overrides of the `classify` recipe. `weights` is a local file, or None to download them."""
    return {"model.name": model, "train.epochs": epoch_count} | ({"model.weights": str(weights)} if weights else {})


def build_timm_flags(model, epoch_count, weights):
    """The counterpart of `build_classify_settings` for timm's `train.py`."""
    flags = ["--model", model, "--pretrained", "--device", get_device(), "--epochs", epoch_count, "-b", 32]
    flags += ["--opt", "adamw", "--lr", 1e-3, "--weight-decay", 0.01, "--sched", "cosine", "--warmup-epochs", 0]
    if weights:
        flags += ["--pretrained-path", weights]
    if get_device() == "cuda":
        flags += ["--pin-mem", "--opt-kwargs", "fused=True"]
    return flags + common.TIMM_TUNED


def read_timm_accuracy(output_directory):
    """The best epoch's validation accuracy, from 0 to 1."""
    (summary,) = output_directory.glob("*/summary.csv")
    return max(float(row["eval_top1"]) for row in csv.DictReader(summary.read_text().splitlines())) / 100


def classify(options, root):
    arguments = options.model, options.epochs or CLASSIFY_EPOCH_COUNT, options.weights
    if options.side != "peer":
        done = common.leafgrid("train", "classify", options.data, root / "run", build_classify_settings(*arguments))
        table_row("leafgrid", f"{done.seconds:.0f}", f"{common.read_result(root / 'run')['val/accuracy']:.3f}")
    if options.side != "ours":
        launch.unpack(options.data, root / "folders", "folders")
        done = common.timm(options.timm, root / "folders", root / "timm", *build_timm_flags(*arguments))
        table_row("timm", f"{done.seconds:.0f}", f"{read_timm_accuracy(root / 'timm'):.3f}")


def detect(options, root):
    epochs = options.epochs or 20
    if options.side != "peer":
        settings = {"data.size": options.size, "train.epochs": epochs, "model.pretrained": options.pretrained}
        done = common.leafgrid("train", "detect", options.data, root / "run", settings)
    launch.unpack(options.data, root / "coco", "coco")
    truth, photos = root / "coco/annotations/instances_val.json", root / "coco/val"
    if options.side != "peer":
        lines = common.run(*common.LEAFGRID, "predict", root / "run", photos, "--confidence", 0.001, "--json").output
        table_row("leafgrid", f"{done.seconds:.0f}", f"{map50(truth, map(json.loads, lines.splitlines())):.3f}")
    if options.side != "ours":
        launch.unpack(options.data, root / "yolo", "yolo")
        shared = {"imgsz": options.size, "device": get_device()}
        done = common.ultralytics("train", True, root, data=root / "yolo/data.yaml", epochs=epochs, batch=8, **shared)
        found = common.ultralytics(
            "predict", True, root, weights=done.result["weights"], source=photos, conf=0.001, **shared
        )
        table_row("Ultralytics", f"{done.seconds:.0f}", f"{map50(truth, found.result):.3f}")


def map50(truth, predictions):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(truth)
        photos = {Path(image["file_name"]).name: image["id"] for image in coco.imgs.values()}
        classes = {category["name"]: category["id"] for category in coco.cats.values()}
        results = [
            {"image_id": photos[Path(photo["path"]).name], "category_id": classes[box["label"]], "score": box["score"]}
            | {"bbox": [*box["xyxy"][:2], box["xyxy"][2] - box["xyxy"][0], box["xyxy"][3] - box["xyxy"][1]]}
            for photo in predictions
            for box in photo["boxes"]
        ]
        evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["classify", "detect"])
    parser.add_argument("data")
    parser.add_argument("--timm", help="the path of timm's train.py")
    parser.add_argument("--model", default=CLASSIFY_MODEL)
    parser.add_argument("--weights", help="a local file with the weights of --model, for both sides of classify")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--pretrained", action="store_true", help="give our detector its backbone's weights")
    parser.add_argument("--side", choices=["ours", "peer"], help="run only this one")
    options = parser.parse_args()
    if options.task == "classify" and options.side != "ours" and not options.timm:
        parser.error("classify needs --timm, or --side ours")
    with tempfile.TemporaryDirectory() as root:
        os.environ["LEAFGRID_CACHE"] = f"{root}/cache"
        print(f"On {common.hardware()}\n")
        table_head("who", "seconds", "accuracy" if options.task == "classify" else "mAP50")
        {"classify": classify, "detect": detect}[options.task](options, Path(root))


if __name__ == "__main__":
    main()
