"""Reads a `Measurement` from the files of a contender that has finished."""

import json
from itertools import pairwise

import accuracy
import common
from gpu_schedule import Measurement


def read_epoch_seconds(contender):
    """The wall time of each epoch after the skipped ones."""
    if (checkpoint := contender.metrics_path.with_name("checkpoint.json")).exists():
        elapsed = json.loads(checkpoint.read_text())["epoch_end_seconds"]
    else:
        elapsed = [row["train/elapsed_seconds"] for row in common.epochs_of(contender.metrics_path.parent)]
    skipped_count = contender.timing.skipped_epoch_count
    seconds = [end - start for start, end in pairwise(elapsed[skipped_count - 1 :])]
    # A row that was written late can put the suspension into these epochs, which then exceed the time run alone.
    while sum(seconds) > contender.timing.wall_seconds - contender.timing.shared_seconds:
        seconds.pop(0)
    if not seconds or min(seconds) <= 0:
        raise ValueError(f"train/elapsed_seconds={elapsed} has no valid epoch times after epoch {skipped_count}.")
    return seconds


def describe_leafgrid_result(result):
    fraction = f"{result['train/graph_fraction']:.2f}" if "train/graph_fraction" in result else "not reported"
    return f"graph_fraction {fraction}, micro-batch {result['train/batchnorm_batch']:.0f}"


def read_peer_epochs(contender):
    return Measurement(read_epoch_seconds(contender))


def read_leafgrid_epochs(contender):
    details = describe_leafgrid_result(common.read_result(contender.output_directory))
    return Measurement(read_epoch_seconds(contender), details)


def read_reference_epochs(contender):
    """time_graph.py reports only totals, so this is the mean of all epochs, including the first."""
    lines = [line for line in contender.log_path.read_text().splitlines() if line.startswith('{"recipe"')]
    (result,) = map(json.loads, lines)
    if "error" in result:
        raise RuntimeError("time_graph.py reported an error")
    seconds = result["wall_s"] - result["load_s"] - result["build_s"] - result["warmup_and_capture_s"]
    details = f"mean of all epochs, no checkpoints, validation {result['evaluation_s']} s in total"
    return Measurement([seconds / result["settings"]["train.epochs"]], details)


def read_leafgrid_accuracy(contender):
    result = common.read_result(contender.output_directory)
    return Measurement([contender.timing.wall_seconds], describe_leafgrid_result(result), result["val/accuracy"])


def read_timm_accuracy(contender):
    best_accuracy = accuracy.read_timm_accuracy(contender.output_directory)
    return Measurement([contender.timing.wall_seconds], accuracy=best_accuracy)


def read_grid(contender):
    """The accuracy is the mean over the trials of each one's best epoch."""
    directories = [path.parent for path in contender.output_directory.glob("**/metrics.jsonl")]
    if len(directories) != contender.trial_count:
        raise ValueError(f"Expected {contender.trial_count} trials, found {len(directories)}.")
    best = [max(row["val/accuracy"] for row in common.epochs_of(directory)) for directory in directories]
    details = ""
    if contender.role == "leafgrid":
        results = map(common.read_result, directories)
        lowest = min(results, key=lambda result: result.get("train/graph_fraction", 0))
        details = f"lowest {describe_leafgrid_result(lowest)}"
    return Measurement([contender.timing.wall_seconds], details, sum(best) / len(best))
