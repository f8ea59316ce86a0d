"""What a trial will cost, before it starts."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from leafgrid.config import Config
from leafgrid.models.registry import build_model, model_cost
from leafgrid.shards.loading.device_cache import MAX_MEMORY_FRACTION
from leafgrid.shards.packed import PackedSet
from leafgrid.trainer.engine.distributed import keep_freed_memory, local_device
from leafgrid.trainer.evaluate import forward

# Weights, gradients, two Adam moments, the evaluated copy and DeepSpeed's buffer.
_COPIES_OF_WEIGHTS = 6
_CPU_SAMPLE = 8


def step_bytes(config: Config) -> int:
    """One worker's tensors in a step: all that the forward pass keeps for the backward one, traced on shapes alone.

    Activations are counted in fp32, which leaves a bf16 run room for its temporaries.
    """
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        base = tensor if tensor._base is None else tensor._base
        kept[id(base)] = base
        return tensor

    with torch.device("meta"):
        model = build_model(config.model, 2, config.data.size, download=False)
        images = torch.empty(max(2, _micro_batch(config)), 3, config.data.size, config.data.size)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(images)
    activations = sum(tensor.nbytes for tensor in kept.values() if not isinstance(tensor, nn.Parameter))
    return activations + _COPIES_OF_WEIGHTS * sum(weight.nbytes for weight in model.parameters())


def estimate_resident_bytes(config: Config, packed: PackedSet, memory_bytes: float) -> int:
    """The decoded images that a trial keeps on a GPU with `memory_bytes` of memory."""
    image_count = sum(split.samples for name, split in packed.manifest.splits.items() if name != "test")
    byte_count = image_count * config.data.size**2 * 3 if config.data.on_device else 0
    return int(min(byte_count, memory_bytes * MAX_MEMORY_FRACTION))


def seconds_per_image(configs: Sequence[Config], threads: int) -> list[float]:
    """Of one worker's training, on this machine. One model of each name and size is timed; the rest go by FLOPs."""
    flops: dict[str, int] = {}
    per_flop: dict[tuple[str, int], float] = {}
    seconds = []
    for config in configs:
        kind, exact = (config.model.name, config.data.size), f"{config.model} {config.data.size}"
        if exact not in flops:
            with torch.device("cpu" if kind not in per_flop else "meta"):
                model = build_model(config.model, 2, config.data.size, download=False)
            flops[exact] = model_cost(model, config.data.size).flops
            if kind not in per_flop:
                per_flop[kind] = _time_step(model, config, threads) / flops[exact]
        seconds.append(per_flop[kind] * flops[exact])
    return seconds


def _micro_batch(config: Config) -> int:
    return -(-config.train.batch // (config.cluster.least * config.train.accumulation))


def _time_step(model: nn.Module, config: Config, threads: int) -> float:
    keep_freed_memory()
    device, before, size = local_device(), torch.get_num_threads(), config.data.size
    most = _micro_batch(config) if device.type == "cuda" else _CPU_SAMPLE * 224**2 // size**2
    images = torch.randn(max(2, min(_micro_batch(config), most)), size, size, 3, device=device).permute(0, 3, 1, 2)
    model.to(device)
    torch.set_num_threads(threads)
    try:
        for _ in range(2):  # The first pass chooses kernels.
            began = time.perf_counter()
            outputs = forward(model, images, config)
            torch.stack([each.sum() for each in (outputs if isinstance(outputs, list) else [outputs])]).sum().backward()
            next(model.parameters()).sum().item()
    finally:
        torch.set_num_threads(before)
    return (time.perf_counter() - began) / len(images)
