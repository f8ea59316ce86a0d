"""A source's files, and the ways in which label files refer to photos and splits."""

import hashlib
import json
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from leafgrid.errors import UserError
from leafgrid.shards.photos import is_photo, walk
from leafgrid.shards.sources.records import BadLabel, Labels, Record

PHOTO_FOLDERS = {"images", "image", "imgs", "img", "jpegimages", "photos", "pictures"}

_SPLIT_WORDS = {
    "train": "train|training|trainval|训练|训练集",
    "val": "val|valid|validation|validate|验证|验证集",
    "test": "test|testing|测试|测试集",
}
_SPLIT = "(?:" + "|".join(f"(?P<{split}>{words})" for split, words in _SPLIT_WORDS.items()) + ")"
_SPLIT_FOLDER = re.compile(_SPLIT + r"(?:[ _-]?(?:\d{4}|set|data|dataset|split|images?|imgs?|labels?))?", re.I)
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z]){_SPLIT}(?:set)?(?![a-z])", re.I)


@lru_cache(maxsize=4096)
def split_named(name: str) -> str | None:
    """The split that a folder's name or a table's cell stands for: `Valid` and `val2017` are `val`."""
    match = _SPLIT_FOLDER.fullmatch(name.strip())
    return match.lastgroup if match else None


def split_of_folder(path: str) -> str | None:
    """The split of the innermost split folder that the file at `path` lies in."""
    return next(filter(None, map(split_named, reversed(path.split("/")[:-1]))), None)


def split_of_file(path: str) -> str | None:
    """The split of a file that covers many photos, such as `instances_val2017.json` or `valid/labels.csv`."""
    named = {match.lastgroup for match in _SPLIT_IN_NAME.finditer(posixpath.basename(path))}
    return named.pop() if len(named) == 1 else split_of_folder(path)


def stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def fold(path: str) -> str:
    """A path without the differences between Windows, macOS and Linux."""
    return unicodedata.normalize("NFC", path.strip().replace("\\", "/")).lower()


class PhotoNotFound(LookupError):
    """A label names no photo of the source, or several. The message is the cause."""


@dataclass
class Tree:
    root: Path
    files: dict[str, int]  # size by relative path
    stamp: str  # changes when any file does
    chosen: str | None = None  # the one label file to read, when the user gave that instead of its folder
    label_column: str | None = None
    scratch: Path | None = None  # for photos that a reader has to take out of other files

    @classmethod
    def scan(cls, root: Path, label_file: Path | None = None) -> "Tree":
        chosen = label_file.relative_to(root).as_posix() if label_file else None
        files, stamp = {}, hashlib.sha256(os.fsencode(chosen or ""))
        for name, entry in walk(root):
            status = entry.stat(follow_symlinks=entry.is_file())
            files[name] = status.st_size
            stamp.update(os.fsencode(f"{name}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}\0"))
        return cls(root, files, stamp.hexdigest(), chosen)

    @cached_property
    def photos(self) -> list[str]:
        return [name for name in self.files if is_photo(name)]

    @cached_property
    def others(self) -> list[str]:
        return [name for name in self.files if not is_photo(name)]

    def ending(self, *suffixes: str) -> list[str]:
        """The files with these suffixes, or only the chosen file if it has one of them."""
        if self.chosen and self.chosen.lower().endswith(suffixes):
            return [self.chosen]
        return [name for name in self.others if name.lower().endswith(suffixes)]

    def read(self, name: str) -> bytes:
        try:
            return (self.root / name).read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {self.root / name}: {error.strerror}.") from error

    def text(self, name: str) -> str:
        try:
            return self.read(name).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object[: error.start].count(b"\n") + 1
            raise UserError(f"{self.root / name}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None

    def lines(self, name: str) -> list[tuple[int, str]]:
        """The lines that are neither blank nor comments, stripped, with their numbers."""
        stripped = enumerate((line.strip() for line in self.text(name).splitlines()), 1)
        return [(number, line) for number, line in stripped if line and not line.startswith("#")]

    def json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except (ValueError, RecursionError) as error:
            raise BadLabel(f"not valid JSON ({error})") from None

    def record(self, photo: str, **fields: Any) -> Record:
        return Record(photo, f"{self.root}/{photo}", self.files[photo], **{"split": split_of_folder(photo), **fields})

    def spill(self, name: str) -> Path:
        """A place outside the source for something taken out of the file `name`."""
        assert self.scratch is not None
        self.scratch.mkdir(parents=True, exist_ok=True)
        return self.scratch / hashlib.sha256(os.fsencode(name)).hexdigest()

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        photos = defaultdict(list)
        for photo in self.photos:
            photos[fold(stem(photo.rpartition("/")[2]))].append(photo)
        return dict(photos)

    @cached_property
    def _photo_folders(self) -> set[str]:
        return {photo.rpartition("/")[0] for photo in self.photos} - {""}

    def namesakes(self, reference: str) -> list[str]:
        """The photos that have the file name of `reference`, whatever their folder, case and extension."""
        name = fold(reference).rpartition("/")[2]
        return (is_photo(name) and self._by_stem.get(stem(name))) or self._by_stem.get(name, [])

    def find(self, reference: str, near: str, hint: str = "") -> str:
        """The photo that the label file `near` calls `reference`, which is often a path on another machine.

        Where photos share the name, one in a folder called `hint` is preferred.
        """
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(near), reference))
        if beside in self.files and is_photo(beside):
            return beside
        photos = self.namesakes(reference)
        # When the photo is missing, its namesake in another split or class must not take its labels.
        if splits := {split_of_folder(fold(reference)), split_of_folder(near)} - {None}:
            photos = [photo for photo in photos if split_of_folder(photo) in (None, *splits)]
        if "/" in reference and (folder := posixpath.dirname(beside)) in self._photo_folders:
            photos = [photo for photo in photos if posixpath.dirname(photo) == folder]
        if not photos:
            raise PhotoNotFound(f"there is no photo {reference.removeprefix('./')!r}")
        if len(photos) == 1:
            return photos[0]
        ranked = sorted(((_likeness(photo, reference, near, hint), photo) for photo in photos), reverse=True)
        if ranked[0][0] == ranked[1][0]:
            raise PhotoNotFound(f"{reference!r} could be {ranked[1][1]} or {ranked[0][1]}")
        return ranked[0][1]

    def find_twin(self, file: str, stated: str | None) -> str:
        """The photo of a label file. Its own name counts first: the name stated inside does not follow a renaming."""
        own = posixpath.basename(stem(file))
        return self.find(f"./{own}" if self.namesakes(own) or not stated else stated.strip(), file)

    def listed(self, file: str, labels: Labels) -> list[str]:
        """The photos that a text file names, one on each line."""
        labels.files.append(file)
        photos = []
        for number, line in self.lines(file):
            try:
                photos.append(self.find(line, file))
            except PhotoNotFound as error:
                labels.note("unmatched", file, error, number)
        return photos


def _likeness(photo: str, reference: str, near: str, hint: str) -> tuple[int, ...]:
    """Ranks photos of one name: by the folders that the reference gives, then by those of the label file."""
    *folders, name = fold(photo).split("/")
    *wanted, wanted_name = fold(reference).split("/")
    near_split = split_of_folder(near) or (None if fold(stem(near)).endswith(stem(name)) else split_of_file(near))
    return (
        max(depth for depth in range(len(wanted) + 1) if folders[::-1][:depth] == wanted[::-1][:depth]),
        split_of_folder(photo) == near_split,
        len(set(folders) & set(fold(near).split("/")[:-1])),
        fold(hint) in folders,
        name == wanted_name,
        bool(PHOTO_FOLDERS.intersection(folders)),
        -len(folders),
    )
