"""Finding, in eager steps, whatever would make a replayed graph differ from them."""

import contextlib
import inspect
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_HOST_READS = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__}
_COPIES = {aten._to_copy.default, aten.copy_.default}
_INDEXED_WRITES = {aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
_SCALAR_TYPES = (int, float, str, np.generic, itertools.count)
IGNORED_NAMESPACES = ("profiler", "c10d")


class StepTracer:
    """Watches consecutive steps of `model` on `device`. `problem` is the first reason found not to capture them."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.problem: str | None = None
        self._device = device
        self._module_names = {module: name or "the model" for name, module in model.named_modules()}
        self._previous_calls: list[tuple[Any, str]] | None = None
        self._calls: list[tuple[Any, str]] = []
        self._previous_changes: list[str] = []

    @contextlib.contextmanager
    def trace(self) -> Iterator[None]:
        """Traces one step, and compares it with the previous one. The step itself runs unchanged."""
        before = self._read_python_state()
        with _FunctionMode(self), _DispatchMode(self):
            yield
        changes = [name for name, value in self._read_python_state().items() if before.get(name, value) != value]
        # A change counts if both steps make it. Another thread may draw from a global generator once.
        for name in changes:
            if name in self._previous_changes and self.problem is None:
                self.problem = f"{name} changes in every step, and a graph runs no Python"
        if self._previous_calls is not None and len(self._calls) != len(self._previous_calls):
            self.problem = self.problem or "the number of operations differs between steps"
        self._previous_calls, self._calls, self._previous_changes = self._calls, [], changes

    def check_function(self, function: Any, kwargs: dict[str, Any]) -> None:
        """On a CPU these calls do not reach the dispatcher, since they copy nothing there."""
        if self._device.type != "cpu":
            return
        if function in _HOST_READS:
            self._report(f"Tensor.{function.__name__} reads a tensor on the host")
        elif function is Tensor.new_tensor or (function is torch.tensor and kwargs.get("device")):
            self._report(f"{function.__name__} copies host data to the device")

    def check_operation(self, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        if self.problem or operation.namespace in IGNORED_NAMESPACES:
            return
        if problem := self._find_host_dependency(operation, args, get_tensors((args, kwargs, result))):
            return self._report(f"{operation} {problem}")
        values = [args[0].tolist()] if operation is aten.lift_fresh.default else tree_leaves((args, kwargs))
        call = operation, ", ".join(map(_describe_argument, values))
        if self._previous_calls is not None and len(self._calls) < len(self._previous_calls):
            previous_operation, previous_arguments = self._previous_calls[len(self._calls)]
            if operation is not previous_operation:
                self._report(f"one step calls {operation} where the previous one called {previous_operation}")
            elif call[1] != previous_arguments:
                self._report(f"the arguments of {operation} change from ({previous_arguments}) to ({call[1]})")
        self._calls.append(call)

    def _find_host_dependency(self, operation: Any, args: Any, tensors: list[Tensor]) -> str | None:
        is_on_device = [tensor.device.type == self._device.type for tensor in tensors]
        if not any(is_on_device):
            return "draws random numbers on the host" if torch.Tag.nondeterministic_seeded in operation.tags else None
        if operation is aten.lift_fresh.default and (args[0].ndim or args[0].is_cuda):
            return "copies host data to the device"
        if operation in _COPIES and not all(is_on_device):
            return "copies between the host and the device"
        if operation is aten.index.Tensor or (operation in _INDEXED_WRITES and args[2].numel() > 1):
            has_dynamic_shape = any(index.dtype == torch.bool for index in get_tensors(args[1]))
        else:
            has_dynamic_shape = torch.Tag.dynamic_output_shape in operation.tags
        if has_dynamic_shape:
            return "has a shape that depends on tensor values"
        return "reads a tensor on the host" if torch.Tag.data_dependent_output in operation.tags else None

    def _report(self, problem: str) -> None:
        """Records `problem` with the innermost module of the model, and the innermost line outside torch."""
        if self.problem:
            return
        frames, frame = [], inspect.currentframe()
        while frame := frame and frame.f_back:
            if (package := frame.f_globals.get("__name__", "")) != __name__:
                frames.append((frame, package.partition(".")[0]))
        owners = (frame.f_locals.get("self") for frame, _ in frames)
        module = next((owner for owner in owners if isinstance(owner, nn.Module) and owner in self._module_names), None)
        source = next((frame for frame, package in frames if package not in ("torch", "deepspeed")), None)
        problem += f", in {self._describe_module(module)}" if module is not None else ""
        self.problem = problem + (f", at {Path(source.f_code.co_filename).name}:{source.f_lineno}" if source else "")

    def _describe_module(self, module: nn.Module) -> str:
        return f"{self._module_names[module]} ({type(module).__name__})"

    def _read_python_state(self) -> dict[str, Any]:
        """The generators, counters and buffer addresses that the model's Python code can reach, by description."""
        state = {
            "the state of NumPy's global generator": _fingerprint(np.random.get_bit_generator()),
            "the state of Python's `random`": random.getstate(),
        }
        for module in self._module_names:
            attributes = dict(vars(module))
            if not type(module).__module__.startswith(("torch.", "timm.", "leafgrid.")):
                attributes = getattr(type(module).forward, "__globals__", {}) | dict(vars(type(module))) | attributes
            values = {name: _fingerprint(value) for name, value in attributes.items() if not name.startswith("__")}
            values |= {name: buffer.data_ptr() for name, buffer in module.named_buffers(recurse=False)}
            state |= {f"`{name}` of {self._describe_module(module)}": value for name, value in values.items()}
        return state


class _FunctionMode(TorchFunctionMode):
    def __init__(self, tracer: StepTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._tracer.check_function(function, kwargs or {})
        return function(*args, **(kwargs or {}))


class _DispatchMode(TorchDispatchMode):
    def __init__(self, tracer: StepTracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        self._tracer.check_operation(operation, args, kwargs, result)
        return result


def get_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _describe_argument(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"tensor{list(value.shape)}"
    return repr(value) if isinstance(value, int | float | str | list) else type(value).__name__


def _fingerprint(value: Any) -> Any:
    """A value that changes when the counter or generator `value` advances; None for anything else."""
    match value:
        case np.random.Generator():
            return _fingerprint(value.bit_generator)
        case np.random.BitGenerator():
            return repr(value.state)
        case np.random.RandomState():
            return repr(value.get_state())
        case random.Random() if not isinstance(value, random.SystemRandom):
            return value.getstate()
        case dict():
            return _fingerprint(list(value.values()))
        case list():
            return [repr(item) for item in value if isinstance(item, _SCALAR_TYPES)]
    return repr(value) if isinstance(value, _SCALAR_TYPES) else None
