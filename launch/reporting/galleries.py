"""Sheets of photos: the worst mistakes, two variants side by side, and heat maps."""

import base64
import io
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from leafgrid.errors import UserError
from leafgrid.launch.reporting.blocks import TEMPLATES, Figure, LeftOut, printable
from leafgrid.launch.statistics import Variant
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.photos import read_photo
from leafgrid.shards.reader import ShardReader
from leafgrid.shards.transforms.resize import Pixels
from leafgrid.trainer.predictions import Predictions
from leafgrid.trainer.runs import Record
from leafgrid.trainer.scores import Scores

COLUMNS = 6
_THUMBNAIL = 256
_CAPTION = 26
_MOST_BOXES = 20


class Album:
    """The photos of one split of the data that a run was trained on."""

    def __init__(self, record: Record, split: str) -> None:
        try:
            packed = PackedSet.open(record.data)
            if packed.manifest.fingerprint != record.identity["data"]:
                raise LeftOut("the packed data has changed since these runs")
            self._split = packed.split("train" if packed.manifest.folds and split != "test" else split)
            self.sources: list[str] = [each["source"] for each in self._split.samples()]
        except (UserError, OSError):
            raise LeftOut("the packed data is no longer where the runs read it") from None

    def pixels(self, row: int) -> Pixels:
        with ThreadPoolExecutor(1) as pool:
            return read_photo(bytes(ShardReader(self._split, pool, 1, 0).jpegs([row])[0])).pixels


@dataclass(frozen=True)
class Tile:
    pixels: Pixels
    title: str
    lines: Sequence[tuple[str, str]] = ()  # text, and its kind: plain, right or wrong
    boxes: Sequence[tuple[Sequence[float], str, str]] = ()  # xyxy, text, and its kind: true, right or wrong

    @property
    def url(self) -> str:
        image, content = Image.fromarray(self.pixels), io.BytesIO()
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        image.save(content, "JPEG", quality=85)
        return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


@dataclass(frozen=True)
class Answers:
    """One run's answers, photo by photo. A detector's are its boxes above the confidence of its best F1."""

    predictions: Predictions
    scores: Scores
    classes: list[str]

    @cached_property
    def shown(self) -> list[tuple[NDArray[Any], NDArray[np.bool_]]]:
        least, predictions = self.scores.metrics["confidence"], self.predictions
        pairs = zip(predictions.predicted, predictions.hits(), strict=True)
        return [(found[found[:, 4] >= least], hits[found[:, 4] >= least]) for found, hits in pairs]

    @cached_property
    def errors(self) -> NDArray[np.float64]:
        """Zero for a right answer. Otherwise the wrong class's lead, or the count of missed and false boxes."""
        if self.predictions.boxes:
            pairs = zip(self.shown, self.predictions.boxes, strict=True)
            return np.array([len(true) + len(hits) - 2.0 * hits.sum() for (_, hits), true in pairs])
        chances, labels = np.stack(self.predictions.predicted), self.predictions.labels
        lead = chances.max(axis=1) - chances[np.arange(len(labels)), labels]
        return np.asarray(np.where(chances.argmax(axis=1) == labels, 0.0, np.maximum(lead, 1e-9)))

    def truth(self, at: int) -> str:
        if not self.predictions.boxes:
            return self.classes[int(self.predictions.labels[at])]
        return ", ".join(self.classes[int(each)] for each in np.unique(self.predictions.boxes[at][:, 4])) or "no lesion"

    def answer(self, at: int) -> str:
        if not self.predictions.boxes:
            chances = self.predictions.predicted[at]
            return f"{chances.max():.0%} {self.classes[chances.argmax()]}"
        hits = self.shown[at][1]
        return f"{hits.sum()} of {len(self.predictions.boxes[at])} found, {(~hits).sum()} false"

    def tile(self, at: int, album: Album, pixels: Pixels | None = None) -> Tile:
        row, boxes = int(self.predictions.rows[at]), []
        if self.predictions.boxes and pixels is None:
            boxes = [(box[:4].tolist(), self.classes[int(box[4])], "true") for box in self.predictions.boxes[at]]
            boxes += [
                (box[:4].tolist(), f"{self.classes[int(box[5])]} {box[4]:.2f}", "right" if hit else "wrong")
                for box, hit in list(zip(*self.shown[at], strict=True))[:_MOST_BOXES]
            ]
        lines = [(self.answer(at), "wrong" if self.errors[at] else "right"), (f"true: {self.truth(at)}", "plain")]
        return Tile(album.pixels(row) if pixels is None else pixels, album.sources[row], lines, boxes)

    def line(self, variant: Variant, at: int, album: Album) -> list[str]:
        return [variant.name, album.sources[self.predictions.rows[at]], self.truth(at), self.answer(at)]

    def key(self) -> str:
        return " Dashed boxes are true; green ones are found, and red ones false." if self.predictions.boxes else ""


def mistakes(variant: Variant, answers: Answers, album: Album) -> Figure:
    worst = [at for at in np.argsort(-answers.errors, kind="stable")[: 2 * COLUMNS].tolist() if answers.errors[at]]
    if not worst:
        raise LeftOut(f"{variant.name} made none")
    rows = [("", [answers.tile(at, album) for at in worst[at : at + COLUMNS]]) for at in range(0, len(worst), COLUMNS)]
    wrong, photos = np.count_nonzero(answers.errors), len(answers.errors)
    caption = f"The worst of the {wrong:,} photos in {photos:,} that {variant.name} gets wrong. Check their labels too."
    return _sheet("mistakes", caption + answers.key(), rows, [answers.line(variant, at, album) for at in worst])


def side_by_side(answers: Mapping[Variant, Answers], album: Album) -> Figure:
    """Half of the photos favour each variant, where it has that many."""
    (first, theirs), (second, own) = answers.items()
    gain = theirs.errors - own.errors
    if not own.predictions.boxes:
        gain *= (theirs.errors > 0) != (own.errors > 0)
    order = np.argsort(-gain, kind="stable").tolist()
    gains, losses = [at for at in order if gain[at] > 0], [at for at in reversed(order) if gain[at] < 0]
    chosen = gains[: max(COLUMNS // 2, COLUMNS - len(losses))]
    chosen += losses[: COLUMNS - len(chosen)]
    if not chosen:
        raise LeftOut(f"{first.name} and {second.name} do equally well on every photo")
    rows = [(variant.name, [each.tile(at, album) for at in chosen]) for variant, each in answers.items()]
    caption = f"{second.name} does better than {first.name} on {len(gains):,} photos, and worse on {len(losses):,}."
    data = [each.line(variant, at, album) for variant, each in answers.items() for at in chosen]
    return _sheet("side-by-side", f"{caption} These are the clearest of each kind.{own.key()}", rows, data)


def typical(answers: Answers) -> list[int]:
    """Photos taken from each class in turn, whatever any model made of them."""
    labels, boxes = answers.predictions.labels, answers.predictions.boxes
    turns = np.zeros(len(labels))
    for each in np.unique(labels):
        turns[labels == each] = np.arange(np.count_nonzero(labels == each))
    healthy = np.array([len(each) == 0 for each in boxes] or [False] * len(labels))
    return [int(at) for at in np.lexsort((labels, turns, healthy))[:COLUMNS]]


def heat_maps(
    heats: Mapping[Variant, Mapping[int, NDArray[np.float32]]], answers: Mapping[Variant, Answers], album: Album
) -> Figure:
    """`heats` has a map for each of the same photos."""
    first = answers[next(iter(heats))]
    photos = {at: first.tile(at, album) for at in next(iter(heats.values()))}
    truths = [
        Tile(tile.pixels, tile.title, tile.lines[1:], [box for box in tile.boxes if box[2] == "true"])
        for tile in photos.values()
    ]
    rows = [("Photo", truths)]
    for variant, own in heats.items():
        tiles = [answers[variant].tile(at, album, _overlaid(photos[at].pixels, heat)) for at, heat in own.items()]
        rows.append((variant.name, [Tile(tile.pixels, tile.title, tile.lines[:1]) for tile in tiles]))
    method = "LayerCAM for the strongest boxes" if first.predictions.boxes else "Grad-CAM for the predicted class"
    caption = f"{method}: brighter places raise the score more. Each map is scaled to its own peak."
    data = [answers[variant].line(variant, at, album) for variant, own in heats.items() for at in own]
    return _sheet("grad-cam", caption, rows, data)


def _overlaid(pixels: Pixels, heat: NDArray[np.float32]) -> Pixels:
    colours = matplotlib.colormaps["inferno"](heat, bytes=True)[..., :3]
    return np.asarray(0.5 * pixels.mean(axis=2, keepdims=True) + 0.5 * colours, np.uint8)


def _sheet(name: str, caption: str, rows: Sequence[tuple[str, Sequence[Tile]]], data: list[list[str]]) -> Figure:
    svg = TEMPLATES.get_template("sheet.svg").render(rows=rows, columns=COLUMNS, most=_CAPTION, printable=printable)
    return Figure(name, caption, svg, (["variant", "photo", "true", "answer"], data))
