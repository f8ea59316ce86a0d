"""The parts of a report that load models. Each is bounded to a few variants."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from leafgrid.launch.reporting.blocks import LeftOut
from leafgrid.launch.statistics import Variant
from leafgrid.shards.transforms.resize import Pixels
from leafgrid.storage import Folder
from leafgrid.trainer import runs
from leafgrid.trainer.runs import Run

if TYPE_CHECKING:
    from leafgrid.trainer.inference import Trained

LATENCIES = "latency.json"
MOST_TIMED = 8
_SHAPES_SPEED = ("model.", "plugin", "data.size", "train.precision")


@dataclass
class Latencies:
    seconds: dict[Variant, float] = field(default_factory=dict)
    hardware: str = ""


def with_weights(variants: Sequence[Variant]) -> dict[Variant, Run]:
    first = {each: next(iter(each.done.values())).run for each in variants if each.done and not each.outside}
    return {each: run for each, run in first.items() if run.folder.exists(runs.MODEL)}


def latencies(variants: Sequence[Variant], cache: Folder, *, busy: bool) -> Latencies:
    """Variants that differ only in how they were trained share one measurement. None is taken while `busy`."""
    candidates = with_weights(variants)
    if not candidates:
        return Latencies()
    from leafgrid.trainer.explain import hardware, latency

    known: dict[str, float] = json.loads(cache.read(LATENCIES)) if cache.exists(LATENCIES) else {}
    found, keys = Latencies(hardware=hardware()), set()
    for variant, run in candidates.items():
        record = run.record()
        network = {key: value for key, value in record.identity.items() if key.startswith(_SHAPES_SPEED)}
        keys.add(key := runs.digest(network | {"classes": len(record.classes), "hardware": found.hardware}))
        if key not in known and not busy and len(keys) <= MOST_TIMED:
            known[key] = latency(_load(run))
            cache.write(LATENCIES, json.dumps(known, indent=1))
        if key in known:
            found.seconds[variant] = known[key]
    return found


def heats(run: Run, photos: Mapping[int, Pixels]) -> dict[int, NDArray[np.float32]]:
    import torch

    from leafgrid.trainer.explain import heat_map

    try:
        trained = _load(run)
        return {at: heat_map(trained, pixels) for at, pixels in photos.items()}
    except torch.OutOfMemoryError:
        raise LeftOut("the GPU has no memory to spare") from None


def _load(run: Run) -> "Trained":
    from leafgrid.trainer.inference import Trained

    return Trained(run)
