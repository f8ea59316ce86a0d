"""Decode every photo once. Finished chunks are kept in the work folder, so a killed pack does not repeat them."""

import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafgrid.errors import UserError
from leafgrid.shards.copies import DESCRIPTOR_BYTES, describe_photo
from leafgrid.shards.parallel import MapFn, Progress
from leafgrid.shards.photos import ImageBomb, UnreadablePhoto, encode_jpeg, read_photo
from leafgrid.shards.sources.records import Record
from leafgrid.storage import Folder

CHUNK_PHOTOS = 512
CHUNK_BYTES = 8 << 20

Span = tuple[str, int, int]  # file, offset, length

FACTS = np.dtype(
    [
        ("content", "<u8"),  # hash of the source's bytes: a photo's identity, whatever its name
        ("pixels", "<u8"),  # hash of the decoded pixels
        ("jpeg", "<u8"),  # hash of the bytes to store
        ("length", "<u4"),  # of those; 0 for an unreadable photo
        ("chunk", "<i4"),  # whose file of JPEGs holds them; -1 when they are the source's own
        ("offset", "<u4"),
        ("stored", "<u2", 2),  # width and height
        ("size", "<u4", 2),  # of the upright photo before shrinking
        ("orientation", "u1"),
    ]
)


@dataclass(frozen=True)
class Decoded:
    facts: NDArray[Any]  # a row per record
    failures: dict[int, str]  # the cause, by row
    folder: Folder
    chunks: list[range]

    def saved(self) -> Iterator[tuple[range, Any]]:
        for number, rows in enumerate(self.chunks):
            with np.load(self.folder.path(f"{number}.npz"), allow_pickle=False) as arrays:
                yield rows, arrays

    def descriptors(self, wanted: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Those of the rows `wanted`, read straight into place: they are most of a large pack's memory."""
        place = np.full(len(self.facts), len(wanted))
        place[wanted] = np.arange(len(wanted))
        descriptors = np.empty((len(wanted) + 1, DESCRIPTOR_BYTES), np.uint8)
        for rows, saved in self.saved():
            descriptors[place[rows.start : rows.stop]] = saved["descriptors"]
        return descriptors[:-1]


def digest(content: Any) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def read_span(file: str, offset: int, length: int) -> bytes:
    descriptor = os.open(file, os.O_RDONLY)
    try:
        return os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)


def jpeg_span(record: Record, facts: Any, work: Path) -> Span:
    """Where the bytes to store for a photo are."""
    if facts["chunk"] < 0:
        return record.file, record.offset, record.length
    return f"{work}/chunks/{facts['chunk']}.jpegs", int(facts["offset"]), int(facts["length"])


def decode_all(records: Sequence[Record], max_side: int, work: Path, map_fn: MapFn, progress: Progress) -> Decoded:
    folder = Folder(str(work / "chunks"))
    chunks = list(_chunks(records))
    kept = set(folder.names())
    todo = [number for number in range(len(chunks)) if f"{number}.npz" not in kept]
    done = len(records) - sum(len(chunks[number]) for number in todo)
    progress("Reading photos", done, len(records))
    jobs = ((number, [_portable(records[row], str(work)) for row in chunks[number]]) for number in todo)
    for number, arrays, jpegs in map_fn(partial(_decode_chunk, max_side=max_side), jobs):
        if jpegs:
            folder.write(f"{number}.jpegs", jpegs)
        folder.write(f"{number}.npz", arrays)
        done += len(chunks[number])
        progress("Reading photos", done, len(records))

    decoded = Decoded(np.empty(len(records), FACTS), {}, folder, chunks)
    for rows, saved in decoded.saved():
        decoded.facts[rows.start : rows.stop] = saved["facts"]
        decoded.failures.update({row: why for row, why in zip(rows, saved["causes"].tolist(), strict=True) if why})
    return decoded


def _chunks(records: Sequence[Record]) -> Iterator[range]:
    start = size = 0
    for stop, record in enumerate(records, 1):
        size += record.length
        if stop - start == CHUNK_PHOTOS or size >= CHUNK_BYTES or stop == len(records):
            yield range(start, stop)
            start, size = stop, 0


def _portable(record: Record, work: str) -> tuple[str, Span | bytes]:
    """Other machines may not see the work folder, so what was unpacked there travels with the job."""
    span = record.file, record.offset, record.length
    return record.source, read_span(*span) if record.file.startswith(f"{work}/") else span


def _decode_chunk(job: tuple[int, list[tuple[str, Span | bytes]]], max_side: int) -> tuple[int, bytes, bytes]:
    number, photos = job
    facts = np.zeros(len(photos), FACTS)
    descriptors = np.zeros((len(photos), DESCRIPTOR_BYTES), np.uint8)
    causes = [""] * len(photos)
    jpegs = bytearray()
    for row, (name, where) in enumerate(photos):
        try:
            content = where if isinstance(where, bytes) else read_span(*where)
            photo = read_photo(content, max_side)
        except ImageBomb as bomb:
            raise UserError(f"{name}: {bomb.cause}.") from None
        except (UnreadablePhoto, OSError) as error:
            causes[row] = error.cause if isinstance(error, UnreadablePhoto) else error.strerror or str(error)
            continue
        identity = digest(content)
        if photo.plain:
            stored = identity, len(content), -1, 0
        else:
            jpeg = encode_jpeg(photo.pixels)
            stored = digest(jpeg), len(jpeg), number, len(jpegs)
            jpegs += jpeg
        facts[row] = identity, digest(photo.pixels), *stored, photo.pixels.shape[1::-1], photo.size, photo.orientation
        descriptors[row] = describe_photo(photo.pixels)
    arrays = io.BytesIO()
    np.savez(arrays, facts=facts, descriptors=descriptors, causes=np.array(causes))
    return number, arrays.getvalue(), bytes(jpegs)
