"""Scoring a model on a split, across ranks, with each sample counted once."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from leafgrid.config import Config
from leafgrid.errors import RunError
from leafgrid.shards.loading.loader import Loader
from leafgrid.shards.view import Samples
from leafgrid.trainer.batch_size import get_batch_size
from leafgrid.trainer.classification import Classification
from leafgrid.trainer.detection import Detection
from leafgrid.trainer.engine.distributed import Group
from leafgrid.trainer.engine.precision import DTYPES, resolve_precision
from leafgrid.trainer.pending import BatchResult, PendingBatch
from leafgrid.trainer.runs import Metrics
from leafgrid.trainer.scores import Scores

Objective = Classification | Detection
OBJECTIVES: dict[str, type[Objective]] = {"classify": Classification, "detect": Detection}
# A detector's pending batch keeps its NMS candidates on the device, so their number is bounded.
_MAX_PENDING_BATCHES = 4


@dataclass(frozen=True)
class Evaluation:
    samples: Samples
    scores: Scores
    predictions: list[NDArray[Any]]  # one per sample, in the objective's form; boxes are in stored pixels


def uses_gpu_path(config: Config, device: torch.device) -> bool:
    return device.type == "cuda" or config.train.cuda_graph == "emulate"


def forward(model: nn.Module, images: Tensor, config: Config) -> Any:
    dtype = DTYPES[resolve_precision(config.train.precision, images.device)]
    with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
        return model(images)


def forward_inference(model: nn.Module, images: Tensor, config: Config) -> Any:
    """`forward` without cuDNN's benchmark mode. After an out-of-memory error, it runs on each half of `images`.

    A search for each inference shape costs more than it saves, and could select other kernels on each rank.
    """
    was_benchmarking, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        return forward(model, images, config)
    except torch.OutOfMemoryError:
        if len(images) == 1:
            raise
    finally:
        torch.backends.cudnn.benchmark = was_benchmarking
    # Outside the `except` block, whose traceback keeps the failed pass's activations alive.
    halves = [forward_inference(model, half, config) for half in images.chunk(2)]
    return (
        torch.cat(halves) if isinstance(halves[0], Tensor) else [torch.cat(pair) for pair in zip(*halves, strict=True)]
    )


def loss_metrics(terms: Mapping[str, float]) -> Metrics:
    """`loss` for the sum of all terms, and `box_loss` for the sum of those named `box` or `box/...`, and so on."""
    metrics = {"loss": sum(terms.values())}
    for name, value in terms.items():
        if name != "loss":
            part = f"{name.partition('/')[0]}_loss"
            metrics[part] = metrics.get(part, 0.0) + value
    return metrics


@torch.no_grad()
def run_inference(
    model: nn.Module, objective: Objective, loader: Loader, group: Group
) -> Callable[[], Evaluation] | None:
    """Collective. Enqueues the device work and the host copies, and on rank 0 returns the function that scores them.

    That function does not use `model`, and any thread may call it. Its result is the same at any number of ranks, and
    it raises `RunError` if the loss is not finite. A single rank waits for the device only to keep the number of
    pending batches within `_MAX_PENDING_BATCHES`.
    """
    config, samples = loader.config, loader.samples
    batch_size = get_batch_size(config.data.size, group.device, len(samples))
    # All ranks must split the samples alike, even if their GPUs differ.
    batch_size = group.from_leader(min(group.gather(batch_size), default=batch_size))
    on_device = uses_gpu_path(config, group.device)
    results: list[BatchResult] = []
    pending: deque[PendingBatch] = deque()

    def drain_pending(max_count: int) -> None:
        while len(pending) > max_count:
            results.append(pending.popleft().wait())

    for batch in loader.evaluation(batch_size, group.rank, group.size):
        group.pulse.beat()
        outputs = forward_inference(model, batch.images, config)
        losses = objective.losses(model, outputs, batch)
        pending.append(PendingBatch(objective.predict_batch(model, outputs, on_device=on_device), losses))
        del outputs
        drain_pending(_MAX_PENDING_BATCHES)
    if group.size > 1:
        drain_pending(0)
        results = [result for rank_results in group.gather(results) for result in rank_results]

    def finish_evaluation() -> Evaluation:
        drain_pending(0)
        return _score_results(objective, samples, results, config.data.size)

    return finish_evaluation if group.leads else None


def evaluate(model: nn.Module, objective: Objective, loader: Loader, group: Group) -> Evaluation | None:
    """Collective. `run_inference` and then scoring; only rank 0 gets the result."""
    finish_evaluation = run_inference(model, objective, loader, group)
    return finish_evaluation() if finish_evaluation else None


def _score_results(objective: Objective, samples: Samples, results: Sequence[BatchResult], size: int) -> Evaluation:
    totals: defaultdict[str, float] = defaultdict(float)
    counts: defaultdict[str, float] = defaultdict(float)
    for result in results:
        for name, (total, count) in result.losses.items():
            totals[name] += total
            counts[name] += count
    losses = loss_metrics({name: totals[name] / max(counts[name], 1) for name in totals})
    if not losses["loss"] < float("inf"):
        raise RunError(f"Training diverged: the {samples.name} loss is not finite. Lower optim.lr.")
    predictions = [prediction for result in results for prediction in result.predictions]
    predictions = objective.in_stored_pixels(samples, predictions, size)
    scores = objective.score(samples, predictions)
    return Evaluation(samples, replace(scores, metrics=scores.metrics | losses), predictions)
