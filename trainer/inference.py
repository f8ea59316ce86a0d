"""A trained model at work: scored on a packed set, or predicting on photos."""

import contextlib
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import batched, chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from leafgrid.errors import UserError
from leafgrid.models.registry import build_model, input_stats
from leafgrid.shards.copies import has_copy
from leafgrid.shards.loading.loader import Loader
from leafgrid.shards.loading.prefetch import prefetch
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.photos import UnreadablePhoto, read_photo
from leafgrid.shards.transforms.pipeline import Normalize
from leafgrid.shards.transforms.resize import Pixels, ResizeSpec
from leafgrid.shards.view import Samples
from leafgrid.trainer import plugins, runs, tiling
from leafgrid.trainer.batch_size import get_batch_size
from leafgrid.trainer.checkpoint import load_position, load_tensors
from leafgrid.trainer.engine.distributed import Group, keep_freed_memory, local_device
from leafgrid.trainer.evaluate import OBJECTIVES, Objective, evaluate, forward_inference, uses_gpu_path
from leafgrid.trainer.pending import PendingBatch
from leafgrid.trainer.runs import Run
from leafgrid.trainer.scores import Scores

_DEFAULT_CONFIDENCE = 0.25
_FULL_SIZE_IMAGES_AHEAD = 2


@dataclass(frozen=True)
class Box:
    label: str
    score: float
    xyxy: tuple[float, ...]  # in the upright photo's own pixels


@dataclass(frozen=True)
class Prediction:
    """A classifier gives `label` and `scores`, a detector `boxes`, and an unreadable photo `error`."""

    path: str
    label: str | None = None
    scores: dict[str, float] | None = None
    boxes: list[Box] | None = None
    error: str | None = None


@dataclass(frozen=True)
class Scored:
    split: str
    scores: Scores
    photos: int
    copies_left_out: int
    unknown_left_out: int  # photos, or for a detector boxes, of classes that the model does not have
    leaky: bool
    slices: dict[str, Scores]  # by `TAG=VALUE`

    def flat(self) -> dict[str, float]:
        counts = {name: getattr(self, name) for name in ("photos", "copies_left_out", "unknown_left_out", "leaky")}
        flat = self.scores.flat(self.split, per_class=True) | {f"{self.split}/{k}": int(v) for k, v in counts.items()}
        for name, scores in self.slices.items():
            flat |= {f"{metric}/{name}": value for metric, value in scores.flat(self.split).items()}
        return flat


class _View(NamedTuple):
    """A window of an image, and the (width, height) that it is resized to."""

    window: tiling.Window
    shape: tuple[int, int]


class _Layout(NamedTuple):
    """How an image is split into model inputs. An unreadable image has an `error` and no `views`."""

    path: str
    views: list[_View]
    error: str | None = None


class Trained:
    """The best weights of a run."""

    def __init__(self, run: Run) -> None:
        keep_freed_memory()
        self.run, self.record, self.config = run, run.record(), run.config()
        self.device = local_device()
        plugins.activate(plugins.trusted_source(run))
        self.model = build_model(self.config.model, len(self.record.classes), self.config.data.size, download=False)
        self.model.load_state_dict(load_tensors(run.folder, run.weights_file()))
        self.model.to(self.device).eval()
        self._normalize = Normalize(input_stats(self.model), self.config.data.size, self.device)
        self.objective = OBJECTIVES[self.config.task]()

    def score(self, packed: PackedSet, split: str, tags: Sequence[str] = ()) -> Scored:
        own = packed.manifest.fingerprint == self.record.identity["data"]
        fold = self.config.data.fold if packed.manifest.folds else None
        everything = Samples.of(packed, split, self.config.task, fold).labelled_as(self.record.classes)
        if (everything.numbering < 0).all():
            theirs = ", ".join(Samples.of(packed, split, self.config.task, fold).classes)
            raise UserError(
                f"None of the data's classes ({theirs}) is among the model's ({', '.join(self.record.classes)}). "
                "Match them with --rename OLD=NEW."
            )
        if self.config.task == "classify":
            known = everything.where(everything.labels >= 0)
            unknown = len(everything) - len(known)
        else:
            known = everything
            unknown = int(known.column("boxes").sum()) - sum(len(known.boxes(n)[1]) for n in range(len(known)))
        samples = known if own else known.where(~self._seen(known))
        if not len(samples):
            raise UserError(f"No {split} photo is left to score: each is a training photo's copy, or of another class.")
        _tag_groups(samples, tags)  # An unknown tag is refused before the slow part.

        config = self.config.updated({"data.on_device": False})  # A single pass would never read the device cache.
        with contextlib.closing(Loader(samples, config, input_stats(self.model), self.device)) as loader:
            evaluation = evaluate(self.model, self.objective, loader, Group(self.device))
        assert evaluation is not None
        slices = score_slices(self.objective, samples, evaluation.predictions, tags)
        leaky = own and self.record.leaky
        return Scored(split, evaluation.scores, len(samples), len(known) - len(samples), unknown, leaky, slices)

    def upload_images(self, images: Sequence[Pixels], spec: ResizeSpec) -> torch.Tensor:
        """The model's input (len(images), 3, size, size) for `images` that were resized by `spec`."""
        is_gpu = self.device.type == "cuda"
        staging = torch.empty(len(images), spec.size, spec.size, 3, dtype=torch.uint8, pin_memory=is_gpu)
        for image, output in zip(images, staging.numpy(), strict=True):
            spec.letterbox(image, output)
        return self._normalize(staging.to(self.device, non_blocking=True))

    def best_confidence(self) -> float:
        position = load_position(self.run)
        best = position.history[position.best_epoch - 1] if position.history else {}
        return best.get("val/confidence", _DEFAULT_CONFIDENCE)

    def predict(
        self, paths: Sequence[Path], confidence: float | None = None, tile: int | None = None
    ) -> Iterator[Prediction]:
        """By default a detector shows the boxes above the confidence that gave its best validation F1."""
        fit = ResizeSpec(self.config.task, self.config.data.size)
        if confidence is None:
            confidence = self.best_confidence() if fit.task == "detect" else 0.0

        # A JPEG decodes much faster at a fraction of its size, and twice the input is all that shrinking needs.
        side = min(self.record.max_side, 2 * fit.size) if fit.task == "detect" else self.record.max_side

        batch_size = get_batch_size(fit.size, self.device)
        layouts: deque[_Layout] = deque()  # of the images that are loaded and not yet yielded

        def iterate_crops(pool: Executor) -> Iterator[Pixels]:
            depth = _FULL_SIZE_IMAGES_AHEAD if tile else 2 * batch_size
            for layout, crops in self._map_ahead(pool, lambda path: _load_image(path, fit, side, tile), paths, depth):
                layouts.append(layout)
                yield from crops

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            crops = iterate_crops(pool)
            if tile:
                crops = self._map_ahead(pool, lambda crop: _resize_crop(crop, fit), crops, 2 * batch_size)
            outputs: list[NDArray[Any]] = []
            for batch_outputs in self._predict_batches(batched(crops, batch_size), fit, confidence):
                outputs += batch_outputs
                while layouts and (view_count := len(layouts[0].views)) <= len(outputs):
                    yield self._describe(layouts.popleft(), outputs[:view_count], fit, confidence)
                    del outputs[:view_count]
            yield from (self._describe(unreadable, [], fit, confidence) for unreadable in layouts)

    def _map_ahead[Item, Result](
        self, pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], depth: int
    ) -> Iterator[Result]:
        """An ordered `map` on `pool`, at most `depth` items ahead of the consumer."""
        if uses_gpu_path(self.config, self.device):
            return prefetch(pool, function, items, depth)
        # Alternates with the consumer: on a CPU, a busy pool thread would delay each of the network's layers.
        return chain.from_iterable(list(pool.map(function, chunk)) for chunk in batched(items, depth))

    def _predict_batches(
        self, batches: Iterable[Sequence[Pixels]], fit: ResizeSpec, confidence: float
    ) -> Iterator[list[NDArray[Any]]]:
        """Enqueues each batch before it waits for the previous one, so that the device does not idle."""
        pending: deque[PendingBatch] = deque()
        for crops in batches:
            pending.append(self._start_batch(crops, fit, confidence))
            if len(pending) > 1:
                yield pending.popleft().wait().predictions
        yield from (batch.wait().predictions for batch in pending)

    @torch.no_grad()
    def _start_batch(self, crops: Sequence[Pixels], fit: ResizeSpec, confidence: float) -> PendingBatch:
        outputs = forward_inference(self.model, self.upload_images(crops, fit), self.config)
        on_device = uses_gpu_path(self.config, self.device)
        return PendingBatch(self.objective.predict_batch(self.model, outputs, confidence, on_device=on_device), {})

    def _describe(self, layout: _Layout, outputs: list[NDArray[Any]], fit: ResizeSpec, confidence: float) -> Prediction:
        path, views, error = layout
        if error is not None:
            return Prediction(path, error=error)
        classes = self.record.classes
        if fit.task == "classify":
            label = classes[outputs[0].argmax()] if outputs[0].max() >= confidence else None
            return Prediction(path, label, dict(zip(classes, outputs[0].tolist(), strict=True)))
        for ((x0, y0, x1, y1), shape), output in zip(views, outputs, strict=True):
            output[:, :4] = fit.to_photo(output[:, :4], shape, (x1 - x0, y1 - y0))
        boxes = [
            Box(classes[int(label)], score, tuple(round(edge, 2) for edge in xyxy))
            for *xyxy, score, label in tiling.merge([view.window for view in views], outputs).tolist()
            if xyxy[2] > xyxy[0] and xyxy[3] > xyxy[1]
        ]
        return Prediction(path, boxes=boxes)

    def _seen(self, samples: Samples) -> NDArray[np.bool_]:
        try:
            trained_on = np.load(io.BytesIO(self.run.folder.read(runs.TRAINED_ON)), allow_pickle=False)
        except FileNotFoundError:
            raise UserError(
                f"{self.run.folder.path(runs.TRAINED_ON)} is missing. Without it, copies of the training photos "
                "cannot be left out of another set. Use the whole run folder."
            ) from None
        return has_copy(samples.split.packed.array(f"{samples.split.name}.descriptors.npy")[samples.rows], trained_on)


def _load_image(path: Path, fit: ResizeSpec, max_side: int, tile: int | None) -> tuple[_Layout, list[Pixels]]:
    """The layout and one crop per view. Without `tile`, the single crop is resized for the model.

    With `tile`, the crops are resized only if that takes less memory than the image; otherwise they are slices of it.
    """
    try:
        image = read_photo(path, None if tile else max_side)
    except UnreadablePhoto as error:
        return _Layout(str(path), [], str(error)), []
    windows = tiling.windows(image.size, tile)
    crops = [image.pixels, *(image.pixels[y0:y1, x0:x1] for x0, y0, x1, y1 in windows[1:])]
    views = [_View(window, fit.shape(*crop.shape[1::-1])) for window, crop in zip(windows, crops, strict=True)]
    if not tile or len(crops) * 3 * fit.size**2 <= image.pixels.nbytes:
        crops = [_resize_crop(crop, fit) for crop in crops]
    return _Layout(str(path), views), crops


def _resize_crop(crop: Pixels, fit: ResizeSpec) -> Pixels:
    return fit.resize(crop, fit.shape(crop.shape[1], crop.shape[0]))


def score_slices(
    objective: Objective, samples: Samples, predictions: Sequence[NDArray[Any]], tags: Sequence[str]
) -> dict[str, Scores]:
    slices = {}
    for name, mask in _tag_groups(samples, tags).items():
        scores = objective.score(samples.where(mask), list(compress(predictions, mask)))
        slices[name] = replace(scores, metrics=scores.metrics | {"photos": int(mask.sum())})
    return slices


def _tag_groups(samples: Samples, tags: Sequence[str]) -> dict[str, NDArray[np.bool_]]:
    everyone = samples.split.samples() if tags else []
    groups: dict[str, NDArray[np.bool_]] = {}
    for tag in tags:
        values = np.array([everyone[row]["tags"].get(tag, "") for row in samples.rows])
        if (values == "").all():
            known = sorted({name for sample in everyone for name in sample["tags"]})
            raise UserError(f"The {samples.name} photos have no tag {tag!r}. Their tags: {', '.join(known) or 'none'}.")
        groups |= {f"{tag}={value}": values == value for value in np.unique(values)}
    return groups
