"""`doctor`'s checks of nodes. Run as a module, it is one rank of the all-reduce."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from leafgrid.cluster import connect, nodes, slurm
from leafgrid.cluster.placement import Node, this_machine
from leafgrid.errors import RunError, UserError
from leafgrid.storage import Folder, scratch_root

_LOOPBACK = "127.0.0.1"
_REDUCE_SECONDS = 100
_REDUCED_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Check:
    name: str
    where: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class _Host:
    """`id` is Ray's, and empty without Ray."""

    id: str
    name: str
    ip: str
    cores: int
    gpus: int


_Everywhere = Callable[..., list[tuple[_Host, Any]]]


def check(address: str | None, data: str | None, out: str | None) -> list[Check]:
    """Of the nodes at `address`, or of this machine. A cluster that cannot be joined is a failed check."""
    if address is None:
        return _check(_here, data, out)
    try:
        with contextlib.ExitStack() as stack:
            joinable = address
            if address == slurm.ADDRESS:
                log = stack.enter_context(tempfile.NamedTemporaryFile(dir=scratch_root()))
                joinable = stack.enter_context(slurm.cluster(Path(log.name)))
            stack.enter_context(connect.joined(joinable))
            return _check(_on_ray, data, out)
    except (UserError, RunError) as error:
        return [Check("cluster", address, False, str(error))]


def _here(function: Callable[..., Any], *arguments: Any) -> list[tuple[_Host, Any]]:
    node = this_machine()
    return [(_Host("", socket.gethostname(), _LOOPBACK, node.cores, node.gpus), function(*arguments))]


def _on_ray(function: Callable[..., Any], *arguments: Any) -> list[tuple[_Host, Any]]:
    def host(node: dict[str, Any]) -> _Host:
        cores, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        return _Host(node["NodeID"], node["NodeManagerHostname"], node["NodeManagerAddress"], cores, gpus)

    found = [(host(node), result) for node, result in nodes.on_every_node(function, *arguments)]
    if not found:
        raise UserError("The Ray cluster has no node with a CPU to train on. Start one, or let it scale up.")
    return sorted(found, key=lambda pair: pair[0].name)


def _check(everywhere: _Everywhere, data: str | None, out: str | None) -> list[Check]:
    checks: list[Check] = []
    with _marked(out) as marker:
        seen = everywhere(_examine, data, marker)
    for host, (versions, gpus, paths) in seen:
        facts = nodes.Facts(host.name, Node(host.cores, host.gpus, 0), versions, {})
        wrong = nodes.problems([facts])
        wrong += [f"Install {name}." for name, each in versions.items() if each == "absent" and name != "wandb"]
        listed = ", ".join(f"{name} {each}" for name, each in versions.items())
        checks.append(Check("versions", host.name, not wrong, " ".join(wrong) or listed))
        devices = f"{host.cores} CPU, {', '.join(gpus) or 'no GPU that torch can use'}"
        if missing := len(gpus) < host.gpus:
            devices += f", but Ray offers {host.gpus}. Check the NVIDIA driver, and that torch is a CUDA build."
        checks.append(Check("devices", host.name, not missing, devices))
        checks += [Check(name, host.name, *verdict) for name, verdict in paths.items()]
    return [*checks, _all_reduce(everywhere, [host for host, _ in seen])]


@dataclass(frozen=True)
class _Marker:
    """A file that the caller wrote, by which a node tells the caller's folder from its own of the same name."""

    folder: Folder
    name: str
    problem: str | None


@contextlib.contextmanager
def _marked(out: str | None) -> Iterator[_Marker | None]:
    if out is None:
        yield None
        return
    with contextlib.ExitStack() as stack:
        try:
            marker = _Marker(*stack.enter_context(Folder.at(out).marked()), None)
        except Exception as error:  # Each store has errors of its own.
            marker = _Marker(Folder.at(out), "", f"On {socket.gethostname()}: {error}")
        yield marker


def _examine(data: str | None, marker: _Marker | None) -> tuple[dict[str, str], list[str], dict[str, tuple[bool, str]]]:
    import torch

    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
    probes: dict[str, Callable[[], str]] = {"data": partial(_read, data)} if data else {}
    if marker:
        probes["output"] = partial(_write, marker)
    paths = {}
    for name, probe in probes.items():
        try:
            paths[name] = True, probe()
        except Exception as error:
            paths[name] = False, str(error)
    gpus = [f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards]
    return nodes.local_facts((), False)[0], gpus, paths


def _read(data: str) -> str:
    source = Folder.at(data)
    if source.fs.isfile(source.url):
        files: Iterator[str] = iter([source.url])
    else:
        files = (f"{root}/{name}" for root, _, names in source.fs.walk(source.url) for name in names)
    if (first := next(files, None)) is None:
        raise UserError(f"{source} is missing here, or shows no file. Use a shared path or a URL.")
    source.fs.cat_file(first, start=0, end=1)
    return f"read from {source}"


def _write(marker: _Marker) -> str:
    if marker.problem:
        raise UserError(marker.problem)
    if not marker.folder.exists(marker.name):
        raise UserError(f"{marker.folder} is not shared with this node. Use a shared path or a URL.")
    marker.folder.write(name := f"{marker.name}-{uuid.uuid4().hex}", "leafgrid")
    marker.folder.remove(name)
    return f"wrote to {marker.folder}"


def _all_reduce(everywhere: _Everywhere, hosts: Sequence[_Host]) -> Check:
    """A rank on each GPU, or else on each node; two on a lone CPU node, so that something is sent."""
    from leafgrid.trainer.engine.distributed import serve_store

    gpus = any(host.gpus for host in hosts)
    seats = [(host, n) for host in hosts for n in range(host.gpus if gpus else 1 if len(hosts) > 1 else 2)]
    ip = connect.import_ray().util.get_node_ip_address() if hosts[0].id else _LOOPBACK
    with tempfile.TemporaryDirectory(dir=scratch_root()) as directory:
        store = None if ip == _LOOPBACK else serve_store(ip)  # TCPStore would ask DNS for the name of loopback.
        shared = {"store": [ip, store.port] if store else f"{directory}/store", "size": len(seats)}
        ranks: dict[str, list[dict[str, Any]]] = {host.id: [] for host in hosts}
        for rank, (host, n) in enumerate(seats):
            ranks[host.id].append(shared | {"rank": rank, "ip": host.ip, "device": f"cuda:{n}" if gpus else "cpu"})
        results = [(host, each) for host, own in everywhere(_run_ranks, ranks) for each in own]
    where = ", ".join(dict.fromkeys(host.name for host, _ in seats))
    if failures := dict.fromkeys(f"{host.name}: {each}" for host, each in results if isinstance(each, str)):
        mend = f"Let the nodes reach each other's ports, or set {'NCCL' if gpus else 'GLOO'}_SOCKET_IFNAME."
        return Check("all-reduce", where, False, f"{'; '.join(failures)}. {mend}")
    slowest = max(seconds for _, seconds in results)
    summed = f"{len(seats)} ranks summed {_REDUCED_BYTES // 2**20} MiB over {'NCCL' if gpus else 'gloo'}"
    return Check("all-reduce", where, True, f"{summed} in {slowest * 1000:.0f} ms")


def _run_ranks(ranks: dict[str, list[dict[str, Any]]]) -> list[float | str]:
    """Each of this node's ranks' seconds, or its failure. They are processes, so that one that hangs can be ended."""
    own = ranks[""] if "" in ranks else ranks.get(connect.import_ray().get_runtime_context().get_node_id(), [])

    def run(rank: dict[str, Any]) -> float | str:
        command = [sys.executable, "-P", "-m", __name__, json.dumps(rank)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_REDUCE_SECONDS)
        except subprocess.TimeoutExpired:
            return f"no sum within {_REDUCE_SECONDS} s"
        if done.returncode:
            return (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1].rstrip(".")
        return float(done.stdout.splitlines()[-1])

    with ThreadPoolExecutor(len(own) or 1) as pool:
        return list(pool.map(run, own))


def _reduce(store: str | list[Any], size: int, rank: int, ip: str, device: str) -> float:
    import torch
    from torch import distributed

    from leafgrid.trainer.engine.distributed import Group

    meeting = distributed.FileStore(store, size) if isinstance(store, str) else distributed.TCPStore(*store)
    group = Group.join(meeting, rank, size, ip, torch.device(device))
    for _ in range(2):  # The first also makes the connections.
        values = torch.full((_REDUCED_BYTES // 4,), rank + 1.0, device=group.device)
        began = time.perf_counter()
        distributed.all_reduce(values)
        values[0].item()  # Waits for the device.
        seconds = time.perf_counter() - began
        if not (values == size * (size + 1) // 2).all():
            raise RunError("the sum is wrong")
    distributed.barrier()
    return seconds


if __name__ == "__main__":
    print(_reduce(**json.loads(sys.argv[1])), flush=True)
    os._exit(0)  # Tearing the group down can wait for peers that have gone.
