"""What a user can ask of `pack`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from leafgrid.errors import UserError, unknown
from leafgrid.shards.sources.layouts import LAYOUTS
from leafgrid.shards.splits import parse_ratios

BOX_FRAMES = ("auto", "upright", "stored")


@dataclass(frozen=True)
class PackOptions:
    ratios: str = "7:2:1"  # train:val:test, for photos that come without a split
    keep_splits: bool = False  # keep the source's splits even where copies straddle them
    max_side: int = 640
    layout: str | None = None  # a key of `LAYOUTS`; recognised when None
    renames: Mapping[str, str] = field(default_factory=dict)  # class names, old to new
    group_by: str | None = None  # a tag, or a regular expression on the path, that names photos to keep together
    folds: int = 0
    seed: int = 0
    label_column: str | None = None  # of a CSV table; recognised when None
    box_frame: str = "auto"  # whether boxes were drawn on the photo after its EXIF rotation, or as it is stored
    max_loss: float = 0.05  # the share of photos, and of labels, that may be bad

    def __post_init__(self) -> None:
        parse_ratios(self.ratios)
        if self.layout is not None and self.layout not in LAYOUTS:
            raise unknown("layout", self.layout, LAYOUTS)
        if self.box_frame not in BOX_FRAMES:
            raise unknown("box frame", self.box_frame, BOX_FRAMES)
        if not 8 <= self.max_side <= 16384:
            raise UserError(f"--max-side must be from 8 to 16384 pixels, not {self.max_side}.")
        if not 0 <= self.max_loss <= 1:
            raise UserError(f"--max-loss is a share from 0 to 1, such as 0.1, not {self.max_loss}.")
        if self.folds < 0 or self.folds == 1:
            raise UserError(f"--folds must be 2 or more, or 0 for none, not {self.folds}.")
        if self.seed < 0:
            raise UserError(f"--split-seed must be 0 or more, not {self.seed}.")
        if not all(old.strip() and new.strip() for old, new in self.renames.items()):
            raise UserError("--rename needs a class name on each side, as in --rename Cendar_rust=rust.")
        try:
            re.compile(self.group_by or "")
        except re.error as error:
            raise UserError(f"--group-by {self.group_by!r} is neither a tag nor a pattern: {error}.") from None

    @property
    def for_splitting(self) -> dict[str, Any]:
        """The options that decide the splits."""
        return {name: getattr(self, name) for name in ("ratios", "keep_splits", "group_by", "folds", "seed")}


def flag(option: str) -> str:
    """How the command line spells a field of `PackOptions`."""
    return "--split-seed" if option == "seed" else f"--{option.replace('_', '-')}"
