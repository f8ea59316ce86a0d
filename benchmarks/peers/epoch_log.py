"""Writes a peer's epoch times in the format of leafgrid's `metrics.jsonl`, so that one reader serves both sides."""

import json
import time
from pathlib import Path


class EpochLog:
    """`train/elapsed_seconds` counts from construction."""

    def __init__(self, output_directory):
        Path(output_directory).mkdir(parents=True, exist_ok=True)
        self.path, self.start_time = Path(output_directory, "metrics.jsonl"), time.perf_counter()

    def append_row(self, metrics):
        with self.path.open("a") as file:
            print(json.dumps(metrics | {"train/elapsed_seconds": time.perf_counter() - self.start_time}), file=file)
