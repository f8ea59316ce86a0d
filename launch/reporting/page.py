"""`report`: one HTML page, and beside it each table and figure as files for a paper."""

import base64
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from leafgrid.errors import RunError, UserError
from leafgrid.launch.files import Location
from leafgrid.launch.reporting import class_charts, galleries, inspection, sweep_charts, tables
from leafgrid.launch.reporting.blocks import TEMPLATES, Column, Figure, LeftOut, Section, Table
from leafgrid.launch.reporting.canvas import styled
from leafgrid.launch.reporting.evaluations import Evaluation, ScoredSweep
from leafgrid.launch.reporting.galleries import Album, Answers
from leafgrid.launch.reporting.gather import Study
from leafgrid.launch.results import Row
from leafgrid.launch.statistics import Variant
from leafgrid.launch.statistics_text import cautions, conclusion
from leafgrid.storage import Folder
from leafgrid.trainer import runs
from leafgrid.trainer.scores import Scores

PAGE, FILES = "report.html", "report-files"
_MOST_EXPLAINED = 4
_EXPORTED = (".csv", ".md", ".tex", ".svg", ".pdf")


def report(*folders: Location | Folder, out: Location | Folder | None = None) -> Path | str:
    """Reports on sweeps and runs that share their data. Returns the page's path, or its URL.

    It is written to the folder `out`, by default the first of `folders`.
    """
    if not folders:
        raise UserError("Name the sweep or run folder to report on.")
    target = Folder.at(folders[0] if out is None else out)
    study = Study.read([Folder.at(each) for each in folders])
    if out is not None and (target.name.lower().endswith(".html") or target.fs.isfile(target.url)):
        raise UserError(f"--out {out} must be a folder: it gets {PAGE} and {FILES}/.")
    files = target / FILES
    page = _Page(study, files)
    with styled():
        sections = [section for section in page.sections() if section.blocks]
    contents = {name: each for section in sections for block in section.blocks for name, each in block.files().items()}
    for name, content in contents.items():
        files.write(name, content)
    for name in files.names():
        if name.endswith(_EXPORTED) and name not in contents:
            files.remove(name)
    html = TEMPLATES.get_template("report.html").render(
        title=study.ablation.results.sweep.name,
        facts=page.facts(),
        conclusion=conclusion(study.ablation),
        cautions=page.cautions(),
        sections=sections,
        left_out=page.left_out,
        folder=FILES,
        data_url=_data_url,
        groups=_groups,
    )
    target.write(PAGE, html)
    return target.local / PAGE if target.local else target.path(PAGE)


class _Page:
    def __init__(self, study: Study, files: Folder) -> None:
        self.study, self.ablation, self.files = study, study.ablation, files
        self.left_out: list[tuple[str, str]] = []  # what, and why
        self._answers: dict[Folder, Answers] = {}

    def facts(self) -> list[str]:
        record, trials = self.study.record, len(self.ablation.results.rows)
        counts = {"trial": trials, "variant": len(self.ablation.variants)}
        facts = [f"{count:,} {name}{'s' * (count != 1)}" for name, count in counts.items()]
        if record:
            task = "detection" if self.study.task == "detect" else "classification"
            facts += [task, f"classes: {len(record.classes)}", f"data: {record.identity['data'][:12]}"]
        return facts

    def cautions(self) -> list[str]:
        record, blended = self.study.record, self._blended()
        said = {
            "These figures are for synthetic leaves, and say nothing about real ones.": record and record.synthetic,
            "These figures are leaky: --keep-splits left copies of training photos among those evaluated.": record
            and record.leaky,
            f"In {', '.join(blended[:6])}{' and others' * (len(blended) > 6)}, attention is blended into pretrained "
            "weights by a share that starts at zero, so it is not quite the published block.": blended,
        }
        return [text for text, applies in said.items() if applies] + cautions(self.ablation)

    def sections(self) -> Iterator[Section]:
        ablation, study = self.ablation, self.study
        timed = self._latencies()
        table = tables.ablation_table(ablation, timed.seconds, timed.hardware)
        yield Section("Ablation", [table, *sweep_charts.overview(ablation)])
        failed = ablation.results.failed
        yield Section("Failed trials", [tables.failures_table(failed)] if failed else [])
        yield Section("Main effects", [tables.effects_table(ablation)] if ablation.effects else [])
        scored = [ScoredSweep(part, each) for part in study.parts for each in Evaluation.all_in(part.folder)]
        yield Section("Other data", [tables.evaluation_table(each, at) for at, each in enumerate(scored, 1)])
        makers: dict[str, Callable[[], Sequence[Table | Figure]]] = {
            "Would other photos agree?": lambda: [tables.bootstrap_table(study)],
            "Learning curves": lambda: [sweep_charts.curves(ablation)],
            "Classes": self._classes,
            "Worst mistakes": self._mistakes,
            "Side by side": self._side_by_side,
            "What each variant looks at": self._heat_maps,
        }
        for title, make in makers.items():
            with self._optional(title):
                yield Section(title, list(make()))

    @contextlib.contextmanager
    def _optional(self, title: str) -> Iterator[None]:
        try:
            yield
        except (LeftOut, UserError, RunError) as reason:
            self.left_out.append((title, str(reason).rstrip(".")))

    def _blended(self) -> list[str]:
        def blends(row: Row) -> bool:
            record = self.study.records.get(row.run.folder)
            if not record or not record.identity.get("model.pretrained") or not row.run.folder.exists(runs.CONFIG):
                return False
            from leafgrid.models.registry import uses_blend

            return uses_blend(row.run.config().model)

        return [each.name for each in self.ablation.variants if blends(each.rows[0])]

    def _latencies(self) -> inspection.Latencies:
        variants = self.study.leading(len(self.ablation.ranked))
        busy = any(row.status.state == "running" for row in self.ablation.results.rows)
        timed = inspection.Latencies()
        with self._optional("Latency"):
            timed = inspection.latencies(variants, self.files, busy=busy)
            if any(each not in timed.seconds and not each.outside for each in variants):
                bounded = f"it is measured for the first {inspection.MOST_TIMED} networks that have their weights"
                raise LeftOut("trials are running, and would distort it" if busy else bounded)
        return timed

    @cached_property
    def _album(self) -> Album:
        """From any run's copy of the data: merged folders may have read it in different places."""
        *others, last = {record.data: record for record in self.study.records.values()}.values()
        for record in others:
            with contextlib.suppress(LeftOut):
                return Album(record, self.study.split)
        return Album(last, self.study.split)

    def _leading(self, most: int) -> dict[Variant, Answers]:
        rows = self.study.replicate(self.study.leading(most))
        if not rows:
            raise LeftOut("no trial has finished")
        for row in rows.values():
            if row.run.folder not in self._answers:
                if (scores := row.run.json(f"{self.study.split}-scores.json")) is None:
                    raise LeftOut(f"{row.run.folder.name} has no saved {self.study.split} scores")
                predictions = tables.load_predictions(row, self.study.split)
                self._answers[row.run.folder] = Answers(predictions, Scores(**scores), row.run.record().classes)
        return {variant: self._answers[row.run.folder] for variant, row in rows.items()}

    def _classes(self) -> list[Table | Figure]:
        answers = self._leading(2)
        scores = {variant: each.scores for variant, each in answers.items()}
        blocks: list[Table | Figure] = [tables.class_table(scores, self.study.split), class_charts.confusion(scores)]
        saved = {variant: each.curves for variant, each in scores.items() if each.curves}
        if not saved:
            return blocks
        per_class = scores[next(iter(saved))].per_class
        weakest = sorted(next(iter(saved.values())), key=lambda name: per_class[name].get("f1", 0))
        if self.study.task == "detect":
            return [*blocks, class_charts.class_curves(saved, weakest, "pr", "Precision and recall at an IoU of 0.5.")]
        made = {each: class_charts.precision_recall(answers[each].predictions, answers[each].classes) for each in saved}
        return [
            *blocks,
            class_charts.class_curves(saved, weakest, "roc", "ROC curves, each class against the rest."),
            class_charts.class_curves(made, weakest, "pr", "Precision and recall, each class against the rest."),
        ]

    def _mistakes(self) -> list[Figure]:
        answers = self._leading(2)
        variant = self.ablation.best if self.ablation.best in answers else next(iter(answers))
        return [galleries.mistakes(variant, answers[variant], self._album)]

    def _side_by_side(self) -> list[Figure]:
        if len(self.ablation.variants) < 2:
            return []
        if len(answers := self._leading(2)) < 2:
            raise LeftOut("it needs two variants that have finished with the same seed")
        return [galleries.side_by_side(answers, self._album)]

    def _heat_maps(self) -> list[Figure]:
        answers, album = self._leading(_MOST_EXPLAINED), self._album
        first = next(iter(answers.values()))
        photos = {at: album.pixels(int(first.predictions.rows[at])) for at in galleries.typical(first)}
        heats = {
            variant: inspection.heats(row.run, photos)
            for variant, row in self.study.replicate(list(answers)).items()
            if row.run.folder.exists(runs.MODEL)
        }
        if not heats:
            raise LeftOut(f"the runs have no {runs.MODEL}")
        return [galleries.heat_maps(heats, answers, album)]


def _data_url(content: str, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.encode()).decode()}"


def _groups(columns: list[Column]) -> list[tuple[str, int]]:
    """Each run of columns under one heading, with its length."""
    return [(name, len(list(run))) for name, run in itertools.groupby(column.group for column in columns)]
