"""Bayesian search with Optuna's TPE sampler. Its history is a file in the sweep folder, replayed by each launch."""

import json
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial

from leafgrid.errors import UserError
from leafgrid.launch.grid import Cell, Grid, as_text
from leafgrid.storage import Folder

_RANDOM_FIRST = 5
_DRAWS_FOR_A_NEW_CELL = 50

Point = dict[str, Any]  # per axis: the position of a choice, or a share from 0 to 1


class Search:
    def __init__(self, grid: Grid, folder: Folder, key: str) -> None:
        """`key` changes with the space, since a point means another cell in another space."""
        self.grid, self._folder, self._file = grid, folder, f"search-{key}.json"
        self.points: list[Point] = json.loads(folder.read(self._file)) if folder.exists(self._file) else []
        self._space: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(range(len(each.values or ())))
            if each.categorical
            else FloatDistribution(0, 1)
            for name, each in grid.axes.items()
        }

    def cells(self) -> list[Cell]:
        return [self._cell(point) for point in self.points[: self.grid.cap]]

    def propose(self, scores: list[float | None]) -> Cell | None:
        """`scores` has one per cell so far, higher being better, and None while it trains. None if no cell is new."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_FIRST, seed=len(self.points), constant_liar=True)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for point, score in zip(self.points, scores, strict=True):
            state = TrialState.RUNNING if score is None else TrialState.COMPLETE
            study.add_trial(create_trial(state=state, value=score, params=point, distributions=self._space))
        known = {as_text(cell.values) for cell in self.cells()}
        for _ in range(_DRAWS_FOR_A_NEW_CELL):
            point = study.ask(self._space).params
            try:
                cell = self._cell(point)
            except UserError:  # The tail of a normal distribution, say.
                continue
            if as_text(cell.values) not in known:
                self.points.append(point)
                self._folder.write(self._file, json.dumps(self.points))
                return cell
        return None

    def _cell(self, point: Point) -> Cell:
        return self.grid.cell(
            {
                name: each.values[point[name]] if each.categorical and each.values else each.at(point[name])
                for name, each in self.grid.axes.items()
            }
        )
