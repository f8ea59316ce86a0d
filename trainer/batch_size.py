"""The batch size for validation, `eval` and `predict`."""

import math

import torch

# Of a GPU's total memory: a quarter of one trial's part when four trials share it. The rest is left to training.
_MEMORY_FRACTION = 1 / 16
# An estimate of the peak of a forward pass without gradients, per input pixel.
_BYTES_PER_PIXEL = 128
_MAX_GPU_BATCH_SIZE = 256


def get_batch_size(image_size: int, device: torch.device, sample_count: int | None = None) -> int:
    """On a GPU it depends on total memory, never on free memory, so the same card always gives the same batches.

    With `sample_count`, a GPU's batches are as few as fit and of nearly equal size, which lowers the peak memory.
    """
    if device.type != "cuda":
        return max(2, min(64, 16 * 256**2 // image_size**2))
    budget_bytes = torch.cuda.get_device_properties(device).total_memory * _MEMORY_FRACTION
    batch_size = max(1, min(_MAX_GPU_BATCH_SIZE, int(budget_bytes / (_BYTES_PER_PIXEL * image_size**2))))
    return math.ceil(sample_count / math.ceil(sample_count / batch_size)) if sample_count else batch_size
