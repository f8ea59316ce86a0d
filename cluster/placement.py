"""How many trials run at once, and what each of their workers gets."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from leafgrid.config import Config
from leafgrid.errors import UserError

# What a worker needs beside its tensors: the libraries in RAM, or CUDA's context and workspaces on a GPU.
_PROCESS_BYTES = 1.5 * 2**30
_USABLE_SHARE = 0.8
_MOST_PER_GPU = 4


@dataclass(frozen=True)
class Node:
    cores: int
    gpus: int
    memory: float  # bytes for training: of one GPU if it has any, or else of RAM


@dataclass(frozen=True)
class Placement:
    concurrent: int
    least: int  # workers per trial
    most: int
    cores: int  # per worker
    gpus: float  # per worker

    def __str__(self) -> str:
        workers = f"{self.least} to {self.most}" if self.least < self.most else self.most
        device = f"{self.gpus:.2g} GPU and " if self.gpus else ""
        return f"{self.concurrent} at a time, each on {workers} x ({device}{self.cores} CPU)"

    def workers_on(self, cores: float, gpus: float) -> int:
        return int(min(cores // self.cores, gpus / self.gpus + 1e-3 if self.gpus else cores))


def this_machine() -> Node:
    """As far as this process may use it: Slurm does not bind a job to its cores on every cluster."""
    import loky

    from leafgrid.trainer.engine.distributed import gpu_memories

    cores = loky.cpu_count()  # within the affinity mask and a container's quota
    cores = min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)))
    gpus = gpu_memories()
    limits = [
        psutil.virtual_memory().available,
        int(os.environ.get("SLURM_MEM_PER_NODE") or int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * cores) * 2**20,
    ]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return Node(cores, len(gpus), min(gpus or filter(None, limits)))


def by_workers(configs: Sequence[Config]) -> list[list[int]]:
    """Positions in `configs`, grouped by `cluster.workers`. Each group is placed, and run, on its own."""
    kinds = dict.fromkeys(config.cluster.workers for config in configs)
    return [[number for number, config in enumerate(configs) if config.cluster.workers == kind] for kind in kinds]


def check_fits(configs: Sequence[Config], nodes: Sequence[Node]) -> None:
    """Ray would wait for ever for a trial that can never fit."""
    nodes = _working(nodes)
    workers = max(config.cluster.least for config in configs)
    if workers > (devices := sum(min(node.cores, node.gpus or node.cores) for node in nodes)):
        cores, gpus = sum(node.cores for node in nodes), sum(node.gpus for node in nodes)
        raise UserError(
            f"cluster.workers={workers} cannot fit on {cores} cores and {gpus or 'no'} GPUs. "
            f"Set cluster.workers={devices} or fewer."
        )


def place(configs: Sequence[Config], nodes: Sequence[Node], trials: int, step_bytes: int) -> Placement:
    """For `trials` trials like `configs`, all of one `cluster.workers`, whose largest step takes `step_bytes`."""
    check_fits(configs, nodes)
    nodes, asked = _working(nodes), configs[0].cluster

    def slots(node: Node) -> int:
        fitting = max(1, int(node.memory * _USABLE_SHARE // (_PROCESS_BYTES + step_bytes)))  # one, if it is unknown
        if not node.gpus:
            return node.cores if asked.concurrent or asked.most > 1 else min(node.cores, fitting)
        # Whole trials can share a GPU, but two ranks of one NCCL group cannot.
        sharing = 1 if asked.most > 1 else asked.concurrent or min(fitting, _MOST_PER_GPU)
        return min(node.cores, node.gpus * sharing)

    total = sum(map(slots, nodes))
    most = min(asked.most, total)
    concurrent = min(total // most, trials, asked.concurrent or trials)

    def busy(node: Node) -> int:
        """A node's part of the workers; all of one trial's where they fit, so that they can stay together."""
        return max(-(-slots(node) * concurrent * most // total), min(most, slots(node)))

    cores = min(node.cores // busy(node) for node in nodes)
    gpus = 1 / max(-(-busy(node) // node.gpus) for node in nodes) if nodes[0].gpus else 0
    return Placement(concurrent, asked.least, most, cores, int(gpus * 1000) / 1000)


def _working(nodes: Sequence[Node]) -> list[Node]:
    """Where there are GPUs, only their nodes train."""
    return [node for node in nodes if node.gpus and node.cores] or [node for node in nodes if node.cores]
