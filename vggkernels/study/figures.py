"""What all the pictures share: colours, layout, logarithmic axes, roofs and labels."""

from __future__ import annotations

import hashlib
import io
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import textalloc
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, FuncFormatter, NullFormatter

from vggkernels.bench.errors import StudyError
from vggkernels.bench.files import write_atomically
from vggkernels.bench.layers import LAYERS, PRECISIONS
from vggkernels.bench.outputs.destination import picture_format
from vggkernels.bench.outputs.text import printable

DPI = 130
FONT_SIZE, MARKER_SIZE = 8.5, 6
NOTE_LETTERS_PER_INCH = 14
LEADER = "leader"  # the id of a line from a label to its point
FINGERPRINT = "Fingerprint"  # its key in a PNG file
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#A8508A")  # told apart with the common kinds of colour blindness
INK = "#333333"
LAYER_COLORS = dict(zip(LAYERS, PALETTE, strict=True))
PRECISION_COLORS = dict(zip(PRECISIONS, PALETTE, strict=True))
MARKERS = {"ours": "o", "vendor": "^", "study": "s"}
PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,.10g}")
LABEL_PLACES = 2000  # tried for each label
MARGIN, NEAREST, FARTHEST = 0.004, 0.016, 0.45  # of a label, as shares of the axes


def save(figure: Figure, path: Path) -> None:
    image, kind = io.BytesIO(), picture_format(path)
    figure.savefig(image, format=kind, dpi=DPI, metadata={FINGERPRINT: fingerprint(figure)} if kind == "png" else None)
    write_atomically(path, image.getvalue())


def fingerprint(figure: Figure) -> str:
    """A digest of the figure's words and numbers. Unlike its pixels, it is the same under every matplotlib."""
    shown = [" ".join(words.get_text().split()) for words in _words(figure)]
    shown += [f"{number:.6g}" for numbers in _numbers(figure) for number in np.ravel(numbers)]
    return hashlib.sha256("\n".join(shown).encode()).hexdigest()


def _words(figure: Figure) -> Iterator[Text]:
    yield from figure.texts
    for legend in figure.legends:
        yield from legend.texts
    for axes in figure.axes:
        yield from (axes.title, *axes.texts)
        for axis in (axes.xaxis, axes.yaxis):
            yield axis.label
            if isinstance(axis.get_major_locator(), FixedLocator):
                yield from axis.get_ticklabels()


def _numbers(figure: Figure) -> Iterator[Any]:
    for axes in figure.axes:
        yield from (line.get_xydata() for line in axes.lines if line.get_gid() != LEADER)
        yield from (bar.get_patch_transform().transform([(0, 0), (1, 1)]) for bar in axes.patches)
        for collection in axes.collections:
            yield from (path.get_extents().get_points() for path in collection.get_paths())


def new_figure(width: float, height: float, title: str) -> Figure:
    figure = Figure((width, height), dpi=DPI, layout="constrained")
    FigureCanvasAgg(figure)
    figure.suptitle(title, fontweight="bold")
    return figure


def finish(figure: Figure, legend: Sequence[Line2D | Patch], note: str) -> None:
    """Stack the note, the legend and the plots from the bottom up, and fix the layout so that labels can be placed."""
    width = int(NOTE_LETTERS_PER_INCH * figure.get_figwidth())
    note = "\n".join(textwrap.fill(line, width, break_on_hyphens=False) for line in note.splitlines())
    footer = figure.text(0.5, 0.06 / figure.get_figheight(), note, ha="center", va="bottom", fontsize=FONT_SIZE)
    keys = figure.legend(handles=legend, loc="lower center", ncols=4, frameon=False, fontsize=9)
    # Users' names are among the words, and matplotlib would read one with two dollar signs as a formula.
    for words in _words(figure):
        words.set(parse_math=False, text="\n".join(map(printable, words.get_text().split("\n"))))
    keys.set_bbox_to_anchor((0.5, footer.get_window_extent().y1 / figure.bbox.height))
    floor = keys.get_window_extent().y1 / figure.bbox.height
    figure.set_layout_engine("constrained", rect=(0, floor, 1, 1 - floor), h_pad=0.07, w_pad=0.07)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")


def log_axes(axes: Axes, x_name: str, y_name: str, *spans: tuple[float, float]) -> None:
    axes.set(xscale="log", yscale="log", xlabel=x_name, ylabel=y_name, xlim=spans[0], ylim=spans[1])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PLAIN_NUMBERS)
        axis.set_minor_formatter(NullFormatter())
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
    return {"marker": MARKERS[contender], "ms": MARKER_SIZE, "color": color, "mfc": face, "ls": "none", "zorder": layer}


def key(contender: str, name: str, hollow: bool = False) -> Line2D:
    return Line2D([], [], label=name, **marker(contender, INK, hollow))


@dataclass(frozen=True)
class Label:
    text: str
    point: tuple[float, float]
    color: str


def place_labels(axes: Axes, labels: Sequence[Label]) -> None:
    """Add the labels, off all markers and lines, with a thin leader to each point. The layout must be final."""
    points = np.concatenate([np.asarray(line.get_xydata()) for line in axes.lines if line.get_marker() != "None"])
    lines = [line for line in axes.lines if line.get_linestyle() != "None"]
    # The first places tried lie above a point, so going from the top down keeps neighbours' labels in their order.
    labels = sorted(labels, key=lambda label: -label.point[1])
    colors = [label.color for label in labels]
    places, *_ = textalloc.allocate(
        axes,
        [label.point[0] for label in labels],
        [label.point[1] for label in labels],
        [printable(label.text) for label in labels],
        x_scatter=points[:, 0],
        y_scatter=points[:, 1],
        scatter_sizes=list(np.full(len(points), (MARKER_SIZE + 1) / 2 * axes.figure.dpi / 72)),
        x_lines=[np.asarray(line.get_xdata()) for line in lines],
        y_lines=[np.asarray(line.get_ydata()) for line in lines],
        margin=MARGIN,
        min_distance=NEAREST,
        max_distance=FARTHEST,
        nbr_candidates=LABEL_PLACES,
        avoid_label_lines_overlap=True,
        textsize=FONT_SIZE,
        textcolor=colors,
        linecolor=colors,
        linewidth=0.5,
        plot_kwargs={"gid": LEADER},
        va="center",
        parse_math=False,
    )
    if None in places:
        raise StudyError("the plot has too many points to label: measure fewer batches")
