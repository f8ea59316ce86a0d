"""What a finished run shows in W&B besides its curves. All of it is read from the run folder, offline or online."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml
from PIL import Image
from pydantic import BaseModel, TypeAdapter

from leafgrid.trainer import runs
from leafgrid.trainer.runs import Metrics, Run

if TYPE_CHECKING:
    from leafgrid.trainer.evaluate import Evaluation

SAMPLES = "wandb/samples.json"
_PHOTOS = 8
_SIDE = 416
_BOXES = 30
_CURVE_POINTS = 2000  # over all classes
_AXES = {"fpr": "False positive rate", "tpr": "True positive rate", "recall": "Recall", "precision": "Precision"}


class Sample(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    jpeg: bytes
    caption: str | None = None
    boxes: dict[str, list[dict[str, Any]]] = {}  # by layer, in W&B's form


_SAMPLE_LIST = TypeAdapter(list[Sample])


def public(url: str) -> str:
    """Without the user, password or signed query that a URL may carry."""
    return re.sub(r"://[^/]*@", "://", url).partition("?")[0] if "://" in url else url


def keep_samples(run: Run, evaluation: "Evaluation") -> None:
    """The same photos in every run on this data, so that W&B shows runs side by side. They outlive the packed set."""
    from leafgrid.shards.photos import read_photo
    from leafgrid.shards.reader import ShardReader

    samples, kept = evaluation.samples, []
    by_label = np.argsort(samples.labels, kind="stable")
    positions = by_label[np.unique(np.linspace(0, len(samples) - 1, _PHOTOS).astype(int))]
    with ThreadPoolExecutor(_PHOTOS) as pool:
        jpegs = ShardReader(samples.split, pool, 1, 0).jpegs(samples.rows[positions].tolist())
    for position, jpeg in zip(positions, jpegs, strict=True):
        small = io.BytesIO()
        Image.fromarray(read_photo(bytes(jpeg), _SIDE).pixels).save(small, "JPEG", quality=85)
        sample, found, classes = Sample(jpeg=small.getvalue()), evaluation.predictions[position], samples.classes
        if samples.task == "classify":
            sample.caption = f"{classes[found.argmax()]} {found.max():.2f} (true: {classes[samples.labels[position]]})"
        else:
            size = np.tile(samples.size(position), 2)
            shown = found[found[:, 4] >= evaluation.scores.metrics["confidence"]][:_BOXES]
            sample.boxes = {
                "truth": [_box(xyxy / size, label) for xyxy, label in zip(*samples.boxes(position), strict=True)],
                "predictions": [_box(box[:4] / size, box[5]) | {"scores": {"score": float(box[4])}} for box in shown],
            }
        kept.append(sample)
    run.folder.write(SAMPLES, _SAMPLE_LIST.dump_json(kept))


def log_result(view: Any, run: Run, result: Metrics) -> Any:
    """Tables, charts and samples go in one row after the last epoch's. Returns the model's artifact."""
    classes, step = run.record().classes, int(result["train/epochs"]) + 1
    media: dict[str, Any] = {}
    for split in "val", "test":
        if scores := run.json(f"{split}-scores.json"):
            media |= {f"{split}/{name}": each for name, each in _charts(scores, classes).items()}
    if run.folder.exists(SAMPLES):
        samples = _SAMPLE_LIST.validate_json(run.folder.read(SAMPLES))
        media["val/samples"] = [_image(sample, classes) for sample in samples]
    _log(view, media, step)
    view.summary.update(result)
    return view.log_artifact(_model(view, run, result), aliases=["best"])


def log_table(view: Any, header: list[str], rows: list[list[Any]]) -> None:
    _log(view, {"ablation": _table(header, rows)}, None)


def _log(view: Any, media: dict[str, Any], step: int | None) -> None:
    import wandb

    # W&B also makes each unbound table an artifact, staged in the user's home under a path that a copy cannot follow.
    for key, each in media.items() if view.offline else ():
        if isinstance(table := getattr(each, "table", each), wandb.Table):
            table.bind_to_run(view, key, step or 0)  # type: ignore[no-untyped-call]
    if media:
        view.log(media, step=step, commit=True)


def _table(header: list[str], rows: list[list[Any]]) -> Any:
    import wandb

    mixed = any(
        len({isinstance(cell, str) for cell in each if cell is not None}) > 1 for each in zip(*rows, strict=True)
    )
    return wandb.Table(columns=[*header], rows=[*rows], allow_mixed_types=mixed)


def _chart(kind: str, header: list[str], rows: list[list[Any]], fields: dict[str, str], titles: dict[str, str]) -> Any:
    import wandb

    table = _table(header, rows[:1])
    table.data += rows[1:]  # They are all alike, and W&B's check of each row's types would take most of the time.
    return wandb.plot_table(kind, table, fields, titles)


def _charts(scores: dict[str, Any], classes: list[str]) -> dict[str, Any]:
    """In W&B's own chart types. Its helpers for them would import pandas, and compute the figures a second time."""
    per_class, curves, names = scores["per_class"], scores["curves"], [*classes, "background"]
    columns = list(dict.fromkeys(name for row in per_class.values() for name in row))
    counts = [
        [names[true], names[predicted], count]
        for true, row in enumerate(scores["confusion"])
        for predicted, count in enumerate(row)
        if count or len(row) ** 2 <= _CURVE_POINTS
    ]
    header = ["Actual", "Predicted", "nPredictions"]
    charts = {
        "per_class": _table(["class", *columns], [[name, *map(row.get, columns)] for name, row in per_class.items()]),
        "confusion": _chart(
            "wandb/confusion_matrix/v1", header, counts, {name: name for name in header}, {"title": "Confusion"}
        ),
    }
    if curves:
        x, y = next(iter(curves.values()))
        points = [
            [name, curve[x][number], curve[y][number]]
            for name, curve in curves.items()
            for number in np.unique(np.linspace(0, len(curve[x]) - 1, max(2, _CURVE_POINTS // len(curves))).astype(int))
        ]
        kind = "roc" if x == "fpr" else "pr"
        charts[kind] = _chart(
            "wandb/area-under-curve/v0",
            ["class", x, y],
            points,
            {"x": x, "y": y, "class": "class"},
            {"title": kind.upper(), "x-axis-title": _AXES[x], "y-axis-title": _AXES[y]},
        )
    return charts


def _box(xyxy: Any, label: Any) -> dict[str, Any]:
    """`xyxy` is in fractions of the photo's sides."""
    return {"position": dict(zip(("minX", "minY", "maxX", "maxY"), xyxy.tolist(), strict=True)), "class_id": int(label)}


def _image(sample: Sample, classes: list[str]) -> Any:
    import wandb

    layers = {
        name: {"box_data": boxes, "class_labels": dict(enumerate(classes))} for name, boxes in sample.boxes.items()
    }
    return wandb.Image(Image.open(io.BytesIO(sample.jpeg)), caption=sample.caption, boxes=layers, file_type="jpg")


def _model(view: Any, run: Run, result: Metrics) -> Any:
    """Offline it refers to the files, which costs no copy and syncs from anywhere. Online it holds them."""
    import wandb

    record = run.record()
    figures = {name: value for name, value in result.items() if name.startswith(("val/", "test/", "model/", "epoch"))}
    metadata = {"fingerprint": record.identity["data"], "classes": record.classes, "metrics": figures}
    artifact = wandb.Artifact(f"model-{view.id}", "model", metadata=metadata)
    if view.offline:
        path = run.folder.path(runs.MODEL)
        artifact.add_reference(f"file://{path}" if run.folder.local else public(path), runs.MODEL, checksum=False)
        return artifact
    with artifact.new_file(runs.MODEL, "wb") as file:
        file.write(run.folder.read(runs.MODEL))
    with artifact.new_file(runs.CONFIG, encoding="utf-8") as file:
        config = run.config()
        shown = config.updated({"model.init": public(config.model.init)}) if config.model.init else config
        yaml.safe_dump(shown.model_dump(mode="json"), file, sort_keys=False)
    return artifact
