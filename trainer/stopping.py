"""Asynchronous successive halving (Li et al., 2020), decided by each trial for itself.

The rungs are files in the sweep folder, so they hold across launches and across independent jobs, and no trial is
killed from outside, which can leave Ray Train's workers holding their resources.
"""

import json

import numpy as np

from leafgrid.storage import Folder
from leafgrid.trainer.runs import Metrics, Stopping


def outclassed(rule: Stopping, run: str, history: list[Metrics]) -> bool:
    """At a rung, whether the run is outside the best 1/eta of those that reached it. Asking again gives the same."""
    if len(history) not in rule.rungs:
        return False
    rung = Folder(rule.folder) / str(len(history))
    scores = [row[rule.metric] * (1 if rule.maximize else -1) for row in history if rule.metric in row]
    if not scores:
        return False
    entries = {name: json.loads(rung.read(name)) for name in rung.names() if not name.startswith(".")}
    if run not in entries:
        cutoff = np.quantile([max(scores), *(entry["score"] for entry in entries.values())], 1 - 1 / rule.eta)
        entries[run] = {"score": max(scores), "stopped": bool(max(scores) < cutoff)}
        rung.write(run, json.dumps(entries[run]))
    return bool(entries[run]["stopped"])
