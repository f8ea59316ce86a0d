"""What each attention block adds to a CPU training step of densenet22, as written here and as its paper writes it.

    python benchmarks/attention.py [BLOCK ...] [--batch 32] [--size 224] [--rounds 5]

A step is a forward and a backward pass in bf16 on channels-last images. The networks take turns, and each figure is
a median over the rounds. The textbook forms are the ones that the tests compare against.
"""

import argparse
import runpy
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn

from leafgrid.config import ModelConfig
from leafgrid.models.registry import build_model
from leafgrid.models.slots import Slot
from leafgrid.trainer.engine.distributed import keep_freed_memory

TEXTBOOK = runpy.run_path(str(Path(__file__).parents[1] / "tests/models/textbook.py"))["TEXTBOOK"]


def network(attention: str, size: int, *, textbook: bool = False) -> nn.Module:
    model = build_model(ModelConfig(attention=attention, stem="inception"), 9, size)
    for slot in model.modules():
        if textbook and isinstance(slot, Slot):
            slot.block.forward = partial(TEXTBOOK[attention], slot.block)
    return model


def step_seconds(model: nn.Module, images: Tensor) -> float:
    model.zero_grad()
    start = time.perf_counter()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(images).float().logsumexp(1).mean()
    loss.backward()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("blocks", nargs="*", default=list(TEXTBOOK))
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    keep_freed_memory()
    images = torch.randn(options.batch, 3, options.size, options.size).contiguous(memory_format=torch.channels_last)
    plain = network("none", options.size)
    print("| block | plain step, ms | ours adds | textbook adds | textbook / ours |\n|---|---|---|---|---|")
    for name in options.blocks:
        models = plain, network(name, options.size), network(name, options.size, textbook=True)
        _warm_up, *rounds = ([step_seconds(model, images) for model in models] for _ in range(options.rounds + 1))
        base = median(times[0] for times in rounds)
        ours, textbook = (median(times[index] - times[0] for times in rounds) / base for index in (1, 2))
        print(f"| `{name}` | {base * 1000:.0f} | {ours:.0%} | {textbook:.0%} | {textbook / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
