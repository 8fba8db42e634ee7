"""A convolution or its weight gradient as matrix products, and the ways to load their operands."""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

from vggkernels.planner.limits import MAX_OFFSET
from vggkernels.planner.plans import Math, ceil_div, round_up
from vggkernels.planner.problem import VECTOR_BYTES, Form, Layout, Problem, Triple


class LoadMode(Enum):
    vectors = 0
    packed = 1
    across = 2
    down = 3

    @property
    def by_element(self) -> bool:
        return self.value >= LoadMode.across.value


class Operand(NamedTuple):
    """`line_step` is the distance in elements between the neighbours that LoadMode.down reads together."""

    layout: Layout
    channels: int  # of one group
    group_stride: int
    line_step: int
    element_bytes: int

    @property
    def has_vectors(self) -> bool:
        lengths = (self.channels, self.group_stride, self.layout.stride.n, *self.layout.stride.pixels)
        whole = all(length * self.element_bytes % VECTOR_BYTES == 0 for length in lengths)
        return whole and self.layout.aligned and self.layout.stride.c == 1

    @property
    def padded_channels(self) -> int:
        return round_up(self.channels, VECTOR_BYTES // self.element_bytes)

    @property
    def packed_bytes(self) -> int:
        return self.layout.elements // self.channels * self.padded_channels * self.element_bytes

    @property
    def element_load_mode(self) -> LoadMode:
        """Of the two modes that load single elements, the one that touches fewer cache lines."""
        near = 0 < self.line_step * self.element_bytes <= VECTOR_BYTES // 2
        return LoadMode.down if near or 0 < self.line_step < abs(self.layout.stride.c) else LoadMode.across


class Loads(NamedTuple):
    input: LoadMode
    other: LoadMode
    planar: bool = False

    def across_sum(self, form: Form) -> tuple[bool, bool]:
        """For each operand, whether the lines of its tile run across the sum."""
        return (not self.planar,) * 2 if form is Form.weight_gradient else (self.planar, False)


def load_choices_of(problem: Problem) -> list[Loads]:
    def choices(operand: Operand) -> list[LoadMode]:
        if operand.has_vectors:
            return [LoadMode.vectors]
        packs = operand.padded_channels < 3 * operand.channels and operand.packed_bytes <= MAX_OFFSET
        return [operand.element_load_mode, *[LoadMode.packed] * packs]

    inputs, others = map(choices, operands_of(problem))
    load_choices = [Loads(input, other) for input in inputs for other in others]
    if Math.of(problem) is not Math.tf32 or problem.input.stride.x != 1:
        return load_choices
    pointwise = (problem.filter, problem.stride, problem.padding) == ((1, 1, 1), (1, 1, 1), (0, 0, 0))
    input = _planar_load_mode(problem.input, pointwise and problem.input.size.pixels == problem.output.size.pixels)
    if problem.form is Form.weight_gradient:
        others = [_planar_load_mode(problem.output, True)] * (problem.output.stride.x == 1)
    planar = [Loads(input, other, planar=True) for other in others]
    return [loads for loads in load_choices if loads.input is not LoadMode.down or not planar] + planar


def _planar_load_mode(layout: Layout, in_order: bool) -> LoadMode:
    size, stride = layout.size, layout.stride
    dense = stride.y == size.x * (size.y > 1) and stride.z == size.y * size.x * (size.z > 1)
    whole = all(count % 4 == 0 for count in (size.pixels.volume, stride.n, stride.c))
    return LoadMode.vectors if in_order and dense and whole and layout.aligned else LoadMode.across


def operands_of(problem: Problem) -> tuple[Operand, Operand]:
    """The two operands: the input, and either the weight or the output's gradient."""

    def activations(layout: Layout, stride: int) -> Operand:
        channels = layout.size.c // problem.groups
        step = abs(layout.stride.x * stride or layout.stride.y or layout.stride.z or layout.stride.n)
        return Operand(layout, channels, channels * layout.stride.c, step, problem.dtype.bytes)

    input = activations(problem.input, 1 if problem.form is Form.transposed else problem.stride.x)
    if problem.form is Form.weight_gradient:
        return input, activations(problem.output, 1)
    weight = problem.weight
    return input, Operand(weight, weight.size.c, problem.group_stride, abs(weight.stride.n), problem.dtype.bytes)


class Product(NamedTuple):
    """The sizes of a layer's matrix products, one for each group and phase.

    csrc/sm80/gather/geometry.cuh explains phases.
    """

    rows: int
    columns: int
    length: int  # of the longest sum
    mean_length: float
    matrices: int
    bounds_bits: int  # that a pixel needs to record which of its phase's taps lie inside the image


def phases_of(problem: Problem, stride: Triple | None = None) -> Triple:
    """A transposed layer is one ordinary layer for each position within its stride."""
    return (stride or problem.stride) if problem.form is Form.transposed else Triple(1, 1, 1)


def product_of(problem: Problem, stride: Triple, channels: int) -> Product:
    phases = phases_of(problem, stride)
    skips = [step // math.gcd(step, dilation) for step, dilation in zip(phases, problem.dilation, strict=True)]
    taps = list(map(ceil_div, problem.filter, skips))
    bits = sum(2 * (count - 1).bit_length() + 2 for count in taps)
    pixels = problem.output.size.n * math.prod(map(ceil_div, problem.output.size.pixels, phases))
    terms, columns = channels * math.prod(taps), problem.output.size.c // problem.groups
    if problem.form is Form.weight_gradient:
        return Product(terms, columns, pixels, pixels, problem.groups, bits)
    mean_terms = channels * problem.filter.volume / phases.volume
    return Product(pixels, columns, terms, mean_terms, problem.groups * phases.volume, bits)


def strides_of(problem: Problem) -> set[Triple]:
    """The strides that give the same result.

    Along an axis with one input pixel, any stride does. One as long as the output leaves each phase a single tap.
    """
    if problem.form is not Form.transposed:
        return {problem.stride}
    axes = zip(problem.input.size.pixels, problem.output.size.pixels, problem.stride, strict=True)
    return {problem.stride, Triple(*(fine if coarse == 1 else stride for coarse, fine, stride in axes))}
