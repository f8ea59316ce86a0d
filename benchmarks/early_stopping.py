"""A 24-trial learning-rate search with early stopping, and then the same trials trained to their end.

python benchmarks/early_stopping.py DATA
"""

import sys
import tempfile
from pathlib import Path

import yaml

from leafgrid import launch

SEARCH = {
    "recipe": "incept-ema-densenet",
    "method": "random",
    "run_cap": 24,
    "parameters": {"optim.lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 1e-1}},
}
SMALL = {"model.blocks": [2, 2], "model.growth": 16, "data.size": 32, "train.epochs": 9}

with tempfile.TemporaryDirectory() as temporary:
    path = Path(temporary) / "search.yaml"
    for name, extra in ("stopped early", {"early_terminate": {"type": "hyperband", "min_iter": 1}}), ("in full", {}):
        path.write_text(yaml.safe_dump(SEARCH | extra))
        results = [row.status.metrics for row in launch.sweep(path, sys.argv[1], Path(temporary) / "out", SMALL).rows]
        best = max(each["val/accuracy"] for each in results if "train/stopped_early" not in each)
        print(f"{name}: accuracy {best:.4f} in {sum(each['train/epochs'] for each in results)} epochs", flush=True)
