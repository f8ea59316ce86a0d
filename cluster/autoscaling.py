"""What an autoscaling cluster may grow to, and asking it to."""

import contextlib
import os
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import psutil
import yaml

Resources = dict[str, float]
_MOST_NODES = 1000
_ANSWER_SECONDS = 60
_CONFIG_FLAG = "--autoscaling-config="
_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def grown_nodes() -> list[Resources]:
    """The resources of each node of the joined cluster at its largest. Empty if it is not known to grow."""
    import ray

    on_head = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(_autoscaler_config)
    try:
        config = ray.get(on_head.remote(ray.get_runtime_context().get_session_name()), timeout=_ANSWER_SECONDS)
    except ray.exceptions.RayError:  # Kubernetes tells only a cluster that has an autoscaler.
        return []
    if config is None:
        return []
    kinds, most = config["available_node_types"], min(config.get("max_workers", _MOST_NODES), _MOST_NODES)
    pools = [[kind.get("resources", {})] * min(kind.get("max_workers", most), most) for kind in kinds.values()]
    workers = (node for nodes in zip_longest(*pools) for node in nodes if node is not None)
    return [kinds[config["head_node_type"]].get("resources", {}), *islice(workers, most)]


def _autoscaler_config(session: str) -> Any:
    """On the head. Ray has an API for this, `get_cluster_config`, which its own autoscalers never fill in."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if any(word.endswith("monitor.py") and "autoscaler" in word for word in words) and session in " ".join(words):
            paths = [Path(word.removeprefix(_CONFIG_FLAG)) for word in words if word.startswith(_CONFIG_FLAG)]
            return yaml.safe_load(paths[0].expanduser().read_text()) if paths else None
    if "RAY_CLUSTER_NAME" not in os.environ:
        return None
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    return AutoscalingConfigProducer(os.environ["RAY_CLUSTER_NAME"], _NAMESPACE.read_text())()


@contextlib.contextmanager
def asking_for(worker: Resources, count: int) -> Iterator[None]:
    """Tune asks for one trial's resources at a time, so a cluster would grow by one node per boot."""
    from ray.autoscaler.sdk import request_resources

    whole = {"CPU": int(worker["CPU"] / (worker["GPU"] or 1))} | ({"GPU": 1} if worker["GPU"] else {})
    request_resources(bundles=[whole] * max(1, round(count * (worker["GPU"] or 1))))
    try:
        yield
    finally:
        request_resources(bundles=[])
