"""A hand-tuned PyTorch training loop for a classification recipe, on leafgrid's model and loss.

python plain_loop.py RECIPE DATA SETTINGS_JSON bare
python plain_loop.py RECIPE DATA SETTINGS_LIST_JSON eager|compiled OUTPUT_DIRECTORY

`bare` steps on one batch that is already in memory, an upper bound for these kernels, and prints each epoch's images/s.
`eager` and `compiled` train one trial per item of the list, in turn, with validation and a checkpoint every epoch.
Trial `i` writes to OUTPUT_DIRECTORY/i. The trials share the decoded images, the loader's workers and compiled code, so
they must agree on `data.size`, `train.batch` and `augment`.
"""

import json
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
from epoch_log import EpochLog

from leafgrid.launch.files import load_recipe
from leafgrid.models.registry import build_model
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.reader import ShardReader
from leafgrid.shards.transforms.pipeline import Batch
from leafgrid.shards.view import Samples
from leafgrid.trainer.engine.distributed import keep_freed_memory, local_device
from leafgrid.trainer.evaluate import OBJECTIVES, forward
from leafgrid.trainer.optim import build_optimizer, learning_rate

SUPPORTED_AUGMENTATIONS = {"mirror", "turn", "rotate"}
VALIDATION_BATCH_SIZE = 256


class CachedImages(torch.utils.data.Dataset):
    """A split that is decoded and resized once, into RAM. An item is augmented with a single affine warp."""

    def __init__(self, data, split, config):
        if unsupported := set(config.augment.model_dump(exclude_defaults=True)) - SUPPORTED_AUGMENTATIONS:
            raise ValueError(f"The plain loop does not implement the augment keys {sorted(unsupported)}.")
        samples = Samples.of(PackedSet.open(data), split, "classify")
        self.size, self.augment = config.data.size, config.augment
        self.labels, self.class_count = torch.from_numpy(samples.labels)[:, None], len(samples.classes)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jpegs = ShardReader(samples.split, pool, 64, 0).jpegs(samples.rows.tolist())
            self.pixels = np.stack(list(pool.map(self._decode_image, jpegs)))

    def _decode_image(self, jpeg):
        pixels = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
        return cv2.resize(pixels, (self.size, self.size), interpolation=cv2.INTER_AREA)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        augment, size = self.augment, self.size
        degrees = random.uniform(-augment.rotate, augment.rotate)
        if random.random() < augment.turn:
            degrees += 90 * random.randrange(4)
        matrix = cv2.getRotationMatrix2D(((size - 1) / 2,) * 2, degrees, 1)
        if random.random() < augment.mirror:
            matrix[0] = [0, 0, size - 1] - matrix[0]
        pixels = cv2.warpAffine(self.pixels[index], matrix, (size, size), borderMode=cv2.BORDER_REFLECT)
        return torch.from_numpy(pixels), self.labels[index]


def build_batch(pixels, labels):
    """pixels: (batch, size, size, 3) uint8. The permuted view is channels-last without a copy."""
    pixels, labels = (tensor.to(local_device(), non_blocking=True) for tensor in (pixels, labels))
    return Batch((pixels.permute(0, 3, 1, 2) / 127.5).sub_(1), None, labels)


def build_step(model, optimizer, config, *, compiled):
    """Returns a function that takes one optimizer step on a batch, with no host synchronization."""
    network = torch.compile(model, mode="reduce-overhead", dynamic=False) if compiled else model
    compute_losses = OBJECTIVES["classify"]().losses

    def run_step(batch):
        optimizer.zero_grad()
        if compiled:
            torch.compiler.cudagraph_mark_step_begin()
        total, count = compute_losses(model, forward(network, batch.images, config), batch)["loss"]
        loss = total / count
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run_step


@torch.no_grad()
def compute_accuracy(model, batches, config):
    model.eval()
    matches = [forward(model, batch.images, config).argmax(1) == batch.labels[:, 0] for batch in batches]
    model.train()
    return torch.cat(matches).float().mean().item()


def train_trial(config, loader, validation_batches, output_directory, *, compiled):
    torch.manual_seed(config.train.seed)
    model = build_model(config.model, loader.dataset.class_count, config.data.size)
    model.to(local_device(), memory_format=torch.channels_last)
    optimizer = build_optimizer(model, config.optim)
    run_step, epoch_log = build_step(model, optimizer, config, compiled=compiled), EpochLog(output_directory)
    batches = iter(loader)
    for epoch in range(config.train.epochs):
        for step, tensors in enumerate(batches, epoch * len(loader)):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config.optim, step, len(loader), config.train.epochs)
            loss = run_step(build_batch(*tensors))
        batches = iter(loader)  # The workers prefetch the next epoch during validation and the checkpoint.
        accuracy = compute_accuracy(model, validation_batches, config)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, output_directory / "last.pt")
        epoch_log.append_row({"train/loss": loss.item(), "val/accuracy": accuracy})


def train_trials(configs, data, output_directory, *, compiled):
    cv2.setNumThreads(0)  # The loader's workers occupy every core, and OpenCV's thread pool does not survive a fork.
    training, validation = (CachedImages(data, split, configs[0]) for split in ("train", "val"))
    loader = torch.utils.data.DataLoader(
        training,
        configs[0].train.batch,
        shuffle=True,
        drop_last=True,
        num_workers=os.cpu_count(),
        persistent_workers=True,
        pin_memory=torch.cuda.is_available(),
        multiprocessing_context="fork",
    )
    chunks = (each.split(VALIDATION_BATCH_SIZE) for each in (torch.from_numpy(validation.pixels), validation.labels))
    validation_batches = list(map(build_batch, *chunks))
    for index, config in enumerate(configs):
        train_trial(config, loader, validation_batches, output_directory / str(index), compiled=compiled)


def time_bare_steps(config, data):
    """Returns each epoch's images/s."""
    images, batch_size = CachedImages(data, "train", config), config.train.batch
    model = build_model(config.model, images.class_count, config.data.size).to(local_device())
    run_step = build_step(model, build_optimizer(model, config.optim), config, compiled=False)
    batch = build_batch(torch.from_numpy(images.pixels[:batch_size]), images.labels[:batch_size])
    step_count, speeds = len(images) // batch_size, []
    for _ in range(config.train.epochs):
        start_time = time.perf_counter()
        for _ in range(step_count):
            loss = run_step(batch)
        loss.item()
        speeds.append(step_count * batch_size / (time.perf_counter() - start_time))
    return speeds


def main(recipe, data, settings, mode, output_directory=None):
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    config, settings = load_recipe(recipe), json.loads(settings)
    if mode == "bare":
        print(json.dumps(time_bare_steps(config.updated(settings), data)))
    else:
        train_trials(list(map(config.updated, settings)), data, Path(output_directory), compiled=mode == "compiled")


if __name__ == "__main__":
    main(*sys.argv[1:])
