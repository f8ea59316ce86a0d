"""Class folders, with or without split folders above or below them."""

from leafgrid.shards.sources.records import Labels
from leafgrid.shards.sources.tree import PHOTO_FOLDERS, Tree, split_named


def read(tree: Tree) -> Labels | None:
    classes = class_paths(tree)
    labels = Labels()
    for folder, path in classes.items():
        if len(path) > 1:
            labels.note("nested", folder, f"its photos count as {path[0]!r}")
    tags = {folder: {"folder": "/".join(path[1:])} for folder, path in classes.items() if len(path) > 1}
    for photo in tree.photos:
        folder = photo.rpartition("/")[0]
        if folder in classes:
            labels.records.append(tree.record(photo, label=classes[folder][0]))
            if folder in tags:
                labels.records[-1].tags = tags[folder]
    return labels if labels.records else None


def class_paths(tree: Tree) -> dict[str, list[str]]:
    """For each folder of labelled photos: its class, then any subfolders."""
    paths = {folder: _telling_parts(folder) for folder in dict.fromkeys(p.rpartition("/")[0] for p in tree.photos)}
    paths = {folder: parts for folder, parts in paths.items() if parts}
    while paths:
        # A folder that wraps all the others names no class, even if it holds a stray photo itself.
        inner = {folder: parts[1:] for folder, parts in paths.items() if len(parts) > 1}
        wrapped = len({parts[0] for parts in paths.values()}) == 1
        if not wrapped or not inner or (len(inner) == 1 and len(paths) > 1):
            break
        paths = inner
    return paths


def _telling_parts(folder: str) -> list[str]:
    """The folder's names without splits and `images`. Those below a split folder come before those above it."""
    above: list[str] = []
    below: list[str] = []
    for part in folder.split("/"):
        if split_named(part):
            above, below = above + below, []
        elif part and part.lower() not in PHOTO_FOLDERS:
            below.append(part)
    return below or above
