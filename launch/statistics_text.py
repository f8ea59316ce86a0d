"""An ablation in words, and as tables for a terminal."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from leafgrid.launch.grid import short
from leafgrid.launch.results import FOLD, RESULTS
from leafgrid.launch.statistics import Ablation, Comparison, Variant
from leafgrid.launch.statistics_methods import MOST_SEEDS, Estimate

_PIPED_WIDTH = 100
_MOST_OF_A_SEARCH = 20


def estimate_text(estimate: Estimate | None) -> str:
    return estimate.text() if estimate else ""


def difference_text(comparison: Comparison | None) -> str:
    return comparison.difference.text("+") if comparison else ""


def seeds_text(comparison: Comparison | None) -> str:
    if comparison is None or comparison.seeds is None:
        return ""
    return f"over {MOST_SEEDS}" if comparison.seeds > MOST_SEEDS else f"about {comparison.seeds}"


def runs_text(variant: Variant) -> str:
    unfinished = sum(row.status.state != "done" for row in variant.rows)
    return f"{len(variant.done)}/{len(variant.done) + unfinished}"


def conclusion(ablation: Ablation) -> tuple[str, str]:
    """The finding, and what it rests on. A variant is called the winner only if it is shown to beat the baseline."""
    best, baseline, metric = ablation.best, ablation.baseline, ablation.results.sweep.metric
    if best is None:
        return "No result yet.", f"No full trial has a figure for {metric}."
    figure = f"{metric} {estimate_text(best.estimate(metric))}"
    if len(ablation.variants) == 1:
        return f"{best.name} has {figure}.", "There is no other variant to compare it with."
    basis = "on validation" if metric.startswith("val/") else "in training"
    lead = f"Best {basis}: {best.name}{', the baseline' * (best is baseline)}."
    if baseline is None:
        return lead, f"It has {figure}. The best of many is partly luck: repeat it with several seeds in a grid."
    rival = best if best is not baseline else next(iter(ablation.comparisons), None)
    if rival is None or (against := ablation.comparisons.get(rival)) is None:
        return lead, f"It has {figure}. No finished seed is shared with the baseline yet, so nothing is compared."
    subject = "It" if rival is best else f"The next, {rival.name},"
    if against.verdict in ("better", "worse"):
        if rival is best and against.verdict == "better" and ablation.metric == metric:
            lead = f"Winner {basis}: {best.name}."
        return lead, f"{subject} is {against.verdict} than the baseline: {difference_text(against)} {ablation.metric}."
    gap = f"{difference_text(against)} {ablation.metric}"
    if against.verdict == "cannot tell":
        finding = f"{subject} differs from the baseline by {gap}, but one seed cannot tell that from chance."
    else:
        finding = f"{subject} is not distinguishable from the baseline ({gap})."
    if against.seeds is None:
        return lead, f"{finding} Sweep again with --seeds {max(3, 2 * against.difference.count)}."
    return lead, f"{finding} A true difference of that size would take {seeds_text(against)} seeds to show."


def cautions(ablation: Ablation) -> list[str]:
    """What a reader has to know before trusting the table."""
    rows = ablation.results.rows
    waiting = sum(row.status.state not in ("done", "failed") for row in rows)
    stopped = sum(row.stopped_early for row in rows)
    said = {
        f"{waiting} of {len(rows)} trials have not finished, so these figures will change.": waiting,
        f"{stopped} of {len(rows)} trials were stopped early. They are not averaged, compared or chosen.": stopped,
        "BatchNorm's batch differs between runs with the same train.batch, which can move results by itself. "
        "Keep cluster.workers and train.accumulation equal.": ablation.batchnorm_differs,
        "Folds share training photos, so intervals over folds are too narrow and verdicts too ready.": FOLD
        in ablation.replicates,
    }
    return [text for text, applies in said.items() if applies]


def legend(ablation: Ablation) -> str:
    over = " and ".join(f"{short(axis)}s" for axis in ablation.replicates) or "seeds"
    if not any(len(each.done) > 1 for each in ablation.variants):
        return "Each figure is from one run, so it has no interval."
    text = f"± is the 95% interval over {over}."
    if ablation.baseline and (count := len(ablation.comparisons)):
        text += f" Differences are from {ablation.baseline.name}, in pairs."
        text += f" Verdicts, unlike intervals, are corrected for {count} comparisons." if count > 1 else ""
    return text


def print_ablation(ablation: Ablation, title: str | None = None, *, test: bool = True) -> None:
    width = None if sys.stdout.isatty() else _PIPED_WIDTH
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    sweep, metric = ablation.results.sweep, ablation.metric
    shown = ablation.variants if sweep.method == "grid" else ablation.variants[:_MOST_OF_A_SEARCH]
    lines = [
        [
            each.name,
            runs_text(each),
            estimate_text(each.estimate(metric)),
            difference_text(ablation.comparisons.get(each)),
            ablation.verdict(each),
        ]
        for each in shown
    ]
    _table(console, title or sweep.name, [ablation.heading, "done", metric, "difference", "verdict"], lines)
    if len(shown) < len(ablation.variants):
        console.print(f"{len(ablation.variants) - len(shown):,} more are in {RESULTS}.\n")
    effects = [
        [f"{short(e.axis)}: {e.value} against {e.reference}", difference_text(e.comparison), e.comparison.verdict]
        for e in ablation.effects
    ]
    _table(console, "Each axis, averaged over the others", ["effect", "difference", "verdict"], effects)
    if test and (metrics := ablation.headlines("test")[:2]):
        tested = [each for each in shown if each.figures(metrics[0]) and not each.stopped]
        lines = [
            [
                each.name,
                *(estimate_text(each.estimate(name)) for name in metrics),
                _count(each.mean("model/parameters")),
            ]
            for each in tested
        ]
        _table(console, "Test, which chose nothing", [ablation.heading, *metrics, "parameters"], lines)

    if ablation.best:
        console.print(legend(ablation))
    for each in shown:
        if each.notes and not each.stopped:
            console.print(f"{each.name}: {'; '.join(each.notes)}")
    for row in ablation.results.failed:
        console.print(f"{row.run.folder.name} failed: {row.cause}", soft_wrap=True)
    for line in (*cautions(ablation), *conclusion(ablation)):
        console.print(line)


def _count(mean: float | None) -> str:
    return "" if mean is None else f"{mean:,.0f}"


def _table(console: Console, title: str, header: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    """Empty columns are dropped, and only the first is folded to fit."""
    if not lines:
        return
    kept = [at for at in range(len(header)) if any(line[at] for line in lines)]
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
    for at in kept:
        table.add_column(header[at], overflow="fold", no_wrap=at > 0)
    for line in lines:
        table.add_row(*(line[at] for at in kept))
    console.print(title)
    console.print(table)
    console.print()
