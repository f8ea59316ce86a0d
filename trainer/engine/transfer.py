"""Copying many tensors from the device to the host in one transfer, without blocking the caller."""

from collections.abc import Mapping

import torch
from torch import Tensor

from leafgrid.trainer.engine.layout import view_flat


class HostCopy:
    """A snapshot of `tensors`, which all live on one device. The caller may overwrite them as soon as it is made."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        # Widest dtype first, so that every tensor is aligned in the joined bytes.
        ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
        self._names = list(tensors)
        self._layout = [(name, tensor.dtype, tensor.shape, tensor.nbytes) for name, tensor in ordered]
        with torch.no_grad():
            parts = [_view_bytes(tensor) for _, tensor in ordered if tensor.numel()]
            joined = torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8)
        self._bytes = joined.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream(joined.device).record_event() if joined.is_cuda else None

    def wait(self) -> dict[str, Tensor]:
        """Blocks until the transfer is complete, and returns contiguous host tensors. Any thread may call it."""
        if self._event is not None:
            self._event.synchronize()
        parts = self._bytes.split([byte_count for *_, byte_count in self._layout])
        tensors = {
            name: part.view(dtype).view(shape)
            for (name, dtype, shape, _), part in zip(self._layout, parts, strict=True)
        }
        return {name: tensors[name] for name in self._names}


def _view_bytes(tensor: Tensor) -> Tensor:
    """`view(-1)` would keep the stride of a one-element slice, which `view(torch.uint8)` rejects."""
    return view_flat(tensor.contiguous()).view(torch.uint8)
