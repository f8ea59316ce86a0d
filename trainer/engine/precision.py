"""The dtype of the forward pass, and loss scaling for fp16."""

import torch
from torch import Tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Lower than torch's 2**16, which spends the first steps of a short run on overflows.
_INITIAL_SCALE = 2.0**10
_GROWTH_INTERVAL = 200
_MAX_SCALE = 2.0**24


def resolve_precision(precision: str, device: torch.device) -> str:
    """Returns a key of `DTYPES`. `auto` is the fastest one that the hardware computes in natively."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return "bf16" if capability >= (8, 0) else "fp16" if capability >= (7, 0) else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


class LossScaler:
    """Dynamic loss scaling whose state is two device tensors, updated in place so that a graph can replay it."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), _INITIAL_SCALE, device=device)
        self.finite_step_count = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, is_finite: Tensor) -> None:
        """Halves the scale after an overflow, down to 1, and doubles it after `_GROWTH_INTERVAL` finite steps."""
        torch._amp_update_scale_(self.scale, self.finite_step_count, (~is_finite).float(), 2.0, 0.5, _GROWTH_INTERVAL)
        self.scale.clamp_(1, _MAX_SCALE)
