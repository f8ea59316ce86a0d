"""Prints the measurements of `gpu_check.py`."""

from statistics import mean

from common import table_head, table_row


def format_outcome(contender):
    """The mean with its range, or why there is no measurement."""
    if (measurement := contender.measurement) is None:
        return contender.status
    seconds = measurement.seconds
    text = f"{mean(seconds):.3f}" + (f" ({min(seconds):.3f} to {max(seconds):.3f})" if len(seconds) > 1 else "")
    return text if measurement.accuracy is None else f"{text}, accuracy {measurement.accuracy:.3f}"


def print_contender(contender):
    parts = [format_outcome(contender)]
    if measurement := contender.measurement:
        timing = contender.timing
        shared = f", {timing.shared_seconds:.0f} s of it in the shared warm-up" if timing.shared_seconds else ""
        parts += [f"{len(measurement.seconds)} epochs timed"] if len(measurement.seconds) > 1 else []
        parts += [f"wall {timing.wall_seconds:.1f} s{shared}", measurement.details]
    print(f"{contender.row_name}, {contender.name}: {'; '.join(filter(None, parts))}")


def format_ratios(row):
    """The fastest measured peer's time over that of each leafgrid contender."""
    measured = [contender for contender in row.contenders if contender.measurement]
    peers = [contender for contender in measured if contender.role == "peer"]
    if not peers:
        return "not run"
    best_peer = min(peers, key=lambda peer: mean(peer.measurement.seconds))
    ratios = [
        f"{contender.name} **{mean(best_peer.measurement.seconds) / mean(contender.measurement.seconds):.2f}x**"
        for contender in measured
        if contender.role == "leafgrid"
    ]
    return f"{', '.join(ratios)}, against {best_peer.name}" if ratios else "not run"


def print_row(row):
    outcomes = "; ".join(f"{contender.name}: {format_outcome(contender)}" for contender in row.contenders)
    outcomes = f"not run: {row.skip_reason}" if row.skip_reason else outcomes
    table_row(row.name, row.description, outcomes, format_ratios(row), f"{row.target_ratio}x")


def print_table(rows):
    print()
    table_head("row", "measures", "mean (range)", "speedup over the fastest measured peer", "target")
    for row in rows:
        print_row(row)
