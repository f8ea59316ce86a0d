"""Counts the points at which code moves data to the host or waits for a GPU. It also works without a GPU."""

import contextlib

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_READ_METHODS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_INDEXING_OPERATIONS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


@contextlib.contextmanager
def count_transfers():
    """Yields a list that gets the name of each transfer that the calling thread makes within the block.

    A transfer is `.cpu()` or `.to("cpu")`, a read of a device tensor (`item`, `bool`, `tolist`, `numpy`), an operation
    whose output shape depends on data, or a blocking upload (`new_tensor`, `torch.tensor(..., device=...)`). Without
    a GPU, every tensor is a device tensor unless it derives from the result of `.cpu()` or `.to("cpu")`.
    """
    log = _TransferLog()
    with _FunctionCounter(log), _OperationCounter(log):
        yield log.names


class _TransferLog:
    def __init__(self):
        self.names = []
        self._host_storages = {}  # by address; the references prevent the reuse of an address

    def mark_as_host(self, values):
        storages = (each.untyped_storage() for each in tree_leaves(values) if isinstance(each, Tensor))
        self._host_storages |= {storage._cdata: storage for storage in storages}

    def is_on_host(self, values):
        tensors = [each for each in tree_leaves(values) if isinstance(each, Tensor)]
        if torch.cuda.is_available():
            return not any(each.is_cuda for each in tensors)
        return any(each.untyped_storage()._cdata in self._host_storages for each in tensors)


class _FunctionCounter(TorchFunctionMode):
    def __init__(self, log):
        super().__init__()
        self._log = log

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function in (Tensor.cpu, Tensor.to):
            targets = [each for each in (*args[1:], *kwargs.values()) if isinstance(each, str)]
            is_download = function is Tensor.cpu or "cpu" in targets or (args[0].is_cuda and not result.is_cuda)
            if is_download and not self._log.is_on_host(args[0]):
                self._log.names.append(function.__name__)
                result = result.clone() if result is args[0] else result
                self._log.mark_as_host(result)
        elif function in _READ_METHODS or function is Tensor.new_tensor:
            if not self._log.is_on_host(args[0]):
                self._log.names.append(function.__name__)
        elif function in (torch.tensor, torch.as_tensor) and kwargs.get("device") and not isinstance(args[0], Tensor):
            self._log.names.append(function.__name__)
        return result


class _OperationCounter(TorchDispatchMode):
    def __init__(self, log):
        super().__init__()
        self._log = log

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if self._log.is_on_host(args):
            self._log.mark_as_host(result)
        elif _is_data_dependent(operation, args):
            self._log.names.append(str(operation))
        return result


def _is_data_dependent(operation, args):
    if operation.overloadpacket in _INDEXING_OPERATIONS:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))
