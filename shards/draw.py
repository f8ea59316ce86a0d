"""Pictures of photos with their labels and boxes."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageColor, ImageDraw, ImageFont

from leafgrid.config import Config
from leafgrid.shards.loading.loader import Loader
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.transforms.pipeline import UNIT
from leafgrid.shards.transforms.resize import Pixels
from leafgrid.shards.view import Samples

Mark = tuple[int, str, Sequence[float] | None]  # class number, caption, and xyxy unless it is the whole photo's
_COLUMNS = 4


def annotate(pixels: Pixels, marks: Iterable[Mark]) -> Image.Image:
    image = Image.fromarray(pixels)
    pen, line = ImageDraw.Draw(image), max(1, max(image.size) // 400)
    font = ImageFont.load_default(max(10, max(image.size) // 50))
    for number, caption, xyxy in marks:
        colour = ImageColor.getrgb(f"hsv({(300 + number * 137) % 360},75%,100%)")
        if xyxy is not None:
            pen.rectangle(tuple(xyxy), outline=colour, width=line)
        height = font.getbbox("Ag")[3]
        corner = (xyxy[0], max(0, xyxy[1] - height)) if xyxy is not None else (0, 0)
        pen.rectangle(pen.textbbox(corner, caption, font), fill=colour)
        pen.text(corner, caption, "black", font)
    return image


def draw_batch(packed: PackedSet, config: Config, path: Path) -> None:
    """The first training batch as the model gets it, augmented."""
    config = config.updated({"train.batch": _COLUMNS**2, "data.cache_gb": 0, "data.on_device": False})
    samples = Samples.of(packed, "train", config.task, config.data.fold)
    with contextlib.closing(Loader(samples, config, UNIT, torch.device("cpu"))) as loader:
        raw = next(loader.training(0, size_step=None))
        batch = loader.transform.apply(raw.pixels, raw.table, raw.size)
    size = config.data.size
    sheet = Image.new("RGB", (size * _COLUMNS, size * -(-len(batch) // _COLUMNS)), "white")
    images = (batch.images * 255).round().byte().permute(0, 2, 3, 1).numpy()
    for number, (pixels, boxes, labels) in enumerate(zip(images, batch.boxes, batch.labels, strict=True)):
        marks = [
            (label, samples.classes[label], xyxy if config.task == "detect" else None)
            for xyxy, label in zip(boxes.tolist(), labels.tolist(), strict=True)
            if label >= 0
        ]
        sheet.paste(annotate(pixels, marks), (number % _COLUMNS * size, number // _COLUMNS * size))
    sheet.save(path)
