"""`torch.compile` for a step's augmentation, forward pass and loss. The CUDA graph is captured on top of it.

Inductor keeps its results on the node's disk, so only the first trial of an architecture pays in full.
"""

import contextlib
from collections.abc import Iterator

import torch

from leafgrid.config import Config
from leafgrid.shards.transforms.pipeline import BatchTransform
from leafgrid.trainer.engine.engine import Engine

# An assumption that no GPU has confirmed: 100 s to compile, and 2 ms saved in each replayed step.
MIN_COMPILED_STEPS = 50_000
_RECOMPILE_LIMIT = 64


def should_compile(config: Config, device: torch.device, remaining_step_count: int) -> bool:
    """`remaining_step_count` counts the steps at the full `data.size`, the only one that `auto` compiles."""
    train = config.train
    if train.cuda_graph == "emulate":  # Compiled kernels bypass the dispatcher, so they cannot be recorded.
        return False
    if train.compile == "auto":
        return device.type == "cuda" and train.zero == 0 and remaining_step_count >= MIN_COMPILED_STEPS
    return train.compile == "always"


@contextlib.contextmanager
def compile_step(engine: Engine, transform: BatchTransform) -> Iterator[None]:
    """Replaces the functions of `engine` and `transform` by compiled ones."""
    torch._dynamo.config.recompile_limit = _RECOMPILE_LIMIT
    # Only `forward`: `Module.compile` would also trace the hooks that DeepSpeed puts around it.
    functions = [(engine.model, "forward"), (engine, "compute_losses")]
    if engine.group.device.type == "cuda":  # A CPU warps with OpenCV.
        functions.append((transform, "apply"))
    for owner, name in functions:
        vars(owner)[name] = torch.compile(getattr(owner, name), dynamic=False)
    try:
        yield
    finally:
        torch.compiler.reset()
