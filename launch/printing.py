"""What each command prints to standard output."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from leafgrid.errors import RunError, UserError
from leafgrid.launch.console import number, print_table, say
from leafgrid.launch.files import built_in
from leafgrid.launch.grid import as_text
from leafgrid.launch.results import RESULTS, Results

if TYPE_CHECKING:
    from leafgrid.cluster.health import Check
    from leafgrid.launch.reporting.evaluations import ScoredSweep
    from leafgrid.shards.packed import PackedSet
    from leafgrid.trainer.inference import Prediction, Scored

_MOST_CLASSES_IN_A_MATRIX = 30


def _json(content: Any) -> None:
    print(json.dumps(content, ensure_ascii=False), flush=True)


def packed(packed: "PackedSet") -> None:
    from leafgrid.shards.report import describe

    print("\n".join(describe(packed)))


def summary(summary: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        return _json(summary)
    splits = summary["splits"]
    for kind, names in ("boxes", summary["box_classes"]), ("classes", summary["classes"]):
        rows = [[name, *(split[kind][name] for split in splits.values())] for name in names]
        if rows:
            rows.append(["all", *(sum(split[kind].values()) for split in splits.values())])
            print_table(["boxes" if kind == "boxes" else "photos", *splits], rows)
    if sizes := summary["box_sizes"]:
        _grid("box side, px", {name: {key: round(side) for key, side in row.items()} for name, row in sizes.items()})
    copies = summary["copies"]
    print(f"Copies: {copies['photos']:,} in {copies['groups']:,} groups; the largest has {copies['largest_group']}.")
    for kind, count in summary["problems"].items():
        print(f"{kind.replace('_', ' ').capitalize()}: {count:,}.")
    for mark in "synthetic", "leaky":
        if summary[mark]:
            print(f"This set is {mark}.")
    print(f"Each copy and problem is listed in {summary['report']}")


def models(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        return _json(rows)
    from leafgrid.models.attention import ATTENTION

    header = [*list(rows[0])[:-1], "GFLOPs"]
    print_table(header, [[*list(row.values())[:-1], round(row["flops"] / 1e9, 2)] for row in rows])
    print("Any timm CNN also works as model.name.")
    for kind, names in ("Attention", ATTENTION), ("Recipes", built_in("recipe")), ("Sweeps", built_in("sweep")):
        print(f"{kind}: {', '.join(names)}")


def metrics(metrics: Mapping[str, float]) -> None:
    print_table(["metric", "value"], sorted(metrics.items()))


def plan(plan: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        return _json(plan)
    if trials := plan["trials"]:
        print_table(list(trials[0]), [[as_text(value) for value in row.values()] for row in trials])
    print(f"Trials to train: {plan['to_train']}", *plan["placement"], sep="; ", end=".\n")
    if plan["to_train"]:
        print(f"About {timedelta(seconds=plan['seconds'])}, estimated from steps timed on this machine.")
    if problems := plan.get("cuda_graph"):
        for name, problem in problems.items():
            if problem:
                print(f"{name} will train eagerly, without a CUDA graph: {problem}.")
        print(
            f"Trials that will be captured as a CUDA graph: {list(problems.values()).count(None)} of {len(problems)}."
        )


def sweep(results: Results, as_json: bool = False) -> None:
    if as_json:
        _json([row.flat() for row in results.rows])
    else:
        results.print()
    say(f"Every trial's figures are in {results.folder.path(RESULTS)}")
    if results.failed:
        raise RunError(
            f"{len(results.failed)} of {len(results.rows)} trials failed. The same command tries them again."
        )


def status(results: Results, as_json: bool) -> None:
    if as_json:
        return _json([row.flat() | {"done": row.status.done} for row in results.rows])
    metric = results.sweep.metric
    rows = [
        [
            row.run.folder.name,
            row.status.state,
            f"{row.status.done:.0%}",
            row.status.metrics.get(metric),
            row.status.error,
        ]
        for row in results.rows
    ]
    print_table(["run", "status", "done", metric, "problem"], rows)


def scored(scored: "Scored | ScoredSweep", as_json: bool) -> None:
    from leafgrid.trainer.inference import Scored

    if not isinstance(scored, Scored):
        for caution in scored.cautions():
            say(caution)
        return _json(scored.flat()) if as_json else scored.print()
    if scored.copies_left_out:
        say(f"Left out {scored.copies_left_out} photos that are copies of the model's training photos.")
    if scored.unknown_left_out:
        say(f"Left out {scored.unknown_left_out} labels of classes that the model does not have.")
    if scored.leaky:
        say("These figures are leaky: --keep-splits left copies of training photos among those evaluated.")
    if as_json:
        return _json(scored.flat())
    scores = scored.scores
    print_table(["metric", "value"], [(f"{scored.split}/photos", scored.photos), *scores.flat(scored.split).items()])
    _grid("class", scores.per_class)
    if scored.slices:
        _grid("slice", {name: each.metrics for name, each in scored.slices.items()})
    if len(scores.confusion) <= _MOST_CLASSES_IN_A_MATRIX:
        names = [*scores.per_class, "background"][: len(scores.confusion)]
        rows = [[f"{n + 1} {names[n]}", *counts] for n, counts in enumerate(scores.confusion)]
        print_table(["true \\ predicted", *(str(n + 1) for n in range(len(names)))], rows)


def checks(checks: "list[Check]", as_json: bool) -> None:
    if as_json:
        _json([asdict(each) for each in checks])
    else:
        rows = [[each.name, each.where, "ok" if each.ok else "FAILED", each.detail] for each in checks]
        print_table(["check", "where", "result", "detail"], rows)
    if failed := sum(not each.ok for each in checks):
        raise RunError(f"{failed} of {len(checks)} checks failed.")


def _grid(corner: str, rows: Mapping[str, Mapping[str, float]]) -> None:
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    print_table([corner, *columns], [[name, *map(row.get, columns)] for name, row in rows.items()])


def predictions(predictions: Iterable["Prediction"], as_json: bool) -> None:
    unreadable = 0
    for each in predictions:
        if each.error:
            unreadable += 1
            say(f"{each.path}: {each.error}")
        elif as_json:
            found = {"label": each.label, "scores": each.scores}
            _json({"path": each.path} | (found if each.boxes is None else {"boxes": list(map(vars, each.boxes))}))
        elif each.scores is not None:
            print(each.path, each.label or "(unsure)", number(max(each.scores.values())), sep="\t")
        elif not each.boxes:
            print(each.path, "(no lesion)", sep="\t")
        else:
            for box in each.boxes:
                print(each.path, box.label, number(box.score), *(f"{edge:.0f}" for edge in box.xyxy), sep="\t")
    if unreadable:
        raise UserError(f"{unreadable} of the photos could not be read. The others were predicted.")
