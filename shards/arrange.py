"""Group the photos, split the groups and shuffle each split."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafgrid.errors import UserError
from leafgrid.shards.copies import DESCRIPTOR_BYTES, find_groups
from leafgrid.shards.history import PAST, History, look_up
from leafgrid.shards.ingest import digest
from leafgrid.shards.options import PackOptions
from leafgrid.shards.packed import SPLITS
from leafgrid.shards.sources.records import Labels
from leafgrid.shards.splits import NONE, TEST, TRAIN, VAL, WITHDRAWN, Assignment, assign_splits, parse_ratios

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Arrangement:
    rows: dict[str, Ints]  # the records of each split that has any, in the order to store them
    group: NDArray[np.uint64]  # per record
    fold: NDArray[np.int16]  # per record
    leaky: bool
    continues: bool  # some photo was in the earlier pack
    history: NDArray[Any]
    retired: NDArray[np.uint8]  # descriptors of the history's last rows


def user_groups(labels: Labels, group_by: str) -> list[str | None]:
    """For each record, the value of the tag `group_by`, or else what that pattern matches in its path."""
    tags = {tag for record in labels.records for tag in record.tags}
    if group_by in tags:
        return [record.tags.get(group_by) or None for record in labels.records]
    pattern = re.compile(group_by)
    matches = (pattern.search(record.source) for record in labels.records)
    values = [match and "/".join(part or "" for part in match.groups() or [match[0]]) for match in matches]
    if len(set(values) - {None}) < 2:
        raise UserError(
            f"--group-by {group_by!r} is not a tag (the tags are: {', '.join(sorted(tags)) or 'none'}), and as a "
            f"pattern it does not tell paths like {labels.records[0].source!r} apart. Name a tag, or give a pattern "
            r"such as 'tree(\d+)'."
        )
    return values


def arrange(
    labels: Labels,
    facts: NDArray[Any],
    descriptors: NDArray[np.uint8],
    history: History,
    options: PackOptions,
    whole: bool,
) -> Arrangement:
    """`facts` and `descriptors` have a row per record. What is found on the way is noted in `labels`."""
    records, count = labels.records, len(labels.records)
    classes = {name: at for at, name in enumerate(sorted({record.label for record in records}))}
    label = np.array([classes[record.label] for record in records])
    source = np.array([SPLITS.index(record.split) if record.split else NONE for record in records])
    now = np.zeros(count, PAST)
    now["content"], now["path"] = (
        facts["content"],
        [digest(record.source.encode(errors="replace")) for record in records],
    )

    found = history.match(now)
    gone = history.unmatched(found)
    gone = gone[np.argsort(history.rows["split"][gone], kind="stable")]
    gone_descriptors = history.descriptors(gone)
    if gone_descriptors is None:
        gone_descriptors = np.zeros((len(gone), DESCRIPTOR_BYTES), np.uint8)
    identical = np.unique(facts["pixels"], return_inverse=True)[1]
    together = np.concatenate([descriptors, gone_descriptors]) if len(gone) else descriptors
    copies, gone_copies = np.split(find_groups(together, np.r_[identical, np.full(len(gone), -1)]), [count])
    if not options.keep_splits:  # A model may have trained on a photo that is gone, so its copies take its place.
        found = np.where(found < 0, look_up(copies, gone_copies, gone), found)
    earlier = np.append(history.rows, np.array([(0, 0, NONE, NONE, False)], PAST))[found]
    settled = (found < 0) & np.array([record.settled and not options.folds for record in records])

    _note_copies(labels, copies)
    for row in history.rows[gone][~history.rows["gone"][gone]]:
        labels.note("gone", f"SHA-256 {row['content'].tobytes().hex()}...", "it keeps its split if it comes back")
    group = _join(copies, _numbered(labels, options.group_by)) if options.group_by else copies
    conflict = _varies(identical, label)
    if whole:
        now["split"], now["fold"] = np.where(source == NONE, TEST if (source == NONE).all() else TRAIN, source), NONE
        leaky = bool(_varies(group, now["split"]).any())
    else:
        assigned = assign_splits(
            label,
            group,
            source_split=source,
            earlier_split=np.where(settled, source, earlier["split"]),
            earlier_fold=earlier["fold"],
            barred=conflict,
            ratios=parse_ratios(options.ratios),
            keep_splits=options.keep_splits,
            folds=options.folds,
            seed=options.seed,
        )
        now["split"], now["fold"], leaky = assigned.split, assigned.fold, assigned.leaky
        _note_splitting(labels, assigned, conflict)
        # Old photos stay where an earlier pack put them, which the source may not have heard of.
        stayed = (found >= 0) & (source != NONE) & (source == VAL).any() & (not options.folds)
        for row in np.flatnonzero(assigned.moved | stayed & (assigned.split != source) & (assigned.split != WITHDRAWN)):
            labels.note("moved", records[row].source, f"from {records[row].split} to {SPLITS[assigned.split[row]]}")

    order = np.random.default_rng(options.seed).permutation(count)
    order = order[np.argsort(now["split"][order], kind="stable")]
    past = history.rows[gone]
    past["gone"] = True
    # A group is named by one of its photos, so that the name outlasts the set's growth.
    first = np.unique(group, return_index=True, return_inverse=True)
    # Computed outside the constructor call, where mypy takes minutes over NumPy's overloads.
    ordered_splits: NDArray[Any] = now["split"][order]
    rows_by_split = {name: rows for code, name in enumerate(SPLITS) if len(rows := order[ordered_splits == code])}
    withdrawn: NDArray[np.uint8] = descriptors[order[ordered_splits == WITHDRAWN]]
    return Arrangement(
        rows=rows_by_split,
        group=facts["content"][first[1][first[2]]],
        fold=now["fold"],
        leaky=leaky,
        continues=bool((found >= 0).any()),
        history=np.concatenate([now[order], past]),
        retired=np.concatenate([withdrawn, gone_descriptors]),
    )


def _varies(group: Ints, values: NDArray[Any]) -> NDArray[np.bool_]:
    """For each photo, whether the photos of its group differ in `values`."""
    one_of_them = np.zeros(group.max() + 1, values.dtype)
    one_of_them[group] = values
    return np.isin(group, group[values != one_of_them[group]])


def _numbered(labels: Labels, group_by: str) -> Ints:
    numbers: dict[str | None, int] = {None: -1}
    values = user_groups(labels, group_by)
    for record, value in zip(labels.records, values, strict=True):
        if value is None:
            labels.note("ungrouped", record.source, "it is grouped only with its copies")
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])


def _join(copies: Ints, named: Ints) -> Ints:
    """The groups in which photos that share either number are together. -1 in `named` is shared with none."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = copies[named >= 0], named[named >= 0] + copies.max() + 1
    graph = coo_array((np.ones(len(ends[0]), bool), ends), shape=(copies.max() + named.max() + 2,) * 2)
    return np.asarray(connected_components(graph, directed=False)[1][copies], np.int64)


def _note_copies(labels: Labels, copies: Ints) -> None:
    records = labels.records
    original: dict[int, str] = {}
    for row in sorted(np.flatnonzero(np.bincount(copies)[copies] > 1), key=lambda row: records[row].source):
        if copies[row] in original:
            labels.note("copy", records[row].source, f"grouped with {original[copies[row]]}")
        original.setdefault(copies[row], records[row].source)


def _note_splitting(labels: Labels, assigned: Assignment, conflict: NDArray[np.bool_]) -> None:
    for row in np.flatnonzero(conflict):
        labels.note("conflict", labels.records[row].source, f"labelled {labels.records[row].label!r}")
    for row in np.flatnonzero(assigned.withdrawn | (assigned.split == WITHDRAWN)):
        cause = "in no split" if assigned.split[row] == WITHDRAWN else "in no fold's validation"
        labels.note("withdrawn", labels.records[row].source, cause)
