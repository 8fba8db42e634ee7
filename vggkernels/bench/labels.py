"""Labels for the points of a plot, each in the nearest free place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from vggkernels.bench.errors import StudyError
from vggkernels.bench.outputs.text import printable
from vggkernels.study.figures import FONT_SIZE, LEADER, MARKER_SIZE

CANDIDATES = 2000  # places tried for each label
# As shares of the axes:
MARGIN, NEAREST, FARTHEST = 0.004, 0.016, 0.45


@dataclass(frozen=True)
class Label:
    text: str
    point: tuple[float, float]
    color: str


def place_labels(axes: Axes, labels: Sequence[Label]) -> None:
    """Add the labels, off all markers and lines, with a thin leader to each point. The layout must be final."""
    import textalloc  # measuring and the tables do without it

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
        nbr_candidates=CANDIDATES,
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
