"""Ending a process that started Ray. Nothing of Ray's is worth keeping, and its own shutdown takes seconds."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import NoReturn

import psutil


def leave(directory: Path, status: int) -> NoReturn:
    """Kills every descendant, removes `directory`, and exits."""
    while children := [child for child in psutil.Process().children(recursive=True) if _alive(child)]:
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(status)


def _alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
