"""The look of the report's charts, and their conversion to SVG and PDF."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import matplotlib.figure
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

from leafgrid.launch.reporting.blocks import Data, Figure, printable

COLOURS = ("#1b7f5c", "#d9822b", "#2f6fb7", "#b8487f", "#7a5cc2", "#a08b12", "#2aa5b8", "#c2402f", "#6b8e23", "#333")
PADDING_VALUE = "#6b7280"
GREENS = LinearSegmentedColormap.from_list("leaf", ["#f4f9f5", "#8fcbb0", "#0f5c41"]).with_extremes(bad="#eee")
WIDE, HALF = 11.0, 5.4  # inches

_STYLE: Any = {
    "text.parse_math": False,  # A class may be called `$x$`.
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "leafgrid",
    "pdf.fonttype": 42,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.axisbelow": True,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser draws the SVG's text in its own fonts.
        yield


def panels(count: int, width: float, height: float, *, per_row: int = 3) -> list[Axes]:
    columns, rows = min(count, per_row), -(-count // per_row)
    figure = matplotlib.figure.Figure((width, height * rows), layout="constrained")
    return [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def label(text: str) -> str:
    return printable(text, 32)


def finished(axes: Sequence[Axes], name: str, caption: str, data: Data) -> Figure:
    figure = axes[0].get_figure(root=True)
    assert figure is not None
    svg, pdf = io.StringIO(), io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    figure.set_layout_engine(None)
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Figure(name, caption, svg.getvalue(), data, pdf.getvalue(), wide=figure.get_figwidth() > HALF)
