"""Running a run's steps: replayed as a graph where a self-check shows that to be safe, and otherwise eagerly.

1. The first steps are eager. Two of them are traced, and a host dependency keeps the whole run eager.
2. Each input size is then captured once.
3. The first replay of a graph, and the last step before every checkpoint, run both ways from the same state and are
   compared. So a committed checkpoint is always one that was verified.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from leafgrid.config import Config
from leafgrid.shards.loading.loader import RawBatch
from leafgrid.shards.transforms.pipeline import BatchTransform
from leafgrid.trainer.engine.engine import AllReduce, Engine, StepOutputs
from leafgrid.trainer.engine.graphs import CudaGraph, RecordedGraph
from leafgrid.trainer.engine.tracing import StepTracer
from leafgrid.trainer.engine.verification import StateBackup, find_mismatch, measure_gaps
from leafgrid.trainer.optim import get_average_weight, learning_rate

WARMUP_STEP_COUNT = 3  # The first is not traced, since it initializes state lazily.
_COMPARISON_COUNT = 3  # A mismatch must repeat this often, so that one unlucky rounding does not end replay.


class CaptureError(Exception):
    """A capture raised, or its graph left too little memory. The process may no longer be able to use the GPU."""


class ReplayMismatchError(Exception):
    """A replayed step differed from an eager one. Every rank raises it, and the state since the checkpoint is void."""


@dataclass(frozen=True)
class StepRequest:
    """Everything that differs between steps."""

    batch: RawBatch
    step: int
    learning_rate: float
    average_weight: float

    @classmethod
    def create(cls, config: Config, batch: RawBatch, step: int, steps_per_epoch: int) -> "StepRequest":
        rate = learning_rate(config.optim, step, steps_per_epoch, config.train.epochs)
        return cls(batch, step, rate, get_average_weight(config.train.average, step))


@dataclass(frozen=True)
class _Inputs:
    """A `StepRequest` as device tensors."""

    pixels: Tensor
    table: Tensor
    learning_rate: Tensor
    average_weight: Tensor

    @classmethod
    def upload(cls, request: StepRequest) -> "_Inputs":
        pixels, scalars = request.batch.pixels, (request.learning_rate, request.average_weight)
        table = request.batch.table.to(pixels.device, non_blocking=True, copy=True)
        return cls(pixels, table, *(torch.full((), value, device=pixels.device) for value in scalars))

    def overwrite(self, request: StepRequest) -> None:
        batch = request.batch
        if not batch.is_resident:
            self.pixels[: len(batch.pixels)].copy_(batch.pixels)
        self.table.copy_(batch.table, non_blocking=True)
        self.learning_rate.fill_(request.learning_rate)
        self.average_weight.fill_(request.average_weight)


class StepExecutor:
    """Runs `transform` and `engine` as one step. Every rank calls it alike, and takes the same decisions.

    `use_graph` allows replay. `report_fallback` is called once if the steps turn out not to be capturable. Compiled
    functions are used for inputs of side `min_compiled_size` or more; None means that nothing is compiled.
    """

    def __init__(
        self,
        engine: Engine,
        transform: BatchTransform,
        *,
        use_graph: bool,
        report_fallback: Callable[[str], None],
        min_compiled_size: int | None = None,
    ) -> None:
        self._engine, self._transform, self._group, self._device = engine, transform, engine.group, engine.group.device
        self._use_graph, self._report_fallback, self._min_compiled_size = use_graph, report_fallback, min_compiled_size
        self._tracer = StepTracer(engine.model, self._device)
        self._warmup_step_count = 0
        self._static_inputs: _Inputs | None = None
        self._graph: tuple[int, CudaGraph | RecordedGraph, StepOutputs] | None = None  # with its size and outputs

    def close(self) -> None:
        self._free_graph()

    def run_step(self, request: StepRequest, *, verify: bool = False) -> bool:
        """Takes one optimizer step, and returns whether it was replayed. Pass `verify` before saving its result."""
        self._group.pulse.beat()
        if self._use_graph and self._engine.config.zero:
            self._fall_back(f"train.zero={self._engine.config.zero} communicates from within the backward pass")
        if not self._use_graph:
            self._run_eagerly(request)
            return False
        if self._warmup_step_count < WARMUP_STEP_COUNT:
            self._warm_up(request)
            return False
        if self._graph and self._graph[0] != request.batch.size:
            self._free_graph()
        if self._graph and not verify:
            self._replay(request)
            return True
        try:
            self._replay_verified(request)
        except torch.OutOfMemoryError as error:
            if self._graph:
                raise CaptureError("the GPU has no memory for an eager step beside the graph") from error
            raise
        return True

    def _call_step(self, inputs: _Inputs, size: int, all_reduce: AllReduce, *, traced: bool = False) -> StepOutputs:
        """The step function: the same code runs eagerly and under capture."""
        # cuDNN's search takes longer than it saves at the short-lived sizes of progressive resizing.
        torch.backends.cudnn.benchmark = size == self._transform.spec.size
        with contextlib.ExitStack() as stack:
            if self._min_compiled_size is not None and (traced or size < self._min_compiled_size):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if traced:
                stack.enter_context(self._tracer.trace())
            batch = self._transform.apply(inputs.pixels, inputs.table, size)
            if traced and self._engine.needs_counting_pass(batch):
                self._tracer.problem = "train.accumulation above 1 needs a detector that defines `count_targets`"
            return self._engine.step(batch, inputs.learning_rate, inputs.average_weight, all_reduce)

    def _run_eagerly(self, request: StepRequest, *, traced: bool = False) -> StepOutputs:
        inputs = _Inputs.upload(request)
        if not request.batch.is_resident and self._min_compiled_size is not None:
            inputs = replace(inputs, pixels=self._pad_pixels(request.batch))  # A new shape would be compiled again.
        self._engine.seed_step(request.step)
        with self._use_capture_stream():
            return self._call_step(inputs, request.batch.size, self._group.sum, traced=traced)

    def _pad_pixels(self, batch: RawBatch) -> Tensor:
        """Streamed pixels in a new buffer that has a slot for every tile, used or not."""
        pixels = batch.pixels.new_zeros(len(batch.table) * self._transform.tile_count, *batch.pixels.shape[1:])
        pixels[: len(batch.pixels)] = batch.pixels
        return pixels

    def _warm_up(self, request: StepRequest) -> None:
        batch = request.batch
        if not batch.is_resident:  # The tracer compares shapes.
            request = replace(request, batch=replace(batch, pixels=self._pad_pixels(batch)))
        self._run_eagerly(request, traced=self._warmup_step_count > 0)
        self._warmup_step_count += 1
        if self._warmup_step_count < WARMUP_STEP_COUNT:
            return
        if problem := self._agree_on(self._tracer.problem):
            self._fall_back(problem)
        else:
            self._static_inputs = _Inputs.upload(request)

    def _fall_back(self, reason: str) -> None:
        self._use_graph = False
        self._report_fallback(reason)

    def _replay_verified(self, request: StepRequest) -> None:
        backup = StateBackup(self._engine)
        expected = backup.observe(self._run_eagerly(request))
        backup.restore()
        if not self._graph:
            self._capture(request.batch.size)
        eager_gaps: dict[str, float] = {}
        for attempt in range(_COMPARISON_COUNT):
            if attempt:  # Some kernels are not deterministic. Another eager step shows how far correct results differ.
                backup.restore()
                gaps = measure_gaps(backup.observe(self._run_eagerly(request)), expected)
                eager_gaps = {name: max(gap, eager_gaps.get(name, 0)) for name, gap in gaps.items()}
                backup.restore()
            gaps = measure_gaps(backup.observe(self._replay(request)), expected)
            if not (mismatch := self._agree_on(find_mismatch(gaps, eager_gaps, self._device))):
                return
        raise ReplayMismatchError(f"at step {request.step + 1}, {mismatch}")

    def _capture(self, size: int) -> None:
        assert self._static_inputs is not None
        graph = CudaGraph() if self._device.type == "cuda" else RecordedGraph()

        def all_reduce(tensor: Tensor) -> Tensor:
            if self._group.size > 1:
                graph.insert_call(functools.partial(self._group.sum, tensor))
            return tensor

        try:
            with self._use_capture_stream(), graph.capture():
                outputs = self._call_step(self._static_inputs, size, all_reduce)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise CaptureError(f"the capture failed with {type(error).__name__}: {cause}") from error
        self._graph = size, graph, outputs

    def _replay(self, request: StepRequest) -> StepOutputs:
        assert self._graph is not None and self._static_inputs is not None
        _, graph, outputs = self._graph
        self._static_inputs.overwrite(request)
        self._engine.seed_step(request.step)
        graph.replay()
        return outputs

    def _free_graph(self) -> None:
        if self._graph and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._graph = None

    def _agree_on(self, problem: str | None) -> str | None:
        """The first `problem` of any rank, on every rank."""
        return self._group.from_leader(next(filter(None, self._group.gather(problem)), None))

    @contextlib.contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """Eager steps share the capture's stream, since autograd and cuBLAS bind their state to the first one used."""
        if not self._use_graph or self._device.type != "cuda":
            yield
            return
        stream, current = _get_capture_stream(self._device), torch.cuda.current_stream(self._device)
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            yield
        current.wait_stream(stream)


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One graph is live at a time, so trials share the stream and the memory that is cached for it.

    torch hands out streams from one pool per priority. This one differs from the upload streams' priority, so that it
    is never one of them.
    """
    return torch.cuda.Stream(device, priority=-1)
