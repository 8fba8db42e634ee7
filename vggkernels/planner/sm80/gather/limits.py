"""What none of the gathering kernels can take."""

from __future__ import annotations

from vggkernels.planner.estimate import operand_bytes
from vggkernels.planner.limits import MAX_COUNT, MAX_OFFSET, stores_one_tensor
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Math
from vggkernels.planner.problem import Dtype, Form, Problem
from vggkernels.planner.sm90.tiled.loading import MAX_PACKED_INPUT_BYTES, is_vgg_like

SPARE_WORKSPACE_BYTES = 8 * 2**20


def in_reach(problem: Problem, machine: Machine) -> bool:
    extras = problem.extras
    if problem.dtype is Dtype.float64 or machine.capability < Math.of(problem).least_capability:
        return False
    if not stores_one_tensor(problem):
        return False
    weight = problem.weight._replace(size=problem.weight.size._replace(n=problem.output.size.c // problem.groups))
    spans = [layout.span for layout in (problem.input, problem.output, extras.residual) if layout]
    spans.append(weight.span + (problem.groups - 1) * abs(problem.group_stride))
    counts = [layout.elements for layout in (problem.input, problem.weight, problem.output)]
    sides = map(max, problem.input.size.pixels, problem.output.size.pixels)
    axes = zip(sides, problem.stride, problem.padding, problem.filter, problem.dilation, strict=True)
    reach = max(side + stride + 2 * abs(padding) + taps * dilation for side, stride, padding, taps, dilation in axes)
    return min(counts) > 0 and max(*spans, *counts) <= MAX_OFFSET and reach <= MAX_COUNT // 2


def workspace_limit(problem: Problem) -> int:
    """The large input of a VGG-like layer is never copied."""
    inputs, weights, outputs = operand_bytes(problem)
    activations = 2 * (inputs + outputs)
    if problem.form is Form.forward and is_vgg_like(problem):
        activations = min(activations, MAX_PACKED_INPUT_BYTES)
    return activations + 2 * weights + SPARE_WORKSPACE_BYTES
