"""`demo`: a small real sweep on synthetic leaves."""

import tempfile
from pathlib import Path
from typing import Any

import yaml

from leafgrid.errors import UserError, unknown
from leafgrid.launch.console import say
from leafgrid.launch.files import Location
from leafgrid.launch.results import Results
from leafgrid.launch.sweeping import sweep
from leafgrid.shards.synthetic import write_synthetic
from leafgrid.storage import Folder, is_url
from leafgrid.trainer.runs import check_unused

_SWEEPS: dict[str, dict[str, Any]] = {
    "classify": {
        "recipe": "incept-ema-densenet",
        "parameters": {
            "model.attention": {"values": ["none", "eca", "ema"]},
            "optim.schedule": {"values": ["exponential", "cosine"]},
            "train.seed": {"values": [0, 1, 2]},
            "model.blocks": {"value": [2, 2, 2]},
            "model.growth": {"value": 16},
            "data.size": {"value": 48},
            "train.epochs": {"value": 6},
            "optim.lr": {"value": 0.003},
        },
    },
    "detect": {
        "recipe": "yolov5-cbam-c3tr",
        "metric": {"name": "val/map50"},
        "parameters": {
            "model.attention": {"values": ["none", "cbam"]},
            "model.name": {"value": "yolov5n"},
            "data.size": {"value": 96},
            "train.epochs": {"value": 16},
            "train.batch": {"value": 16},
            "optim.lr": {"value": 0.004},
        },
    },
}
_PHOTOS = 800


def demo(out: Location = "leafgrid-demo", task: str = "classify") -> Results:
    """Draws synthetic leaves under `out`, and sweeps attention on them."""
    if task not in _SWEEPS:
        raise unknown("task", task, _SWEEPS)
    if is_url(out):
        raise UserError("The demo needs a local folder as --out.")
    root = Path(out) / task
    photos, grid = root / "synthetic-leaves", root / "sweep.yaml"
    if not grid.exists():
        check_unused(Folder.at(root))
        root.mkdir(parents=True, exist_ok=True)
        grid.write_text(yaml.safe_dump({"name": f"synthetic-{task}-demo"} | _SWEEPS[task], sort_keys=False))
    if not photos.exists():
        say(f"Drawing {_PHOTOS} synthetic leaves in {photos}.")
        with tempfile.TemporaryDirectory(dir=root) as partial:
            write_synthetic(Path(partial) / "leaves", _PHOTOS, task="detect" if task == "detect" else "classify")
            (Path(partial) / "leaves").rename(photos)
    return sweep(grid, photos, root / "runs")
