"""Reads another tool's predictions: CSV tables, the JSON lines of `predict --json`, and COCO results."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from leafgrid.config import Task
from leafgrid.errors import UserError
from leafgrid.shards.sources.table import load_table
from leafgrid.shards.sources.tree import Tree

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
_PREDICTED = ("prediction", "predicted", "pred", "predicted_label", "predicted_class")
_LABELS = ("label", "class", "name")
_SCORES = ("score", "confidence", "conf")
_CORNERS = (("xmin", "x1"), ("ymin", "y1"), ("xmax", "x2"), ("ymax", "y2"))

FoundBox = tuple[str, float, list[float]]  # class, score and xyxy


@dataclass(frozen=True)
class Claim:
    """What a file says of one photo. A detector's boxes may come in several claims."""

    where: str  # the file, and the line or entry
    photo: str
    label: str | None = None
    scores: dict[str, float] | None = None
    boxes: list[FoundBox] = field(default_factory=list)
    size: tuple[float, float] | None = None  # of the picture that the boxes were found in


def read_claims(tree: Tree, file: str, task: Task, classes: Sequence[str], annotations: Path | None) -> list[Claim]:
    """`file` lies in the root of `tree`, which lists the data's photos."""
    if file.lower().endswith((".csv", ".tsv")):
        return list(_table(tree, file, task, classes))
    path, text = tree.root / file, tree.text(file)
    if text.lstrip().startswith("["):
        entries = [(f"{path}, entry {at}", each) for at, each in enumerate(_json(text, path), 1)]
    else:
        lines = tree.lines(file)
        entries = [(f"{path}, line {at}", _json(line, path, at)) for at, line in lines]
    if not entries:
        raise UserError(f"{path} holds no predictions.")
    coco = _Coco.read(annotations) if annotations else None
    claims = []
    for where, entry in entries:
        try:
            if "image_id" not in entry:
                claims.append(_own(where, entry, task))
            elif coco and task == "detect":
                claims.append(coco.claim(where, entry))
            else:
                raise UserError(f"{path} holds COCO results. Give the file that defines their ids as --annotations.")
        except (KeyError, TypeError, ValueError, AttributeError):
            wanted = "`label` or `scores`" if task == "classify" else "`boxes`, each with `label`, `score` and `xyxy`"
            wanted = "`image_id`, `category_id`, `bbox` and `score`" if coco else f"`path` and {wanted}"
            raise UserError(f"{where}: expected an object with {wanted}.") from None
    return claims


def _json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}). "
            "Write one list, or one object on each line."
        ) from None


def _number(where: str, value: Any) -> float:
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{where}: {value!r} is not a plain number. Write it like 0.93.")
    return number


def _score(where: str, value: Any) -> float:
    if not 0 <= (score := _number(where, value)) <= 1:
        raise UserError(f"{where}: the score {value} is not from 0 to 1. Give probabilities, not logits or percent.")
    return score


def _box(where: str, label: Any, score: Any, corners: Sequence[Any]) -> FoundBox:
    x1, y1, x2, y2 = (_number(where, edge) for edge in corners)
    if x2 < x1 or y2 < y1:
        raise UserError(f"{where}: the box ends before it starts. Give its corners as xmin, ymin, xmax and ymax.")
    return str(label), _score(where, score), [x1, y1, x2, y2]


def _size(where: str, width: Any, height: Any) -> tuple[float, float] | None:
    size = (_number(where, width or 0), _number(where, height or 0))
    return size if min(size) > 0 else None


def _own(where: str, entry: dict[str, Any], task: Task) -> Claim:
    photo = str(entry["path"])
    if task == "detect":
        boxes = [_box(where, each["label"], each["score"], each["xyxy"]) for each in entry["boxes"]]
        return Claim(where, photo, boxes=boxes, size=_size(where, entry.get("width"), entry.get("height")))
    if entry.get("scores"):
        return Claim(where, photo, scores={name: _score(where, each) for name, each in entry["scores"].items()})
    return Claim(where, photo, label=str(entry["label"]))


@dataclass(frozen=True)
class _Coco:
    path: Path
    images: dict[Any, dict[str, Any]]
    categories: dict[Any, str]

    @classmethod
    def read(cls, path: Path) -> "_Coco":
        content = _json(Tree(path.parent, {}, "").text(path.name), path)
        try:
            # Some tools put the file's name without its extension in place of the id.
            images = {Path(each["file_name"]).stem: each for each in content["images"]}
            images |= {each["id"]: each for each in content["images"]}
            return cls(path, images, {each["id"]: each["name"] for each in content["categories"]})
        except (KeyError, TypeError):
            raise UserError(f"{path} is not a COCO annotation file, with `images` and `categories`.") from None

    def claim(self, where: str, entry: dict[str, Any]) -> Claim:
        image = self.images.get(Path(entry["file_name"]).stem if "file_name" in entry else entry["image_id"])
        if image is None or entry["category_id"] not in self.categories:
            key = "image_id" if image is None else "category_id"
            raise UserError(f"{where}: {key} {entry[key]!r} is not in {self.path}. Give the file that the tool used.")
        x, y, width, height = (_number(where, each) for each in entry["bbox"])
        box = _box(where, self.categories[entry["category_id"]], entry["score"], (x, y, x + width, y + height))
        return Claim(where, image["file_name"], boxes=[box], size=_size(where, image.get("width"), image.get("height")))


def _table(tree: Tree, file: str, task: Task, classes: Sequence[str]) -> Iterator[Claim]:
    path, table = tree.root / file, load_table(tree, file)
    if table is None:
        raise UserError(f"{path} has no column that names photos of the data, with predictions beside it.")
    corners = [at for names in _CORNERS if (at := table.column(*names)) is not None]
    sides = [at for name in ("width", "height") if (at := table.column(name)) is not None]
    chances = {name: at for name in classes if (at := table.column(name)) is not None}
    # Beside a prediction or probabilities, a plain `label` is the truth.
    label, score = table.column(*_PREDICTED, *(() if chances else _LABELS)), table.column(*_SCORES)
    if task == "detect" and (label is None or score is None or len(corners) < 4):
        raise UserError(f"{path}: its header needs the columns label, score, xmin, ymin, xmax and ymax.")
    if task == "classify" and len(chances) < len(classes) and label is None:
        absent = ", ".join(name for name in classes if name not in chances)
        raise UserError(f"{path}: its header needs a `prediction` column, or one for each class. It lacks {absent}.")
    for line, cells in table.rows:
        where, photo = f"{path}, line {line}", cells[table.photo]
        if task == "classify" and len(chances) == len(classes):
            yield Claim(where, photo, scores={name: _score(where, cells[at]) for name, at in chances.items()})
        elif task == "classify" and label is not None:
            yield Claim(where, photo, label=cells[label])
        elif label is not None and score is not None and any(cells[at] for at in corners):
            box = _box(where, cells[label], cells[score], [cells[at] for at in corners])
            size = _size(where, *(cells[at] for at in sides)) if len(sides) == 2 else None
            yield Claim(where, photo, boxes=[box], size=size)
        else:
            yield Claim(where, photo)
