"""One writer per run folder, on any store whose listings show a file once it is written.

A claimant writes a lease file of its own and then lists the folder. It holds the lease if no other is live; two that
see each other both withdraw and try again. A lease is live until it expires, or its process is seen to be dead.
"""

import contextlib
import json
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import psutil

from leafgrid.errors import RunError, UserError
from leafgrid.storage import Folder

LIFETIME_SECONDS = 60
PREFIX = "lease-"


class Busy(UserError):
    """Another process is writing to the run folder."""


def holders(folder: Folder) -> dict[str, str]:
    """The live leases: file name to a description of the holder."""
    live = {}
    for name in _leases(folder):
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            lease = json.loads(folder.read(name))
            if lease["host"] == socket.gethostname():
                process = psutil.Process(lease["pid"])
                if process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - lease["started"]) > 2:
                    continue
            if lease["expires"] > time.time():
                live[name] = f"process {lease['pid']} on {lease['host']}"
    return live


def check_free(folder: Folder) -> None:
    if others := holders(folder):
        raise Busy(f"{folder} is being trained by {next(iter(others.values()))}. Wait for it, or use `leafgrid stop`.")


def confirm(folder: Folder, lease: str) -> None:
    """Call before each commit: a writer that stalled past its lease must not overwrite its successor."""
    if not folder.exists(lease):
        raise RunError(f"Another process has taken over {folder}.")


def new_name() -> str:
    return f"{PREFIX}{uuid.uuid4().hex}.json"


@contextlib.contextmanager
def hold(folder: Folder, name: str | None = None) -> Iterator[str]:
    """Yields the lease's name, and renews it until the block ends. Removing that file revokes it."""
    name = name or new_name()
    _acquire(folder, name)
    released = threading.Event()

    def keep() -> None:
        while not released.wait(LIFETIME_SECONDS / 8):
            with contextlib.suppress(Exception):  # The store may be back before the lease expires.
                confirm(folder, name)
                _write(folder, name)

    keeper = threading.Thread(target=keep, name="lease", daemon=True)
    keeper.start()
    try:
        yield name
    finally:
        released.set()
        keeper.join()
        with contextlib.suppress(Exception):  # Then it expires.
            folder.remove(name)


def _acquire(folder: Folder, name: str) -> None:
    while True:
        check_free(folder)
        expired = _leases(folder)
        _write(folder, name)
        if holders(folder).keys() == {name}:
            for other in expired:
                folder.remove(other)
            return
        folder.remove(name)
        time.sleep(random.SystemRandom().uniform(0, 0.3))


def _leases(folder: Folder) -> list[str]:
    return [name for name in folder.names() if name.startswith(PREFIX)]


def _write(folder: Folder, name: str) -> None:
    holder = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
    folder.write(name, json.dumps(holder | {"expires": time.time() + LIFETIME_SECONDS}))
