"""Labels for the points of a plot, each in the nearest free place."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from vggkernels.study.errors import StudyError

FONT_SIZE = 8.5
# In pixels:
MARGIN = 4
SEARCH_STEP = 3
CROSSING_COST = 60  # how much further a label will go so that it, or its leader, crosses nothing

Pixels = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Label:
    text: str
    point: tuple[float, float]
    color: str


def place_labels(axes: Axes, labels: Sequence[Label]) -> None:
    """Add the labels, with a thin leader to each point. The axes' size and limits must be final.

    A label stays inside the axes and off all markers and other labels. It avoids lines where there is room.
    """
    sheet = _Sheet(axes)
    to_data = axes.transData.inverted()
    for label in labels:
        text = axes.text(*label.point, label.text, color=label.color, fontsize=FONT_SIZE, ha="center", va="center")
        extent = text.get_window_extent()
        point = axes.transData.transform(label.point)
        box, leader_end = sheet.claim(point, math.ceil(extent.width), math.ceil(extent.height))
        text.set_position(tuple(to_data.transform(box.get_points().mean(axis=0))))
        xs, ys = to_data.transform([point, leader_end]).T
        axes.add_artist(Line2D(xs, ys, color=label.color, linewidth=0.5, zorder=1))


def marker_boxes(axes: Axes) -> list[Bbox]:
    """The pixels that each marker covers."""
    boxes = []
    for line in axes.lines:
        if line.get_marker() != "None":
            radius = (line.get_markersize() + line.get_markeredgewidth()) / 2 * axes.figure.dpi / 72
            centres = axes.transData.transform(np.asarray(line.get_xydata()))
            boxes += [Bbox([centre - radius, centre + radius]) for centre in centres]
    return boxes


class _Sheet:
    """The axes as pixel masks, indexed [x, y]: one of what a label may not cover, and one of what it should not."""

    def __init__(self, axes: Axes) -> None:
        self._origin = axes.bbox.p0
        self._solid = np.zeros((int(axes.bbox.width), int(axes.bbox.height)), dtype=bool)
        self._lines = np.zeros_like(self._solid)
        self._labels = np.zeros_like(self._solid)
        for box in marker_boxes(axes):
            self._fill(self._solid, box)
        for line in axes.lines:
            if line.get_linestyle() != "None":
                corners = line.get_transform().transform(np.asarray(line.get_xydata()))
                for start, end in itertools.pairwise(corners):
                    self._stroke(start, end)

    def claim(self, point: Pixels, width: int, height: int) -> tuple[Bbox, Pixels]:
        """Take the best free box of this size for a point. Returns it, and the place on it where the leader ends."""
        size = np.array([width, height]) + 2 * MARGIN
        free = ~_touches(self._solid, size)
        if not free.any():
            raise StudyError("the plot has too many points to label: measure fewer batches")
        corners = np.argwhere(free) * SEARCH_STEP
        local = point - self._origin
        ends = np.clip(local, corners + MARGIN / 2, corners + size - MARGIN / 2)
        cost = np.hypot(*(ends - local).T) + 0.1 * np.hypot(*(corners + size / 2 - local).T)
        cost += CROSSING_COST * _touches(self._lines, size)[free]

        near = np.flatnonzero(cost <= cost.min() + CROSSING_COST)
        leaders = np.linspace(local, ends[near], 24).astype(int).clip(0, np.array(self._labels.shape) - 1)
        crosses_a_label = self._labels[leaders[..., 0], leaders[..., 1]].any(axis=0)
        best = near[np.argmin(cost[near] + CROSSING_COST * crosses_a_label)]

        corner, end = corners[best] + self._origin, ends[best] + self._origin
        box = Bbox([corner + MARGIN, corner + size - MARGIN])
        self._fill(self._solid, box)
        self._fill(self._labels, box)
        self._stroke(point, end)
        return box, end

    def _fill(self, mask: Mask, box: Bbox) -> None:
        left, bottom = np.floor(box.p0 - self._origin).astype(int).clip(0)
        right, top = np.ceil(box.p1 - self._origin).astype(int).clip(0)
        mask[left:right, bottom:top] = True

    def _stroke(self, start: Pixels, end: Pixels) -> None:
        dots = (np.linspace(start, end, int(np.hypot(*(end - start))) + 2) - self._origin).astype(int)
        inside = dots[((dots >= 0) & (dots < self._lines.shape)).all(axis=1)]
        self._lines[inside[:, 0], inside[:, 1]] = True


def _touches(mask: Mask, size: NDArray[np.int64]) -> Mask:
    """For each searched position of a box inside the mask, whether it covers a set pixel. Uses a summed-area table."""
    width, height = size
    sums = np.pad(mask, ((1, 0), (1, 0))).cumsum(axis=0, dtype=np.int32).cumsum(axis=1, dtype=np.int32)
    left, right = sums[:-width:SEARCH_STEP], sums[width::SEARCH_STEP]
    strips = right - left
    covered: Mask = strips[:, height::SEARCH_STEP] > strips[:, :-height:SEARCH_STEP]
    return covered
