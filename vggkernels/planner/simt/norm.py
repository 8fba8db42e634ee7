"""Describe and plan the norms. csrc/simt/plans.h says what the plans' fields mean.

Their tensors are channels_last, with evenly spaced pixels in each image. The caller brings the output.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from vggkernels.planner.arguments import ExtraOperands, Operand, Operands, dense, mask_shape
from vggkernels.planner.describe import Description
from vggkernels.planner.limits import MAX_COUNT
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import WARP, Plan, ceil_div
from vggkernels.planner.problem import Activation, Dtype, Extras, Layout, Problem
from vggkernels.planner.simt.rows import (
    PIXELS_IN_FLIGHT,
    RESIDENT_BLOCKS,
    RowGrid,
    has_vectors,
    pieces_of,
    row_grid,
    wave_of,
)
from vggkernels.planner.simt.thread_group import MOST_THREADS

LEAST_ROUNDS = 2  # so that a block reads more than it spends on adding up its threads' sums
MOST_COLUMNS = 32  # with more, a block has few lanes, and its partial sums weigh as much as its pixels
DOUBLE_BYTES = Dtype.float64.bytes
GRADIENT_BLOCKS, GRADIENT_SUMS = 2, 3  # as in csrc/simt/norm_gradient.cu
HELD, PIXEL_TERMS = 3, 4  # as in csrc/simt/channel_norm.cu
MOST_CHANNELS = 4096  # of a norm over channels, whose scales and biases must fit in shared memory
READ_UPSTREAM = ("norm_gradient", "channel_norm_terms")  # these kernels have a gradient in the residual's place


class OverGroups(NamedTuple):
    """GroupNorm. InstanceNorm has a group for each channel, and so has BatchNorm, whose groups span the `batch`."""

    groups: int
    epsilon: float
    batch: bool = False
    momentum: float = 0.0


class OverChannels(NamedTuple):
    """Divides each pixel by max(sqrt(sum of squares / divisor + epsilon), floor), after centring it or not."""

    centres: bool
    divisor: int
    epsilon: float
    floor: float = 0.0


Norm = OverGroups | OverChannels | None


@dataclass(frozen=True)
class NormPlan(Plan):
    kernel: str  # "statistics", "norm" or "norm_gradient"
    name: str
    grid: RowGrid
    float_shift: bool
    scale_image_stride: int
    bias_image_stride: int
    epsilon: float
    momentum: float
    given_moments: int
    doubles: int
    over_channels: bool = False
    image_sums: bool = False

    @property
    def workspace_bytes(self) -> int:
        return self.doubles * DOUBLE_BYTES

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class ChannelNormPlan(Plan):
    vectors: bool
    centres: bool
    share: float
    epsilon: float
    floor: float
    lanes: int
    blocks: int
    kernel: str  # "channel_norm", or for its gradient "channel_norm_terms"

    def __str__(self) -> str:
        return self.kernel.replace("_", " ")


def describe_statistics(operands: Operands, extra: ExtraOperands, on_gpu: bool, norm: OverGroups) -> Description:
    """The bias and the scale are the running mean and variance, and `extra.mask` has the moments that a layer left."""
    problem = norm_problem(operands, extra, norm, None)
    size, rows = problem.input.size, math.prod(extra.mask.shape[:2]) if extra.mask else 0

    def plan(machine: Machine | None) -> NormPlan:
        grid, name = _grid(problem, machine, RESIDENT_BLOCKS), "statistics" + " from the layer's moments" * bool(rows)
        common = _plan("statistics", name, grid, operands, extra, doubles=2 * size.n * size.c * grid.chunks)
        return replace(common, epsilon=norm.epsilon, momentum=norm.momentum, given_moments=rows // size.n)

    statistics = Operand((2 * DOUBLE_BYTES * size.n * norm.groups,), (1,))
    return Description(problem, None, statistics, planner=plan, kept_dtype="uint8")


def describe_norm(
    operands: Operands, extra: ExtraOperands, on_gpu: bool, norm: Norm, activation: str | None, masks: bool
) -> Description:
    """`extra.mask` has the statistics. With `masks`, the kept tensor is ReLU's mask."""
    problem = norm_problem(operands, extra, norm, activation)
    if isinstance(norm, OverChannels):
        return Description(problem, extra.out, planner=partial(_channel_norm_plan, "channel_norm", problem, norm))

    def plan(machine: Machine | None) -> NormPlan:
        grid = _grid(problem, machine, RESIDENT_BLOCKS - bool(extra.residual or masks))
        return _plan("norm", "norm" if norm else "scale and shift", grid, operands, extra, doubles=0)

    mask = dense(mask_shape(operands.input.shape), 0, False) if masks else None
    return Description(problem, extra.out, mask, planner=plan, kept_dtype="uint8")


def describe_narrow_norm(
    operands: Operands, extra: ExtraOperands, on_gpu: bool, norm: Norm, activation: str | None, dtype: Dtype
) -> Description:
    """`extra.control` has the factors of csrc/simt/narrowing.h. The tensors come in vectors."""
    problem = norm_problem(operands, extra, norm, activation)
    problem = replace(problem, extras=problem.extras._replace(result=dtype, guarded=False))

    def plan(machine: Machine | None) -> NormPlan:
        grid, name = _grid(problem, machine, RESIDENT_BLOCKS), f"{'norm' if norm else 'copy'} into {dtype.name}"
        assert grid.vectors
        return _plan("norm", name, grid, operands, extra, doubles=0)

    return Description(problem, extra.out, planner=plan)


def describe_pixel_terms(
    operands: Operands, extra: ExtraOperands, on_gpu: bool, norm: OverChannels, activation: str | None
) -> Description:
    """What `describe_norm_gradient` reads in place of statistics. The operands are its own."""
    problem = norm_problem(operands, extra, norm, activation)
    terms = Operand((PIXEL_TERMS * _real(operands).bytes * problem.input.elements // problem.input.size.c,), (1,))
    planner = partial(_channel_norm_plan, "channel_norm_terms", problem, norm)
    return Description(problem, None, terms, planner=planner, kept_dtype="uint8")


def describe_norm_gradient(
    operands: Operands, extra: ExtraOperands, on_gpu: bool, norm: Norm, activation: str | None
) -> Description:
    """csrc/simt/norm_gradient.cu says where the operands lie. Without `extra.out` it only sums."""
    problem = norm_problem(operands, extra, norm, activation)
    size, dims = problem.input.size, len(operands.input.shape)
    image_sums = any(_per_image(each, dims).size.n > 1 for each in (extra.slopes, extra.scale, operands.bias))

    def plan(machine: Machine | None) -> NormPlan:
        grid = _grid(problem, machine, GRADIENT_BLOCKS)
        doubles = size.n * (GRADIENT_SUMS * size.c * grid.chunks + 2 * problem.groups)
        common = _plan("norm_gradient", "norm's gradient", grid, operands, extra, doubles)
        return replace(common, over_channels=isinstance(norm, OverChannels), image_sums=image_sums)

    rows = dense((GRADIENT_SUMS, 1 + size.n * image_sums, size.c), 0, False)
    return Description(problem, extra.out, rows, planner=plan, kept_dtype=_real(operands).name)


def _real(operands: Operands) -> Dtype:
    return Dtype.float64 if operands.dtype is Dtype.float64 else Dtype.float32


def norm_problem(operands: Operands, extra: ExtraOperands, norm: Norm, activation: str | None) -> Problem:
    """`extra.slopes` is the shift that comes before the norm."""

    def rows(tensor: Operand) -> Layout:
        layout = Layout.of(*tensor[:3])
        return _as_one_image(layout) if isinstance(norm, OverGroups) and norm.batch else layout

    x = operands.input
    shift, scale, bias = (_per_image(each, len(x.shape)) for each in (extra.slopes, extra.scale, operands.bias))
    extras = Extras(
        float_channels=any(vector and vector.wide for vector in (operands.bias, extra.scale)),
        residual=extra.residual and rows(extra.residual),
        scale_stride=scale.stride.c,
        second=extra.second and rows(extra.second),
        guarded=extra.control is not None,
    )
    return Problem(
        operands.dtype,
        rows(x),
        shift,
        rows(extra.out or x),
        groups=norm.groups if isinstance(norm, OverGroups) else 1,
        bias_stride=bias.stride.c,
        activation=Activation[activation or "none"],
        extras=extras,
    )


def _as_one_image(layout: Layout) -> Layout:
    size, stride = layout.size, layout.stride
    return Layout.of((1, size.c, size.n * size.pixels.volume), (0, stride.c, layout.pitch), layout.aligned)


def _plan(kernel: str, name: str, grid: RowGrid, operands: Operands, extra: ExtraOperands, doubles: int) -> NormPlan:
    scale, bias = (_per_image(each, len(operands.input.shape)).stride.n for each in (extra.scale, operands.bias))
    return NormPlan(kernel, name, grid, bool(extra.slopes and extra.slopes.wide), scale, bias, 0.0, 0.0, 0, doubles)


def _per_image(vector: Operand | None, dims: int) -> Layout:
    """A vector has one dimension, which is the channels, or else broadcasts against an input of `dims` dimensions."""
    if vector is None:
        return Layout.of((1, 1), (0, 0))
    missing = 1 if len(vector.shape) == 1 else dims - len(vector.shape)
    return Layout.of(((1,) * missing + vector.shape)[:2], ((0,) * missing + vector.strides)[:2])


def _grid(problem: Problem, machine: Machine | None, resident: int) -> RowGrid:
    """The blocks of all images together make one wave, if they can."""
    grid, size = row_grid(problem, MOST_COLUMNS), problem.input.size
    wave = wave_of(machine, resident)
    most = ceil_div(size.pixels.volume, grid.lanes * PIXELS_IN_FLIGHT * LEAST_ROUNDS)
    return grid._replace(chunks=min(max(wave // (size.n * grid.slabs), 1), most))


def _channel_norm_plan(kernel: str, problem: Problem, norm: OverChannels, machine: Machine | None) -> ChannelNormPlan:
    """As few lanes as can hold a pixel in their registers."""
    size, vectors = problem.input.size, has_vectors(problem)
    pixels = size.n * size.pixels.volume
    if size.c > MOST_CHANNELS or pixels > MAX_COUNT:
        raise ValueError(f"input has {pixels} rows of {size.c}, and the limits are 2³⁰ rows of {MOST_CHANNELS}")
    needed = ceil_div(pieces_of(problem, vectors), HELD)
    lanes = min(1 << (needed - 1).bit_length(), WARP) if machine else 1
    blocks = min(
        ceil_div(pixels * lanes, MOST_THREADS),
        wave_of(machine, RESIDENT_BLOCKS if kernel == "channel_norm" else GRADIENT_BLOCKS),
    )
    return ChannelNormPlan(vectors, norm.centres, 1 / norm.divisor, norm.epsilon, norm.floor, lanes, blocks, kernel)
