"""Scores another tool's predictions with leafgrid's own metrics, and keeps them as a row of a sweep's table."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafgrid.config import Task
from leafgrid.errors import UserError, unknown
from leafgrid.launch.console import say
from leafgrid.launch.grid import SEED, VARIANT
from leafgrid.launch.reporting.prediction_files import Claim, read_claims
from leafgrid.launch.results import FOLD, OUTSIDE
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.photos import read_photo
from leafgrid.shards.sources.tree import PhotoNotFound, Tree, fold
from leafgrid.shards.unpack import file_names
from leafgrid.shards.view import Samples, split_names
from leafgrid.storage import Folder
from leafgrid.trainer import runs
from leafgrid.trainer.box_metrics import MAX_DETECTIONS
from leafgrid.trainer.evaluate import OBJECTIVES
from leafgrid.trainer.inference import Scored, score_slices
from leafgrid.trainer.predictions import Predictions
from leafgrid.trainer.runs import Record, Run

_OVERHANG = 1.25  # Tools that do not clip leave boxes a little outside the photo. More means another scale.

Place = tuple[str, int]  # a packed split, and a row of it


@dataclass(frozen=True)
class Tool:
    """Whose predictions a file holds. Files of one name are replicates, paired with trials by seed and fold."""

    name: str
    seed: int = 0
    fold: int | None = None
    annotations: Path | None = None  # the COCO file that defines the ids in COCO results


def score_file(
    file: Path, tool: Tool, packed: PackedSet, task: Task, split: str | None, tags: Sequence[str]
) -> list[tuple[Scored, Predictions]]:
    """On `split`, or else on each held-out split of which the file names most photos."""
    held_out = sorted(set(split_names(packed)) - {"train"}, reverse=True)  # val, then test
    names = [split] if split else held_out or ["train"]
    splits = [Samples.of(packed, name, task, tool.fold) for name in names]
    claims = _by_photo(file, tool, packed, splits[0])
    if not split and len(splits) > 1:
        splits = [each for each in splits if 2 * sum(map(bool, _of(each, claims))) > len(each)]
        if not splits:
            raise UserError(f"{file} names under half of the val photos and of the test photos. Choose with --split.")
    objective, scored = OBJECTIVES[task](), []
    for samples in splits:
        own = _of(samples, claims)
        if not any(own):
            raise UserError(f"{file} names none of the {samples.name} photos. Check --data and --split.")
        predicted = _boxes(samples, own) if task == "detect" else _probabilities(file, samples, own)
        scores = objective.score(samples, predicted)
        if any(claim.label is not None for each in own for claim in each):  # Bare labels rank nothing.
            per_class = {name: _without_auc(each) for name, each in scores.per_class.items()}
            scores = replace(scores, metrics=_without_auc(scores.metrics), per_class=per_class, curves={})
        slices = score_slices(objective, samples, predicted, tags)
        each = Scored(samples.name, scores, len(samples), 0, 0, packed.manifest.leaky, slices)
        scored.append((each, Predictions.of(samples, predicted)))
    return scored


def keep(sweep: Folder, like: Record, tool: Tool, scored: Sequence[tuple[Scored, Predictions]]) -> None:
    """Replaces the splits that `scored` has. `like` is the record of one of the sweep's runs."""
    identity = {VARIANT: tool.name, SEED: tool.seed, FOLD: tool.fold or 0, "data": like.identity["data"]}
    digest = runs.digest(identity)[:10]
    run = Run(sweep / OUTSIDE / f"{re.sub(r'[^0-9A-Za-z]+', '-', tool.name)[:40]}-{digest}")
    run.folder.write(runs.RECORD, like.model_copy(update={"id": digest, "identity": identity}).model_dump_json())
    replaced = tuple(f"{each.split}/" for each, _ in scored)
    result = {key: value for key, value in (run.json(runs.RESULT) or {}).items() if not key.startswith(replaced)}
    for each, predictions in scored:
        run.write_json(f"{each.split}-scores.json", asdict(each.scores))
        predictions.save(run.folder, each.split)
        result |= each.scores.flat(each.split)
    run.write_json(runs.RESULT, result)


def _without_auc(metrics: runs.Metrics) -> runs.Metrics:
    return {name: value for name, value in metrics.items() if name != "auc"}


def _by_photo(file: Path, tool: Tool, packed: PackedSet, samples: Samples) -> dict[Place, list[Claim]]:
    """A photo may be named as in the source, or as `unpack` writes it."""
    sources = {split: [each["source"] for each in packed.split(split).samples()] for split in packed.manifest.splits}
    stems = Counter(fold(PurePosixPath(source).stem) for own in sources.values() for source in own)
    places: dict[str, Place] = {}
    for split, own in sources.items():
        for row, (source, name) in enumerate(zip(own, file_names(own), strict=True)):
            places[source] = split, row
            if stems[fold(name)] != 1:
                places.setdefault(f"{split}/{name}.jpg", (split, row))
    tree = Tree(file.parent, dict.fromkeys(places, 0), "")
    find = functools.cache(lambda photo: tree.find(photo, ""))
    claims: dict[Place, list[Claim]] = {}
    strangers = set()
    for claim in read_claims(tree, file.name, samples.task, samples.classes, tool.annotations):
        if not tree.namesakes(claim.photo):
            strangers.add(claim.photo)
            continue
        try:
            claims.setdefault(places[find(claim.photo)], []).append(claim)
        except PhotoNotFound as error:
            raise UserError(f"{claim.where}: {error}. Give the photo's folder too.") from None
    if strangers:
        say(
            f"Passed over {len(strangers)} names in {file} that are not photos of the data, such as {min(strangers)!r}."
        )
    return claims


def _of(samples: Samples, claims: dict[Place, list[Claim]]) -> list[list[Claim]]:
    return [claims.get((samples.split.name, row), []) for row in samples.rows.tolist()]


def _numbering(samples: Samples) -> Callable[[str, Claim], int]:
    @functools.cache
    def matches(name: str) -> list[int]:
        if name in samples.classes:
            return [samples.classes.index(name)]
        return [int(at) for at in np.flatnonzero(samples.labelled_as([name]).numbering == 0)]

    def number(name: str, claim: Claim) -> int:
        if len(matches(name)) != 1:
            raise UserError(f"{claim.where}: {unknown('class', name, samples.classes)}")
        return matches(name)[0]

    return number


def _probabilities(file: Path, samples: Samples, claims: list[list[Claim]]) -> list[NDArray[Any]]:
    if absent := [row for row, own in zip(samples.rows, claims, strict=True) if not own]:
        raise UserError(
            f"{file} has no prediction for {len(absent)} of the {len(samples)} {samples.name} photos, such as "
            f"{samples.split.samples()[absent[0]]['source']}. Add them: a score over some photos is not comparable."
        )
    number, probabilities = _numbering(samples), np.zeros((len(samples), len(samples.classes)), np.float32)
    for row, (claim, *more) in zip(probabilities, claims, strict=True):
        if other := next((each for each in more if (each.label, each.scores) != (claim.label, claim.scores)), None):
            raise UserError(f"{other.where}: {other.photo} already has another prediction ({claim.where}). Keep one.")
        for name, score in (claim.scores or {str(claim.label): 1.0}).items():
            row[number(name, claim)] = score
    return list(probabilities)


def _boxes(samples: Samples, claims: list[list[Claim]]) -> list[NDArray[Any]]:
    """In stored pixels, the most confident first."""
    given = [(claim, xyxy) for own in claims for claim in own for _, _, xyxy in claim.boxes]
    if given and not any(claim.size or max(xyxy) > _OVERHANG for claim, xyxy in given):
        raise UserError(f"{given[0][0].where}: the boxes look like fractions. Give pixels, or a width and height of 1.")
    number, shrunk, predicted = _numbering(samples), samples.column("shrunk"), []
    for position, own in enumerate(claims):
        stored, rows = samples.size(position), []
        original = Path(own[0].photo) if own and shrunk[position] and not own[0].size else None
        seen = read_photo(original, 64).size if original and original.is_file() else stored
        for claim in own:
            size = np.tile(claim.size or seen, 2)
            for label, score, xyxy in claim.boxes:
                if (np.divide(xyxy, size) > _OVERHANG).any():
                    raise UserError(
                        f"{claim.where}: the box lies outside {claim.photo}, taken to be {size[0]:g} x {size[1]:g} px. "
                        "Give the size that the tool saw as `width` and `height`."
                    )
                rows.append([*(xyxy * (np.tile(stored, 2) / size)), score, number(label, claim)])
        found = np.array(rows, np.float32).reshape(-1, 6)
        predicted.append(found[np.argsort(-found[:, 4], kind="stable")[:MAX_DETECTIONS]])
    return predicted
