"""Synthetic leaves with class labels and lesion boxes, for the demo and the tests. They show no real disease."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml
from numpy.typing import NDArray
from PIL import Image

from leafgrid.config import Task
from leafgrid.errors import UserError, unknown

MARKER = "SYNTHETIC"
MIN_SIZE = 16

Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Disease:
    core: Colour
    rim: Colour
    radius: tuple[float, float]  # as a share of the image's side
    most: int  # lesions on one leaf
    roughness: float = 0.0
    rings: float = 0.0


DISEASES = {
    "blight": Disease(core=(105, 70, 40), rim=(160, 150, 55), radius=(0.07, 0.12), most=2, rings=2.5),
    "mildew": Disease(core=(215, 220, 205), rim=(165, 195, 150), radius=(0.06, 0.11), most=3, roughness=0.3),
    "rust": Disease(core=(205, 105, 30), rim=(210, 180, 55), radius=(0.04, 0.07), most=5),
    "scab": Disease(core=(50, 45, 30), rim=(85, 85, 40), radius=(0.04, 0.08), most=5, roughness=0.2),
}
BOX_CLASSES = tuple(DISEASES)
CLASSES = tuple(sorted(["healthy", *DISEASES]))
_BACKGROUNDS = ((115, 90, 65), (150, 145, 150), (60, 80, 50), (175, 165, 135), (125, 150, 175))


@dataclass(frozen=True)
class Leaf:
    pixels: NDArray[np.uint8]  # (size, size, 3), RGB
    label: str  # one of `CLASSES`, and the class of every box
    boxes: NDArray[np.float32]  # (lesions, 4), xyxy in pixels; none on a healthy leaf


def draw_leaf(rng: np.random.Generator, label: str, size: int) -> Leaf:
    """One leaf of the class `label`, on a cluttered background under uneven light."""
    if label not in CLASSES:
        raise unknown("synthetic class", label, CLASSES)
    canvas = _flat(rng, _BACKGROUNDS[rng.integers(len(_BACKGROUNDS))], size, spread=15)
    canvas += 13 * _noise(rng, size, cells=int(rng.integers(4, 14)), channels=3)
    blade = _draw_blade(rng, canvas)
    boxes = _draw_lesions(rng, canvas, blade, DISEASES[label]) if label in DISEASES else []
    light = 1 + 0.12 * _noise(rng, size, cells=3) + 0.08 * _noise(rng, size, cells=min(size, 22))
    canvas *= light * (rng.uniform(0.75, 1.2) * rng.uniform(0.92, 1.08, 3)).astype(np.float32)
    return Leaf(canvas.clip(0, 255).astype(np.uint8), label, np.array(boxes, np.float32).reshape(-1, 4))


def write_synthetic(out: Path, count: int, *, task: Task = "classify", size: int = 96, seed: int = 0) -> None:
    """Write `count` leaves, without splits, as class folders or as a YOLO set. A larger count only adds leaves."""
    if count < 1 or size < MIN_SIZE:
        raise UserError(f"A synthetic set needs at least 1 leaf of at least {MIN_SIZE} px, not {count} of {size} px.")
    for folder in ("images", "labels") if task == "detect" else CLASSES[:count]:
        (out / folder).mkdir(parents=True, exist_ok=True)
    (out / MARKER).write_text("These leaves are synthetic: leafgrid drew them, and they show no real disease.\n")
    if task == "detect":
        (out / "data.yaml").write_text(yaml.safe_dump({"train": "images", "names": list(BOX_CLASSES)}))
    for number in range(count):
        leaf = draw_leaf(np.random.default_rng([seed, number]), CLASSES[number % len(CLASSES)], size)
        name = f"synthetic-{number:07d}"
        Image.fromarray(leaf.pixels).save(
            out / ("images" if task == "detect" else leaf.label) / f"{name}.jpg", quality=92
        )
        if task == "detect":
            (out / "labels" / f"{name}.txt").write_text(_yolo_lines(leaf))


def _yolo_lines(leaf: Leaf) -> str:
    return "".join(
        f"{BOX_CLASSES.index(leaf.label)} {(x0 + x1) / 2:.6f} {(y0 + y1) / 2:.6f} {x1 - x0:.6f} {y1 - y0:.6f}\n"
        for x0, y0, x1, y1 in leaf.boxes / len(leaf.pixels)
    )


def _noise(rng: np.random.Generator, size: int, cells: int, channels: int = 1) -> NDArray[Any]:
    """Smooth noise of about unit variance, (size, size, channels), with `cells` bumps a side."""
    coarse = rng.standard_normal((cells, cells, channels), np.float32)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC).reshape(size, size, channels)


def _flat(rng: np.random.Generator, colour: Colour, size: int, spread: float) -> NDArray[Any]:
    return np.tile(rng.normal(colour, spread).astype(np.float32), (size, size, 1))


def _draw_blade(rng: np.random.Generator, canvas: NDArray[Any]) -> NDArray[Any]:
    """Paint a veined leaf, and return each pixel's depth inside its outline as a share of the image's side."""
    size = len(canvas)
    axis = (np.arange(size, dtype=np.float32) + 0.5) / size
    x, y = axis[None] - rng.uniform(0.42, 0.58), axis[:, None] - rng.uniform(0.42, 0.58)
    turn = np.float32(rng.uniform(0, 2 * np.pi))
    along = (x * np.cos(turn) + y * np.sin(turn)) / rng.uniform(0.42, 0.56)  # -1 at the stalk, 1 at the tip
    across = np.abs(y * np.cos(turn) - x * np.sin(turn) + rng.uniform(-0.1, 0.1) * along**2)
    outline = rng.uniform(0.23, 0.35) * (1 - along**2) * (1 - rng.uniform(0, 0.35) * along)
    depth: NDArray[Any] = outline - across + rng.uniform(0, 0.012) * np.sin(along * rng.uniform(20, 40))

    side_veins = np.sin((along - rng.uniform(1, 2.5) * across) * rng.uniform(14, 24) + rng.uniform(0, 2 * np.pi))
    veins = np.maximum(1 - across / 0.018, 3 * (side_veins - 0.8)).clip(0, 1)
    green = _flat(rng, (80, 135, 60), size, spread=13)
    green += rng.uniform(8, 22) * veins[..., None] + 6 * _noise(rng, size, cells=6, channels=3)
    canvas += (depth * size).clip(0, 1)[..., None] * (green - canvas)
    return depth


def _draw_lesions(
    rng: np.random.Generator, canvas: NDArray[Any], depth: NDArray[Any], disease: Disease
) -> list[tuple[int, int, int, int]]:
    """Paint at least one lesion, each on the blade and clear of the others, and return their boxes."""
    size = len(canvas)
    room = depth.copy()
    grain = _noise(rng, size, cells=32)[..., 0]
    core, rim = np.array([disease.core, disease.rim]) + rng.normal(0, 14, 3)
    opacity = rng.uniform(0.55, 1)
    boxes = []
    for _ in range(rng.integers(1, disease.most + 1)):
        radius = rng.uniform(*disease.radius)
        places = np.flatnonzero(room > radius)
        if not len(places):
            break
        row, column = divmod(int(places[rng.integers(len(places))]), size)
        half_width, half_height = np.maximum(radius * size * rng.uniform(0.8, 1.2, 2), 1).round().astype(int)
        left, right = max(column - half_width, 0), min(column + half_width, size)
        top, bottom = max(row - half_height, 0), min(row + half_height, size)
        y, x = np.ogrid[top:bottom, left:right]
        reach = np.hypot((x + 0.5 - column) / half_width, (y + 0.5 - row) / half_height)  # 1 at the lesion's edge
        texture = 1 + disease.roughness * grain[top:bottom, left:right]
        cover = opacity * (4 * (1.1 - reach) * texture).clip(0, 1) * texture.clip(0, 1)
        towards_rim = (reach**2 + 0.35 * np.sin(2 * np.pi * disease.rings * reach)).clip(0, 1)
        patch = canvas[top:bottom, left:right]
        patch += cover[..., None] * (core + towards_rim[..., None] * (rim - core) - patch)
        room[max(top - half_height, 0) : bottom + half_height, max(left - half_width, 0) : right + half_width] = 0
        boxes.append((left, top, right, bottom))
    return boxes
