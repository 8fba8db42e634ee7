"""Describe and plan padding, interpolation, pools and pixel shuffles. csrc/simt/plans.h says what the fields mean."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import NamedTuple

from vggkernels.planner.arguments import ExtraOperands, Margin, Operand, Operands, Shape
from vggkernels.planner.describe import Description, triple
from vggkernels.planner.limits import MAX_COUNT
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Plan, ceil_div
from vggkernels.planner.problem import Layout, Problem
from vggkernels.planner.simt.rows import RowGrid, has_vectors, pieces_of, row_grid, wave_of

MEAN_COLUMNS = (32, 16, 8, 4, 2)  # vectors of one block. Wide rows suit DRAM, and narrow ones give more blocks
MEAN_WAVE = 0.9  # blocks for each multiprocessor that are enough


class Method(Enum):
    constant = 0
    reflect = 1
    replicate = 2
    circular = 3
    nearest = 4
    nearest_exact = 5
    linear = 6
    linear_aligned = 7
    max = 8
    mean = 9
    mean_inside = 10
    adaptive_max = 11
    adaptive_mean = 12
    shuffle = 13
    unshuffle = 14


SHUFFLES = {Method.shuffle: Method.unshuffle, Method.unshuffle: Method.shuffle}  # each with its reverse
MOST_WINNERS = 256  # a byte says which tap has won


class Resampling(NamedTuple):
    """Each tuple has an item for each axis of the image, or none."""

    method: Method
    sides: Shape = ()  # of the output, where they do not follow from the input's. A mean without them drops them
    stride: Shape = ()  # of a pool, or the factor of an interpolation or a shuffle
    taps: Shape = ()
    margins: tuple[Margin, ...] = ()
    dilation: Shape = ()
    ceil_mode: bool = False
    value: float = 0.0

    def shape(self, input: Shape) -> Shape:
        images, channels, *sides = input
        if self.sides or self.method is Method.adaptive_mean:
            return images, channels, *self.sides
        if self.taps:
            return images, channels, *map(self._windows, sides, self.taps, self.stride, self.margins, self.dilation)
        if self.margins:
            return images, channels, *(side + sum(margin) for side, margin in zip(sides, self.margins, strict=True))
        area = self.stride[-1] ** 2
        if self.method is Method.unshuffle:
            return images, channels * area, *(side // self.stride[-1] for side in sides)
        enlarged = (side * factor for side, factor in zip(sides, self.stride, strict=True))
        return images, channels // area if self.method is Method.shuffle else channels, *enlarged

    @property
    def has_gradient(self) -> bool:
        return self.method is not Method.adaptive_max and (
            self.method is not Method.max or math.prod(self.taps) <= MOST_WINNERS
        )

    def _windows(self, side: int, taps: int, stride: int, margin: Margin, dilation: int) -> int:
        """With `ceil_mode`, the last window must still start inside the image."""
        room = side + sum(margin) - (taps - 1) * dilation - 1
        count = (ceil_div(room, stride) if self.ceil_mode else room // stride) + 1
        return count - ((count - 1) * stride >= side + margin.before)

    def check(self, input: Shape) -> None:
        """What PyTorch asks of an image's size. A graph that was captured for all sizes may not have asked."""
        sides = input[2:]
        spare = {Method.reflect: 1, Method.circular: 0}.get(self.method)
        narrow = spare is not None and any(
            max(each) + spare > side for each, side in zip(self.margins, sides, strict=True)
        )
        ragged = self.method is Method.unshuffle and any(side % self.stride[-1] for side in sides)
        if narrow or ragged or min(self.shape(input)) < 1:
            raise ValueError(f"an input of shape {input} is too small for {self.method.name}, or does not divide")


@dataclass(frozen=True)
class ResamplePlan(Plan):
    method: Method
    grid: RowGrid
    value: float
    kernel: str = "resample"

    def __str__(self) -> str:
        return f"{self.kernel} ({'image mean' if self.grid.chunks else self.method.name})".replace("_", " ")


def describe_resampling(
    operands: Operands, extra: ExtraOperands, on_gpu: bool, how: Resampling, keeps_winners: bool
) -> Description:
    """Channels are adjacent in the input and in the output, which the caller brings."""
    assert extra.out
    how.check(operands.input.shape)
    problem, winners = _problem(operands, extra.out, how), Operand((math.prod(extra.out.shape),), (1,))
    planner = partial(_plan, problem, how)
    return Description(problem, extra.out, winners if keeps_winners else None, planner=planner, kept_dtype="uint8")


def describe_resampling_gradient(
    operands: Operands, extra: ExtraOperands, on_gpu: bool, how: Resampling
) -> Description:
    """`operands.input` is the output's gradient, and `extra.mask` has a max-pool's winners."""
    assert extra.out
    problem = _problem(operands._replace(input=extra.out), operands.input, how)
    plan = ResamplePlan(how.method, RowGrid(has_vectors(problem)), how.value, "resample_gradient")
    return Description(problem, extra.out, planner=lambda _: plan)


def _problem(operands: Operands, output: Operand, how: Resampling) -> Problem:
    problem = Problem(
        operands.dtype,
        Layout.of(*operands.input[:3]),
        Layout.of((1, 1, *how.taps), (0, 0, *how.taps)),
        Layout.of(*output[:3]),
        stride=triple(how.stride, 1),
        padding=triple(tuple(margin.before for margin in how.margins), 0),
        dilation=triple(how.dilation, 1),
    )
    before, after = problem.input.size.pixels, problem.output.size.pixels
    products = [inputs * (outputs + 1) for inputs, outputs in zip(before, after, strict=True) if how.sides]
    if max(max(before.volume, after.volume) * pieces_of(problem, has_vectors(problem)), *products, 0) > MAX_COUNT:
        raise ValueError(f"an image of shape {output.shape[1:]} is too large for 32-bit indices")
    return problem


def _plan(problem: Problem, how: Resampling, machine: Machine | None) -> ResamplePlan:
    grid = RowGrid(has_vectors(problem))
    if how.method is Method.adaptive_mean and problem.output.size.pixels.volume == 1 and problem.input.folds("zyx"):
        images, pieces = problem.input.size.n, pieces_of(problem, grid.vectors)
        filling = (
            columns for columns in MEAN_COLUMNS if images * ceil_div(pieces, columns) >= MEAN_WAVE * wave_of(machine, 1)
        )
        grid = row_grid(problem, next(filling, MEAN_COLUMNS[-1]))
    return ResamplePlan(how.method, grid, how.value)
