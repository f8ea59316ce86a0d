"""What a report is made of, and the files that each part is also saved as."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2

from leafgrid.launch.results import csv_text

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("leafgrid.launch.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # At the start of a row, these would be read as arguments of the `\\` before them.
    "[": "{[}",
    "*": "{*}",
}

Data = tuple[Sequence[str], Sequence[Sequence[Any]]]  # a header, and rows of unrounded values


@dataclass(frozen=True)
class Column:
    name: str
    cells: Sequence[str]
    numeric: bool = True
    group: str = ""  # the heading above it and its neighbours


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    caption: str
    columns: Sequence[Column]
    data: Data
    best: int | None = None  # the row to stress

    @property
    def shown(self) -> list[Column]:
        return [column for column in self.columns if any(column.cells)]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.shown), strict=True))

    @property
    def header(self) -> list[str]:
        """In one row: a name that several columns have gets its group's before it."""
        names = [column.name for column in self.shown]
        return [f"{c.group}: {c.name}" if c.group and names.count(c.name) > 1 else c.name for c in self.shown]

    def files(self) -> dict[str, str | bytes]:
        texts = {"csv": csv_text(*self.data), "md": self._markdown(), "tex": self._latex()}
        return {f"{self.name}.{suffix}": text for suffix, text in texts.items()}

    def _markdown(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return f"| {' | '.join(cells)} |\n"

        def escaped(cells: Sequence[str]) -> list[str]:
            texts = (re.sub(r"[\\`*_\[\]|$~]", r"\\\g<0>", printable(cell)) for cell in cells)
            return [text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;") for text in texts]

        rule = line(["--:" if column.numeric else ":--" for column in self.shown])
        return line(escaped(self.header)) + rule + "".join(map(line, map(escaped, self.rows)))

    def _latex(self) -> str:
        def line(cells: Sequence[str], bold: bool = False) -> str:
            texts = [printable(cell).translate(str.maketrans(_LATEX)) for cell in cells]
            return " & ".join(f"\\textbf{{{text}}}" if bold and text else text for text in texts) + r" \\"

        lines = [
            r"% Needs \usepackage{booktabs}",
            r"\begin{tabular}{" + "".join("r" if column.numeric else "l" for column in self.shown) + "}",
            r"\toprule",
            line(self.header),
            r"\midrule",
            *(line(row, at == self.best) for at, row in enumerate(self.rows)),
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"


@dataclass(frozen=True)
class Figure:
    name: str  # of its files
    caption: str
    svg: str
    data: Data
    pdf: bytes | None = None
    wide: bool = True

    def files(self) -> dict[str, str | bytes]:
        files: dict[str, str | bytes] = {f"{self.name}.svg": self.svg, f"{self.name}.csv": csv_text(*self.data)}
        return files | ({f"{self.name}.pdf": self.pdf} if self.pdf else {})


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Table | Figure] = field(default_factory=list)


class LeftOut(Exception):
    """A section cannot be made. The message says why."""


def printable(text: str, most: int | None = None) -> str:
    """On one line, without the control characters that XML forbids, and cut to `most` characters."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if most is None or len(text) <= most else f"{text[: most - 1]}…"
