"""`export`."""

import posixpath

from leafgrid.errors import UserError
from leafgrid.launch.files import Location
from leafgrid.launch.inference import open_run
from leafgrid.storage import Folder

ONNX = "model.onnx"


def export(run: Location, out: Location | None = None) -> str:
    """Writes a run's best weights as ONNX, by default to `model.onnx` in its folder. Returns the file's path."""
    opened = open_run(run)
    target = opened.folder / ONNX if out is None else Folder.at(out)
    if not target.name.lower().endswith(".onnx") or target.fs.isdir(target.url):
        raise UserError(f"--out {out} must name a file that ends in .onnx.")
    if target.local and not next(path for path in target.local.parents if path.exists()).is_dir():
        raise UserError(f"--out {out} cannot be made, because a part of that path is a file.")

    from leafgrid.trainer.export import export_run
    from leafgrid.trainer.inference import Trained

    Folder(posixpath.dirname(target.url)).write(target.name, export_run(Trained(opened)))
    return target.url
