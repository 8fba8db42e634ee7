"""What a depthwise kernel's threads walk over: runs of pixels and segments of taps, as in csrc/simt/segments.h."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from vggkernels.planner.plans import ceil_div
from vggkernels.planner.problem import Form, Problem
from vggkernels.planner.simt.thread_group import QUAD, TILE_PIXELS, ThreadGroup

SHORT_SEGMENT, MEDIUM_SEGMENT, LONG_SEGMENT = 3, 5, 7


class Axis(NamedTuple):
    taps: int
    stride: int
    dilation: int
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Walk:
    problem: Problem
    vectors: bool
    width: int
    segment_taps: int
    along_y: bool
    spread: int

    @cached_property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        """The depth axis, the axis across a thread's run, and the axis along it."""
        p = self.problem
        z, y, x = map(Axis, p.filter, p.stride, p.dilation, p.input.size.pixels, p.output.size.pixels)
        return (z, x, y) if self.along_y else (z, y, x)

    @property
    def channels_adjacent(self) -> bool:
        return self.problem.input.stride.c == 1

    @property
    def quads(self) -> int:
        return ceil_div(self.problem.output.size.c, QUAD)

    @cached_property
    def tap_step(self) -> int:
        """The distance from one tap of a segment to the next."""
        along = self.axes[2]
        return self.spread * along.stride // math.gcd(along.stride, along.dilation)

    @cached_property
    def output_step(self) -> int:
        along = self.axes[2]
        return self.tap_step * along.dilation // (1 if self.problem.form is Form.transposed else along.stride)

    @cached_property
    def runs(self) -> int:
        depth, across, along = self.axes
        sets = ceil_div(along.outputs, self.output_step * TILE_PIXELS)
        return self.problem.output.size.n * depth.outputs * across.outputs * sets * self.output_step

    @property
    def residues(self) -> int:
        return min(self.tap_step, self.axes[2].taps)

    @property
    def segments(self) -> int:
        """The segments of one row of the filter."""
        return self.residues * ceil_div(self.axes[2].taps, self.tap_step * self.segment_taps)

    @property
    def parts(self) -> int:
        """The segments of one output channel's whole filter."""
        depth, across, _ = self.axes
        return self.problem.weight.size.c // self.width * depth.taps * across.taps * self.segments

    @property
    def registers(self) -> int:
        """A thread's registers, roughly as compiled."""
        products, gradient = self.segment_taps * self.width, self.problem.form is Form.weight_gradient
        if gradient and self.vectors and self.problem.dtype.bytes == 2:
            return 96 if products <= MEDIUM_SEGMENT else 120
        if products == SHORT_SEGMENT or (self.vectors and (not gradient or products == MEDIUM_SEGMENT)):
            return 128
        return 208 if gradient and not self.vectors and products > MEDIUM_SEGMENT else 168

    def column_blocks(self, threads: ThreadGroup, parts: int) -> int:
        """How many blocks it takes to cover all columns."""
        others = ceil_div(self.parts, parts) if self.problem.form is Form.weight_gradient else 1
        return ceil_div(self.quads, threads.columns // parts) * others
