"""Decoded splits in the memory of the training device. They outlast a trial, for the next one in the same process."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

import psutil
import torch
from torch import Tensor

# Of the device's memory, for all the splits of one process. Several trials may share a GPU, each with its own copy.
MAX_MEMORY_FRACTION = 0.125

_entries: dict[str, Tensor] = {}  # least recently used first
_user_counts: Counter[str] = Counter()


@contextlib.contextmanager
def open_entry(
    key: str, count: int, size: int, device: torch.device, fill: Callable[[Tensor], None]
) -> Iterator[Tensor | None]:
    """Yields the (count, size, size, 3) uint8 tensor for `key`, or None if it does not fit on `device`.

    `fill` writes the pixels of a new entry. An entry is not evicted while it is open.
    """
    key = f"{key} {device}"
    if key not in _entries:
        if not _evict_entries(count * size * size * 3, device):
            yield None
            return
        pixels = torch.empty(count, size, size, 3, dtype=torch.uint8, device=device)
        fill(pixels)
        _entries[key] = pixels
    _entries[key] = _entries.pop(key)
    _user_counts[key] += 1
    try:
        yield _entries[key]
    finally:
        _user_counts[key] -= 1


def clear_entries() -> None:
    _entries.clear()


def _evict_entries(byte_count: int, device: torch.device) -> bool:
    """Evicts unused entries until `byte_count` more bytes fit the limit. Returns whether they can be allocated."""
    if device.type == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        free_bytes += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    else:
        free_bytes, total_bytes = psutil.virtual_memory().available, psutil.virtual_memory().total
    spare_bytes = total_bytes * MAX_MEMORY_FRACTION - byte_count
    if sum(pixels.nbytes for key, pixels in _entries.items() if _user_counts[key]) > spare_bytes:
        return False
    for key in [key for key in _entries if not _user_counts[key]]:
        if sum(pixels.nbytes for pixels in _entries.values()) > spare_bytes:
            free_bytes += _entries.pop(key).nbytes
    return byte_count <= free_bytes / 2
