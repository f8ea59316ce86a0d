"""Run by test_ranks.py, once per rank: `python ranks.py RANK SIZE FOLDER LESIONS DETECTOR`."""

import contextlib
import copy
import json
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel

from leafgrid.config import Config
from leafgrid.launch.files import load_recipe
from leafgrid.models.registry import build_model, input_stats
from leafgrid.shards.loading.loader import Loader
from leafgrid.shards.loading.sampler import split_evenly
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.transforms.pipeline import Batch
from leafgrid.shards.view import Samples
from leafgrid.storage import Folder
from leafgrid.trainer.classification import Classification
from leafgrid.trainer.dry_run import run_steps
from leafgrid.trainer.engine.distributed import Group
from leafgrid.trainer.engine.engine import Engine
from leafgrid.trainer.evaluate import evaluate
from leafgrid.trainer.inference import Trained
from leafgrid.trainer.optim import get_average_weight
from leafgrid.trainer.runs import Run

BATCH, STEPS, RATE, CLIP, FROZEN = 7, 4, 0.05, 1.0, 3
BASE = Config().updated(
    {
        "model": {"blocks": [1, 1], "growth": 7, "attention": "ema"},
        "train": {"precision": "fp32", "clip": CLIP},
        "optim": {"name": "sgd", "lr": RATE},
    }
)
DETECTOR = {"model.name": "yolov5n", "data.size": 64, "train.batch": 9, "train.precision": "fp32"}
DEFERRED = {"model.head": "anchor-free", "train.accumulation": 2, "optim.name": "sgd", "optim.lr": 1e-6}
DETECTOR_CASES = {
    "eager": {"train.cuda_graph": "none"},
    "replayed": {"train.cuda_graph": "emulate"},
    "eager-deferred": DEFERRED | {"train.cuda_graph": "none"},
    "replayed-deferred": DEFERRED | {"train.cuda_graph": "emulate"},
}


def new_model():
    torch.manual_seed(0)
    return build_model(BASE.model, 3, 32)


def batch_at(step, group):
    generator = torch.Generator().manual_seed(step)
    images, labels = (
        torch.randn(BATCH, 32, 32, 3, generator=generator),
        torch.randint(3, (BATCH, 1), generator=generator),
    )
    whole = Batch(images.permute(0, 3, 1, 2), torch.zeros(BATCH, 1, 4), labels)
    return whole[split_evenly(BATCH, group.size)[group.rank]]


def with_ddp(group):
    model = DistributedDataParallel(new_model())
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    for step in range(STEPS):
        batch = batch_at(step, group)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch.images), batch.labels[:, 0], reduction="sum")
        (loss * group.size / BATCH).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
    return {f"model/{name}": weight.detach() for name, weight in model.module.named_parameters()}


def with_engine(group, changes, steps, saved=None, poisoned=(), frozen=0):
    model = new_model()
    for weight in list(model.parameters())[:frozen]:
        weight.requires_grad_(False)
    with contextlib.closing(Engine(model, Classification(), BASE.updated(changes), group, saved)) as engine:
        for step in steps:
            batch = batch_at(step, group)
            if step in poisoned and group.rank == group.size - 1:
                batch.images[0, 0, 0, 0] = torch.nan
            engine.step(batch, torch.tensor(RATE), torch.tensor(get_average_weight(0.9, step)), group.sum)
        return group.from_leader(engine.snapshot()())


def main(rank, size, folder, lesions, detector):
    torch.set_num_threads(1)
    store = torch.distributed.FileStore(str(folder / "store"), size)
    group = Group.join(store, rank, size, "127.0.0.1", torch.device("cpu"))
    states = {"ddp": with_ddp(group)}
    states["frozen-start"] = {f"model/{name}": each for name, each in list(new_model().named_parameters())[:FROZEN]}
    for stage in range(4):
        states[f"stage{stage}"] = with_engine(group, {"train.zero": stage}, range(STEPS))
        adam = {"train.zero": stage, "optim.name": "adam", "train.average": 0.9, "train.precision": "bf16"}
        states[f"whole{stage}"] = with_engine(group, adam, range(STEPS))
        half = states[f"half{stage}"] = with_engine(group, adam, range(2))
        states[f"resumed{stage}"] = with_engine(group, adam, range(2, STEPS), copy.deepcopy(half))
        states[f"moved{stage}"] = with_engine(group, adam | {"train.zero": (stage + 1) % 4}, (), copy.deepcopy(half))
        states[f"poisoned{stage}"] = with_engine(group, adam, range(3), poisoned=[2])
        states[f"frozen{stage}"] = with_engine(group, adam, range(2), frozen=FROZEN)
        first = with_engine(group, adam, range(1), frozen=FROZEN)
        states[f"frozen-resumed{stage}"] = with_engine(group, adam, [1], first, frozen=FROZEN)
        states[f"accumulated{stage}"] = with_engine(group, {"train.zero": stage, "train.accumulation": 2}, range(2))
        states[f"fp16-{stage}"] = with_engine(group, {"train.zero": stage, "train.precision": "fp16"}, range(1))
    states["fp32"], states["start"] = (with_engine(group, {}, range(count)) for count in (1, 0))
    samples, replayed_counts = Samples.of(PackedSet.open(lesions), "train", "detect"), {}
    for name, changes in DETECTOR_CASES.items():
        config = load_recipe("yolov5-cbam-c3tr").updated(DETECTOR | changes)
        dry_run = run_steps(config, samples, group, 6)
        states[name], replayed_counts[name] = dry_run.state, dry_run.replayed_count
    trained = Trained(Run(Folder.at(detector)))
    config = trained.config.updated({"data.size": 256})  # so that there are several batches to share
    with contextlib.closing(Loader(samples, config, input_stats(trained.model), group.device)) as stream:
        shared = evaluate(trained.model, trained.objective, stream, group)
        if group.leads:
            alone = evaluate(trained.model, trained.objective, stream, Group(group.device))
            same = all(map(np.array_equal, shared.predictions, alone.predictions))
            (folder / "scores.json").write_text(json.dumps([shared.scores.metrics, alone.scores.metrics, same]))
            (folder / "replayed.json").write_text(json.dumps(replayed_counts))
            for name, state in states.items():
                save_file(state, folder / name)
    group.gather(None)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), *sys.argv[4:])
