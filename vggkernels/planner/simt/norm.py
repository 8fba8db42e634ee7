"""Describe and plan the norms. csrc/simt/plans.h says what the plans' fields mean.

Their tensors are channels_last, with evenly spaced pixels in each image. The caller brings the output.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from vggkernels.planner.arguments import ExtraOperands, Operand, Operands
from vggkernels.planner.describe import Description, weightless
from vggkernels.planner.limits import MAX_COUNT
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import WARP, Plan, ceil_div
from vggkernels.planner.problem import Activation, Extras, Layout, Problem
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
PAIR_BYTES = 16  # of the moments of one chunk and channel, and of the statistics of one group
HELD = 3  # as in csrc/simt/channel_norm.cu
MOST_CHANNELS = 4096  # of a norm over channels, whose scales and biases must fit in shared memory


class OverGroups(NamedTuple):
    """GroupNorm. InstanceNorm has a group for each channel."""

    groups: int
    epsilon: float


class OverChannels(NamedTuple):
    """Divides each pixel by max(sqrt(sum of squares / divisor + epsilon), floor), after centring it or not."""

    centres: bool
    divisor: int
    epsilon: float
    floor: float = 0.0


Norm = OverGroups | OverChannels | None


@dataclass(frozen=True)
class NormPlan(Plan):
    grid: RowGrid
    normalises: bool
    float_shift: bool
    epsilon: float
    given_moments: int
    scale_image_stride: int
    bias_image_stride: int
    pairs: int
    kernel = "norm"

    @property
    def workspace_bytes(self) -> int:
        return self.pairs * PAIR_BYTES

    def __str__(self) -> str:
        return "norm" + " from its layer's moments" * bool(self.given_moments) if self.normalises else "scale and shift"


@dataclass(frozen=True)
class ChannelNormPlan(Plan):
    vectors: bool
    centres: bool
    share: float
    epsilon: float
    floor: float
    lanes: int
    blocks: int
    kernel = "channel_norm"

    def __str__(self) -> str:
        return "channel norm"


def describe_norm(
    operands: Operands, extra: ExtraOperands, on_gpu: bool, norm: Norm, activation: str | None
) -> Description:
    """`extra.slopes` is the shift that comes first, and `extra.mask` has the moments that a layer has left."""
    assert extra.out
    dims = len(extra.out.shape)
    shift, scale, bias = (_per_image(each, dims) for each in (extra.slopes, extra.scale, operands.bias))
    extras = Extras(
        float_channels=any(vector and vector.wide for vector in (operands.bias, extra.scale)),
        residual=extra.residual and Layout.of(*extra.residual[:3]),
        scale_stride=scale.stride.c,
    )
    problem = replace(
        weightless(operands, extra.out),
        weight=shift,
        groups=norm.groups if isinstance(norm, OverGroups) else 1,
        bias_stride=bias.stride.c,
        activation=Activation[activation or "none"],
        extras=extras,
    )
    if isinstance(norm, OverChannels):
        return Description(problem, extra.out, planner=partial(_channel_norm_plan, problem, norm))

    def plan(machine: Machine | None) -> NormPlan:
        grid, size = _grid(problem, machine), problem.input.size
        return NormPlan(
            grid,
            normalises=norm is not None,
            float_shift=bool(extra.slopes and extra.slopes.wide),
            epsilon=norm.epsilon if norm else 0.0,
            given_moments=extra.mask.shape[1] if extra.mask else 0,
            scale_image_stride=scale.stride.n,
            bias_image_stride=bias.stride.n,
            pairs=size.n * (size.c * grid.chunks + problem.groups) if norm else 0,
        )

    return Description(problem, extra.out, planner=plan)


def _per_image(vector: Operand | None, dims: int) -> Layout:
    """A vector has one dimension, which is the channels, or else broadcasts against an input of `dims` dimensions."""
    if vector is None:
        return Layout.of((1, 1), (0, 0))
    missing = 1 if len(vector.shape) == 1 else dims - len(vector.shape)
    return Layout.of(((1,) * missing + vector.shape)[:2], ((0,) * missing + vector.strides)[:2])


def _grid(problem: Problem, machine: Machine | None) -> RowGrid:
    """The blocks of all images together make one wave, if they can."""
    grid, size = row_grid(problem), problem.input.size
    wave = wave_of(machine, RESIDENT_BLOCKS - bool(problem.extras.residual))
    most = ceil_div(size.pixels.volume, grid.lanes * PIXELS_IN_FLIGHT * LEAST_ROUNDS)
    return grid._replace(chunks=min(max(wave // (size.n * grid.slabs), 1), most))


def _channel_norm_plan(problem: Problem, norm: OverChannels, machine: Machine | None) -> ChannelNormPlan:
    """As few lanes as can hold a pixel in their registers."""
    size, vectors = problem.input.size, has_vectors(problem)
    pixels = size.n * size.pixels.volume
    if size.c > MOST_CHANNELS or pixels > MAX_COUNT:
        raise ValueError(f"input has {pixels} rows of {size.c}, and the limits are 2³⁰ rows of {MOST_CHANNELS}")
    needed = ceil_div(pieces_of(problem, vectors), HELD)
    lanes = min(1 << (needed - 1).bit_length(), WARP) if machine else 1
    blocks = min(ceil_div(pixels * lanes, MOST_THREADS), wave_of(machine))
    return ChannelNormPlan(vectors, norm.centres, 1 / norm.divisor, norm.epsilon, norm.floor, lanes, blocks)
