"""Everything that the leading rank writes while a run trains, kept off the thread that steps."""

import contextlib
import io
import itertools
import shutil
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass

import numpy as np
from torch import Tensor

from leafgrid.errors import RunError
from leafgrid.shards.view import Samples
from leafgrid.trainer import checkpoint, lease, runs
from leafgrid.trainer.checkpoint import Position
from leafgrid.trainer.evaluate import Evaluation
from leafgrid.trainer.predictions import Predictions
from leafgrid.trainer.runs import Metrics, Trial
from leafgrid.trainer.tracking import Tracker

_RETRY_SECONDS = 2


@dataclass(frozen=True)
class _Checkpoint:
    position: Position
    state: Mapping[str, Tensor]
    best: Mapping[str, Tensor] | None
    rows: list[Metrics]


class Recorder:
    """Close it after use."""

    def __init__(self, trial: Trial, held: str, position: Position, steps: int, training: Samples) -> None:
        self._run, self._held, self._position, self._steps = trial.run, held, position, steps
        self._trial = trial
        self._interval = trial.config.train.checkpoint_minutes * 60
        self._saved_at = time.monotonic()
        folder = self._run.folder
        checkpoint.publish(self._run, position, folder.read(position.best_file) if position.best_epoch else None)
        if not position.step:
            self._keep_descriptors(training)
        self._tracker = Tracker(trial, self._run.record(), position.history)
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._lock = threading.Lock()
        self._queued: _Checkpoint | None = None
        self._write_error: Exception | None = None
        self._closed = threading.Event()
        self.stop_requested = False
        self._watcher = threading.Thread(target=self._watch, name="progress", daemon=True)
        self._watcher.start()

    @property
    def checkpoint_due(self) -> bool:
        return time.monotonic() - self._saved_at > self._interval

    def save(
        self, position: Position, state: Mapping[str, Tensor], best: Mapping[str, Tensor] | None, rows: list[Metrics]
    ) -> None:
        """Queues a checkpoint, with the new `best` weights if any, and the `rows` to log once it is committed.

        It replaces a queued one that has not started, so a slow store delays checkpoints and not training. Raises the
        error of an earlier write.
        """
        self._raise_write_error()
        with self._lock:
            if queued := self._queued:
                best, rows = best or queued.best, queued.rows + rows
            self._queued = _Checkpoint(position, state, best, rows)
        self._writing = self._writer.submit(self._write_queued)
        self._saved_at = time.monotonic()

    def flush(self) -> None:
        if self._writing:
            self._writing.result()
        self._raise_write_error()

    def finish(self, result: Metrics, evaluations: Mapping[str, Evaluation]) -> None:
        folder = self._run.folder
        lease.confirm(folder, self._held)
        for split, evaluation in evaluations.items():
            self._run.write_json(f"{split}-scores.json", asdict(evaluation.scores))
            Predictions.of(evaluation.samples, evaluation.predictions).save(folder, split)
        self._tracker.finish(result, evaluations)
        self._run.write_json(runs.RESULT, result)
        if runs.STOPPED_EARLY not in result:
            folder.remove(self._position.best_file)

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        try:
            self.flush()
        finally:
            self._writer.shutdown()
            self._tracker.finish(None, {})
            if self._run.folder.exists(runs.RESULT):
                self._run.folder.remove(runs.PROGRESS)
            else:
                self._report()

    def _write_queued(self) -> None:
        with self._lock:
            queued, self._queued = self._queued, None
        if queued is None or self._write_error:  # A later checkpoint could name best weights that were not written.
            return
        try:
            self._retry_write(
                lambda: checkpoint.commit(self._run, self._held, queued.position, queued.state, queued.best)
            )
        except Exception as error:
            self._write_error = error
            return
        for row in queued.rows:
            self._tracker.log(row)

    def _raise_write_error(self) -> None:
        if self._write_error:
            raise self._write_error

    def _retry_write(self, write: Callable[[], None]) -> None:
        """A full disk or an absent store may be mended. It gives up before the other ranks take this one for hung."""
        deadline = time.monotonic() + self._trial.config.cluster.patience_minutes * 60 / 2
        for tries in itertools.count():
            try:
                return write()
            except Exception as error:
                if isinstance(error, RunError) or time.monotonic() > deadline or self._closed.wait(_RETRY_SECONDS):
                    raise
                if not tries:
                    print(f"Cannot save to {self._run.folder} ({error}). Trying again.", file=sys.stderr)

    def _keep_descriptors(self, training: Samples) -> None:
        """What `eval` needs to know a training photo's copies in another set, when the packed set is long gone."""
        packed, folder, name = training.split.packed, self._run.folder, "train.descriptors.npy"
        if len(training) < len(training.split):
            content = io.BytesIO()
            np.save(content, packed.array(name)[training.rows])
            folder.write(runs.TRAINED_ON, content.getvalue())
            return
        with packed.folder.open(name, "rb") as source, folder.open(runs.TRAINED_ON, "wb") as target:
            shutil.copyfileobj(source, target)

    def _watch(self) -> None:
        while not self._closed.wait(1 if self._run.folder.local else 5):
            self._report()
            with contextlib.suppress(Exception):
                self.stop_requested = self._trial.stop_requested()

    def _report(self) -> None:
        history = self._position.history
        with contextlib.suppress(Exception):  # A store that stays away fails the next checkpoint, with its cause.
            progress = {"done": self._position.step / self._steps, "metrics": history[-1] if history else {}}
            self._run.write_json(runs.PROGRESS, progress)
