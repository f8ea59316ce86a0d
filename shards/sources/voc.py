"""Pascal VOC: an XML file per photo, and perhaps lists of each split in `ImageSets`."""

import posixpath
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from leafgrid.shards.sources.records import BadLabel, Box, Labels, bounds, canvas, class_name, numbers
from leafgrid.shards.sources.tree import PhotoNotFound, Tree, fold, split_named, stem

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read(tree: Tree) -> Labels | None:
    labels, recognised = Labels(), False
    for file in tree.ending(".xml"):
        try:
            root, lines = _parse(tree.read(file))
        except (expat.ExpatError, ValueError, LookupError) as error:
            if tree.namesakes(stem(file)):
                recognised = True
                labels.note("bad_label", file, f"not valid XML ({error})", getattr(error, "lineno", None))
            continue
        if root.tag != "annotation":
            continue
        recognised = True
        labels.files.append(file)
        try:
            photo = tree.find_twin(file, root.findtext("filename"))
        except PhotoNotFound as error:
            labels.note("unreadable", file, error)
            continue
        record = tree.record(photo, canvas=canvas(root.findtext("size/width"), root.findtext("size/height")))
        record.boxes = []
        for item in root.findall("object"):
            try:
                record.boxes.append(Box(class_name(item.findtext("name")), _corners(item), file, lines[item]))
            except BadLabel as error:
                labels.skip_box(record, file, error, lines[item])
        labels.records.append(record)
    if not recognised:
        return None
    split_of = _splits(tree, labels)
    for record in labels.records:
        record.split = split_of.get(record.source, record.split)
    return labels


def _parse(content: bytes) -> tuple[Element, dict[Element, int]]:
    """The document without namespaces, and the line of each element, which ElementTree's own parser does not keep."""
    builder, parser, lines = TreeBuilder(), expat.ParserCreate(), {}

    def start(tag: str, attributes: dict[str, str]) -> None:
        lines[builder.start(tag.rpartition(":")[2].lower(), attributes)] = parser.CurrentLineNumber

    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, builder.end, builder.data
    parser.Parse(content, True)
    return builder.close(), lines


def _corners(item: Element) -> tuple[float, float, float, float]:
    polygon = item.find("polygon")
    if item.find("bndbox") is None and polygon is not None:
        return bounds(point.text for point in polygon.iter() if point.tag.startswith(("x", "y")))
    x1, y1, x2, y2 = numbers(item.findtext(f"bndbox/{corner}") for corner in _CORNERS)
    return x1, y1, x2, y2


def _splits(tree: Tree, labels: Labels) -> dict[str, str]:
    """From `train.txt`, `val.txt` and `test.txt`; then `trainval.txt` gives train what `val.txt` did not take."""
    lists = [(split, f) for f in tree.ending(".txt") if (split := split_named(posixpath.basename(stem(f))))]
    lists = [(split, file) for split, file in lists if "/main/" in f"/{fold(file)}"] or lists
    lists.sort(key=lambda pair: (fold(pair[1]).endswith("trainval.txt"), ("train", "val", "test").index(pair[0])))
    split_of: dict[str, str] = {}
    for split, file in lists:
        for photo in tree.listed(file, labels):
            if split_of.setdefault(photo, split) != split and not fold(file).endswith("trainval.txt"):
                labels.note("repeated", photo, f"listed in {split_of[photo]}, and again in {file}")
    return split_of
