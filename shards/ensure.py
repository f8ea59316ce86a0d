"""Open any data as a packed set, packing it on first use.

The cache has a folder for each source and way of splitting it, and in that a packed set for each state of the source
and options. A set is never changed, since a job may be reading it; each new one continues the history of the latest.
"""

import hashlib
import json
from pathlib import Path

from filelock import FileLock

from leafgrid.errors import UserError
from leafgrid.shards import workspace
from leafgrid.shards.history import HISTORY, History
from leafgrid.shards.options import PackOptions
from leafgrid.shards.pack import DEFAULTS, Job
from leafgrid.shards.packed import MANIFEST, PackedSet
from leafgrid.shards.parallel import Progress
from leafgrid.storage import Folder, cache_root


def ensure_packed(
    data: str | Path | Folder,
    options: PackOptions = DEFAULTS,
    *,
    progress: Progress | None = None,
    whole: bool = False,
) -> PackedSet:
    """With `whole`, the source's own splits are kept exactly, and a source without any becomes one `test` split."""
    folder = Folder.at(data)
    if folder.local is None or is_packed(folder.local):
        return PackedSet.open(folder)
    job = Job.scan([folder.local], options, whole)
    key = hashlib.sha256(json.dumps([folder.url, options.for_splitting, whole]).encode()).hexdigest()[:16]
    lineage = Folder.at(cache_root() / "packed" / key)
    out = lineage / job.inputs[:16]
    try:
        Path(lineage.url).parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{lineage.url}.lock").acquire()
    except OSError as error:
        raise UserError(f"Cannot write to {cache_root()}: {error.strerror}. Set LEAFGRID_CACHE to a folder.") from None
    with lock:
        packed = workspace.existing(out)
        if packed is None or not job.is_done(packed):
            histories = sorted(Path(lineage.url).glob(f"*/{HISTORY}"), key=lambda path: path.stat().st_mtime_ns)
            history = History.read(Folder.at(histories[-1].parent) if histories and not whole else None)
            packed = job.run(out, history, map_fn=None, progress=progress)
        return packed


def is_packed(path: Path) -> bool:
    """Whether `path` is a packed set, or what is left of one. Other tools write a `manifest.json` too."""
    if (path / workspace.UNFINISHED).exists() or any(path.glob("*.index.npy")):
        return True
    return (path / MANIFEST).is_file() and b'"fingerprint"' in (path / MANIFEST).read_bytes()
