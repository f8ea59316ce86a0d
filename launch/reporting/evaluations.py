"""A whole sweep scored on one split of some data. The figures are kept in the sweep's folder, for its report."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from leafgrid.launch.results import Results, Row
from leafgrid.launch.statistics import Ablation
from leafgrid.launch.statistics_text import print_ablation
from leafgrid.storage import Folder
from leafgrid.trainer.runs import Metrics

EVALUATIONS = "evaluations"
_PREFIX = "eval"  # stands for the split in metric names, which keeps them apart from those of the sweep's own data


class Evaluation(BaseModel):
    data: str
    fingerprint: str
    split: str
    synthetic: bool
    runs: dict[str, Metrics] = {}  # by the run's id: what `eval --json` gives for it

    @property
    def file(self) -> str:
        return f"{self.fingerprint[:16]}-{self.split}.json"

    @classmethod
    def all_in(cls, folder: Folder) -> list["Evaluation"]:
        kept = folder / EVALUATIONS
        return [cls.model_validate_json(kept.read(name)) for name in kept.names() if name.endswith(".json")]

    def save(self, folder: Folder) -> None:
        (folder / EVALUATIONS).write(self.file, self.model_dump_json())


@dataclass(frozen=True)
class ScoredSweep:
    results: Results
    evaluation: Evaluation

    @property
    def title(self) -> str:
        return f"Scored on the {self.evaluation.split} photos of {self.evaluation.data}"

    def of(self, row: Row) -> Metrics:
        return self.evaluation.runs.get(row.run.record().id, {}) if row.status.state == "done" else {}

    def flat(self) -> list[dict[str, Any]]:
        return [{"run": row.run.folder.name} | row.values | self.of(row) for row in self.results.rows]

    def ablation(self) -> Ablation:
        """Compared on these figures, but still ranked by the sweep's own validation."""

        def with_figures(row: Row) -> Row:
            figures = {f"{_PREFIX}/{name.partition('/')[2]}": value for name, value in self.of(row).items()}
            return replace(row, status=replace(row.status, metrics=row.status.metrics | figures))

        results = replace(self.results, rows=list(map(with_figures, self.results.rows)), outside=[])
        return Ablation(results, f"{_PREFIX}/{results.sweep.metric.partition('/')[2]}")

    def print(self) -> None:
        print_ablation(self.ablation(), self.title, test=False)

    def cautions(self) -> list[str]:
        def most(name: str) -> float:
            return max((each[f"{self.evaluation.split}/{name}"] for each in self.evaluation.runs.values()), default=0)

        copies, unknown = most("copies_left_out"), most("unknown_left_out")
        said = {
            f"Left out {copies:g} photos that are copies of training photos.": copies,
            f"Left out {unknown:g} labels of classes that the models do not have.": unknown,
            "These figures are leaky: copies of training photos are among those evaluated.": most("leaky"),
            "These photos are synthetic.": self.evaluation.synthetic,
        }
        return [text for text, applies in said.items() if applies]
