"""The training loop: the same for every task, in the calling process, a Tune actor or a Ray Train worker."""

import contextlib
import gc
import os
import platform
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.metadata import version

import psutil
import torch

from leafgrid import __version__
from leafgrid.errors import Interrupted, RunError
from leafgrid.models.registry import input_stats, model_cost
from leafgrid.shards.loading.loader import Loader
from leafgrid.shards.loading.sampler import get_epoch_shape
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.transforms.progressive import FULL_SIZE_FROM, SIZE_STEP
from leafgrid.shards.view import Samples, split_names
from leafgrid.trainer import checkpoint, runs, stopping
from leafgrid.trainer.checkpoint import Position
from leafgrid.trainer.engine.compile import compile_step, should_compile
from leafgrid.trainer.engine.cuda_graph import CaptureError, ReplayMismatchError, StepExecutor, StepRequest
from leafgrid.trainer.engine.distributed import Group, keep_freed_memory
from leafgrid.trainer.engine.engine import Engine, Tensors, select_prefix
from leafgrid.trainer.evaluate import OBJECTIVES, Evaluation, evaluate, loss_metrics, run_inference, uses_gpu_path
from leafgrid.trainer.optim import learning_rate
from leafgrid.trainer.recorder import Recorder
from leafgrid.trainer.runs import GraphFallback, Metrics, Trial
from leafgrid.trainer.weights import starting_model

# Ranks agree on stopping and saving this often, since agreeing makes a GPU wait for its host.
_STEPS_PER_DECISION = 8
_STEPS_PER_DIVERGENCE_CHECK = 64
_COUNTERS = ("applied", "seconds", "waited")
# The stepping thread releases the GIL in every torch call. By default a scoring thread would then keep it for 5 ms.
_GIL_SWITCH_SECONDS = 2e-4


def train(trial: Trial, group: Group, held: str) -> None:
    """Trains or continues `trial` under the lease `held`. Every rank calls it.

    Raises `CaptureError` if the run has to continue in a new process, where it will be eager.
    """
    try:
        return _train_from_checkpoint(trial, group, held)
    except CaptureError as error:
        trial.run.write_fallback(GraphFallback(reason=str(error), is_permanent=True))
        raise
    except ReplayMismatchError as error:
        if group.leads:
            trial.run.write_fallback(GraphFallback(reason=str(error), is_permanent=True))
    group.from_leader(None)  # The fallback and the last verified checkpoint are written.
    _train_from_checkpoint(trial, group, held)


def _train_from_checkpoint(trial: Trial, group: Group, held: str) -> None:
    try:
        with contextlib.ExitStack() as stack:
            session = Session(trial, group, held, stack)
            for epoch in range(len(session.position.history), trial.config.train.epochs):
                if session.should_stop_early(epoch):
                    break
                session.train_epoch(epoch)
                session.end_epoch(epoch)
            session.finish()
    finally:
        session = None  # type: ignore[assignment]
        gc.collect()  # The engine is full of cycles, and a reused actor's next trial needs its memory.


class Session:
    """One attempt at a run. `stack` closes what it opens. Only rank 0 adds to `position.history`."""

    def __init__(self, trial: Trial, group: Group, held: str, stack: contextlib.ExitStack) -> None:
        config = self.config = trial.config
        self.group, self.run, self.stopping = group, trial.run, trial.stopping
        keep_freed_memory()
        packed = PackedSet.open(trial.data)
        samples = {name: Samples.of(packed, name, config.task, config.data.fold) for name in split_names(packed)}
        self.steps, self.batch = get_epoch_shape(len(samples["train"]), config.train.batch)
        self.position, fallback = checkpoint.load_position(self.run), self.run.read_fallback()
        saved = checkpoint.load_tensors(self.run.folder, self.position.state_file) if self.position.step else None
        group.gather(None)  # Every rank has read the checkpoint before the leader may tidy the folder.

        model = starting_model(config, samples["train"].classes, resuming=saved is not None)
        self.cost = model_cost(model, config.data.size)
        self.size_step = getattr(model, "size_step", SIZE_STEP)
        self.objective = OBJECTIVES[config.task]()
        self.objective.adapt(model, config, samples["train"], group.device)
        self.loaders = {}
        for name, each in samples.items():
            loader_config = config.updated({"data.on_device": False}) if name == "test" else config  # It is read once.
            loader = Loader(each, loader_config, input_stats(model), group.device, group.pulse.beat)
            self.loaders[name] = stack.enter_context(contextlib.closing(loader))
        self.engine = stack.enter_context(contextlib.closing(Engine(model, self.objective, config, group, saved)))
        self.executor = self._create_executor(fallback, stack)
        self._note_attempt()
        self._best_evaluations: dict[str, Evaluation] = {}  # of the best weights, if this attempt reached them
        self.recorder = None
        if group.leads:
            recorder = Recorder(trial, held, self.position, self.steps * config.train.epochs, samples["train"])
            self.recorder = stack.enter_context(contextlib.closing(recorder))
        self._scorer = stack.enter_context(ThreadPoolExecutor(1, "score"))
        self._scoring: Future[None] | None = None
        if group.device.type == "cuda":
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        self._start_time = time.perf_counter() - sum(self.position.epoch_end_seconds[-1:])

    def should_stop_early(self, epoch: int) -> bool:
        rule = self.stopping
        if rule is None or epoch not in rule.rungs or self.position.step > epoch * self.steps:
            return False
        self._wait_for_scores()
        history = self.position.history
        return self.group.from_leader(self.group.leads and stopping.outclassed(rule, self.run.folder.name, history))

    def train_epoch(self, epoch: int) -> None:
        position, group, loader = self.position, self.group, self.loaders["train"]
        start = position.step - epoch * self.steps
        start_time = time.perf_counter()
        for done, batch in enumerate(loader.training(epoch, start, group.rank, group.size, self.size_step), start + 1):
            is_last = done == self.steps
            save, stop = (False, False) if is_last else self._decide()
            request = StepRequest.create(self.config, batch, position.step, self.steps)
            position.replayed_steps += self.executor.run_step(request, verify=save or is_last)
            position.step += 1
            if save or is_last or done % _STEPS_PER_DIVERGENCE_CHECK == 0:
                sums = self.engine.pop_sums() | {"waited": loader.wait_seconds}
                self._add_sums(sums | {"seconds": time.perf_counter() - start_time}, done - start)
                start_time, loader.wait_seconds, start = time.perf_counter(), 0.0, done
            if save:
                self._save_within_epoch()
            if stop:
                raise Interrupted

    def end_epoch(self, epoch: int) -> None:
        """Starts validation and the copy of the state. On a GPU, scoring and saving overlap the next epoch."""
        position, sums = self.position, self.position.sums
        terms = {name: value / max(sums["applied"], 1) for name, value in sums.items() if name not in _COUNTERS}
        last_rate = learning_rate(self.config.optim, position.step - 1, self.steps, self.config.train.epochs)
        row: Metrics = {"epoch": epoch + 1, "train/lr": last_rate}
        row |= {f"train/{name}": value for name, value in loss_metrics(terms).items()}
        row |= {
            "train/skipped_steps": round(self.steps - sums["applied"]),
            "train/seconds": sums["seconds"],
            "train/images_per_s": self.steps * self.batch / sums["seconds"],
            "train/data_wait": sums["waited"] / sums["seconds"],
        }
        position.sums = {}
        score = None
        if "val" in self.loaders:
            score = run_inference(self.engine.evaluated(), self.objective, self.loaders["val"], self.group)
        get_state = self.engine.snapshot()
        self._wait_for_scores()
        if self.group.leads:
            self._scoring = self._scorer.submit(self._record_epoch, position.model_copy(), row, score, get_state)
        stop = epoch + 1 < self.config.train.epochs and self._decide(now=True)[1]
        if stop or not uses_gpu_path(self.config, self.group.device):  # On a CPU, scoring would slow the steps.
            self._wait_for_scores()
        if stop:
            raise Interrupted

    def finish(self) -> None:
        """Scores the best weights on every held-out split. Test images are seen here only, after all choices."""
        position = self.position
        self._wait_for_scores()
        if self.recorder:
            self.recorder.flush()
        best_file, scored_splits = self.group.from_leader((position.best_file, list(self._best_evaluations)))
        model = self.engine.evaluated()
        model.load_state_dict(checkpoint.load_tensors(self.run.folder, best_file))
        evaluations = self._best_evaluations | {
            name: evaluation
            for name, loader in self.loaders.items()
            if name not in ("train", *scored_splits)
            and (evaluation := evaluate(model, self.objective, loader, self.group))
        }
        self.group.gather(None)
        if self.recorder:
            seconds = sum(row["train/seconds"] for row in position.history)
            result = position.history[position.best_epoch - 1] | {
                "train/epochs": len(position.history),
                "train/seconds": seconds,
                "train/images_per_s": position.step * self.batch / seconds,
                "train/graph_fraction": position.replayed_steps / position.step,
                "train/batchnorm_batch": min(int(attempt["batchnorm_batch"]) for attempt in position.attempts),
                "model/parameters": self.cost.parameters,
                "model/flops": self.cost.flops,
                "model/bytes": sum(tensor.nbytes for tensor in model.state_dict().values()),
                "train/peak_memory_bytes": self._peak_memory(),
            }
            if len(position.history) < self.config.train.epochs:
                result[runs.STOPPED_EARLY] = 1
            for name, evaluation in evaluations.items():
                result |= evaluation.scores.flat(name)
            self.recorder.finish(result, evaluations)

    def _create_executor(self, fallback: GraphFallback | None, stack: contextlib.ExitStack) -> StepExecutor:
        config, device, transform = self.config, self.group.device, self.loaders["train"].transform

        def report_fallback(reason: str) -> None:
            if self.group.leads:
                self.run.write_fallback(GraphFallback(reason=reason, is_permanent=False))

        is_blocked = fallback is not None and fallback.is_permanent
        use_graph = config.train.cuda_graph != "none" and uses_gpu_path(config, device) and not is_blocked
        step_count = self.steps * config.train.epochs
        is_progressive = config.data.start_size < 1 and self.size_step is not None
        first_full_step = max(self.position.step, round(step_count * FULL_SIZE_FROM) * is_progressive)
        min_compiled_size = None
        if should_compile(config, device, step_count - first_full_step):
            stack.enter_context(compile_step(self.engine, transform))
            min_compiled_size = 0 if config.train.compile == "always" else config.data.size
        executor = StepExecutor(
            self.engine,
            transform,
            use_graph=use_graph,
            report_fallback=report_fallback,
            min_compiled_size=min_compiled_size,
        )
        return stack.enter_context(contextlib.closing(executor))

    def _record_epoch(
        self, position: Position, row: Metrics, score: Callable[[], Evaluation] | None, get_state: Callable[[], Tensors]
    ) -> None:
        """Runs on the scoring thread. `position` is a copy from the end of the epoch, which later steps leave alone."""
        assert self.recorder is not None
        evaluations = {"val": score()} if score else {}
        if evaluations:
            row = row | evaluations["val"].scores.flat("val")
        history, state, best = position.history, get_state(), None
        if not history or self._get_rank_key(row) >= self._get_rank_key(history[position.best_epoch - 1]):
            position.best_epoch, self._best_evaluations = len(history) + 1, evaluations
            best = select_prefix(self.engine.evaluated_prefix, state)
        self.position.best_epoch = position.best_epoch
        self.position.history = position.history = [*history, row]
        end_seconds = [*position.epoch_end_seconds, time.perf_counter() - self._start_time]
        self.position.epoch_end_seconds = position.epoch_end_seconds = end_seconds
        self.recorder.save(position, state, best, [row])

    def _save_within_epoch(self) -> None:
        get_state = self.engine.snapshot()
        self._wait_for_scores()
        if self.recorder:
            self.recorder.flush()
            self.recorder.save(self.position.model_copy(), get_state(), None, [])

    def _wait_for_scores(self) -> None:
        scoring, self._scoring = self._scoring, None
        if scoring:
            scoring.result()

    def _get_rank_key(self, row: Metrics) -> tuple[float, float]:
        """Without validation images every epoch ties, and the last one wins."""
        return row.get(f"val/{self.objective.goal}", 0), -row.get("val/loss", 0)

    def _decide(self, *, now: bool = False) -> tuple[bool, bool]:
        """Whether to save, and whether to stop: after the next step, or `now`."""
        if self.group.size > 1 and (self.position.step + 1) % _STEPS_PER_DECISION and not now:
            return False, False
        stop = self.recorder is not None and self.recorder.stop_requested
        return self.group.from_leader((stop or (self.recorder is not None and self.recorder.checkpoint_due), stop))

    def _add_sums(self, sums: Metrics, step_count: int) -> None:
        is_stalled = sums["applied"] == 0 and step_count >= min(self.steps, _STEPS_PER_DECISION)
        # Under fp16, overflows are expected until the loss scale has fallen far enough.
        if is_stalled and (self.engine.scaler is None or self.engine.scaler.scale.item() <= 1):
            raise RunError(f"Training diverged: {step_count} steps in a row were not finite. Lower optim.lr.")
        self.position.sums = {name: self.position.sums.get(name, 0) + value for name, value in sums.items()}

    def _peak_memory(self) -> int:
        """On a CPU, the process's resident size: freed memory is kept, so that is its peak."""
        device = self.group.device
        return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss

    def _note_attempt(self) -> None:
        device, train = self.group.device, self.config.train
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        attempt: dict[str, str | int] = {
            "from_step": self.position.step,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
            "hosts": " ".join(self.group.hosts or [platform.node()]),
            "pid": os.getpid(),
            "workers": self.group.size,
            "threads": torch.get_num_threads(),
            "precision": self.engine.precision,
            "batchnorm_batch": self.batch // self.group.size // train.accumulation,
            "python": platform.python_version(),
            "leafgrid": __version__,
        }
        self.position.attempts.append(attempt | {name: version(name) for name in ("torch", "deepspeed")})
