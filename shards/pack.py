"""Labelled photos in, a packed set out: read the labels, decode, group, split, shuffle and write."""

import hashlib
import io
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafgrid.errors import UserError
from leafgrid.shards import workspace
from leafgrid.shards.arrange import arrange, user_groups
from leafgrid.shards.boxes import place_boxes
from leafgrid.shards.copies import DESCRIPTOR_BYTES
from leafgrid.shards.history import HISTORY, RETIRED, History
from leafgrid.shards.ingest import decode_all
from leafgrid.shards.options import PackOptions, flag
from leafgrid.shards.packed import FORMAT, REPORT, Manifest, PackedSet, SplitInfo
from leafgrid.shards.parallel import MapFn, Progress, map_on_cores
from leafgrid.shards.report import describe, report_csv, summary
from leafgrid.shards.sources.merge import Source, read_sources
from leafgrid.shards.sources.records import FINDINGS, Labels, combination
from leafgrid.shards.writer import Writer
from leafgrid.storage import Folder

__all__ = ["PackOptions", "describe", "pack", "summary"]

DEFAULTS = PackOptions()

# The parts of an index that say what a sample is, as against where it lies.
_MEANING = ("width", "height", "label", "boxes", "fold")


def pack(
    sources: Sequence[str | Path],
    out: str | Path | Folder,
    options: PackOptions = DEFAULTS,
    *,
    map_fn: MapFn | None = None,
    progress: Progress | None = None,
) -> PackedSet:
    """Pack `sources` into `out`. If `out` holds an earlier pack of them it grows, and its photos keep their splits.

    `map_fn(function, items)` is an ordered, lazy map that decodes the photos; by default it uses this machine's cores.
    """
    folder = Folder.at(out)
    job = Job.scan([sources] if isinstance(sources, str | Path) else sources, options)
    for source in job.sources:
        if folder.local and source.tree and folder.local.is_relative_to(source.tree.root):
            raise UserError(
                f"{folder} is inside the source {source.tree.root}, which is never changed. Pack elsewhere."
            )
    with workspace.lock(folder):
        if earlier := workspace.existing(folder):
            if job.is_done(earlier):
                return earlier
            _check_same_splitting(earlier, options)
        return job.run(folder, History.read(folder), map_fn=map_fn, progress=progress, replaces=bool(earlier))


@dataclass(frozen=True)
class Job:
    sources: list[Source]
    options: PackOptions
    whole: bool  # keep the source's own splits exactly; without any, all is test
    inputs: str  # changes with any source file or option

    @classmethod
    def scan(cls, paths: Sequence[str | Path], options: PackOptions, whole: bool = False) -> "Job":
        if not paths:
            raise UserError("Name at least one source to pack.")
        sources = [Source.at(path) for path in paths]
        settings = {**vars(options), "renames": dict(options.renames)}
        stamps = [(str(source.path), source.stamp) for source in sources]
        inputs = json.dumps([FORMAT, DESCRIPTOR_BYTES, stamps, settings, whole], sort_keys=True)
        return cls(sources, options, whole, hashlib.sha256(inputs.encode()).hexdigest())

    def is_done(self, packed: PackedSet) -> bool:
        return packed.manifest.inputs == self.inputs and workspace.is_intact(packed)

    def run(
        self, out: Folder, history: History, *, map_fn: MapFn | None, progress: Progress | None, replaces: bool = False
    ) -> PackedSet:
        options, progress = self.options, progress or (lambda *_: None)
        with workspace.workspace(out, self.inputs) as space:
            progress("Reading labels", 0, 1)
            labels, layouts, synthetic = read_sources(
                self.sources, space.work, options.layout, options.label_column, options.renames
            )
            progress("Reading labels", 1, 1)
            self._check(labels)
            if options.group_by:
                user_groups(labels, options.group_by)
            facts, descriptors = self._decode(labels, space.work, map_fn or map_on_cores, progress)
            self._check(labels)

            progress("Finding copies", 0, 1)
            arrangement = arrange(labels, facts, descriptors, history, options, self.whole)
            progress("Finding copies", 1, 1)
            if replaces and not arrangement.continues:
                raise UserError(
                    f"{out} holds a pack of other photos. To add to it, name its sources too; else name a new folder."
                )
            stored = [labels.records[row] for rows in arrangement.rows.values() for row in rows.tolist()]
            classes = sorted({record.label for record in stored})
            box_classes = sorted({box.label for record in stored for box in record.boxes or ()})
            writer = Writer(labels.records, facts, arrangement, _numbered(classes), _numbered(box_classes), space.work)

            stage = space.stage()
            splits = writer.write_shards(stage, progress)
            fingerprint = hashlib.sha256(json.dumps([classes, box_classes]).encode())
            files = {}
            for name, content in _side_files(
                writer, {n: index for n, (_, index) in splits.items()}, descriptors, labels
            ):
                stage.write(name, content)
                files[name] = hashlib.sha256(content).hexdigest()
            for name, (_, index) in splits.items():
                fingerprint.update(f"{name} {len(index)} {files[f'{name}.boxes.npy']}".encode())
                for column in (facts["jpeg"][arrangement.rows[name]], *(index[field] for field in _MEANING)):
                    fingerprint.update(column.tobytes())
            manifest = Manifest(
                task="detect" if box_classes else "classify",
                classes=classes,
                box_classes=box_classes,
                splits={name: SplitInfo(samples=len(index), shards=shards) for name, (shards, index) in splits.items()},
                files=files,
                fingerprint=fingerprint.hexdigest(),
                max_side=options.max_side,
                folds=0 if self.whole else options.folds,
                leaky=arrangement.leaky,
                synthetic=synthetic,
                layouts=layouts,
                findings=Counter(finding.kind for finding in labels.findings),
                split_options=options.for_splitting,
                inputs=self.inputs,
            )
            return space.commit(manifest)

    def _decode(
        self, labels: Labels, work: Path, map_fn: MapFn, progress: Progress
    ) -> tuple[NDArray[Any], NDArray[np.uint8]]:
        """Leave in `labels` the usable photos, in an order that their names and layout have no part in."""
        records = labels.records
        decoded = decode_all(records, self.options.max_side, work, map_fn, progress)
        usable = decoded.facts["length"] > 0
        for row, cause in decoded.failures.items():
            labels.note("unreadable", records[row].source, cause)
        if records[0].boxes is not None:
            place_boxes(records, decoded.facts, self.options.box_frame, labels)
            for row, record in enumerate(records):
                record.label = combination(box.label for box in record.boxes or ())
                if usable[row] and record.has_bad_boxes and not record.boxes:
                    labels.note("no_good_label", record.source, "it would pass for a photo without lesions")
                    usable[row] = False
        order = np.argsort(decoded.facts["content"], kind="stable")
        order = order[usable[order]]
        labels.records = [records[row] for row in order.tolist()]
        return decoded.facts[order], decoded.descriptors(order)

    def _check(self, labels: Labels) -> None:
        """Stop if too much is bad, or too little is left to learn from."""
        records, limit = labels.records, self.options.max_loss
        where = ", ".join(os.fspath(source.path) for source in self.sources)
        good_labels = sum(1 if record.boxes is None else max(1, len(record.boxes)) for record in records)
        for kinds, good in (({"bad_label"}, good_labels), ({"unreadable", "no_good_label"}, len(records))):
            bad = [finding for finding in labels.findings if finding.kind in kinds]
            if len(bad) > limit * (good + len(bad)) or (bad and not records):
                listed = "".join(f"\n  {finding}" for finding in bad[:20]) + "\n  ..." * (len(bad) > 20)
                share = len(bad) / (good + len(bad))
                raise UserError(
                    f"{where}: {len(bad):,} of {good + len(bad):,} {FINDINGS[bad[0].kind].split()[0]} ({share:.0%}) "
                    f"are bad, and the limit is {limit:.0%}.{listed}\nMend them"
                    + (f", or pack without them with --max-loss {min(1, share + 0.01):.2f}." if records else ".")
                )
        if not records:
            raise UserError(f"{where} has no labelled photos.")
        if self.whole:
            return
        if records[0].boxes is not None:
            if not any(record.boxes for record in records):
                raise UserError(f"{where} has label files, but no boxes in them.")
        elif len({record.label for record in records}) == 1:
            raise UserError(
                f"{where} has only one class, {records[0].label!r}. Name the folder that holds all the class folders."
            )


def _check_same_splitting(earlier: PackedSet, options: PackOptions) -> None:
    for name, now in options.for_splitting.items():
        before = earlier.manifest.split_options.get(name, now)
        if before != now:
            raise UserError(
                f"{earlier.folder} was packed with {flag(name)} {before!r}, not {now!r}, and its photos "
                "never change split. Keep the option as it was, or pack into a new folder."
            )


def _numbered(names: list[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}


def _side_files(
    writer: Writer, indexes: dict[str, NDArray[Any]], descriptors: NDArray[np.uint8], labels: Labels
) -> Iterator[tuple[str, bytes]]:
    """Every file but the shards and the manifest. The history is last: until it lands, the earlier one holds."""
    for split, rows in writer.arrangement.rows.items():
        yield f"{split}.index.npy", _npy(indexes[split])
        yield f"{split}.boxes.npy", _npy(writer.boxes(rows))
        yield f"{split}.samples.jsonl", writer.samples_jsonl(rows)
        yield f"{split}.descriptors.npy", _npy(descriptors[rows])
    yield REPORT, report_csv(labels.findings)
    yield RETIRED, _npy(writer.arrangement.retired)
    yield HISTORY, _npy(writer.arrangement.history)


def _npy(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
