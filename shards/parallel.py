"""An ordered, lazy map over all the cores of this machine."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

MapFn = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
Progress = Callable[[str, int, int], None]  # what is being done, how much of it is done, how much there is

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")


def map_on_cores(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    # Unlike multiprocessing, loky neither forks a threaded process nor runs the user's script again.
    import loky

    items = iter(items)
    cores = loky.cpu_count()
    first = list(islice(items, max(cores, 3)))
    if cores == 1 or len(first) < 3:  # Starting workers would take longer than the work.
        yield from map(function, chain(first, items))
        return
    workers = min(cores, len(first))
    pool = loky.ProcessPoolExecutor(workers, initializer=_follow_parent, initargs=(os.getpid(),), env=_ONE_THREAD)
    pending: deque[Any] = deque()
    try:
        for item in chain(first, items):
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(kill_workers=bool(pending))


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end when it does: after `kill -9` a worker would wait on its pipe for ever."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
