"""Starting an embedded Ray, or joining a cluster."""

import contextlib
import logging
import os
import secrets
import site
import socket
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from leafgrid.cluster.placement import Node
from leafgrid.errors import UserError

# Ray reads these, and those of `own_environment`, when it is imported.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_ANSWER_SECONDS = 5


def own_environment(*, loopback: bool) -> dict[str, str]:
    """For the processes of a Ray that leafgrid starts. With clusters switched off, Ray binds to loopback."""
    return QUIET | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if loopback else "1",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PYTHONUSERBASE": site.getuserbase(),
    }


def decoy_home(directory: Path) -> str:
    """Unless HOME holds this file, Ray asks cloud metadata addresses where it is, even with its statistics off."""
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    return str(directory)


def start_embedded(node: Node, directory: Path, *, dashboard: bool) -> None:
    """Ray Train frees a trial's workers through the dashboard's State API, and hangs without it."""
    import ray

    home = str(Path.home())
    os.environ["HOME"] = decoy_home(directory)
    try:
        ray.init(
            "local",
            num_cpus=node.cores,
            num_gpus=node.gpus,
            include_dashboard=dashboard,
            object_store_memory=100 * 2**20,
            runtime_env={"env_vars": {"HOME": home}},  # Workers need the real one for W&B, S3 and model caches.
            _temp_dir=str(directory),
        )
    finally:
        os.environ["HOME"] = home


def check_answers(address: str) -> None:
    """Ray retries a dead address for many minutes."""
    if address.startswith("ray://"):
        raise UserError(f"--address {address}: Ray Client is not supported. Give the dashboard, http://HOST:8265.")
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
        if not parts.hostname or not port:
            raise ValueError("expected http://HOST:8265, HOST:6379 or auto")
        socket.create_connection((parts.hostname, port), _ANSWER_SECONDS).close()
    except (OSError, ValueError) as error:
        raise UserError(f"No Ray cluster answers at {address}: {error}.") from None


def import_ray() -> Any:
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    import ray

    return ray


@contextlib.contextmanager
def joined(address: str, **options: Any) -> Iterator[None]:
    """As a driver on one of the cluster's nodes. A connection that the caller already has is used, and left open."""
    check_answers(address)
    ray = import_ray()
    if ray.is_initialized():
        yield
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            ray.init(address, **{"logging_level": logging.ERROR, "log_to_driver": False} | options)
    except Exception as error:
        raise UserError(
            f"Cannot join the Ray cluster at {address}: {str(error).splitlines()[0]} "
            "If it needs a token, set RAY_AUTH_TOKEN. From outside the cluster, give http://HOST:8265."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def cluster_map(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """An ordered, lazy `map` on the joined cluster, for `pack`."""
    import ray

    @ray.remote
    def call(item: Any) -> Any:
        return function(item)

    started = (call.remote(item) for item in items)
    pending = list(islice(started, 2 * int(ray.cluster_resources().get("CPU", 1))))
    while pending:
        try:
            yield ray.get(pending.pop(0))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise error.cause from None
            raise
        pending.extend(islice(started, 1))
