"""For processes that are leafgrid's own: the command, Ray's driver and its actors."""

import atexit
import gc
import sys


def collect_garbage_rarely() -> None:
    """Importing torch and Ray makes a million lasting objects, and going over them takes a third of start and exit."""
    gc.set_threshold(10_000, 50, 100)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # It would print each of its objects as a leak.
        gc.freeze()
