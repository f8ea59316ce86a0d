"""Checks that a config can be trained, made before anything is written."""

import math
from collections.abc import Iterable

import numpy as np

from leafgrid.config import Config
from leafgrid.errors import UserError
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.reader import shard_stamp
from leafgrid.shards.view import Samples

# BatchNorm cannot train on one value per channel, which is what one image of this size shrinks to.
_SINGLE_CELL_SIZE = 63


def check_configs(configs: Iterable[Config]) -> None:
    from leafgrid.trainer.optim import check_optim
    from leafgrid.trainer.weights import check_model

    checked = set()
    for config in configs:
        check_optim(config.optim)
        _check_batch(config, config.train.batch, f"train.batch={config.train.batch}")
        if config.task == "classify" and config.augment.mosaic:
            raise UserError("augment.mosaic is for detection: a mosaic of four photos has no single class.")
        if config.task == "detect" and (config.data.balance == "weights" or config.train.label_smoothing):
            raise UserError("data.balance=weights and train.label_smoothing are for classification only.")
        if config.train.compile == "always" and config.train.zero:
            raise UserError("train.compile=always needs train.zero=0. Set train.compile=auto or none.")
        if (model := (config.task, config.model.model_dump_json(), config.data.size)) not in checked:
            checked.add(model)
            check_model(config)


def check_data(configs: Iterable[Config], packed: PackedSet) -> None:
    for name in packed.manifest.splits:
        shard_stamp(packed.split(name))
    counts: dict[object, int] = {}
    for config in configs:
        if (key := (config.task, config.data.fold)) not in counts:
            training = Samples.of(packed, "train", *key)
            if config.task == "classify" and len(np.unique(training.labels)) < 2:
                raise UserError("A classifier needs training photos of at least two classes, and this data has one.")
            counts[key] = len(training)
        _check_batch(config, counts[key], f"A training set of {counts[key]}")


def side_needed(config: Config, packed: PackedSet) -> int:
    """The `--max-side` at which no photo that `pack` shrank would be enlarged again; 0 if the set is fine as it is."""
    side = np.minimum if config.task == "classify" else np.maximum
    needed = 0
    for name in packed.manifest.splits:
        index = packed.split(name).index
        if index["shrunk"].any():
            shortest = int(side(index["width"], index["height"])[index["shrunk"]].min())
            if shortest < config.data.size:
                needed = max(needed, math.ceil(packed.manifest.max_side * config.data.size / (shortest - 0.5)))
    return needed


def _check_batch(config: Config, batch: int, what: str) -> None:
    workers, accumulation = config.cluster.most, config.train.accumulation
    least = workers * accumulation * (2 if config.data.size <= _SINGLE_CELL_SIZE else 1)
    if batch < least:
        raise UserError(
            f"{what} is too small: cluster.workers={workers} and train.accumulation={accumulation} "
            f"need at least {least} images a step at data.size={config.data.size}."
        )
