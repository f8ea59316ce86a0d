"""Which split and fold each photo goes to: a pure function that keeps every group of photos together.

A split is coded by its position in `packed.SPLITS`. Of two splits that claim a group, the lower code wins, because a
model has seen more of train than of val, and more of val than of test.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leafgrid.errors import UserError

NONE = -1
TRAIN, VAL, TEST = 0, 1, 2
WITHDRAWN = 3  # in no split: it may not be evaluated on, and may not move to train either

Ratios = tuple[float, float, float]
DEFAULT_RATIOS: Ratios = (0.7, 0.2, 0.1)

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Assignment:
    """Each array has an entry per photo."""

    split: NDArray[np.int8]  # TRAIN, VAL, TEST or WITHDRAWN
    fold: NDArray[np.int16]  # NONE without folds, outside train, and where no fold may evaluate on the photo
    moved: Mask  # put in another split than its source's, to join its group or to make up for those that did
    withdrawn: Mask  # taken out of evaluation by this call: its split is now WITHDRAWN, or it lost its fold
    leaky: bool  # some group is in several splits, which only `keep_splits` allows


def parse_ratios(text: str) -> Ratios:
    """The shares of train, val and test, summing to 1, from `7:2:1`, or from `8:2` for no test."""
    try:
        parts = [float(part) for part in text.split(":")]
    except ValueError:
        parts = []
    if len(parts) not in (2, 3) or not math.isfinite(sum(parts)):
        raise UserError(f"The ratios {text!r} are not TRAIN:VAL or TRAIN:VAL:TEST. Write them like 8:2 or 7:2:1.")
    train, val, test = (*parts, 0.0)[:3]
    if train <= 0 or val <= 0 or test < 0:
        raise UserError(f"The ratios {text!r} need train and val above 0, and test at 0 or above, like 7:2:1.")
    return train / sum(parts), val / sum(parts), test / sum(parts)


def assign_splits(
    labels: ArrayLike,
    groups: ArrayLike,
    *,
    source_split: ArrayLike = NONE,
    earlier_split: ArrayLike = NONE,
    earlier_fold: ArrayLike = NONE,
    barred: ArrayLike = False,
    ratios: Ratios = DEFAULT_RATIOS,
    keep_splits: bool = False,
    folds: int = 0,
    seed: int = 0,
) -> Assignment:
    """Split photos by group, stratified by label. Each array has an entry per photo, or is one value for all.

    `source_split` is the split that a photo came with, or NONE. `earlier_split` and `earlier_fold` are what an earlier
    call returned for it, WITHDRAWN included, or NONE for a new photo. `barred` photos are never evaluated on.
    """
    label = np.unique(np.asarray(labels), return_inverse=True)[1]
    group = np.unique(np.asarray(groups), return_inverse=True)[1]
    source, earlier, old_fold = (
        np.broadcast_to(np.asarray(values, np.int64), label.shape)
        for values in (source_split, earlier_split, earlier_fold)
    )
    barred = np.broadcast_to(np.asarray(barred, bool), label.shape)
    _check_folds(folds, earlier, old_fold)
    rng = np.random.default_rng(seed)

    source, shares = _read_source(source, ratios, keep_splits, folds)
    carving = shares[TRAIN, VAL] > 0
    kept = (source != NONE) & keep_splits
    if carving:
        kept &= _anywhere_in_group(group, source == TEST)
    split = _settle(group, np.where((earlier == NONE) & kept, source, earlier), kept, barred)
    split = _fill(label, group, split, source, shares, rng)

    fold = np.full(len(label), NONE)
    if folds:
        fold = _fold(
            label, group, split == TRAIN, barred | (earlier == TRAIN) & (old_fold == NONE), old_fold, folds, rng
        )
    placed = split != WITHDRAWN
    carved = carving & (source == TRAIN) & (split == VAL)
    return Assignment(
        split=split.astype(np.int8),
        fold=fold.astype(np.int16),
        moved=placed & (earlier == NONE) & (source != NONE) & (split != source) & ~carved,
        withdrawn=~placed & (earlier != WITHDRAWN) | (old_fold != NONE) & (fold == NONE),
        leaky=bool((placed & (split != _lowest_in_group(group, split, placed))).any()),
    )


def _check_folds(folds: int, earlier: Ints, old_fold: Ints) -> None:
    if folds < 0 or folds == 1:
        raise UserError(f"Cannot make {folds} folds. Ask for 2 or more, or for none.")
    old_folds = int(old_fold.max(initial=NONE)) + 1
    if old_folds not in (0, folds) or (folds and (earlier == VAL).any()):
        raise UserError(
            f"The set was packed with {old_folds or 'no'} folds, and changing to {folds or 'none'} would move old "
            "photos between training and evaluation. Keep the folds as they were, or pack into a new folder."
        )


def _read_source(source: Ints, ratios: Ratios, keep_splits: bool, folds: int) -> tuple[Ints, NDArray[np.float64]]:
    """The source's splits as far as they count, and `shares[s, t]`: how much of source split `s` is due to `t`.

    The last row, which NONE indexes, is for photos that came without a split.
    """
    trainable = np.isin(source, (NONE, TRAIN))
    if trainable.all() or not (trainable.any() or keep_splits):
        source = np.full_like(source, NONE)
    has_val, has_test = (source == VAL).any(), (source == TEST).any()
    shares = np.vstack([np.eye(3), ratios])
    if has_val and not has_test:
        shares[NONE, TEST] = 0
    if has_test and not has_val:
        shares[TRAIN, :TEST] = ratios[:TEST]
    if folds:
        source = np.where(source == VAL, TRAIN, source)
        shares[:, TRAIN] += shares[:, VAL]
        shares[:, VAL] = 0
    return source, shares / shares.sum(axis=1, keepdims=True)


def _anywhere_in_group(group: Ints, mask: Mask) -> Mask:
    return np.bincount(group[mask], minlength=len(group))[group] > 0


def _lowest_in_group(group: Ints, values: Ints, among: Mask) -> Ints:
    """For each photo, the least of `values` over its group's photos that are `among`, or NONE without any."""
    lowest = np.full(len(group), np.iinfo(np.int64).max)
    np.minimum.at(lowest, group[among], values[among])
    return np.asarray(np.where(_anywhere_in_group(group, among), lowest[group], NONE))


def _settle(group: Ints, fixed: Ints, kept: Mask, barred: Mask) -> Ints:
    """The split of each photo that has no choice, being `fixed` or in a group that is bound; NONE for the rest."""
    home = _lowest_in_group(group, fixed, fixed != NONE)
    home[_anywhere_in_group(group, barred) | (home == WITHDRAWN)] = TRAIN
    split = np.where(fixed == NONE, home, fixed)
    split[(split != home) & (barred | ~kept)] = WITHDRAWN
    return split


def _tally(rows: Ints, columns: Ints, shape: tuple[int, int]) -> Ints:
    return np.bincount(rows * shape[1] + columns, minlength=shape[0] * shape[1]).reshape(shape)


class _Mixes:
    """The class counts of some groups, as a sparse table that is cheap to read a row at a time."""

    def __init__(self, label: Ints, group: Ints, classes: int) -> None:
        self.of_photo = np.unique(group, return_inverse=True)[1]
        self.sizes = np.bincount(self.of_photo)
        cells, self.counts = np.unique(self.of_photo * classes + label, return_counts=True)
        self.rows, self.labels = np.divmod(cells, classes)
        self._starts = np.searchsorted(self.rows, np.arange(len(self.sizes) + 1)).tolist()
        self._labels, self._counts = self.labels.tolist(), self.counts.tolist()

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: int) -> list[tuple[int, int]]:
        return [(self._labels[at], self._counts[at]) for at in range(self._starts[row], self._starts[row + 1])]

    def total(self, per_cell: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(self.rows, per_cell, minlength=len(self))


def _fill(
    label: Ints, group: Ints, split: Ints, source: Ints, shares: NDArray[np.float64], rng: np.random.Generator
) -> Ints:
    """Place the groups that are still free, so that each split gets its due of each class with the fewest moves."""
    free, placed = split == NONE, split != WITHDRAWN
    if not free.any():
        return split
    classes = int(label.max()) + 1
    mixes = _Mixes(label[free], group[free], classes)
    came_from = _tally(mixes.of_photo, source[free] % len(shares), (len(mixes), len(shares)))[:, :NONE]
    place = (came_from > 0).argmax(axis=1)  # the lowest split that it came from, else train
    split = split.copy()
    split[free] = place[mixes.of_photo]
    held = _tally(split[placed], label[placed], (3, classes))
    due = shares.T @ _tally(source[placed] % len(shares), label[placed], (len(shares), classes))
    shuffled = rng.permutation(len(mixes))

    # Groups that were partly in the short split go first. Then come any that fit, and last any that bring it nearer.
    for partly_there, overshoot in ((True, 0.0), (True, 0.49), (False, 0.0), (False, 0.49)):
        for giver, taker in ((VAL, TEST), (TRAIN, VAL), (TRAIN, TEST)):
            offered = shuffled[((place == giver) & ((came_from[:, taker] > 0) | (not partly_there)))[shuffled]]
            cost = (came_from[offered, giver] - came_from[offered, taker]) / mixes.sizes[offered]
            room = np.minimum(due[taker] - held[taker], held[giver] - due[giver]).round(6)
            taken, counts = _take(mixes, offered[np.argsort(cost, kind="stable")], room, held[giver], overshoot)
            place[taken] = taker
            held[giver] -= counts
            held[taker] += counts

    if due[VAL].any() and not held[VAL].any():
        spare = (place == TRAIN) & (mixes.total(mixes.counts >= held[TRAIN, mixes.labels]) == 0)
        if not spare.any():
            spare = (place == TEST) & (came_from[:, TEST] == 0)
        if spare.any():
            choices = shuffled[spare[shuffled]]
            place[choices[mixes.sizes[choices].argmin()]] = VAL
    split[free] = place[mixes.of_photo]
    return split


def _take(mixes: _Mixes, offered: Ints, room: NDArray[Any], stock: Ints, overshoot: float) -> tuple[list[int], Ints]:
    """The groups, taken in the order offered, that fill each class's `room`; and their photos per class.

    The share `overshoot` of a group may exceed the room. No class gives up the last of its `stock`.
    """
    fits = mixes.total(mixes.counts * (room[mixes.labels] - (1 - overshoot) * mixes.counts)) >= 0
    room_left, stock_left = room.tolist(), stock.tolist()
    taken = []
    for row in offered[fits[offered]].tolist():
        mix = mixes[row]
        if sum(count * (room_left[label] - (1 - overshoot) * count) for label, count in mix) < 0:
            continue
        if all(count < stock_left[label] for label, count in mix):
            taken.append(row)
            for label, count in mix:
                room_left[label] -= count
                stock_left[label] -= count
    return taken, stock - np.array(stock_left)


def _fold(
    label: Ints, group: Ints, train: Mask, unfit: Mask, old_fold: Ints, folds: int, rng: np.random.Generator
) -> Ints:
    """Deal train's new groups, largest first, each to the fold that holds least of its classes."""
    fold = _lowest_in_group(group, old_fold, old_fold != NONE)
    unfit = ~train | _anywhere_in_group(group, unfit | (old_fold != NONE) & (old_fold != fold))
    classes = int(label.max(initial=0)) + 1
    everything = _Mixes(label[train], group[train], classes)
    too_rare = np.bincount(everything.labels, minlength=classes) == 1
    unfit |= (fold == NONE) & _anywhere_in_group(group, train & too_rare[label])
    fold[unfit] = NONE

    free, dealt = ~unfit & (fold == NONE), fold != NONE
    mixes = _Mixes(label[free], group[free], classes)
    held = _tally(label[dealt], fold[dealt], (classes, folds)).tolist()
    sizes = np.bincount(fold[dealt], minlength=folds).tolist()
    place = np.empty(len(mixes), np.int64)
    for row in np.lexsort((rng.random(len(mixes)), -mixes.sizes)).tolist():
        mix = mixes[row]
        crowding = [0] * folds
        for kind, count in mix:
            crowding = [so_far + count * there for so_far, there in zip(crowding, held[kind], strict=True)]
        place[row] = emptiest = min(zip(crowding, sizes, range(folds), strict=True))[2]
        for kind, count in mix:
            held[kind][emptiest] += count
            sizes[emptiest] += count
    if not all(sizes):
        raise UserError(
            f"Only {np.count_nonzero(sizes)} of {folds} folds would hold any photos, because a group of photos is "
            "never divided. Ask for fewer folds, or add photos."
        )
    fold[free] = place[mixes.of_photo]
    return fold
