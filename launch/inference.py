"""`eval` and `predict`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from leafgrid.config import Config
from leafgrid.errors import UserError
from leafgrid.launch.console import say
from leafgrid.launch.files import Location
from leafgrid.launch.packing import PackOptions, open_data
from leafgrid.launch.reporting.prediction_files import SUFFIXES
from leafgrid.launch.results import FOLD, SWEEP, Results
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.photos import find_photos, read_photo
from leafgrid.shards.view import split_names
from leafgrid.storage import Folder
from leafgrid.trainer import preflight, runs
from leafgrid.trainer.runs import Record, Run

if TYPE_CHECKING:
    from leafgrid.launch.reporting.evaluations import ScoredSweep
    from leafgrid.launch.reporting.other_tools import Tool
    from leafgrid.trainer.inference import Prediction, Scored

_SMALLEST_TILE = 64


def eval(
    run: Location,
    data: Location,
    split: str | None = None,
    *,
    by: Sequence[str] = (),
    options: PackOptions | None = None,
    into: Location | None = None,
    name: str | None = None,
    seed: int | None = None,
    fold: int | None = None,
    annotations: Location | None = None,
) -> "Scored | ScoredSweep":
    """Scores a run, each finished trial of a sweep, or a file of another tool's predictions.

    `split` is by default test, or val if there is none. `by` names tags to slice by. A file's scores join the table of
    the sweep `into` as the variant `name`, paired with the trials of its `seed` and `fold`. `annotations` is the COCO
    file that defines the ids in COCO results.
    """
    folder, split = Folder.at(run), split.lower() if split else None
    if folder.local and (folder.local.is_file() or (folder.local.suffix in SUFFIXES and not folder.local.is_dir())):
        from leafgrid.launch.reporting.other_tools import Tool

        tool = Tool(name or folder.local.stem, seed or 0, fold, Path(annotations) if annotations else None)
        return _eval_file(Path(run), tool, data, split, by, options, into)
    if any(each is not None for each in (into, name, seed, fold, annotations)):
        raise UserError(f"--into, --name, --seed, --fold and --annotations are for a file of predictions, not {run}.")
    if folder.exists(SWEEP):
        if by:
            raise UserError(f"--by slices one run, and {run} is a sweep. Give one of its run folders.")
        return _eval_sweep(Results.read(folder), data, split, options)
    opened = open_run(run)
    packed = _open_for(opened.record(), [opened.config()], data, options)
    split = _split(packed, data, split)

    from leafgrid.trainer.inference import Trained

    return Trained(opened).score(packed, split, by)


def _eval_sweep(results: Results, data: Location, split: str | None, options: PackOptions | None) -> "ScoredSweep":
    """Each run's figures are saved as they come, so the same call continues."""
    from leafgrid.launch.reporting.evaluations import Evaluation, ScoredSweep

    finished = [row.run for row in results.rows if row.status.state == "done" and not row.stopped_early]
    if not finished:
        raise UserError(f"{results.folder} has no finished trial to score yet.")
    packed = _open_for(finished[0].record(), [run.config() for run in finished], data, options)
    manifest, split = packed.manifest, _split(packed, data, split)
    new = Evaluation(
        data=Folder.at(data).name, fingerprint=manifest.fingerprint, split=split, synthetic=manifest.synthetic
    )
    evaluation = next((each for each in Evaluation.all_in(results.folder) if each.file == new.file), new)
    for number, run in enumerate(finished, start=1):
        if (key := run.record().id) not in evaluation.runs:
            from leafgrid.trainer.inference import Trained

            evaluation.runs[key] = Trained(run).score(packed, split).flat()
            evaluation.save(results.folder)
            say(f"{number}/{len(finished)}  {run.folder.name}")
    return ScoredSweep(results, evaluation)


def _eval_file(
    file: Path,
    tool: "Tool",
    data: Location,
    split: str | None,
    by: Sequence[str],
    options: PackOptions | None,
    into: Location | None,
) -> "Scored":
    from leafgrid.launch.reporting.other_tools import keep, score_file

    if not file.is_file():
        raise UserError(f"{file} does not exist.")
    if file.suffix.lower() not in SUFFIXES:
        raise UserError(
            f"{file} is neither a run folder nor a file of predictions, which ends in {', '.join(SUFFIXES)}."
        )
    if into is None:
        packed = open_data(data, options or PackOptions(), whole=True)
        return score_file(file, tool, packed, packed.manifest.task, split and _split(packed, data, split), by)[-1][0]
    results = Results.read(Folder.at(into))
    run = next((row.run for row in results.rows if row.run.folder.exists(runs.CONFIG)), None)
    if run is None:
        raise UserError(f"{into} has not started a trial yet, so its data is not known.")
    record, config = run.record(), run.config()
    if FOLD not in results.sweep.axes:
        if tool.fold not in (None, config.data.fold or 0):
            raise UserError(f"{into} has no trial of fold {tool.fold} to compare with. Leave out --fold.")
        tool = replace(tool, fold=config.data.fold)
    packed = _open_for(record, [], data, options)
    if packed.manifest.fingerprint != record.identity["data"]:
        raise UserError(f"{into} was scored on other photos, labels or splits than {data}. Use --data {record.data}")
    scored = score_file(file, tool, packed, config.task, split and _split(packed, data, split), by)
    keep(results.folder, record, tool, scored)
    say(f"Added the {' and '.join(each.split for each, _ in scored)} figures of {tool.name} to the table of {into}.")
    return scored[-1][0]


def _open_for(record: Record, configs: Sequence[Config], data: Location, options: PackOptions | None) -> PackedSet:
    """A run's own source is split as it was for training. Other data is never split."""
    if Folder.at(data).url == record.origin.source and options is None:
        packed = open_data(data, PackOptions(**record.origin.options))
    else:
        packed = open_data(data, replace(options or PackOptions(), max_side=record.max_side), whole=True)
    sizes = {(config.task, config.data.size): config for config in configs}.values()
    if needed := max((preflight.side_needed(config, packed) for config in sizes), default=0):
        if packed.folder == Folder.at(data):
            raise UserError(f"{data} was packed too small for this model. Pack it again with --max-side {needed}.")
        packed = open_data(data, replace(options or PackOptions(), max_side=needed), whole=True)
    return packed


def _split(packed: PackedSet, data: Location, split: str | None) -> str:
    names = split_names(packed)
    split = split or next(name for name in ("test", "val", "train") if name in names)
    if split not in names:
        raise UserError(f"{data} has no {split!r} split. It has: {', '.join(names)}.")
    return split


def predict(
    run: Location,
    *photos: Location,
    confidence: float | None = None,
    pictures: Location | None = None,
    tile: int | None = None,
) -> Iterator["Prediction"]:
    """A prediction per photo, lazily. Folders are searched to any depth. Annotated copies go to `pictures`.

    With `tile`, a detector also looks at overlapping squares of that many of the photo's own pixels.
    """
    opened = open_run(run)
    if tile is not None and opened.config().task != "detect":
        raise UserError(f"--tile is for detectors, and {run} is a classifier.")
    if tile is not None and tile < _SMALLEST_TILE:
        raise UserError(f"--tile {tile} is a side in the photo's pixels, and must be at least {_SMALLEST_TILE}.")
    if confidence is not None and not 0 <= confidence <= 1:
        raise UserError(f"--confidence {confidence} must be from 0 to 1.")
    found = _find(photos, None if pictures is None else Path(pictures))

    from leafgrid.trainer.inference import Trained

    trained = Trained(opened)
    predictions = trained.predict(list(found), confidence, tile)
    if pictures is None:
        return predictions
    classes = trained.record.classes
    return (_drawn(each, classes, Path(pictures) / found[Path(each.path)]) for each in predictions)


def open_run(location: Location) -> Run:
    run = Run(Folder.at(location))
    if run.folder.exists(SWEEP):
        raise UserError(f"{location} is a sweep. Give one of its run folders, which `results.csv` lists.")
    run.weights_file()
    return run


def _find(locations: Sequence[Location], pictures: Path | None) -> dict[Path, str]:
    """Each photo, with a name for its picture that no other photo has."""
    found: dict[Path, str] = {}
    for number, location in enumerate(map(Path, locations), start=1):
        if not location.exists():
            raise UserError(f"{location} does not exist.")
        root = location if location.is_dir() else location.parent
        if pictures and location.is_dir() and pictures.resolve().is_relative_to(location.resolve()):
            raise UserError(f"--pictures {pictures} lies inside {location}, where they would be taken for photos.")
        paths = find_photos(location) if location.is_dir() else [location]
        if not paths:
            raise UserError(f"{location} holds no photos.")
        prefix = f"{number}-" if len(locations) > 1 else ""
        found |= {path: f"{prefix}{path.relative_to(root)}.jpg" for path in paths}
    return found


def _drawn(prediction: "Prediction", classes: list[str], target: Path) -> "Prediction":
    from leafgrid.shards.draw import Mark, annotate

    if prediction.error is None:
        marks: list[Mark] = [
            (classes.index(box.label), f"{box.label} {box.score:.2f}", box.xyxy) for box in prediction.boxes or ()
        ]
        if (label := prediction.label) and prediction.scores:
            marks.append((classes.index(label), f"{label} {prediction.scores[label]:.2f}", None))
        target.parent.mkdir(parents=True, exist_ok=True)
        annotate(read_photo(Path(prediction.path)).pixels, marks).save(target, quality=90)
    return prediction
