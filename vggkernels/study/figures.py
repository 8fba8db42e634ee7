"""What all the pictures share: colours, layout, logarithmic axes and roofs."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from vggkernels.study.files import write_atomically
from vggkernels.study.labels import FONT_SIZE
from vggkernels.study.layers import LAYERS, PRECISIONS

DPI = 130
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#A8508A")  # told apart with the common kinds of colour blindness
INK = "#333333"
LAYER_COLORS = dict(zip(LAYERS, PALETTE, strict=True))
PRECISION_COLORS = dict(zip(PRECISIONS, PALETTE, strict=True))
MARKERS = {"ours": "o", "vendor": "^", "study": "s"}
PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,.10g}")


def save(figure: Figure, path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=DPI)
    write_atomically(path, image.getvalue())


def new_figure(width: float, height: float, title: str) -> Figure:
    figure = Figure((width, height), dpi=DPI, layout="constrained")
    FigureCanvasAgg(figure)
    figure.suptitle(title, fontweight="bold")
    return figure


def finish(figure: Figure, legend: Sequence[Line2D | Patch], note: str) -> None:
    """Stack the note, the legend and the plots from the bottom up, and fix the layout so that labels can be placed."""
    footer = figure.text(0.5, 0.06 / figure.get_figheight(), note, ha="center", va="bottom", fontsize=FONT_SIZE)
    anchor = (0.5, footer.get_window_extent().y1 / figure.bbox.height)
    keys = figure.legend(handles=legend, loc="lower center", bbox_to_anchor=anchor, ncols=4, frameon=False, fontsize=9)
    floor = keys.get_window_extent().y1 / figure.bbox.height
    figure.set_layout_engine("constrained", rect=(0, floor, 1, 1 - floor), h_pad=0.07, w_pad=0.07)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")


def log_axes(axes: Axes, x_name: str, y_name: str, *spans: tuple[float, float]) -> None:
    axes.set(xscale="log", yscale="log", xlabel=x_name, ylabel=y_name, xlim=spans[0], ylim=spans[1])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PLAIN_NUMBERS)
    axes.grid(color="#ECECEC")
    axes.set_axisbelow(True)


def roof(axes: Axes, bandwidth: float, peak: float, style: str, name: str) -> Line2D:
    left, right = axes.get_xlim()
    xs = [min(left, peak / bandwidth), peak / bandwidth, right]
    (line,) = axes.plot(xs, [bandwidth * xs[0], peak, peak], linestyle=style, color=INK, linewidth=1.1, label=name)
    return line


def marker(contender: str, color: str, hollow: bool = False) -> dict[str, Any]:
    face = "white" if hollow else color
    layer = 3 + (contender == "ours") + (not hollow) / 2
    return {"marker": MARKERS[contender], "ms": 6, "color": color, "mfc": face, "linestyle": "none", "zorder": layer}


def key(contender: str, name: str, hollow: bool = False) -> Line2D:
    return Line2D([], [], label=name, **marker(contender, INK, hollow))
