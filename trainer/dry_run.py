"""A run's first steps without a run directory, to learn whether they can be replayed as a graph."""

import contextlib
import itertools
from dataclasses import dataclass

from leafgrid.config import Config
from leafgrid.models.registry import input_stats
from leafgrid.shards.loading.loader import Loader
from leafgrid.shards.loading.sampler import get_epoch_shape
from leafgrid.shards.transforms.progressive import SIZE_STEP
from leafgrid.shards.view import Samples
from leafgrid.trainer.engine.cuda_graph import (
    WARMUP_STEP_COUNT,
    CaptureError,
    ReplayMismatchError,
    StepExecutor,
    StepRequest,
)
from leafgrid.trainer.engine.distributed import Group
from leafgrid.trainer.engine.engine import Engine, Tensors
from leafgrid.trainer.evaluate import OBJECTIVES
from leafgrid.trainer.weights import starting_model


@dataclass(frozen=True)
class DryRun:
    state: Tensors  # as in a checkpoint
    sums: dict[str, float]  # of `Engine.pop_sums`
    replayed_count: int
    fallback_reason: str | None


def run_steps(config: Config, samples: Samples, group: Group, step_count: int) -> DryRun:
    """Takes `step_count` uncompiled steps from random weights, as a graph unless `train.cuda_graph` is `none`."""
    model, objective = starting_model(config, samples.classes, resuming=True), OBJECTIVES[config.task]()
    objective.adapt(model, config, samples, group.device)
    steps_per_epoch, _ = get_epoch_shape(len(samples), config.train.batch)
    size_step, use_graph = getattr(model, "size_step", SIZE_STEP), config.train.cuda_graph != "none"
    reasons: list[str] = []
    with (
        contextlib.closing(Loader(samples, config, input_stats(model), group.device)) as loader,
        contextlib.closing(Engine(model, objective, config, group)) as engine,
        contextlib.closing(
            StepExecutor(engine, loader.transform, use_graph=use_graph, report_fallback=reasons.append)
        ) as executor,
    ):
        epochs = (loader.training(epoch, 0, group.rank, group.size, size_step) for epoch in itertools.count())
        replayed_count = sum(
            executor.run_step(StepRequest.create(config, batch, step, steps_per_epoch), verify=step == step_count - 1)
            for step, batch in zip(range(step_count), itertools.chain.from_iterable(epochs), strict=False)
        )
        return DryRun(engine.snapshot()(), engine.pop_sums(), replayed_count, next(iter(reasons), None))


def find_capture_problem(config: Config, samples: Samples) -> str | None:
    """Why a run of `config` on `samples` would train eagerly, or None if its steps would be replayed."""
    small_config = config.updated({"train.batch": 2 * config.train.accumulation, "data.on_device": False})
    try:
        return run_steps(small_config, samples, Group.alone(), WARMUP_STEP_COUNT + 2).fallback_reason
    except (CaptureError, ReplayMismatchError) as error:
        return str(error)
