"""Write the shards of a split, and the files that index them."""

import io
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafgrid.errors import UserError
from leafgrid.shards.arrange import Arrangement
from leafgrid.shards.ingest import Span, digest, jpeg_span, read_span
from leafgrid.shards.packed import BOXES, INDEX, Shard
from leafgrid.shards.parallel import Progress, map_on_cores
from leafgrid.shards.sources.records import Record
from leafgrid.storage import Folder

SHARD_BYTES = 64_000_000
_TAR_OVERHEAD = 3072  # per sample, at most: three headers, two small members and the JPEG's padding
_WORTH_WORKERS = 8  # shards; each worker takes seconds to import webdataset


@dataclass(frozen=True)
class _Job:
    folder: Folder
    name: str
    samples: list[tuple[dict[str, Any], Span, int]]  # the members but the JPEG, where that is, and its hash


@dataclass(frozen=True)
class Writer:
    records: Sequence[Record]
    facts: NDArray[Any]
    arrangement: Arrangement
    classes: dict[str, int]
    box_classes: dict[str, int]
    work: Path

    def write_shards(self, folder: Folder, progress: Progress) -> dict[str, tuple[list[Shard], NDArray[Any]]]:
        """Each split's shards and index. A shard that has its receipt in the work folder is not written again."""
        order = [(split, digest(rows)) for split, rows in self.arrangement.rows.items()]
        receipts = Folder(str(self.work / f"receipts-{digest(repr(order).encode())}"))
        plan = {
            f"{split}-{number:06d}.tar": (split, number, part)
            for split, rows in self.arrangement.rows.items()
            for number, part in enumerate(self._parts(rows))
        }
        written = set(folder.names()) & {name.removesuffix(".npz") for name in receipts.names()}
        todo = [name for name in plan if name not in written]
        jobs = (_Job(folder, name, list(self._samples(plan[name][0], plan[name][2]))) for name in todo)
        progress("Writing shards", len(plan) - len(todo), len(plan))
        results = map_on_cores(_write_shard, jobs) if len(todo) >= _WORTH_WORKERS else map(_write_shard, jobs)
        for done, (name, receipt) in enumerate(results, len(plan) - len(todo) + 1):
            receipts.write(f"{name}.npz", receipt)
            progress("Writing shards", done, len(plan))

        splits: dict[str, tuple[list[Shard], NDArray[Any]]] = {
            split: ([], self._index(rows)) for split, rows in self.arrangement.rows.items()
        }
        for name, (split, number, part) in plan.items():
            shards, index = splits[split]
            with np.load(receipts.path(f"{name}.npz"), allow_pickle=False) as receipt:
                shards.append(Shard(name=name, samples=len(part), size=int(receipt["size"])))
                entries = index[part.start : part.stop]
                entries["shard"] = number
                entries["offset"], entries["length"], entries["checksum"], entries["image_start"] = receipt["spans"].T
        return splits

    def boxes(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        boxes = (box for row in rows.tolist() for box in self.records[row].boxes or ())
        return np.fromiter(((self.box_classes[box.label], box.xyxy) for box in boxes), BOXES)

    def samples_jsonl(self, rows: NDArray[np.int64]) -> bytes:
        records = map(self.records.__getitem__, rows.tolist())
        return "".join(json.dumps({"source": r.source, "tags": r.tags}) + "\n" for r in records).encode()

    def _parts(self, rows: NDArray[np.int64]) -> Iterator[range]:
        ends = np.cumsum(self.facts["length"][rows].astype(np.int64) + _TAR_OVERHEAD)
        start = 0
        while start < len(rows):
            stop = max(start + 1, int(np.searchsorted(ends, (ends[start - 1] if start else 0) + SHARD_BYTES)))
            yield range(start, stop)
            start = stop

    def _samples(self, split: str, part: range) -> Iterator[tuple[dict[str, Any], Span, int]]:
        for position in part:
            row = self.arrangement.rows[split][position]
            record, facts = self.records[row], self.facts[row]
            fields: dict[str, Any] = {"source": record.source}
            if record.boxes is None:
                fields["label"] = record.label
            else:
                fields["boxes"] = [{"label": b.label, "xyxy": [round(v, 3) for v in b.xyxy]} for b in record.boxes]
            if record.tags:
                fields["tags"] = record.tags
            members: dict[str, Any] = {"__key__": f"{split}{position:09d}", "json": json.dumps(fields).encode()}
            if record.boxes is None or len({box.label for box in record.boxes}) == 1:
                members["cls"] = b"%d" % self.classes[record.label]
            yield members, jpeg_span(record, facts, self.work), int(facts["jpeg"])

    def _index(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        facts, index = self.facts[rows], np.zeros(len(rows), INDEX)
        records = [self.records[row] for row in rows.tolist()]
        index["image_length"] = facts["length"]
        index["width"], index["height"] = facts["stored"].T
        index["shrunk"] = (facts["size"] != facts["stored"]).any(axis=1)
        index["label"] = [self.classes[record.label] for record in records]
        index["boxes"] = [len(record.boxes or ()) for record in records]
        index["group"], index["fold"] = self.arrangement.group[rows], self.arrangement.fold[rows]
        return index


def _write_shard(job: _Job) -> tuple[str, bytes]:
    from webdataset.writer import TarWriter  # Not at the top, because it imports torch.

    buffer = io.BytesIO()
    spans = np.zeros((len(job.samples), 4), np.int64)  # offset, length, checksum, image_start
    with TarWriter(buffer, user="leafgrid", group="leafgrid", encoder=False, mtime=0, format="USTAR_FORMAT") as tar:
        for row, (members, span, expected) in enumerate(job.samples):
            try:
                jpeg = read_span(*span)
            except FileNotFoundError:
                jpeg = b""
            if digest(jpeg) != expected:
                raise UserError(f"{span[0]} changed while it was being packed. Run the same command again.")
            offset = tar.tarstream.offset
            tar.write({**members, "jpg": jpeg})
            # Members go in the order of their names: an optional one-block `cls`, then `jpg`, then `json`.
            spans[row] = offset, tar.tarstream.offset - offset, 0, 1536 if "cls" in members else 512
    content = buffer.getvalue()
    view = memoryview(content)
    spans[:, 2] = [zlib.crc32(view[offset : offset + length]) for offset, length in spans[:, :2].tolist()]
    job.folder.write(job.name, content)
    receipt = io.BytesIO()
    np.savez(receipt, spans=spans, size=len(content))
    return job.name, receipt.getvalue()
