"""A step captured once and replayed without its Python: as CUDA graphs, or as a list of operations on a CPU.

Capturing changes no state. A collective is not captured: it splits the graph, and is called again in each replay.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from leafgrid.trainer.engine.tracing import IGNORED_NAMESPACES, get_tensors


class CudaGraph:
    """Captures on the current stream, which must not be the default one."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], object]] = []
        self._pool = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The graph allocates from a pool of its own.
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # Collecting an old graph or event would be a CUDA call in the capturing thread.
                gc.disable()
                stack.callback(gc.enable)
            self._begin_segment()
            try:
                yield
            except BaseException:
                with contextlib.suppress(RuntimeError):  # The first error names the cause.
                    self._segment.capture_end()
                raise
            self._segment.capture_end()

    def insert_call(self, function: Callable[[], object]) -> None:
        """During capture: makes each replay call `function` at this point."""
        self._segment.capture_end()
        self._calls.append(function)
        self._begin_segment()

    def replay(self) -> None:
        for call in self._calls:
            call()

    def _begin_segment(self) -> None:
        self._segment = torch.cuda.CUDAGraph()
        self._calls.append(self._segment.replay)
        # By default, a CUDA call in any thread, such as pinning memory or NCCL's watchdog, invalidates the capture.
        self._segment.capture_begin(self._pool, capture_error_mode="thread_local")


class RecordedGraph:
    """A CPU model of `CudaGraph`. It keeps each operation with the addresses of its tensors and its scalar arguments.

    It does not model streams, memory pools, cuDNN or NCCL, and it keeps every intermediate tensor allocated.
    """

    def __init__(self) -> None:
        self._calls: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        recorder = _Recorder(self._calls)
        with torch.random.fork_rng([]), recorder:
            yield
        for storage, content in recorder.initial_contents:
            storage.copy_(content)

    def insert_call(self, function: Callable[[], object]) -> None:
        self._calls.append(function)

    @torch.no_grad()
    def replay(self) -> None:
        with _disable_current_modes():  # A CUDA graph's operations do not pass through the dispatcher either.
            for call in self._calls:
                call()


class _Recorder(TorchDispatchMode):
    def __init__(self, calls: list[Callable[[], object]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls = calls
        self._storages: dict[int, torch.UntypedStorage] = {}  # kept alive, so that no address is seen twice
        self.initial_contents: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for storage in self._register_storages((args, kwargs)):
            self.initial_contents.append((storage, storage.clone()))
        # An alias fixes a tensor's address and shape, as a kernel launch does.
        fixed_args, fixed_kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        result = operation(*args, **kwargs)
        self._register_storages(result)
        is_view = operation.is_view or torch.Tag.inplace_view in operation.tags
        if operation.namespace not in IGNORED_NAMESPACES and not is_view:
            outputs = [tensor.detach() for tensor in get_tensors(result)]
            self._calls.append(partial(_replay_operation, operation, fixed_args, fixed_kwargs, outputs))
        return result

    def _register_storages(self, tree: Any) -> list[torch.UntypedStorage]:
        """Returns the storages in `tree` that were not seen before."""
        storages = {(storage := tensor.untyped_storage()).data_ptr(): storage for tensor in get_tensors(tree)}
        new_storages = {address: storage for address, storage in storages.items() if address not in self._storages}
        self._storages |= new_storages
        return list(new_storages.values())


def _replay_operation(operation: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
    for output, value in zip(outputs, get_tensors(operation(*args, **kwargs)), strict=True):
        if output.data_ptr() != value.data_ptr():
            output.copy_(value)
