"""How TMA's im2col mode walks a problem, and whether it can. csrc/sm90/unfolding.cuh explains the method."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from vggkernels.planner.limits import MAX_COUNT
from vggkernels.planner.plans import OCTET, Pixels, ceil_div
from vggkernels.planner.problem import Form, Problem
from vggkernels.planner.sm90.tiled.tiles import Tiling

MAX_STRIDE = 8
OFFSET_BITS = (16, 8, 5)  # of corners and offsets, where the tensor map has one, two or three axes of pixels


class _Axis(NamedTuple):
    grid: int
    phases: int
    most_taps: int  # of a phase
    corners: tuple[int, int]
    reach: int  # the largest offset
    used: bool


def _axis(form: Form, inputs: int, outputs: int, taps: int, stride: int, padding: int, dilation: int) -> _Axis:
    span = (taps - 1) * dilation
    if form is Form.transposed:
        grid, lower, step, phases = ceil_div(outputs, stride), ceil_div(padding - span, stride), 1, stride
        reach = (stride - 1 + padding) // stride - lower
        most_taps = ceil_div(taps, stride // math.gcd(stride, dilation))
    else:
        grid, lower, step, phases, reach, most_taps = outputs, -padding, stride, 1, span, taps
    upper = lower + (grid - 1) * step + 1 - inputs
    return _Axis(grid, phases, most_taps, (lower, upper), reach, max(inputs, grid, taps, phases) > 1 or lower != 0)


class Unfolding(NamedTuple):
    pixels: int  # of one phase, in all images
    phases: int
    most_taps: int


def unfolding(problem: Problem) -> Unfolding | None:
    geometry = (problem.filter, problem.stride, problem.padding, problem.dilation)
    axes = [
        _axis(problem.form, *side) for side in zip(problem.input.size.pixels, problem.pixels, *geometry, strict=True)
    ]
    limit = 2 ** OFFSET_BITS[2 if axes[0].used else int(axes[1].used)]
    fits = all(-limit <= 2 * corner < limit for axis in axes for corner in axis.corners)
    fits &= max(axis.reach for axis in axes) < min(limit, 2**15) and max(problem.filter) < 2**15
    pixels = problem.input.size.n * math.prod(axis.grid for axis in axes)
    if not fits or max(problem.stride) > MAX_STRIDE or pixels > MAX_COUNT:
        return None
    return Unfolding(pixels, math.prod(axis.phases for axis in axes), math.prod(axis.most_taps for axis in axes))


def runs(unfolded: Unfolding, taps: int, widths: tuple[int, ...], halves: int) -> Iterator[Tiling]:
    """Tilings into runs of consecutive pixels, with the narrowest one for each count of tiles. y counts the phases."""
    narrowest = {ceil_div(unfolded.pixels, columns * halves): columns for columns in reversed(widths)}
    for count, columns in narrowest.items():
        tile, part, step = Pixels(1, 1, columns * halves), Pixels(1, 1, columns), Pixels(0, 0, 1)
        second, tiles = Pixels(0, 0, tile.x - columns), Pixels(1, unfolded.phases, count)
        yield Tiling("run", columns, tile, part, second, tiles, step, tile, step, OCTET, taps, False)
