"""Starting DeepSpeed, and reaching whole tensors whichever ZeRO stage has partitioned them."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from leafgrid.config import TrainConfig
from leafgrid.trainer.engine.distributed import Group


def start(
    model: nn.Module, optimizer: torch.optim.Optimizer, config: TrainConfig, group: Group, dtype: torch.dtype
) -> Any:
    os.environ["DS_ACCELERATOR"] = group.device.type  # It would pick Apple's MPS, which the rest does not use.
    import deepspeed

    deepspeed.utils.logger.handlers.clear()  # It prints to standard output, which is for results.
    deepspeed.utils.logger.parent = logging.getLogger("leafgrid")
    deepspeed.utils.logger.propagate = True
    deepspeed.ops.__compatible_ops__ = {}  # Or it looks for nvcc, and the first start compiles C++ for a minute.
    weights = sum(weight.numel() for weight in model.parameters())
    bucket = min(weights + 1024, 2**24)  # The default allocates 2 GB, whatever the model's size.
    settings = {
        "train_micro_batch_size_per_gpu": 1,  # Unused: ranks take uneven slices, and `step` ends each accumulation.
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.clip if config.zero else 0.0,
        "zero_optimization": {
            "stage": config.zero,
            "reduce_bucket_size": bucket,
            "overlap_comm": False,
            # It would replace torch's `linear` for the life of the process, and change the next trial's rounding.
            "memory_efficient_linear": False,
        },
        "zero_allow_untested_optimizer": True,
        # With no module declared safe, gradients are summed in fp32 at every stage.
        "torch_autocast": {
            "enabled": dtype != torch.float32,
            "dtype": "float16" if dtype == torch.float16 else "bfloat16",
            "lower_precision_safe_modules": [],
        },
        "timers": {"throughput": {"enabled": False}},
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings, dist_init_required=False)[0]
    # `Engine` scales an fp16 loss itself: DeepSpeed's scaler clips before it unscales, and is not in a checkpoint.
    engine.torch_autocast_z0_gradscaler = None
    if config.zero:
        engine.optimizer.torch_autocast_gradscaler = None
    else:
        engine.enable_backward_allreduce = False  # `Engine` sums the gradients in one collective, between two graphs.
        engine.zero_grad = optimizer.zero_grad  # Its own walks through all the modules in every step.
    return engine


class Partitions:
    """Every method is collective: all ranks call it, in the same order."""

    def __init__(self, engine: Any, optimizer: torch.optim.Optimizer, slots: tuple[str, ...], group: Group) -> None:
        self.engine, self.optimizer, self.group = engine, optimizer, group
        self._weights = list(engine.module.parameters())
        self.stage = engine.zero_optimization_stage()
        if self.stage == 3:
            stepped = engine.optimizer.fp32_partitioned_groups_flat
        else:
            stepped = [weight for weights in optimizer.param_groups for weight in weights["params"]]
        # torch makes this state in the first step, which is too late to load a checkpoint into it.
        for weight in stepped:
            optimizer.state[weight] = {slot: torch.zeros_like(weight) for slot in slots}
            optimizer.state[weight]["step"] = torch.zeros((), device=weight.device)
        if self.stage in (1, 2):
            engine.optimizer._lazy_init_hp_params_optimizer_state()

    @contextlib.contextmanager
    def whole_weights(self) -> Iterator[None]:
        """Under ZeRO 3, parameters are empty outside of this and of the forward pass."""
        from deepspeed import zero

        with zero.GatheredParameters(self._weights, enabled=self.stage == 3):
            yield

    def get(self, weight: Tensor, slot: str) -> Tensor:
        from deepspeed import utils

        whole: Tensor = (
            utils.safe_get_full_optimizer_state(weight, slot) if self.stage else self.optimizer.state[weight][slot]
        )
        return whole

    def set(self, weight: Tensor, slot: str, whole: Tensor) -> None:
        from deepspeed import utils

        if self.stage == 0:
            self.optimizer.state[weight][slot].copy_(whole)
        elif self.stage < 3:
            utils.safe_set_full_optimizer_state(weight, whole, slot)
        else:  # The full setter overruns a tensor whose size the ranks do not divide.
            padded = functional.pad(whole.flatten(), (0, -whole.numel() % self.group.size))
            utils.safe_set_local_optimizer_state(weight, padded.view(self.group.size, -1)[self.group.rank], slot)
