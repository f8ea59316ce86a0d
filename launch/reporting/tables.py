"""The report's tables."""

from collections.abc import Mapping, Sequence

from leafgrid.launch.reporting.blocks import Column, LeftOut, Table
from leafgrid.launch.reporting.evaluations import ScoredSweep
from leafgrid.launch.reporting.gather import Study
from leafgrid.launch.results import Row
from leafgrid.launch.statistics import Ablation, Comparison, Variant
from leafgrid.launch.statistics_bootstrap import RESAMPLES, Spread, bootstrap
from leafgrid.launch.statistics_text import difference_text, estimate_text, legend, runs_text, seeds_text
from leafgrid.trainer.predictions import Predictions
from leafgrid.trainer.scores import Scores

_MOST_BOOTSTRAPPED = 8


def ablation_table(ablation: Ablation, latencies: Mapping[Variant, float], hardware: str) -> Table:
    variants = ablation.variants
    header, rows = ablation.table()
    costs = ("parameters", "parameters", 1, ",.0f"), ("GFLOPs", "flops", 1e9, ".3g"), ("MB", "bytes", 1e6, ".3g")
    columns = [
        *_compared(ablation, "Validation"),
        *(
            Column(metric, [estimate_text(each.estimate(metric)) for each in variants], group="Test")
            for metric in ablation.headlines("test")[:1]
        ),
        *(
            Column(name, [_text(each.mean(f"model/{key}"), form, unit) for each in variants], group="Cost")
            for name, key, unit, form in costs
        ),
        Column("latency, ms", [_text(latencies.get(each), ".3g", 1e-3) for each in variants], group="Cost"),
        Column("note", ["; ".join(each.notes) for each in variants], numeric=False),
    ]
    caption = f"{legend(ablation)} Test figures play no part in the order."
    caption += f" Latency is of one image on: {hardware}." if latencies else ""
    data = [[*row[:-1], latencies.get(each), row[-1]] for row, each in zip(rows, variants, strict=True)]
    best = variants.index(ablation.best) if ablation.best and len(variants) > 1 else None
    return Table("ablation", caption, columns, ([*header[:-1], "latency seconds", header[-1]], data), best)


def evaluation_table(scored: ScoredSweep, number: int) -> Table:
    ablation = scored.ablation()
    caption = " ".join([f"{scored.title}, in the order of the sweep's own validation.", *scored.cautions()])
    return Table(f"evaluation-{number}", caption, _compared(ablation, ""), ablation.table())


def effects_table(ablation: Ablation) -> Table:
    effects = ablation.effects
    columns = [
        Column("axis", [each.axis for each in effects], numeric=False),
        Column("change", [f"{each.reference} to {each.value}" for each in effects], numeric=False),
        *_verdicts([each.comparison for each in effects], [each.comparison.verdict for each in effects], ""),
    ]
    header = ["axis", "from", "to", "difference", "low", "high", "p (Holm)", "verdict", "seeds needed"]
    rows = [
        [e.axis, e.reference, e.value, c.difference.mean, *c.difference.interval, c.p, c.verdict, c.seeds]
        for e, c in ((each, each.comparison) for each in effects)
    ]
    caption = f"Main effects on {ablation.metric}: each change averaged over the other axes, then tested in pairs."
    return Table("main-effects", caption, columns, (header, rows))


def bootstrap_table(study: Study) -> Table:
    runs = {
        variant: {key: load_predictions(row, study.split) for key, row in variant.done.items()}
        for variant in study.leading(_MOST_BOOTSTRAPPED)
    }
    if not runs:
        raise LeftOut("no trial has finished")
    spreads = bootstrap(runs, study.ablation.baseline)
    metric = f"{study.split}/{'map50' if study.task == 'detect' else 'accuracy'}"

    def bounds(spread: Spread | None, sign: str = "") -> str:
        return f"{spread.low:{sign}z.4f} to {spread.high:{sign}z.4f}" if spread else ""

    def numbers(spread: Spread | None) -> list[float | None]:
        return [spread.value, spread.low, spread.high] if spread else [None] * 3

    columns = [
        Column(study.ablation.heading, [each.name for each in spreads], numeric=False),
        Column(metric, [f"{own.value:.4f}" for own, _ in spreads.values()]),
        Column("95% of draws", [bounds(own) for own, _ in spreads.values()]),
        Column("difference", [f"{gap.value:+z.4f}" if gap else "" for _, gap in spreads.values()]),
        Column("95% of draws", [bounds(gap, "+") for _, gap in spreads.values()]),
    ]
    header = ["variant", metric, "low", "high", "difference", "difference low", "difference high"]
    rows = [[each.name, *numbers(own), *numbers(gap)] for each, (own, gap) in spreads.items()]
    photos = len({row for own in runs.values() for each in own.values() for row in each.rows.tolist()})
    caption = (
        f"The {photos:,} {study.split} photos, drawn again {RESAMPLES:,} times with their copies. "
        "More seeds do not narrow these ranges, and more photos do. They leave out the luck of training."
    )
    return Table("photo-bootstrap", caption, columns, (header, rows))


def class_table(scores: Mapping[Variant, Scores], split: str) -> Table:
    classes = list(next(iter(scores.values())).per_class)
    columns = [Column("class", classes, numeric=False)]
    for variant, own in scores.items():
        for name in dict.fromkeys(name for metrics in own.per_class.values() for name in metrics):
            counts = name in ("photos", "boxes")
            cells = [_text(own.per_class[label].get(name), ",.0f" if counts else ".3f") for label in classes]
            if not counts or len(columns) == 1:
                columns.append(Column(name, cells, group="" if counts else variant.name))
    rows = [
        [variant.name, label, name, value]
        for variant, own in scores.items()
        for label, metrics in own.per_class.items()
        for name, value in metrics.items()
    ]
    caption = f"Each class on the {split} photos. From here on, one run with the same seed stands for each variant."
    return Table("classes", caption, columns, (["variant", "class", "metric", "value"], rows))


def failures_table(failed: Sequence[Row]) -> Table:
    rows = [[row.run.folder.name, row.cause] for row in failed]
    columns = [Column(name, [row[at] for row in rows], numeric=False) for at, name in enumerate(("run", "cause"))]
    return Table("failures", "The same sweep command tries these again.", columns, (["run", "cause"], rows))


def load_predictions(row: Row, split: str) -> Predictions:
    try:
        return Predictions.load(row.run.folder, split)
    except FileNotFoundError:
        raise LeftOut(f"{row.run.folder.name} has no saved {split} predictions") from None


def _compared(ablation: Ablation, group: str) -> list[Column]:
    variants = ablation.variants
    comparisons = [ablation.comparisons.get(each) for each in variants]
    return [
        Column(ablation.heading, [each.name for each in variants], numeric=False),
        Column("done", [runs_text(each) for each in variants]),
        Column(ablation.metric, [estimate_text(each.estimate(ablation.metric)) for each in variants], group=group),
        *_verdicts(comparisons, [ablation.verdict(each) for each in variants], group),
    ]


def _verdicts(comparisons: Sequence[Comparison | None], verdicts: Sequence[str], group: str) -> list[Column]:
    chances = [each.p if each else None for each in comparisons]
    return [
        Column("difference", list(map(difference_text, comparisons)), group=group),
        Column("p", ["<0.001" if p is not None and p < 0.001 else _text(p, ".3f") for p in chances], group=group),
        Column("verdict", verdicts, numeric=False, group=group),
        Column("seeds needed", list(map(seeds_text, comparisons)), group=group),
    ]


def _text(value: float | None, form: str, unit: float = 1) -> str:
    return "" if value is None else format(value / unit, form)
