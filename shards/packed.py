"""A packed set on disk: what `pack` writes and every reader relies on.

manifest.json           written last, so a folder without it is not a packed set
SPLIT-000000.tar        WebDataset shards
SPLIT.index.npy         a row of `INDEX` per sample, in the shards' order
SPLIT.boxes.npy         a row of `BOXES` per box, in the samples' order
SPLIT.samples.jsonl     a line per sample: its `source` and `tags`
SPLIT.descriptors.npy   a row per sample, by which its copies are found
report.csv              everything that `pack` left out or changed
history.npy             the split of every photo ever packed here
retired.descriptors.npy descriptors of those that are no longer in a split
"""

import hashlib
import io
import json
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from leafgrid.errors import UserError
from leafgrid.storage import Folder

FORMAT = 1
MANIFEST = "manifest.json"
REPORT = "report.csv"
SPLITS = ("train", "val", "test")

INDEX = np.dtype(
    [
        ("shard", "<u4"),  # position in the split's list of shards
        ("offset", "<u8"),  # of the sample's first tar header
        ("length", "<u4"),  # through the padding of its last member, so that samples adjoin
        ("checksum", "<u4"),  # CRC-32 of those bytes
        ("image_start", "<u4"),  # of the JPEG, counted from `offset`
        ("image_length", "<u4"),
        ("width", "<u2"),  # as stored
        ("height", "<u2"),
        ("shrunk", "?"),  # whether the photo had more pixels than are stored
        ("label", "<i4"),  # position in the manifest's `classes`
        ("boxes", "<u4"),
        ("group", "<u8"),  # shared by a photo and its copies
        ("fold", "<i2"),  # -1 without folds, and for samples that no fold may evaluate on
    ]
)
BOXES = np.dtype([("label", "<i4"), ("xyxy", "<f4", 4)])  # position in `box_classes`; stored pixels


class Shard(BaseModel):
    name: str
    samples: int
    size: int


class SplitInfo(BaseModel):
    samples: int
    shards: list[Shard]


class Manifest(BaseModel):
    """`classes` label whole photos. A detection set has them too: each combination of its box classes is one."""

    format: int = FORMAT
    task: Literal["classify", "detect"]
    classes: list[str]
    box_classes: list[str] = []
    splits: dict[str, SplitInfo]
    files: dict[str, str]  # SHA-256 of each file that is not a shard, by name
    fingerprint: str  # of pixels, labels, splits and order; the same wherever and whenever they were packed
    max_side: int
    folds: int = 0  # with folds, `train` holds every fold and there is no `val`
    leaky: bool = False  # copies of a photo were knowingly left in several splits
    synthetic: bool = False
    layouts: list[str] = []  # in which each source was read
    findings: dict[str, int] = {}  # rows of the report, by kind
    split_options: dict[str, Any] = {}  # these cannot change when the set grows
    inputs: str = ""  # changes with any source file or option


@dataclass(frozen=True)
class PackedSet:
    folder: Folder
    manifest: Manifest

    @classmethod
    def open(cls, location: str | os.PathLike[str] | Folder) -> "PackedSet":
        folder = Folder.at(location)
        path = folder.path(MANIFEST)
        try:
            fields = json.loads(folder.read(MANIFEST))
            if isinstance(fields, dict) and fields.get("format", FORMAT) != FORMAT:
                raise UserError(f"{path} has format {fields['format']}; this leafgrid reads {FORMAT}. Upgrade it.")
            return cls(folder, Manifest.model_validate(fields))
        except FileNotFoundError:
            raise UserError(f"{folder} is not a packed set: it has no {MANIFEST}.") from None
        except (ValidationError, ValueError) as error:
            raise UserError(f"{path} is damaged or not leafgrid's. Pack the set again.") from error

    def read(self, name: str) -> bytes:
        """One of the manifest's `files`, verified."""
        try:
            content = self.folder.read(name)
        except FileNotFoundError:
            raise UserError(f"{self.folder.path(name)} is missing. Copy or pack the set again.") from None
        if hashlib.sha256(content).hexdigest() != self.manifest.files[name]:
            raise UserError(f"{self.folder.path(name)} does not match the manifest. Copy or pack the set again.")
        return content

    def array(self, name: str) -> NDArray[Any]:
        array: NDArray[Any] = np.load(io.BytesIO(self.read(name)), allow_pickle=False)
        return array

    def split(self, name: str) -> "Split":
        if name not in self.manifest.splits:
            raise UserError(f"The data has no {name!r} split. It has: {', '.join(self.manifest.splits)}.")
        return Split(self, name)


@dataclass(frozen=True)
class Split:
    packed: PackedSet
    name: str

    def __len__(self) -> int:
        return self.packed.manifest.splits[self.name].samples

    @property
    def shards(self) -> list[Shard]:
        return self.packed.manifest.splits[self.name].shards

    @cached_property
    def index(self) -> NDArray[Any]:
        return self.packed.array(f"{self.name}.index.npy")

    @cached_property
    def boxes(self) -> NDArray[Any]:
        return self.packed.array(f"{self.name}.boxes.npy")

    @cached_property
    def box_offsets(self) -> NDArray[np.int64]:
        """(samples + 1,): sample `i` has the rows of `boxes` from offset `i` to offset `i + 1`."""
        return np.cumulative_sum(self.index["boxes"], dtype=np.int64, include_initial=True)

    def boxes_of(self, row: int) -> NDArray[Any]:
        return self.boxes[self.box_offsets[row] : self.box_offsets[row + 1]]

    def samples(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.packed.read(f"{self.name}.samples.jsonl").splitlines()]
