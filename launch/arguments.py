"""The command-line arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from leafgrid.errors import UserError

Data = Annotated[str, Option(help="A packed set (path or URL), or anything that `pack` reads.")]
DataArgument = Annotated[str, Argument(help="A packed set (path or URL), or anything that `pack` reads.")]
RunArgument = Annotated[str, Argument(help="A run folder.")]
Launched = Annotated[str, Argument(metavar="DIR", help="A sweep folder or a run folder.")]
Keys = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Config keys, such as train.epochs=10.")]
Address = Annotated[
    str | None,
    Option(
        help="A running Ray cluster: http://HOST:8265 from outside it, HOST:6379 or auto from a node. "
        "In a batch job, slurm starts one on the job's nodes."
    ),
]
Detach = Annotated[bool, Option("--detach", help="Submit to the cluster as a Ray job, and return.")]
Via = Annotated[str | None, Option("--address", help="Ask this Ray cluster, when only it can see the folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

_PACK_OPTIONS: dict[str, tuple[Any, str]] = {
    "ratios": (str, "train:val:test, for photos without a split.  [default: 7:2:1]"),
    "keep_splits": (bool, "Keep the source's splits even where copies straddle them; results are marked leaky."),
    "max_side": (int, "Shrink photos to this many pixels.  [default: 640]"),
    "layout": (str, "The source's layout, where it is ambiguous."),
    "rename": (list[str], "OLD=NEW renames a class. May be repeated."),
    "group_by": (str, "A tag, or a pattern on the path, that names photos to keep in one split."),
    "folds": (int, "Make this many grouped folds, for data.fold to choose from."),
    "split_seed": (int, "Another seed gives another split.  [default: 0]"),
    "label_column": (str, "The column of a CSV table that holds the label."),
    "box_frame": (str, "Whether boxes were drawn on the upright or the stored photo, where EXIF turns it."),
    "max_loss": (float, "The share of photos, and of labels, that may be bad.  [default: 0.05]"),
}


def with_pack_options(*without: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command `pack`'s options. Its parameter `options` gets them as `PackOptions`, or else None."""
    offered = {name: entry for name, entry in _PACK_OPTIONS.items() if name not in without}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            given = {name: value for name in offered if (value := arguments.pop(name)) is not None}
            command(**arguments, options=_pack_options(given) if given else None)

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[kind | None, Option(f"--{name.replace('_', '-')}", help=text)],
            )
            for name, (kind, text) in offered.items()
        ]
        wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return wrapper

    return decorate


def _pack_options(given: dict[str, Any]) -> Any:
    from leafgrid.shards.options import PackOptions

    renames = {old: new for old, _, new in (pair.partition("=") for pair in given.pop("rename", ()))}
    if "" in renames.values():
        raise UserError("--rename needs a class name on each side, as in --rename Cendar_rust=rust.")
    return PackOptions(renames=renames, seed=given.pop("split_seed", 0), **given)
