"""A user's own attention blocks, models, optimizers and schedules: a Python file that adds to the registries.

A run folder keeps a copy of its plugin as a record. That copy is never run unasked, since the folder may have come
from anyone: a trained run loads only code that this user has trained with or trusted, found by its digest.
"""

import hashlib
import linecache
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from leafgrid.errors import UserError
from leafgrid.storage import Folder, cache_root
from leafgrid.trainer import runs
from leafgrid.trainer.runs import Run

_active: str | None = None
_replaced: list[tuple[dict[str, Any], dict[str, Any]]] = []  # each registry, and what it held before the plugin


def read(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"plugin={path} cannot be read as a Python file: {error}") from None


def trust(source: str) -> None:
    _trusted().write(f"{digest(source)}.py", source)


def digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


def activate(source: str | None, name: str | None = None) -> None:
    """Makes `source` the one plugin in force, in place of the last. `name` is for error messages."""
    global _active
    if source == _active:
        return
    from leafgrid.models.attention import ATTENTION
    from leafgrid.models.registry import MODELS
    from leafgrid.trainer.optim import OPTIMIZERS, SCHEDULES

    while _replaced:
        registry, before = _replaced.pop()
        registry.clear()
        registry.update(before)
    _active = source
    if source is None:
        return
    registries: tuple[dict[str, Any], ...] = (ATTENTION, MODELS, OPTIMIZERS, SCHEDULES)
    _replaced.extend((registry, dict(registry)) for registry in registries)
    name = name or runs.PLUGIN
    module = sys.modules["leafgrid_plugin"] = types.ModuleType("leafgrid_plugin")
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    try:
        exec(compile(source, name, "exec"), vars(module))
    except Exception as error:
        activate(None)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == name]
        where = f"{name}, line {lines[-1]}" if lines else name
        raise UserError(f"The plugin {where}: {runs.describe_error(error)}") from error


def trusted_source(run: Run) -> str | None:
    """The plugin that the run was made with, if any."""
    wanted = run.record().identity.get("plugin")
    if wanted and f"{wanted}.py" not in _trusted().names():
        raise UserError(
            f"{run.folder} was trained with a plugin, which is code. Read {run.folder.path(runs.PLUGIN)}, "
            "and if you trust it, run `leafgrid trust` on the folder."
        )
    return _trusted().read(f"{wanted}.py").decode() if wanted else None


def _trusted() -> Folder:
    return Folder.at(cache_root() / "plugins")
