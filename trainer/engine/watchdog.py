"""Naming a hung rank. Its peers would wait in a collective until a timeout that does not say who was missing."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from leafgrid.trainer import lease
from leafgrid.trainer.engine.distributed import Group
from leafgrid.trainer.runs import Run

_ROLL_CALL_SECONDS = 5


@contextlib.contextmanager
def watched(run: Run, group: Group, held: str, patience: float) -> Iterator[None]:
    """If this rank makes no progress for `patience` seconds, fails the run and ends the process."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(min(1, patience / 4)):
            if time.monotonic() - group.pulse.time > patience:
                try:
                    lease.confirm(run.folder, held)
                    _roll_call(run, group, patience)
                finally:
                    os._exit(1)

    group.pulse.beat()
    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _roll_call(run: Run, group: Group, patience: float) -> None:
    """Through the run folder, since the rendezvous may live in the hung process."""
    run.write_json(f"stalled-{group.rank}.json", group.pulse.collectives)
    time.sleep(_ROLL_CALL_SECONDS)
    reached = [run.json(f"stalled-{rank}.json") for rank in range(group.size)]
    hung = [rank for rank, count in enumerate(reached) if count is None or count < max(n or 0 for n in reached)]
    who = ", ".join(f"{rank} on {group.hosts[rank]}" for rank in hung)
    cause = f"Rank {who} hung" if hung else "All ranks hung in the same collective, which points to the network"
    run.fail(f"{cause}: no progress for {patience / 60:g} minutes (cluster.patience_minutes).")
    time.sleep(1)  # The first process to end brings down the others.
