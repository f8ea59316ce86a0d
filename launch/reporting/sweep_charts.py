"""Charts of the whole sweep: differences, the heat map, a search's trials, and learning curves."""

from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from leafgrid.launch.grid import as_text
from leafgrid.launch.reporting.blocks import Figure, LeftOut
from leafgrid.launch.reporting.canvas import COLOURS, GREENS, HALF, PADDING_VALUE, WIDE, finished, label, panels
from leafgrid.launch.statistics import Ablation, Variant, value_text

_MOST_DIFFERENCES, _MOST_LEVELS, _MOST_CURVES, _MOST_SEARCHED = 16, 24, 6, 6
_MOST_WRITTEN_CELLS = 64
_PREFERRED_AXES = ("model.attention", "optim.schedule")


def overview(ablation: Ablation) -> list[Figure]:
    figures = [_differences(ablation)] if any(each.p is not None for each in ablation.comparisons.values()) else []
    if not any(not each.outside for each in ablation.ranked):
        return figures
    if ablation.results.sweep.method == "grid":
        return figures + ([_heat_map(ablation)] if len(ablation.axes) > 1 else [])
    return figures + ([_search(ablation)] if ablation.axes else [])


def _differences(ablation: Ablation) -> Figure:
    assert ablation.baseline is not None
    shown = list(ablation.comparisons.items())[:_MOST_DIFFERENCES]
    theirs = ablation.baseline.figures(ablation.metric)
    (axes,) = panels(1, HALF, max(3.0, 0.8 + 0.28 * len(shown)))
    rows = []
    for at, (variant, comparison) in enumerate(shown):
        colour = {"better": COLOURS[0], "worse": COLOURS[7]}.get(comparison.verdict, PADDING_VALUE)
        gaps = [figure - theirs[key] for key, figure in variant.figures(ablation.metric).items() if key in theirs]
        difference = comparison.difference
        axes.errorbar(difference.mean, at, xerr=difference.margin, fmt="o", color=colour, markersize=6)
        axes.plot(gaps, [at + 0.2] * len(gaps), "|", color=COLOURS[1])
        rows += [[variant.name, gap, difference.mean, *difference.interval] for gap in gaps]
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(shown)), [label(variant.name) for variant, _ in shown])
    axes.set(ylim=(len(shown) - 0.4, -0.6), xlabel=f"{ablation.metric}, minus the baseline's")
    axes.grid(axis="x")
    caption = f"Difference from {ablation.baseline.name}, with its 95% interval. A tick is one pair of runs."
    caption += f" The best {len(shown)} are shown." if len(shown) < len(ablation.comparisons) else ""
    return finished([axes], "differences", caption, (["variant", "pair's difference", "mean", "low", "high"], rows))


def _heat_map(ablation: Ablation) -> Figure:
    down, across, *others = sorted(ablation.axes, key=lambda axis: (*_PREFERRED_AXES, axis).index(axis))
    rows = ablation.results.rows
    levels = [list(dict.fromkeys(as_text(row.values[axis]) for row in rows))[:_MOST_LEVELS] for axis in (down, across)]
    cells: dict[tuple[str, str], list[float]] = {}
    for each in ablation.ranked:
        if not each.outside and (mean := each.mean(ablation.metric)) is not None:
            cells.setdefault((as_text(each.values[down]), as_text(each.values[across])), []).append(mean)
    means = np.array([[np.mean(cells.get((y, x), [np.nan])) for x in levels[1]] for y in levels[0]])
    (axes,) = panels(1, HALF, max(3.0, 0.8 + 0.2 * len(levels[0])))
    mesh = axes.pcolormesh(means, cmap=GREENS if ablation.sign > 0 else GREENS.reversed(), edgecolors="white")
    if means.size <= _MOST_WRITTEN_CELLS:
        for y, x in np.argwhere(~np.isnan(means)):
            dark = np.mean(mesh.to_rgba(means[y : y + 1, x])[0][:3]) < 0.5
            colour = "white" if dark else "black"
            axes.text(x + 0.5, y + 0.5, f"{means[y, x]:.4f}", ha="center", va="center", color=colour)
    else:
        axes.figure.colorbar(mesh)
    axes.set_yticks(np.arange(len(levels[0])) + 0.5, map(label, levels[0]))
    axes.set_xticks(np.arange(len(levels[1])) + 0.5, map(label, levels[1]), rotation=90 * (len(levels[1]) > 5))
    axes.set(xlabel=across, ylabel=down, ylim=(len(levels[0]), 0), frame_on=False)
    axes.tick_params(length=0)
    caption = f"Mean {ablation.metric}; darker is better." + f" Averaged over {', '.join(others)}." * bool(others)
    data = [[*cell, float(np.mean(figures))] for cell, figures in cells.items()]
    return finished([axes], "heat-map", caption, ([down, across, ablation.metric], data))


def _search(ablation: Ablation) -> Figure:
    shown = [each for each in ablation.variants if not each.outside and each.figures(ablation.metric)]
    figures, stopped = np.array([each.mean(ablation.metric) for each in shown]), np.array([v.stopped for v in shown])
    searched = ablation.axes[:_MOST_SEARCHED]
    charts = panels(len(searched), WIDE if len(searched) > 1 else HALF, 3.0)
    for axes, axis in zip(charts, searched, strict=True):
        values: list[Any] = [each.values[axis] for each in shown]
        if not all(type(value) in (int, float) for value in values):
            values = [label(value_text(value)) for value in values]
        elif min(values) > 0 and max(values) > 20 * min(values):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.plot(np.array(values)[~stopped], figures[~stopped], "o", markersize=5, color=COLOURS[0])
        axes.plot(np.array(values)[stopped], figures[stopped], "o", markersize=5, color=PADDING_VALUE, fillstyle="none")
        axes.set(xlabel=axis, ylabel=ablation.metric)
        axes.grid()
    caption = "Each trial by what it was given." + " Rings were stopped early." * bool(stopped.any())
    rows = [[*each.values.values(), each.mean(ablation.metric), each.stopped] for each in shown]
    return finished(charts, "search", caption, ([*ablation.axes, ablation.metric, "stopped early"], rows))


def curves(ablation: Ablation) -> Figure:
    """Runs that are still training are drawn as far as they have come."""
    variants = [each for each in ablation.variants if not each.stopped and not each.outside]
    shown = sorted(variants, key=lambda each: each is not ablation.baseline)[:_MOST_CURVES]
    histories = {each: [row.run.history() for row in each.rows if row.status.state != "failed"] for each in shown}
    logged = {name for own in histories.values() for history in own for epoch in history[:1] for name in epoch}
    metrics = [name for name in dict.fromkeys(("train/loss", "val/loss", ablation.metric)) if name in logged]
    if not metrics:
        raise LeftOut("no trial has finished an epoch")
    charts = panels(len(metrics), WIDE if len(metrics) > 1 else HALF, 3.3)
    lines: dict[Variant, Any] = {}
    rows = []
    for axes, metric in zip(charts, metrics, strict=True):
        for (variant, own), colour in zip(histories.items(), COLOURS, strict=False):
            epochs: dict[float, list[float]] = {}
            for epoch in (epoch for history in own for epoch in history if metric in epoch):
                epochs.setdefault(epoch["epoch"], []).append(epoch[metric])
            if not epochs:
                continue
            band = [[number, sum(each) / len(each), min(each), max(each)] for number, each in sorted(epochs.items())]
            x, mean, low, high = np.array(band).T
            style, colour = ("--", PADDING_VALUE) if variant is ablation.baseline else ("-", colour)
            (lines[variant],) = axes.plot(x, mean, style + "o" * (len(x) == 1), color=colour, linewidth=1.6)
            axes.fill_between(x, low, high, color=colour, alpha=0.13, linewidth=0)
            rows += [[variant.name, metric, *point] for point in band]
        axes.set(title=metric, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid()
    names = [label(each.name) for each in lines]
    charts[0].figure.legend(list(lines.values()), names, loc="outside lower center", ncols=3 if len(metrics) > 1 else 2)
    caption = "A line is the mean over seeds, and its band runs from the lowest seed to the highest."
    caption += f" {len(shown)} of {len(variants)} variants are shown." if len(shown) < len(variants) else ""
    return finished(charts, "curves", caption, (["variant", "metric", "epoch", "mean", "lowest", "highest"], rows))
