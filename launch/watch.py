"""The live view of running trials. It reads only their folders, so it is the same wherever they run."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from leafgrid.launch.console import messages, say
from leafgrid.trainer.runs import Metrics, Status, Trial

_SHOWN = ("train/loss", "val/accuracy", "val/map50")


@contextlib.contextmanager
def watching(trials: Sequence[Trial], count: int = 1) -> Iterator[None]:
    """`trials` may grow, up to `count`."""
    ended = threading.Event()
    columns = TextColumn("{task.description}", markup=False), BarColumn(24), TaskProgressColumn()
    bars = Progress(
        *columns,
        TextColumn("{task.fields[note]}", markup=False),
        console=messages,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not messages.is_terminal,
    )
    view = _View(trials, count, bars)

    def follow() -> None:
        pause = 0.5
        while not ended.wait(pause):
            began = time.monotonic()
            with contextlib.suppress(Exception):  # The store may be away for a while.
                view.update()
            pause = max(0.5, 20 * (time.monotonic() - began))

    follower = threading.Thread(target=follow, name="view", daemon=True)
    with bars:
        follower.start()
        try:
            yield
        finally:
            ended.set()
            follower.join()
            with contextlib.suppress(Exception):
                view.update()


class _View:
    def __init__(self, trials: Sequence[Trial], count: int, bars: Progress) -> None:
        self.trials, self.count, self.bars = trials, count, bars
        self.open: dict[str, Trial] = {}
        self.epochs: dict[str, int] = {}
        self.done: dict[str, float] = {}
        self.rows: dict[str, TaskID] = {}
        self.reported: dict[str, float] = {}
        self.announced_fallbacks: set[str] = set()
        self.since: tuple[float, float] | None = None  # when steps were first seen, and how much was done then
        self.total = bars.add_task(
            "all trials" if count > 1 or not trials else trials[0].name, total=1, note="starting"
        )

    def update(self) -> None:
        for trial in self.trials[len(self.epochs) :]:
            self.open[trial.folder], self.epochs[trial.folder] = trial, trial.config.train.epochs
        statuses = {folder: trial.run.status() for folder, trial in self.open.items()}
        before = self._share()
        self.done |= {folder: 1.0 if status.state == "failed" else status.done for folder, status in statuses.items()}
        if self.since is None and 0 < before < self._share():
            self.since = time.monotonic(), self._share()
        for folder, status in statuses.items():
            self._show(self.open[folder], status)
        latest = _figures(next(iter(statuses.values())).metrics) if self.count == 1 and statuses else ""
        tally = latest if self.count == 1 else f"{len(self.epochs) - len(self.open)}/{self.count} finished"
        self.bars.update(self.total, completed=self._share(), note=f"{tally}  {self._time_left()}", refresh=True)

    def _show(self, trial: Trial, status: Status) -> None:
        folder = trial.folder
        has_started = status.state in ("running", "done") and folder not in self.announced_fallbacks
        if has_started and (fallback := trial.run.read_fallback()):
            self.announced_fallbacks.add(folder)
            say(f"{trial.name} trains eagerly, without a CUDA graph: {fallback.reason}.")
        if self.count == 1:
            for row in trial.run.history()[int(self.reported.setdefault(folder, status.metrics.get("epoch", 0))) :]:
                self.reported[folder] = row["epoch"]
                say(f"epoch {row['epoch']}/{self.epochs[folder]}  {_figures(row)}  {self._time_left()}".rstrip())
        elif status.state == "running":
            if folder not in self.rows:
                self.rows[folder] = self.bars.add_task(f"  {trial.name}", total=1, note="")
            self.bars.update(self.rows[folder], completed=status.done, note=_figures(status.metrics))
        if status.state in ("done", "failed"):
            del self.open[folder]
            if folder in self.rows:
                self.bars.remove_task(self.rows.pop(folder))
            if self.count > 1:
                outcome = f"failed: {status.error.splitlines()[0]}" if status.error else _figures(status.metrics)
                ended = len(self.epochs) - len(self.open)
                say(f"{ended}/{self.count}  {trial.name}  {outcome}  {self._time_left()}".rstrip())

    def _share(self) -> float:
        epochs = sum(done * self.epochs[folder] for folder, done in self.done.items())
        return epochs / max(1, sum(self.epochs.values())) * len(self.epochs) / self.count

    def _time_left(self) -> str:
        share = self._share()
        if self.since is None or not self.since[1] < share < 1:
            return ""
        seconds = (time.monotonic() - self.since[0]) * (1 - share) / (share - self.since[1])
        return f"{timedelta(seconds=round(seconds))} left"


def _figures(metrics: Metrics) -> str:
    return "  ".join(f"{name} {metrics[name]:.3f}" for name in _SHOWN if name in metrics)
