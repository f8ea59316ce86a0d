"""The `leafgrid` command: each subcommand calls its function in `leafgrid.launch` and prints what that returns."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from leafgrid import launch
from leafgrid.errors import Interrupted, RunError, UserError
from leafgrid.launch.arguments import (
    Address,
    Data,
    DataArgument,
    Detach,
    Json,
    Keys,
    Launched,
    RunArgument,
    Via,
    with_pack_options,
)
from leafgrid.startup import collect_garbage_rarely

app = typer.Typer(
    help="From a folder of leaf photos to an ablation table.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


class _Lazy:
    """`printing` imports rich and numpy, which `--help` should not wait for."""

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("leafgrid.launch.printing"), name)


if TYPE_CHECKING:
    from leafgrid.launch import printing
else:
    printing = _Lazy()


@app.command()
def demo(
    out: Annotated[str, Option(help="Where the leaves and runs go.")] = "leafgrid-demo",
    task: Annotated[str, Option(help="classify or detect.")] = "classify",
) -> None:
    """Run a small sweep on synthetic leaves."""
    printing.sweep(launch.demo(out, task))


@app.command()
@with_pack_options()
def pack(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Folders or archives of labelled photos.")],
    out: Annotated[str, Argument(help="The packed set: a path or URL.")],
    address: Address = None,
    options: Any = None,
) -> None:
    """Pack labelled photos into WebDataset shards."""
    printing.packed(launch.pack(sources, out, options, address=address))


@app.command()
@with_pack_options()
def inspect(
    data: DataArgument,
    keys: Keys = None,
    picture: Annotated[str | None, Option(help="Save an augmented batch with its labels to this file.")] = None,
    recipe: Annotated[str | None, Option(help="The recipe whose augmentation the picture shows.")] = None,
    json: Json = False,
    options: Any = None,
) -> None:
    """Show a set's classes, splits, boxes, copies and problems."""
    printing.summary(launch.inspect(data, keys or (), options=options, picture=picture, recipe=recipe), json)


@app.command()
@with_pack_options("layout")
def unpack(
    data: DataArgument,
    out: Annotated[str, Argument(help="A new folder.")],
    layout: Annotated[str | None, Option(help="folders, yolo or coco.")] = None,
    options: Any = None,
) -> None:
    """Write the cleaned splits out for other tools."""
    launch.unpack(data, out, layout, options=options)


@app.command()
def models(
    keys: Keys = None,
    classes: Annotated[int | None, Option(min=1, help="[default: 1000, and 80 for detectors]")] = None,
    json: Json = False,
) -> None:
    """List the models with their parameters and FLOPs."""
    printing.models(launch.models(keys or (), classes=classes), json)


@app.command(context_settings={"ignore_unknown_options": True})  # `wandb agent` gives keys as --KEY=VALUE.
@with_pack_options()
def train(
    recipe: Annotated[str, Argument(help="A built-in recipe or a YAML file.")],
    data: Data,
    out: Annotated[str, Option(help="The run folder.")],
    keys: Keys = None,
    address: Address = None,
    detach: Detach = False,
    options: Any = None,
) -> None:
    """Train one model. The same command continues it."""
    if cluster := _job_address(address, detach):
        sys.exit(launch.submit("train", recipe, data, out, keys or (), address=cluster, detach=detach, options=options))
    printing.metrics(launch.train(recipe, data, out, keys or (), options=options, address=address))


@app.command()
@with_pack_options()
def sweep(
    sweep: Annotated[str, Argument(help="A built-in sweep or a YAML file.")],
    data: Data,
    out: Annotated[str, Option(help="The sweep folder.")],
    keys: Keys = None,
    seeds: Annotated[int | None, Option(help="Train each cell with this many seeds.")] = None,
    address: Address = None,
    detach: Detach = False,
    wait: Annotated[bool, Option(help="Whether to wait for trials that another process is training.")] = True,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the trials, placement and time; train nothing.")] = False,
    json: Json = False,
    options: Any = None,
) -> None:
    """Train a grid of models. The same command continues it."""
    what = sweep, data, out, keys or ()
    if cluster := _job_address(address, detach):
        sys.exit(
            launch.submit("sweep", *what, address=cluster, detach=detach, seeds=seeds, options=options, dry_run=dry_run)
        )
    if dry_run:
        printing.plan(launch.plan_sweep(*what, seeds=seeds, options=options, address=address).describe(), json)
    else:
        printing.sweep(launch.sweep(*what, seeds=seeds, options=options, address=address, wait=wait), json)


def _job_address(address: str | None, detach: bool) -> str | None:
    """The cluster to submit to, if the command is not to run in this process."""
    if detach and not address:
        raise UserError("--detach needs the --address of a running Ray cluster.")
    return address if address and (detach or address.startswith("http")) else None


def _relay(address: str | None, *arguments: str) -> None:
    if address:
        sys.exit(import_module("leafgrid.launch.remote").ask(address, arguments))


@app.command()
def status(folder: Launched, address: Via = None, json: Json = False) -> None:
    """Show where a sweep or a run stands."""
    _relay(address, "status", folder, *["--json"] * json)
    printing.status(launch.status(folder), json)


@app.command()
def logs(folder: Launched, address: Via = None) -> None:
    """Print what Ray, DeepSpeed and the trials have logged."""
    _relay(address, "logs", folder)
    sys.stdout.write(launch.logs(folder))


@app.command()
def stop(folder: Launched, address: Via = None) -> None:
    """Ask a sweep or a run to save and stop."""
    _relay(address, "stop", folder)
    print(f"Asked {launch.stop(folder)} running trials to save and stop.", file=sys.stderr)


@app.command()
def trust(folder: Launched) -> None:
    """Allow the plugin in someone else's run to be run."""
    launch.trust(folder)


@app.command()
def sync(
    folder: Launched,
    again: Annotated[bool, Option("--again", help="Also go over the runs that were uploaded before.")] = False,
) -> None:
    """Upload a sweep or a run to W&B. May be repeated while it runs."""
    print(launch.sync(folder, again=again))


@app.command("eval")
@with_pack_options()
def evaluate(
    run: Annotated[str, Argument(help="A run folder, a sweep folder, or a file of another tool's predictions.")],
    data: Data,
    split: Annotated[str | None, Option(help="[default: test, or val if there is none]")] = None,
    by: Annotated[list[str] | None, Option(help="A tag to slice the metrics by. May be repeated.")] = None,
    into: Annotated[str | None, Option(help="The sweep or run whose table the file's scores join.")] = None,
    name: Annotated[str | None, Option(help="The file's name in that table.")] = None,
    seed: Annotated[int | None, Option(min=0, help="The seed whose trials the file is paired with.")] = None,
    fold: Annotated[int | None, Option(min=0, help="The fold that the file was validated on.")] = None,
    annotations: Annotated[str | None, Option(help="The COCO file that defines the ids in COCO results.")] = None,
    json: Json = False,
    options: Any = None,
) -> None:
    """Score a trained model, a whole sweep, or another tool's predictions."""
    of_file: dict[str, Any] = {"into": into, "name": name, "seed": seed, "fold": fold, "annotations": annotations}
    printing.scored(launch.eval(run, data, split, by=by or (), options=options, **of_file), json)


@app.command()
def report(
    folders: Annotated[list[str], Argument(metavar="DIR...", help="Sweep or run folders that share their data.")],
    out: Annotated[str | None, Option(help="The folder for report.html.  [default: the first DIR]")] = None,
) -> None:
    """Write one HTML page, with its tables and figures as files."""
    print(launch.report(*folders, out=out))


@app.command()
def predict(
    run: RunArgument,
    photos: Annotated[list[str], Argument(metavar="PHOTO_OR_FOLDER...")],
    confidence: Annotated[float | None, Option(help="The lowest score to show.  [default: for boxes, best F1]")] = None,
    pictures: Annotated[str | None, Option(help="Save annotated copies in this folder.")] = None,
    tile: Annotated[int | None, Option(help="Also detect in overlapping squares of this many pixels.")] = None,
    json: Json = False,
) -> None:
    """Diagnose photos."""
    printing.predictions(launch.predict(run, *photos, confidence=confidence, pictures=pictures, tile=tile), json)


@app.command()
def export(
    run: RunArgument,
    out: Annotated[str | None, Option(help="The file to write.  [default: RUN/model.onnx]")] = None,
) -> None:
    """Write a trained model as one ONNX file."""
    print(launch.export(run, out))


@app.command()
def doctor(
    address: Address = None,
    data: Annotated[str | None, Option(help="Check that every node can read this.")] = None,
    out: Annotated[str | None, Option(help="Check that every node can write here.")] = None,
    json: Json = False,
) -> None:
    """Check this machine, or every node of a cluster."""
    printing.checks(launch.doctor(address, data, out), json)


@app.command()
def weights(
    sweep_or_recipe: Annotated[str, Argument(help="A built-in name or a YAML file.")], keys: Keys = None
) -> None:
    """Download pretrained weights, for nodes with no network."""
    sys.stdout.writelines(f"{name}\n" for name in launch.weights(sweep_or_recipe, keys or ()))


@app.command()
def template(
    kind: Annotated[str, Argument(help="slurm, slurm-array, kuberay or dockerfile.")],
    arguments: Annotated[list[str] | None, Argument(metavar="-- ARGUMENTS", help="The leafgrid command.")] = None,
    nodes: Annotated[int | None, Option(help="[default: 1]")] = None,
    gpus: Annotated[int | None, Option(help="Per node.  [default: 1]")] = None,
    cpus: Annotated[int | None, Option(help="Per node.  [default: 8 per GPU]")] = None,
    memory: Annotated[int | None, Option(help="GiB per node.  [default: 4 per CPU]")] = None,
    time: Annotated[str | None, Option(help="The time limit, as Slurm writes it.  [default: 4:00:00 on Slurm]")] = None,
    jobs: Annotated[int | None, Option(help="The array's size.  [default: 4]")] = None,
    warning: Annotated[int | None, Option(help="Save this many seconds before the limit.  [default: 180]")] = None,
    name: Annotated[str | None, Option(help="The job's name.  [default: leafgrid]")] = None,
    partition: Annotated[str | None, Option(help="Slurm's partition.")] = None,
    account: Annotated[str | None, Option(help="Slurm's account.")] = None,
    image: Annotated[str | None, Option(help="KubeRay's image.  [default: leafgrid]")] = None,
    volume: Annotated[str | None, Option(help="KubeRay's shared volume claim.  [default: leafgrid]")] = None,
) -> None:
    """Print a Slurm script, a KubeRay RayJob or a Dockerfile."""
    sizes: dict[str, Any] = {"nodes": nodes, "gpus": gpus, "cpus": cpus, "memory": memory, "time": time, "jobs": jobs}
    names: dict[str, Any] = {"name": name, "partition": partition, "account": account, "image": image, "volume": volume}
    sys.stdout.write(launch.template(kind, arguments or (), warning=warning, **sizes, **names))


def main() -> None:
    collect_garbage_rarely()
    try:
        app()
    except (UserError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError | PermissionError) else 1)
    except Interrupted as stop:
        print(str(stop) or "Stopped. The same command continues from here.", file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL)
