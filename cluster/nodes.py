"""What a joined cluster's nodes have and can reach."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from leafgrid.cluster.autoscaling import grown_nodes
from leafgrid.cluster.placement import Node
from leafgrid.errors import UserError
from leafgrid.storage import Folder

PACKAGES = ("leafgrid", "torch", "deepspeed", "ray", "timm", "wandb")
_ANSWER_SECONDS = 120


@dataclass(frozen=True)
class Facts:
    host: str
    node: Node
    versions: dict[str, str]
    unreachable: dict[str, str]  # path to cause


def on_every_node[T](function: Callable[..., T], *arguments: Any) -> list[tuple[dict[str, Any], T]]:
    """Each live node that can train, as Ray describes it, with what `function` returns there."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # An import error must come back as text: a node without leafgrid cannot unpickle `function`.
    pickled = ray.cloudpickle.dumps((function, arguments))

    def call() -> Any:
        import pickle

        function, arguments = pickle.loads(pickled)
        return function(*arguments)

    # It reserves nothing, so that it also runs on a busy node, and so Ray would hide the node's GPUs from it.
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(call)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    environment = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    calls = [
        task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False), runtime_env=environment
        ).remote()
        for node in nodes
    ]
    results = []
    for node, pending in zip(nodes, calls, strict=True):
        try:
            results.append((node, ray.get(pending, timeout=_ANSWER_SECONDS)))
        except ray.exceptions.RayError as error:
            if any(each["NodeID"] == node["NodeID"] and each["Alive"] for each in ray.nodes()):
                cause = str(error).strip().splitlines()[-1]
                raise UserError(f"The node {node['NodeManagerHostname']} cannot run leafgrid: {cause}") from None
    return results


def gather_facts(paths: Sequence[str]) -> list[Facts]:
    facts = []
    for node, (versions, gpu_bytes, unreachable) in on_every_node(local_facts, paths, _has_gpus()):
        host = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        facts.append(Facts(host, _node(node["Resources"], gpu_bytes), versions, unreachable))
    return facts


def local_facts(paths: Sequence[str], gpus: bool) -> tuple[dict[str, str], int, dict[str, str]]:
    """This node's versions, its smallest GPU's memory, and why it cannot reach any of `paths`."""
    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    for package in PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            versions[package] = "absent"
    unreachable = {}
    for path in paths:
        try:
            if not (folder := Folder.at(path)).fs.exists(folder.url):
                unreachable[path] = "it is missing there, or is another folder of that name"
        except Exception as error:
            unreachable[path] = str(error)
    if not gpus:
        return versions, 0, unreachable
    from leafgrid.trainer.engine.distributed import gpu_memories

    return versions, min(gpu_memories(), default=0), unreachable


def problems(facts: Sequence[Facts]) -> list[str]:
    """What would make a launch fail, or its trials differ by node."""
    found = [
        f"The node {each.host} cannot reach {path.partition('/.leafgrid-')[0]}: {cause}. Use a shared path or a URL."
        for each in facts
        for path, cause in each.unreachable.items()
    ]
    ours = local_facts((), False)[0]
    for each in facts:
        for package, theirs in each.versions.items():
            if package != "wandb" and theirs.partition("+")[0] != ours[package].partition("+")[0]:
                found.append(f"The node {each.host} has {package} {theirs}, and this one {ours[package]}.")
    return found


def possible_nodes(facts: Sequence[Facts]) -> list[Node]:
    """The live nodes, or on an autoscaling cluster all that it may grow to."""
    gpu_bytes = min((each.node.memory for each in facts if each.node.gpus), default=0)
    grown = [_node(resources, gpu_bytes) for resources in grown_nodes()]
    live = [each.node for each in facts]
    nodes = max(live, grown, key=lambda nodes: (sum(n.gpus for n in nodes), sum(n.cores for n in nodes)))
    if not any(node.cores for node in nodes):
        raise UserError("The Ray cluster has no node with a CPU to train on.")
    return nodes


def _node(resources: dict[str, float], gpu_bytes: float) -> Node:
    gpus = int(resources.get("GPU", 0))
    return Node(int(resources.get("CPU", 0)), gpus, gpu_bytes if gpus else resources.get("memory", 0))


def _has_gpus() -> bool:
    import ray

    return bool(ray.cluster_resources().get("GPU"))
