"""A grid on Ray Tune, Ray Train, DeepSpeed and webdataset, put together as their docs show.

python stock_stack.py SHARDS GRID_JSON [tuned]

It trains leafgrid's own model on leafgrid's own shards, so that only the system differs. It logs nothing to W&B and
writes no report. `tuned` adds bf16, channels-last inputs, a fused optimizer and a trial on every core.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from leafgrid.cluster import connect


def loader(shards, split, settings):
    import torch
    import webdataset
    from torchvision.transforms import v2

    steps = [v2.Resize((settings["data.size"],) * 2)]
    if split == "train":
        steps += [v2.RandomHorizontalFlip(), v2.RandomRotation(180, v2.InterpolationMode.BILINEAR)]
    steps += [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.45] * 3, [0.225] * 3)]
    urls = sorted(map(str, Path(shards).glob(f"{split}-*.tar")))
    data = webdataset.WebDataset(urls, shardshuffle=100 if split == "train" else False)
    data = (data.shuffle(1000) if split == "train" else data).decode("pil").to_tuple("jpg", "cls")
    data = data.map_tuple(v2.Compose(steps), int).batched(settings["train.batch"], partial=split != "train")
    return torch.utils.data.DataLoader(data, batch_size=None)


def train_worker(settings):
    import deepspeed
    import ray.train
    import torch

    from leafgrid.config import Config
    from leafgrid.models.registry import build_model

    deepspeed.ops.__compatible_ops__ = {}  # Spares it a minute of compiling C++.
    shards, tuned = settings.pop("shards"), settings.pop("tuned")
    config = Config().updated(settings)
    torch.manual_seed(config.train.seed)
    classes = json.loads(Path(shards, "manifest.json").read_text())["classes"]
    model = build_model(config.model, len(classes), config.data.size)
    optimizer = torch.optim.Adam(model.parameters(), config.optim.lr, fused=tuned)
    if config.optim.schedule == "cosine":
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.train.epochs)
    else:
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, config.optim.decay)
    options = {"train_batch_size": config.train.batch, "gradient_clipping": 0}
    options |= {"torch_autocast": {"enabled": tuned, "dtype": "bfloat16"}}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=options)[0]
    layout = torch.channels_last if tuned else torch.contiguous_format
    for _ in range(config.train.epochs):
        engine.train()
        for images, labels in loader(shards, "train", settings):
            logits = engine(images.to(engine.device, memory_format=layout))
            engine.backward(torch.nn.functional.cross_entropy(logits.float(), labels.to(engine.device)))
            engine.step()
        schedule.step()
        engine.eval()
        with torch.no_grad():
            right = [
                engine(images.to(engine.device, memory_format=layout)).argmax(1).cpu() == labels
                for images, labels in loader(shards, "val", settings)
            ]
        with tempfile.TemporaryDirectory() as folder:
            engine.save_checkpoint(folder)
            accuracy = torch.cat(right).float().mean().item()
            ray.train.report({"accuracy": accuracy}, ray.train.Checkpoint.from_directory(folder))


def trial(settings, storage, cores):
    import ray.train
    import ray.tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    name = ray.tune.get_context().get_trial_id()
    TorchTrainer(
        train_worker,
        train_loop_config=settings,
        scaling_config=ray.train.ScalingConfig(num_workers=1, resources_per_worker={"CPU": cores}),
        run_config=ray.train.RunConfig(name=name, storage_path=storage, callbacks=[TuneReportCallback()]),
    ).fit()


def main(shards, grid, tuned=""):
    cores = os.cpu_count()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.environ.update(connect.own_environment(loopback=True), HOME=connect.decoy_home(Path(folder)))
        import ray
        from ray import tune

        # Each trial's driver holds a CPU that it does not use, so Ray is told of as many again.
        ray.init(num_cpus=2 * cores, _temp_dir=folder)
        space = {key: tune.grid_search(values) for key, values in json.loads(grid).items()}
        results = tune.Tuner(
            tune.with_parameters(trial, storage=f"{folder}/train", cores=1 if tuned else cores),
            param_space=space | {"shards": shards, "tuned": bool(tuned)},
            tune_config=tune.TuneConfig(max_concurrent_trials=cores if tuned else 1),
            run_config=tune.RunConfig(storage_path=f"{folder}/tune", verbose=0),
        ).fit()
        assert not results.errors, results.errors
        accuracies = [result.metrics["accuracy"] for result in results]
        ray.shutdown()
    print(json.dumps(accuracies))


if __name__ == "__main__":
    main(*sys.argv[1:])
