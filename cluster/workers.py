"""One trial on several workers, through Ray Train, started again for as long as its failures are not its own."""

import contextlib
import logging
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.config import FailureConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from leafgrid.cluster.placement import Placement
from leafgrid.errors import Interrupted, RunError, UserError
from leafgrid.storage import scratch_root
from leafgrid.trainer import lease, runs
from leafgrid.trainer.runs import Trial

_SETTLE_SECONDS = 2  # for Ray to free the last attempt's resources
log = logging.getLogger(__name__)


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see its peers on the node.


@dataclass
class _OwnRendezvous(BackendConfig):
    """Ray's torch backend would open a rendezvous on every interface, so the workers make their own."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def train_on_workers(trial: Trial, held: str, placement: Placement, storage: str) -> None:
    setbacks = runs.Setbacks(trial.run)
    while not trial.run.folder.exists(runs.RESULT):
        lease.confirm(trial.run.folder, held)
        if trial.stop_requested():
            raise Interrupted
        workers = _workers_now(placement)
        try:
            _fit(trial, held, placement, workers, storage)
        except train.ControllerError as error:
            if "WorkerGroupStartupTimeoutError" not in f"{error!r} {error}":  # It is only waiting for nodes.
                setbacks.note(str(error))
        except (train.WorkerGroupError, ray.exceptions.RayError) as error:
            if failure := trial.run.json(runs.FAILURE):
                raise RunError(failure["error"]) from error
            if "OutOfMemoryError" in str(error) and "torch" in str(error):
                trial = trial.reduce_memory(workers)
            else:
                log.warning("%s lost a worker, and goes on from its last checkpoint.", trial.name)
                setbacks.note(str(error))
        else:
            continue
        time.sleep(_SETTLE_SECONDS)


def _workers_now(placement: Placement) -> int:
    """An elastic run takes as many workers as there is room for whenever it starts or restarts."""
    if placement.least == placement.most:
        return placement.most
    live = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    on_nodes, free = (
        sum(placement.workers_on(each.get("CPU", 0), each.get("GPU", 0)) for each in resources)
        for resources in (live, [ray.available_resources()])
    )
    return max(placement.least, min(placement.most, on_nodes, free))


def _fit(trial: Trial, held: str, placement: Placement, workers: int, storage: str) -> None:
    name = uuid.uuid4().hex  # A name used before would make Ray Train resume that run, whatever its config.
    rendezvous = scratch_root() / f"rendezvous-{name}"
    try:
        DataParallelTrainer(
            _work,
            train_loop_config={"trial": trial, "held": held, "threads": placement.cores, "rendezvous": rendezvous},
            backend_config=_OwnRendezvous(),
            scaling_config=train.ScalingConfig(
                num_workers=workers,
                use_gpu=placement.gpus > 0,
                resources_per_worker={"CPU": placement.cores} | ({"GPU": 1} if placement.gpus else {}),
                placement_strategy="PACK",
            ),
            run_config=train.RunConfig(
                name=name, storage_path=storage, failure_config=FailureConfig(controller_failure_limit=0)
            ),
        ).fit()
    finally:
        rendezvous.unlink(missing_ok=True)


def _work(arguments: dict[str, Any]) -> None:
    import torch

    from leafgrid.trainer.attempt import train_as_rank
    from leafgrid.trainer.engine.cuda_graph import CaptureError

    trial, held = arguments["trial"], arguments["held"]
    group = _join(arguments["rendezvous"])
    try:
        train_as_rank(trial, group, held, arguments["threads"])
    except Interrupted:
        return
    except Exception as error:
        # When one rank fails, the others see only their connection to it close.
        lost_peer = not isinstance(error, UserError | RunError) and (
            isinstance(error, torch.distributed.DistError) or "gloo" in str(error).lower()
        )
        if not lost_peer and not isinstance(error, torch.OutOfMemoryError | CaptureError):
            with contextlib.suppress(Exception):
                trial.run.record_failure(error, held, f" (rank {group.rank})")
        raise


def _join(rendezvous: Path) -> Any:
    from ray.train.collective import broadcast_from_rank_zero
    from ray.train.torch import get_device
    from torch import distributed

    from leafgrid.trainer.engine.distributed import Group, serve_store

    context, address = train.get_context(), ray.util.get_node_ip_address()
    rank, size = context.get_world_rank(), context.get_world_size()
    store: distributed.Store
    if address == "127.0.0.1":  # TCPStore would ask DNS for the name of this address.
        store = distributed.FileStore(str(rendezvous), size)
    else:
        served = serve_store(address) if rank == 0 else None
        host, port = broadcast_from_rank_zero((address, served.port if served else 0))
        store = served or distributed.TCPStore(host, port)
    return Group.join(store, rank, size, address, get_device())
