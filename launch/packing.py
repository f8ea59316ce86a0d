"""`pack`, `inspect` and `unpack`, and packing on first use for the commands that take `--data`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.progress import Progress

from leafgrid.cluster import connect
from leafgrid.errors import UserError
from leafgrid.launch.console import messages, say
from leafgrid.launch.files import Location, Overrides, load_recipe, read_overrides
from leafgrid.shards import ensure, report
from leafgrid.shards import pack as packer
from leafgrid.shards.options import PackOptions as PackOptions
from leafgrid.shards.packed import PackedSet
from leafgrid.storage import Folder, is_url

_PICTURED = {"classify": "incept-ema-densenet", "detect": "yolov5-cbam-c3tr"}


def pack(
    sources: Location | Sequence[Location],
    out: Location,
    options: PackOptions | None = None,
    *,
    address: str | None = None,
) -> PackedSet:
    """Packs labelled photos into WebDataset shards. With `address`, a Ray cluster decodes them."""
    paths = [sources] if isinstance(sources, str) or not isinstance(sources, Sequence) else sources
    with _progress() as (progress, _), connect.joined(address) if address else contextlib.nullcontext():
        map_fn = connect.cluster_map if address else None
        return packer.pack(
            list(map(str, paths)), Folder.at(out), options or PackOptions(), map_fn=map_fn, progress=progress
        )


def inspect(
    data: Location,
    overrides: Overrides = (),
    *,
    options: PackOptions | None = None,
    picture: Location | None = None,
    recipe: Location | None = None,
) -> dict[str, Any]:
    """Counts by class and split, box sizes, copies and problems. `picture` gets a batch as `recipe` augments it."""
    if picture is not None and Path(picture).suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"--picture {picture} must end in .png or .jpg.")
    changes = read_overrides(overrides)
    packed = open_data(data, options or PackOptions())
    if picture is not None:
        from leafgrid.shards.draw import draw_batch

        Path(picture).parent.mkdir(parents=True, exist_ok=True)
        draw_batch(packed, load_recipe(recipe or _PICTURED[packed.manifest.task]).updated(changes), Path(picture))
    return report.summary(packed)


def unpack(data: Location, out: Location, layout: str | None = None, *, options: PackOptions | None = None) -> None:
    """Writes the cleaned splits out for other tools: by default as class folders, or for boxes as YOLO."""
    from leafgrid.shards.unpack import unpack as write_out

    packed = open_data(data, options or PackOptions())
    write_out(packed, Path(out), layout or ("yolo" if packed.manifest.task == "detect" else "folders"))


def is_packed(data: Folder) -> bool:
    return is_url(data.url) or ensure.is_packed(Path(data.url))


def open_data(data: Location, options: PackOptions, *, whole: bool = False) -> PackedSet:
    """Says what was packed, if anything had to be."""
    with _progress() as (progress, stages):
        packed = ensure.ensure_packed(str(data), options, progress=progress, whole=whole)
    for line in report.describe(packed) if stages else ():
        say(line)
    return packed


def tell_caveats(packed: PackedSet) -> None:
    if packed.manifest.synthetic:
        say("These figures are for synthetic leaves, and say nothing about real ones.")
    if packed.manifest.leaky:
        say("These figures are leaky: --keep-splits left copies of training photos among those evaluated.")


@contextlib.contextmanager
def _progress() -> Iterator[tuple[Callable[[str, int, int], None], dict[str, Any]]]:
    stages: dict[str, Any] = {}
    with Progress(console=messages, transient=True, disable=not messages.is_terminal) as bars:

        def advance(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(stage)
            bars.update(stages[stage], completed=done, total=total)

        yield advance, stages
