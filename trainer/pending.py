"""A batch's predictions between the device and the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from leafgrid.trainer.engine.transfer import HostCopy


@dataclass(frozen=True)
class DevicePredictions:
    """`decode` takes a host copy of `tensors`, and returns one prediction per image. It does not use the model."""

    tensors: Mapping[str, Tensor]
    decode: Callable[[Mapping[str, Tensor]], list[NDArray[Any]]]


@dataclass(frozen=True)
class BatchResult:
    predictions: list[NDArray[Any]]
    losses: dict[str, tuple[float, float]]  # each term's total and count


class PendingBatch:
    """Starts one asynchronous transfer of `predictions` and `losses` to the host."""

    def __init__(self, predictions: DevicePredictions, losses: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        self._decode, self._loss_names = predictions.decode, list(losses)
        tensors = dict(predictions.tensors)
        for name, (total, count) in losses.items():
            tensors |= {f"total:{name}": total, f"count:{name}": count}
        self._copy = HostCopy(tensors)

    def wait(self) -> BatchResult:
        """Blocks until the transfer is complete. Any thread may call it."""
        tensors = self._copy.wait()
        losses = {name: (tensors[f"total:{name}"].item(), tensors[f"count:{name}"].item()) for name in self._loss_names}
        return BatchResult(self._decode(tensors), losses)
