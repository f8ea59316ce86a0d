"""The processes that train one run together, and the hardware under them."""

import ctypes
import os
import platform
import socket
from dataclasses import dataclass, field
from datetime import timedelta
from time import monotonic
from typing import Any

import psutil
import torch
from torch import Tensor, distributed

_TIMEOUT = timedelta(days=1)  # The watchdog ends a hang, and can say whose it is.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def local_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def gpu_memories() -> list[int]:
    """Bytes of each GPU that this process may use."""
    return [torch.cuda.get_device_properties(number).total_memory for number in range(torch.cuda.device_count())]


def keep_freed_memory() -> None:
    """By default glibc unmaps each large tensor, and a CPU step spends half its time faulting the pages back in."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1):
            ctypes.CDLL(None).mallopt(option, value)


@dataclass
class Pulse:
    """When a rank last made progress, and how many collectives it has entered."""

    time: float = 0
    collectives: int = 0

    def beat(self, collectives: int = 0) -> None:
        self.time = monotonic()
        self.collectives += collectives


@dataclass(frozen=True)
class Group:
    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: tuple[str, ...] = ()
    pulse: Pulse = field(default_factory=Pulse)

    @classmethod
    def alone(cls) -> "Group":
        """DeepSpeed caches its process group, so a process makes one and keeps it for all of its trials."""
        if distributed.is_initialized():
            return cls(local_device())
        return cls.join(distributed.HashStore(), 0, 1, "127.0.0.1", local_device())

    @classmethod
    def join(cls, store: distributed.Store, rank: int, size: int, address: str, device: torch.device) -> "Group":
        """Listens on `address` only; left to itself, gloo picks whichever interface the host's name resolves to."""
        for interface, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                if address == "127.0.0.1":
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        os.environ["LOCAL_RANK"] = str(device.index or 0)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
        hosts = [socket.gethostname()] * size
        if size > 1:
            distributed.all_gather_object(hosts, hosts[0])
        return cls(device, rank, size, tuple(hosts))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        self.pulse.beat(1)
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def from_leader[T](self, value: T) -> T:
        self.pulse.beat(1)
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value on the leader, and nothing on the others."""
        self.pulse.beat(1)
        values: list[Any] = [value] * self.size if self.leads else []
        if self.size > 1:
            distributed.gather_object(value, values or None)
        return values


def serve_store(address: str) -> distributed.TCPStore:
    """A rendezvous on `address`. Without a socket of ours, TCPStore listens on every interface."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
    )
