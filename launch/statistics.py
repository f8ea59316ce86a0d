"""From a sweep's trials to its ablation: variants, their differences from the baseline, and each axis's effect."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from leafgrid.launch.grid import SEED, VARIANT, as_text, short
from leafgrid.launch.results import FOLD, Results, Row
from leafgrid.launch.statistics_methods import ALPHA, Estimate, holm, paired_test, seeds_needed

REPLICATES = (SEED, FOLD)
COSTS = ("model/parameters", "model/flops", "model/bytes")
_HEADLINES = ("accuracy", "f1"), ("map50", "map")
_BATCHNORM = "train/batchnorm_batch"
_LAST_EPOCHS = 5

Replicate = tuple[Any, ...]  # a value for each of `REPLICATES` that the sweep varies
Verdict = Literal["better", "worse", "not distinguishable", "cannot tell"]
Pairs = list[tuple[float, float]]  # per replicate: a figure, and the baseline's


@dataclass(eq=False)
class Variant:
    """A cell of the sweep with its replicates. A trial that was stopped early is a variant of its own."""

    name: str
    values: dict[str, Any]  # by axis; empty for another tool's predictions
    stopped: bool = False
    outside: bool = False
    rows: list[Row] = field(default_factory=list)
    done: dict[Replicate, Row] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def figures(self, metric: str) -> dict[Replicate, float]:
        return {key: row.status.metrics[metric] for key, row in self.done.items() if metric in row.status.metrics}

    def estimate(self, metric: str) -> Estimate | None:
        figures = list(self.figures(metric).values())
        return Estimate.of(figures) if figures else None

    def mean(self, metric: str) -> float | None:
        figures = self.figures(metric).values()
        return fmean(figures) if figures else None


@dataclass(frozen=True)
class Comparison:
    difference: Estimate
    p: float | None  # corrected for the comparisons made beside it
    verdict: Verdict
    seeds: int | None  # that would be likely to tell, where these did not


@dataclass(frozen=True)
class Effect:
    """Of setting `axis` to `value` instead of `reference`, averaged over the other axes."""

    axis: str
    value: str
    reference: str
    comparison: Comparison


class Ablation:
    """Variants are always ranked by the sweep's own metric. They are compared on `metric`, by default the same."""

    def __init__(self, results: Results, metric: str | None = None) -> None:
        sweep = results.sweep
        self.results, self.metric = results, metric or sweep.metric
        self.sign = 1 if sweep.maximize else -1
        self.axes = [axis for axis in sweep.axes if axis not in REPLICATES]
        self.replicates = [axis for axis in sweep.axes if axis in REPLICATES]

        def rank(variant: Variant) -> tuple[bool, bool, float]:
            mean = variant.mean(sweep.metric)
            return mean is None, variant.stopped, -self.sign * round(mean or 0, 12)

        variants = self._gather()
        wanted = {axis: sweep.baseline[axis] for axis in self.axes if axis in sweep.baseline}
        self._cells = [each for each in variants if not each.stopped and not each.outside]  # in the sweep's order
        has_baseline = len(variants) > 1 and (bool(wanted) or not self.axes)
        self.baseline = next((each for each in self._cells if has_baseline and each.values == wanted), None)
        # A tie goes to the baseline.
        self.variants = sorted(variants, key=lambda each: (*rank(each), each is not self.baseline))
        self.ranked = [each for each in self.variants if not each.stopped and each.figures(sweep.metric)]
        self.best = self.ranked[0] if self.ranked else None
        self.batchnorm_differs = self._flag_batchnorm()

    @property
    def heading(self) -> str:
        """What the parts of a variant's name are."""
        return " / ".join(map(short, self.axes)) or VARIANT

    def headlines(self, split: str) -> list[str]:
        """The main metrics of `split` that any trial has, with the sweep's own first."""
        held = {metric for each in self.variants for row in each.done.values() for metric in row.status.metrics}
        usual = next((names for names in _HEADLINES if f"{split}/{names[0]}" in held), ())
        metrics = dict.fromkeys(f"{split}/{name}" for name in (self.metric.partition("/")[2], *usual))
        return [metric for metric in metrics if metric in held]

    @cached_property
    def comparisons(self) -> dict[Variant, Comparison]:
        others = [each for each in self.variants if each is not self.baseline and not each.stopped]
        theirs = self.baseline.figures(self.metric) if self.baseline else {}
        pairs = {
            each: [(figure, theirs[key]) for key, figure in each.figures(self.metric).items() if key in theirs]
            for each in others
        }
        pairs = {each: shared for each, shared in pairs.items() if shared}
        return dict(zip(pairs, self._compare(list(pairs.values())), strict=True))

    @cached_property
    def effects(self) -> list[Effect]:
        """With one axis these would repeat `comparisons`, so there are none."""
        if self.baseline is None or len(self.axes) < 2:
            return []
        figures = {
            tuple(as_text(each.values[axis]) for axis in self.axes): each.figures(self.metric) for each in self._cells
        }
        pairs: dict[tuple[str, str, str], Pairs] = {}
        for at, axis in enumerate(self.axes):
            reference = as_text(self.baseline.values[axis])
            matched: dict[str, dict[Replicate, Pairs]] = {}
            for cell, own in figures.items():
                theirs = figures.get((*cell[:at], reference, *cell[at + 1 :]), {}) if cell[at] != reference else {}
                for key in own.keys() & theirs.keys():
                    matched.setdefault(cell[at], {}).setdefault(key, []).append((own[key], theirs[key]))
            for value, replicates in matched.items():
                means = [(fmean(a for a, _ in each), fmean(b for _, b in each)) for each in replicates.values()]
                pairs[axis, value, reference] = means
        return [Effect(*key, each) for key, each in zip(pairs, self._compare(list(pairs.values())), strict=True)]

    def verdict(self, variant: Variant) -> str:
        if variant.stopped:
            return "stopped early"
        if variant is self.baseline:
            return "baseline"
        return self.comparisons[variant].verdict if variant in self.comparisons else ""

    def _compare(self, family: Sequence[Pairs]) -> list[Comparison]:
        tests = [paired_test([a for a, _ in pairs], [b for _, b in pairs]) for pairs in family]
        corrected = holm([1.0 if p is None else p for _, p in tests])
        variances = [(difference.deviation or 0) ** 2 for difference, _ in tests if difference.varies]
        usual = math.sqrt(fmean(variances)) if variances else self._wobble() if tests else None
        comparisons = []
        for (difference, raw), p in zip(tests, corrected, strict=True):
            if p < ALPHA:
                better = self.sign * difference.mean > 0
                comparisons.append(Comparison(difference, p, "better" if better else "worse", None))
                continue
            deviation = difference.deviation if difference.varies else usual
            seeds = (
                max(seeds_needed(difference.mean, deviation, len(tests)), difference.count + 1) if deviation else None
            )
            if raw is None:
                comparisons.append(Comparison(difference, None, "cannot tell", seeds))
            else:
                comparisons.append(Comparison(difference, p, "not distinguishable", seeds))
        return comparisons

    def _wobble(self) -> float | None:
        """Stands in for the spread of differences where no seeds show it: how the baseline's last epochs vary."""
        assert self.baseline is not None
        history = next(iter(self.baseline.done.values())).run.history()[-_LAST_EPOCHS:]
        figures = [epoch[self.metric] for epoch in history if self.metric in epoch]
        deviation = Estimate.of(figures).deviation if figures else None
        return deviation and deviation * math.sqrt(2)

    def _gather(self) -> list[Variant]:
        cells: dict[str, Variant] = {}
        stopped: dict[str, Variant] = {}
        left: Counter[str] = Counter()
        for row, outside in [(row, False) for row in self.results.rows] + [(row, True) for row in self.results.outside]:
            values = {} if outside else {axis: row.values.get(axis) for axis in self.axes}
            name = row.values[VARIANT] if outside else _name(values) or self.results.sweep.name
            key = as_text([name, values, outside])
            if row.stopped_early:
                left[key] += 1
                variant = stopped.setdefault(row.run.folder.url + key, Variant(name, values, stopped=True))
                epochs = row.status.metrics.get("train/epochs")
                variant.notes = [f"stopped after epoch {epochs:g}"] if epochs else []
            else:
                variant = cells.setdefault(key, Variant(name, values, outside=outside))
            variant.rows.append(row)
            if row.status.state == "done":
                variant.done.setdefault(tuple(row.values.get(axis) for axis in self.replicates), row)
        for key, variant in cells.items():
            states = Counter(row.status.state for row in variant.rows if row.status.state != "done")
            variant.notes += [f"{count} {state}" for state, count in states.items()]
            repeats = len(variant.rows) - states.total() - len(variant.done)
            variant.notes += [f"leaves out {repeats} with a repeated seed"] if repeats else []
            variant.notes += [f"leaves out {left[key]} stopped early"] if left[key] else []
            variant.notes += ["another tool's predictions"] if variant.outside else []
        return [*cells.values(), *stopped.values()]

    def _flag_batchnorm(self) -> bool:
        """Runs with one `train.batch` should normalise over equally many images; workers and accumulation cut it."""
        sizes: dict[Any, dict[Variant, set[float]]] = {}
        for variant in self.variants:
            for key, size in variant.figures(_BATCHNORM).items():
                sizes.setdefault(variant.done[key].values.get("train.batch"), {}).setdefault(variant, set()).add(size)
        uneven = [group for group in sizes.values() if len(set().union(*group.values())) > 1]
        for variant, own in (item for group in uneven for item in group.items()):
            variant.notes.append(f"BatchNorm batch {' and '.join(f'{size:g}' for size in sorted(own))}")
        return bool(uneven)

    def table(self) -> tuple[list[str], list[list[str | float | None]]]:
        """A row per variant, the best first. A column holds text or numbers, never both."""
        axes = [axis for axis in self.axes if axis != VARIANT]
        others = [metric for metric in (*self.headlines("val"), *self.headlines("test")) if metric != self.metric]
        header = [VARIANT, *axes, "runs", *_bounded(self.metric), *_bounded("difference")]
        header += ["p (Holm)", "verdict", "seeds needed", *(name for each in others for name in _bounded(each))]
        rows: list[list[str | float | None]] = []
        for each in self.variants:
            against = self.comparisons.get(each)
            rows.append(
                [
                    each.name,
                    *(None if each.outside else as_text(each.values[axis]) for axis in axes),
                    len(each.done),
                    *_bounds(each.estimate(self.metric)),
                    *_bounds(against.difference if against else None),
                    against.p if against else None,
                    self.verdict(each),
                    against.seeds if against else None,
                    *(number for metric in others for number in _bounds(each.estimate(metric))),
                    *(None if (cost := each.mean(name)) is None else round(cost) for name in COSTS),
                    "; ".join(["best on validation"] * (each is self.best and len(self.ranked) > 1) + each.notes),
                ]
            )
        return [*header, *COSTS, "note"], rows


def ablation_table(results: Results) -> tuple[list[str], list[list[str | float | None]]]:
    """The header, and a row per variant with the best on validation first."""
    return Ablation(results).table()


def value_text(value: Any) -> str:
    """A search draws values with more digits than anyone reads."""
    return f"{value:.4g}" if isinstance(value, float) else as_text(value)


def _name(values: Mapping[str, Any]) -> str:
    return " / ".join(map(value_text, values.values()))


def _bounded(name: str) -> list[str]:
    return [name, f"{name} low", f"{name} high"]


def _bounds(estimate: Estimate | None) -> tuple[float | None, ...]:
    return (estimate.mean, *estimate.interval) if estimate else (None, None, None)
