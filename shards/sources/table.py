"""CSV tables: a row per photo with one label, several labels or one-hot columns; or a row per box."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from leafgrid.errors import UserError, unknown
from leafgrid.shards.sources.records import BadLabel, Box, Labels, Record, canvas, class_name, combination, numbers
from leafgrid.shards.sources.tree import PhotoNotFound, Tree, fold, split_named, split_of_file

# In order of preference: a name is better than a number.
_LABEL_NAMES = "class_name label_name labels label class classes disease diagnosis category target 标签 类别"
_SPLIT_NAMES = ("split", "set", "subset", "partition")
_BOX_NAMES = ("xmin", "ymin", "xmax", "ymax")
_FLAG_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0, "": 0}
_PEEK = 200  # rows that are looked at to find the separator and the header

Row = tuple[int, list[str]]  # its line, and its cells


@dataclass(frozen=True)
class _Table:
    file: str
    header: list[str]
    rows: list[Row]
    photo: int  # the column of file names

    def column(self, *names: str) -> int | None:
        """The first of `names` that the header has, whatever its case and spacing."""
        keys = [_key(name) if at != self.photo else None for at, name in enumerate(self.header)]
        return next((keys.index(_key(name)) for name in names if _key(name) in keys), None)

    def values(self, column: int) -> set[str]:
        return {cells[column] for _, cells in self.rows}


def read(tree: Tree) -> Labels | None:
    labels = Labels()
    for file in tree.ending(".csv", ".tsv"):
        if "submission" in fold(file) and file != tree.chosen:  # Kaggle's sample holds made-up labels.
            continue
        if (table := load_table(tree, file)) and len(table.header) > 1:
            labels.files.append(file)
            _read_table(tree, table, labels)
    if len({record.boxes is None for record in labels.records}) > 1:
        raise UserError(f"{tree.root}: only some of {', '.join(labels.files)} hold boxes. Give one as the source.")
    _combine_labels(labels)
    return labels if labels.files else None


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _decimal(cell: str) -> str:
    """`10,5` as `10.5`. `1,200` could be either of two numbers, so it is left to be reported."""
    return cell if re.search(r",\d{3}$", cell) else cell.replace(",", ".")


@lru_cache(maxsize=256)
def _flag(cell: str) -> bool | None:
    try:
        value = float(_FLAG_WORDS.get(cell.casefold(), _decimal(cell)))
    except ValueError:
        return None
    return bool(value) if value in (0, 1) else None


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def load_table(tree: Tree, file: str) -> _Table | None:
    """The separator and the column of file names are those by which the most photos are found."""
    text = tree.text(file)
    try:
        peeks = {separator: list(islice(_rows(text, separator), _PEEK)) for separator in ",;\t|"}
        hits: dict[tuple[str, int], dict[str, int]] = {}  # the row at which each photo is first named
        for separator, peek in peeks.items():
            for at, (_, cells) in enumerate(peek):
                for column, cell in enumerate(cells):
                    if len(cells) > 1 and cell and tree.namesakes(cell):
                        hits.setdefault((separator, column), {}).setdefault(cell, at)
        if not hits:
            return None
        separator, photo = max(hits, key=lambda key: (len(hits[key]), sum("." in cell for cell in hits[key]), -key[1]))
        rows = list(_rows(text, separator))
    except csv.Error as error:
        raise UserError(f"{tree.root / file} is not a valid table: {error}. Look for an unclosed quote.") from None

    # Titles may stand above the header: it is the first row about as full as the fullest before the data.
    first = min(hits[separator, photo].values())
    filled = [sum(map(bool, cells)) for _, cells in rows[: first + 1]]
    start = next((at for at in range(first) if filled[at] >= max(2, max(filled) - 1)), -1)
    header = rows[start][1] if start >= 0 else [f"column {number + 1}" for number in range(len(rows[first][1]))]
    body = [row for row in rows[start + 1 if start >= 0 else first :] if row[1] != header]
    for line, cells in body:
        if any(cells[len(header) :]):
            raise UserError(
                f"{tree.root / file}, line {line}: more cells than the header. Quote any that holds {separator!r}."
            )
        cells += [""] * (len(header) - len(cells))
    return _Table(file, header, body, photo) if photo < len(header) else None


def _labeller(tree: Tree, table: _Table, free: list[int]) -> tuple[list[int], Callable[[list[str]], str]]:
    """The columns that hold labels, and what reads a row's label from them."""
    column = table.column(*([tree.label_column] if tree.label_column else _LABEL_NAMES.split()))
    if tree.label_column and column is None:
        raise UserError(f"{tree.root / table.file}: {unknown('column', tree.label_column, table.header)}")
    if column is None:
        flags = [at for at in free if _is_one_hot([cells[at] for _, cells in table.rows if cells[at]])]
        if len(flags) > 1:
            return flags, lambda cells: _one_hot({table.header[at]: cells[at] for at in flags})
        if len(free) != 1:
            raise UserError(
                f"{tree.root / table.file}: cannot tell which column holds the labels. Name it with --label-column: "
                f"{', '.join(table.header[at] for at in free)}."
            )
        column = free[0]
    return [column], lambda cells: cells[column]


def _is_one_hot(cells: list[str]) -> bool:
    """Stray words do not stop a column from being one-hot; their rows are reported. Many other numbers do."""
    strays = [cell for cell in cells if _flag(cell) is None]
    return 2 * len(strays) < len(cells) and sum(map(str.isdecimal, strays)) <= max(1, len(cells) // 50)


def _one_hot(cells: dict[str, str]) -> str:
    for name, cell in cells.items():
        if _flag(cell) is None:
            raise BadLabel(f"{cell!r} under {name!r} is neither 0 nor 1")
    chosen = [name for name, cell in cells.items() if _flag(cell)]
    return combination(chosen) if chosen else ""


def _read_table(tree: Tree, table: _Table, labels: Labels) -> None:
    file, split_column = table.file, table.column(*_SPLIT_NAMES)
    if split_column is not None and not any(map(split_named, table.values(split_column))):
        split_column = None
    corners = [at for name in _BOX_NAMES if (at := table.column(name)) is not None]
    size = [at for name in ("width", "height") if len(corners) == 4 and (at := table.column(name)) is not None]
    taken = {table.photo, split_column, *corners, *size}
    free = [at for at, name in enumerate(table.header) if at not in taken and name and table.values(at) != {""}]
    if not free:
        labels.files.remove(file)
        return
    label_columns, label_of = _labeller(tree, table, free)
    tag_columns = [at for at in free if at not in label_columns]
    shared_tags: dict[tuple[str, ...], dict[str, str]] = {}
    with_boxes: dict[str, Record] = {}
    default_split = split_of_file(file)

    for line, cells in table.rows:
        try:
            label = label_of(cells)
            photo = tree.find(cells[table.photo], file, hint=label)
            split = _split(cells[split_column]) if split_column is not None else None
        except (PhotoNotFound, BadLabel) as error:
            labels.note("bad_label" if isinstance(error, BadLabel) else "unreadable", file, error, line)
            continue
        key = tuple(cells[at] for at in tag_columns)
        tags = shared_tags.setdefault(key, {table.header[at]: cells[at] for at in tag_columns if cells[at]})
        record = tree.record(photo, tags=tags)
        record.split = split or default_split or record.split
        if len(corners) < 4:
            record.label = label
            if label:
                labels.records.append(record)
            else:
                labels.note("unlabelled", photo, f"line {line} of {file} gives it no label")
            continue
        if with_boxes.setdefault(photo, record) is record:
            record.canvas = canvas(cells[size[0]], cells[size[1]]) if len(size) == 2 else None
            labels.records.append(record)
        record = with_boxes[photo]
        record.boxes = record.boxes or []
        try:
            if any(cells[at] for at in corners):
                x1, y1, x2, y2 = numbers(_decimal(cells[at]) for at in corners)
                record.boxes.append(Box(class_name(label), (x1, y1, x2, y2), file, line))
        except BadLabel as error:
            labels.skip_box(record, file, error, line)


def _split(cell: str) -> str | None:
    if cell and not split_named(cell):
        raise BadLabel(f"the split {cell!r} is none of train, val and test")
    return split_named(cell)


def _combine_labels(labels: Labels) -> None:
    """Name each combination in one way. `scab rust` is two labels if each occurs alone; `gray spot` is one."""
    values = {record.label for record in labels.records if record.boxes is None}
    for separator in (r"\s*[|;,+]\s*", r"[\s|;,+]+"):
        parts = {value: [part for part in re.split(separator, value) if part] or [value] for value in values}
        if any(len(names) > 1 and values.issuperset(names) for names in parts.values()):
            combined = {value: combination(names) for value, names in parts.items()}
            for record in labels.records:
                record.label = combined[record.label]
            return
