"""The two ways into the loop: one process on its own, and one rank of several."""

import contextlib
import gc
import signal

import torch

from leafgrid.shards.loading import device_cache
from leafgrid.trainer import loop, plugins
from leafgrid.trainer.checkpoint import load_position
from leafgrid.trainer.engine.cuda_graph import CaptureError
from leafgrid.trainer.engine.distributed import Group
from leafgrid.trainer.engine.watchdog import watched
from leafgrid.trainer.runs import Trial

_has_failed_capture = False  # A failed capture can leave torch's CUDA allocator unusable for the rest of the process.


def train_alone(trial: Trial, held: str, threads: int | None = None) -> None:
    """Trains `trial` on one rank: in this process, or in a child process once a capture has failed in this one."""
    global _has_failed_capture
    while not _has_failed_capture:
        try:
            return train_as_rank(trial, Group.alone(), held, threads)
        except torch.OutOfMemoryError:
            trial = trial.reduce_memory(1)
        except CaptureError:
            _has_failed_capture = True
        release_device_memory()
    _train_in_subprocess(trial, held, threads)


def train_as_rank(trial: Trial, group: Group, held: str, threads: int | None = None) -> None:
    plugins.activate(trial.plugin, trial.config.plugin)
    before = torch.get_num_threads()
    # Sums on a CPU depend on how many threads share them, so a run goes on with as many as it had, if it may.
    earlier = [int(attempt["threads"]) for attempt in load_position(trial.run).attempts[-1:]]
    torch.set_num_threads(min([threads or before, *earlier]))
    timeout_seconds = trial.config.cluster.patience_minutes * 60
    try:
        with watched(trial.run, group, held, timeout_seconds) if group.size > 1 else contextlib.nullcontext():
            loop.train(trial, group, held)
    finally:
        torch.set_num_threads(before)


def release_device_memory() -> None:
    """Frees the decoded images and the cached blocks that this process keeps for its next trial."""
    device_cache.clear_entries()
    if torch.cuda.is_initialized():
        gc.collect()
        with contextlib.suppress(RuntimeError):  # After a CUDA error, which is the one to report.
            torch.cuda.empty_cache()


def _train_in_subprocess(trial: Trial, held: str, threads: int | None) -> None:
    import loky

    # The parent turns Ctrl-C into a stop request, which the child reads from the run directory.
    executor = loky.ProcessPoolExecutor(1, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN))
    try:
        executor.submit(train_alone, trial, held, threads).result()
    finally:
        executor.shutdown(kill_workers=True)
