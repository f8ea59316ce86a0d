"""A sweep folder: which run is which cell, and the table of their results."""

import csv
import io
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from leafgrid.errors import UserError
from leafgrid.launch.grid import as_text
from leafgrid.storage import Folder
from leafgrid.trainer import runs
from leafgrid.trainer.runs import Run, Status

FORMAT = 1
SWEEP = "sweep.json"
RESULTS = "results.csv"
OUTSIDE = "other-tools"  # holds a folder, laid out like a finished run's, for each file of predictions
FOLD = "data.fold"
_REMOTE_READERS = 16


class Entry(BaseModel):
    run: str  # the folder's name
    values: dict[str, Any]  # `variant`, and each config key that differs between cells


class SweepFile(BaseModel):
    """The grid of the latest launch. Runs of earlier grids stay in the folder, and return when their cell does."""

    format: int = FORMAT
    name: str
    method: str = "grid"
    metric: str
    maximize: bool
    axes: list[str]
    baseline: dict[str, Any]
    entries: list[Entry]


@dataclass(frozen=True)
class Row:
    run: Run
    values: dict[str, Any]
    status: Status

    @property
    def stopped_early(self) -> bool:
        return self.status.state == "done" and bool(self.status.metrics.get(runs.STOPPED_EARLY))

    @property
    def cause(self) -> str:
        """Of a failure, in one line."""
        return (self.status.error or "").strip().partition("\n")[0]

    def flat(self) -> dict[str, Any]:
        """Only a finished run has figures, so that a partial one is never taken for a result."""
        metrics = self.status.metrics if self.status.state == "done" else {}
        ending = {"status": self.status.state, "error": self.status.error}
        return {"run": self.run.folder.name} | self.values | metrics | ending


@dataclass(frozen=True)
class Results:
    folder: Folder
    sweep: SweepFile
    rows: list[Row]
    outside: list[Row] = field(default_factory=list)  # other tools' predictions, which are not trials

    @classmethod
    def read(cls, folder: Folder) -> "Results":
        """Of a sweep folder, or of a single run as a sweep of one."""
        if folder.exists(runs.RECORD):
            alone = SweepFile(name=folder.name, metric="val/loss", maximize=False, axes=[], baseline={}, entries=[])
            return cls(folder, alone, [Row(Run(folder), {}, Run(folder).status())], _outside(folder))
        if not folder.exists(SWEEP):
            raise UserError(f"{folder} is neither a sweep nor a run: it has no {SWEEP} and no {runs.RECORD}.")
        sweep = SweepFile.model_validate_json(folder.read(SWEEP))
        if sweep.format > FORMAT:
            raise UserError(f"{folder} has format {sweep.format}; this leafgrid reads {FORMAT}. Upgrade it.")
        members = [Run(folder / entry.run) for entry in sweep.entries]
        with ThreadPoolExecutor(1 if folder.local else _REMOTE_READERS) as pool:
            states = zip(members, sweep.entries, pool.map(Run.status, members), strict=True)
            return cls(
                folder, sweep, [Row(run, entry.values, status) for run, entry, status in states], _outside(folder)
            )

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row.status.state == "failed"]

    def write_csv(self) -> None:
        rows = [row.flat() for row in self.rows]
        last = ("status", "error")
        columns = [*dict.fromkeys(key for row in rows for key in row if key not in last), *last]
        self.folder.write(RESULTS, csv_text(columns, ([row.get(key) for key in columns] for row in rows)))

    def print(self) -> None:
        """Each variant's mean and verdict, the best first; then test figures, failures and the finding."""
        from leafgrid.launch.statistics import Ablation
        from leafgrid.launch.statistics_text import print_ablation

        print_ablation(Ablation(self))


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_csv_cell(value) for value in row] for row in (header, *rows))
    return text.getvalue()


def _outside(folder: Folder) -> list[Row]:
    scored = [Run(folder / OUTSIDE / name) for name in (folder / OUTSIDE).names()]
    return [Row(run, run.record().identity, run.status()) for run in scored if run.folder.exists(runs.RESULT)]


def _csv_cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return "" if value is None else as_text(value)
