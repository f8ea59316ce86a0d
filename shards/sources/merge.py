"""Open the sources that the user names, and merge their labels into one set with one spelling of each class."""

import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from leafgrid.errors import UserError, unknown
from leafgrid.shards.sources import archives, tars
from leafgrid.shards.sources.layouts import read_layout
from leafgrid.shards.sources.records import Labels, Record, combination
from leafgrid.shards.sources.tree import Tree
from leafgrid.storage import Folder

SYNTHETIC = "SYNTHETIC"
_LABEL_FILES = (".csv", ".tsv", ".json", ".yaml", ".yml")


@dataclass(frozen=True)
class Source:
    path: Path
    stamp: str  # changes when any of its files does
    tree: Tree | None  # None for an archive

    @classmethod
    def at(cls, location: str | Path) -> "Source":
        path = Folder.at(location).local
        if path is None:
            raise UserError(f"{location}: a source must be on a local or mounted disk. Download it first.")
        if not path.exists():
            raise UserError(f"{location} does not exist.")
        if path.is_dir():
            tree = Tree.scan(path)
        elif path.name.lower().endswith(_LABEL_FILES):
            tree = Tree.scan(path.parent.parent if path.parent.name.lower() == "annotations" else path.parent, path)
        elif path.name.lower().endswith(archives.ARCHIVES):
            status = path.stat()
            return cls(path, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}", None)
        else:
            raise UserError(f"{location} is not a folder, a zip or tar, a CSV table, a COCO file or a data.yaml.")
        return cls(path, tree.stamp, tree)

    def open(self, scratch: Path) -> Tree:
        if self.tree:
            return self.tree
        if self.path.name.lower().endswith(archives.TARS) and tars.is_shard(self.path):
            return Tree(self.path.parent, {self.path.name: self.path.stat().st_size}, self.stamp)
        shutil.rmtree(scratch / "unpacked", ignore_errors=True)
        archives.extract(self.path, scratch / "unpacked")
        return Tree.scan(scratch / "unpacked")


def read_sources(
    sources: Sequence[Source], work: Path, layout: str | None, label_column: str | None, renames: Mapping[str, str]
) -> tuple[Labels, list[str], bool]:
    """The labels of all the sources, the layout of each, and whether any is synthetic."""
    merged, layouts, synthetic = Labels(), [], False
    for number, (source, name) in enumerate(zip(sources, _names(sources), strict=True)):
        scratch = work / f"source-{number}"
        tree = replace(source.open(scratch), label_column=label_column, scratch=scratch / "spilled")
        found, labels = read_layout(tree, layout, str(source.path))
        _drop_repeats(labels)
        _note_unused(tree, labels)
        if len(sources) > 1:
            tag = {"source": name}
            for record in labels.records:
                record.tags = {**record.tags, **tag} if record.tags else tag
            labels.findings = [finding._replace(file=f"{name}/{finding.file}") for finding in labels.findings]
        if labels.records and merged.records and (labels.records[0].boxes is None) != (merged.records[0].boxes is None):
            raise UserError(f"Of {sources[0].path} and {source.path}, only one has boxes. Pack them separately.")
        merged.records += labels.records
        merged.findings += labels.findings
        layouts.append(found)
        synthetic |= labels.synthetic or any(file.rpartition("/")[2] == SYNTHETIC for file in tree.others)
    if merged.records:
        _rename(merged, renames)
    return merged, layouts, synthetic


def _names(sources: Sequence[Source]) -> list[str]:
    """The shortest endings of the sources' paths that tell them apart."""
    for depth in range(1, max(len(source.path.parts) for source in sources) + 1):
        names = ["/".join(source.path.parts[-depth:]) for source in sources]
        if len(set(names)) == len(names):
            return names
    raise UserError(f"{Counter(source.path for source in sources).most_common(1)[0][0]} is named twice.")


def _drop_repeats(labels: Labels) -> None:
    """A photo that is listed twice with the same labels is one photo. Its listing in train wins."""
    if len({record.source for record in labels.records}) == len(labels.records):
        return
    kept: dict[object, Record] = {}
    seen = set()
    for record in sorted(labels.records, key=lambda record: ("train", "val", "test", None).index(record.split)):
        key = record.file, record.offset, record.label, tuple(box[:2] for box in record.boxes or ())
        if kept.setdefault(key, record) is not record:
            labels.note("repeated", record.source, f"listed again, in {record.split or 'no split'}")
        elif key[:2] in seen:
            labels.note("relabelled", record.source, "both listings are kept, in one split")
        seen.add(key[:2])
    labels.records = list(kept.values())


def _note_unused(tree: Tree, labels: Labels) -> None:
    used = {record.source for record in labels.records}.union(labels.files, (f.file for f in labels.findings))
    for photo in tree.photos:
        if photo not in used:
            labels.note("unlabelled", photo, "no class folder, label file or table row covers it")
    for file in tree.others:
        if file not in used and file.rpartition("/")[2] != SYNTHETIC:
            labels.note("ignored", file, "not read")


def _tidy(name: str) -> str:
    """Without control characters and odd spaces. A folder's name may also hold bytes that are not text."""
    text = unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()
    return re.sub(r"[\s\x00-\x1f]+", " ", text).strip() or "_"


def _spelling(name: str) -> str:
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", _tidy(name)).casefold()).rstrip(".")


def _rename(labels: Labels, renames: Mapping[str, str]) -> None:
    """Apply `renames`, to the parts of a combination too. Then merge names that differ only in case or spacing."""
    present = _class_counts(labels)
    known = {part for name in present for part in (name, *name.split("+"))}
    new_name = {_spelling(old): new.strip() for old, new in renames.items()}
    for old in renames:
        if _spelling(old) not in map(_spelling, known):
            raise unknown("class to rename", old, sorted(known))

    def renamed(name: str) -> str:
        parts = [new_name.get(_spelling(part), part) for part in name.split("+")]
        return _tidy(new_name.get(_spelling(name), name if parts == name.split("+") else combination(parts)))

    usual = {_spelling(new): new for new in new_name.values()}
    final = {}
    for name, _ in sorted(present.items(), key=lambda item: (-item[1], item[0])):
        final[name] = usual.setdefault(_spelling(renamed(name)), renamed(name))
        if final[name] != renamed(name):
            labels.note("merged", renamed(name), f"counted as {final[name]!r}")
    _relabel(labels, final.__getitem__)


def _class_counts(labels: Labels) -> Counter[str]:
    if labels.records[0].boxes is None:
        return Counter(record.label for record in labels.records)
    return Counter(box.label for record in labels.records for box in record.boxes or ())


def _relabel(labels: Labels, new: Callable[[str], str]) -> None:
    for record in labels.records:
        if record.boxes is None:
            record.label = new(record.label)
        else:
            record.boxes = [box._replace(label=new(box.label)) for box in record.boxes]
