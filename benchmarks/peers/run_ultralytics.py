"""Ultralytics' `yolov5s.yaml`, from scratch. Run it with the peers' interpreter.

python run_ultralytics.py train|epochs|predict|eval ARGUMENTS_JSON [tuned]

`tuned` gives it every core (it leaves one idle), a RAM cache, channels-last and batched prediction. It refuses bf16 on
a CPU. `epochs` logs whole epochs, with validation and the checkpoint, and sets the best flags for a GPU. It needs no
`tuned` there, where more intra-op threads would compete with the loader's workers.
"""

import functools
import importlib.util
import json
import os
import sys
import time

from epoch_log import EpochLog


def train(tuned, *, timed_only=False, callbacks=None, **arguments):
    """Each epoch's images/s without validation, the model's GFLOPs, and the path of its best weights."""
    import torch
    from ultralytics import YOLO
    from ultralytics.utils.torch_utils import get_flops

    model, speeds = YOLO("yolov5s.yaml"), []

    def started(trainer):
        _use_every_core(tuned)
        trainer.began = time.perf_counter()

    def ended(trainer):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        speeds.append(len(trainer.train_loader.dataset) / (time.perf_counter() - trainer.began))

    model.add_callback("on_train_epoch_start", started)
    model.add_callback("on_train_epoch_end", ended)
    for event, callback in (callbacks or {}).items():
        model.add_callback(event, callback)
    if tuned:
        arguments |= {"cache": "ram", "channels_last": True}
    if timed_only:  # Its last ten epochs would go without mosaics.
        arguments |= {"val": False, "close_mosaic": 0}
    model.train(plots=False, pretrained=False, **arguments)
    gflops = get_flops(model.trainer.model, arguments["imgsz"])
    return {"speeds": speeds, "gflops": gflops, "weights": str(model.trainer.best)}


def time_epochs(tuned, **arguments):
    """Trains, and writes `metrics.jsonl` to `arguments["project"]`. Raises if a requested optimization is off."""
    import torch
    from ultralytics.engine.trainer import BaseTrainer
    from ultralytics.utils import USER_CONFIG_DIR

    for font in "Arial.ttf", "Arial.Unicode.ttf":  # A missing font is downloaded, even with plots=False.
        (USER_CONFIG_DIR / font).touch()
    if not importlib.util.find_spec("polars"):  # Used only to copy results.csv into each checkpoint.
        BaseTrainer.read_results_csv = lambda _: {}
    has_gpu, epoch_log = torch.cuda.is_available(), EpochLog(arguments["project"])
    torch.backends.cudnn.benchmark = True

    def prepare_trainer(trainer):
        if has_gpu and not trainer.amp:
            raise RuntimeError("Ultralytics disabled AMP.")
        if arguments["compile"] and has_gpu and not hasattr(trainer.model, "_orig_mod"):
            raise RuntimeError(f"Ultralytics ignored compile={arguments['compile']}.")
        if trainer.train_loader.dataset.cache != "ram":
            raise RuntimeError("Ultralytics disabled cache=ram.")
        if arguments["compile"] == "reduce-overhead":
            # Accumulated gradients need their own buffers: the next replay overwrites a CUDA graph's outputs.
            for weight in trainer.model.parameters():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
            trainer.optimizer.zero_grad = functools.partial(trainer.optimizer.zero_grad, set_to_none=False)

    def check_batch_size(trainer):
        if trainer.batch_size != arguments["batch"]:
            raise RuntimeError(f"Ultralytics ran out of memory and reduced the batch size to {trainer.batch_size}.")

    callbacks = {
        "on_train_start": prepare_trainer,
        "on_train_epoch_start": check_batch_size,
        "on_model_save": lambda trainer: epoch_log.append_row({"val/map50": trainer.metrics["metrics/mAP50(B)"]}),
    }
    # amp="bf16" needs neither a gradient scaler nor the AMP check, which downloads weights. Without warm-up and
    # close_mosaic, every epoch has the same accumulation and augmentation.
    flags = {"amp": "bf16" if has_gpu else False, "deterministic": False, "workers": os.cpu_count()}
    flags |= {"cache": "ram", "channels_last": True}
    flags |= {"optimizer": "Adam", "lr0": 5e-4, "warmup_epochs": 0, "close_mosaic": 0}
    return train(tuned, callbacks=callbacks, **flags | arguments)


def predict(tuned, weights, **arguments):
    """In the form of `leafgrid predict --json`."""
    model = _load(weights, tuned, "on_predict_start")
    return [
        {
            "path": result.path,
            "boxes": [
                {"label": result.names[int(label)], "score": score, "xyxy": xyxy}
                for *xyxy, score, label in result.boxes.data.tolist()
            ],
        }
        for result in model.predict(stream=True, verbose=False, **({"batch": 16} if tuned else {}) | arguments)
    ]


def evaluate(tuned, weights, **arguments):
    return _load(weights, tuned, "on_val_start").val(plots=False, verbose=False, **arguments).box.map50


def _load(weights, tuned, event):
    from ultralytics import YOLO

    model = YOLO(weights)
    model.add_callback(event, lambda _: _use_every_core(tuned))
    return model


def _use_every_core(tuned):
    import torch

    if tuned:
        torch.set_num_threads(os.cpu_count())


if __name__ == "__main__":
    action, arguments, tuned = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:] == ["tuned"]
    os.environ["YOLO_OFFLINE"] = "true"
    if tuned:
        os.environ["OMP_NUM_THREADS"] = str(os.cpu_count())
    result = {"train": train, "epochs": time_epochs, "predict": predict, "eval": evaluate}[action](tuned, **arguments)
    print("\n" + json.dumps(result))
