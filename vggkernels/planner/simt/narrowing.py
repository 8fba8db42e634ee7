"""Describe the launches that prepare a layer's narrow weights. csrc/simt/narrowing.h explains the method."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from vggkernels.planner.arguments import ExtraOperands, Operand, Operands, Shape, dense
from vggkernels.planner.describe import Description, step_of
from vggkernels.planner.plans import Plan
from vggkernels.planner.problem import VECTOR_BYTES, Dtype, Extras, Layout, Problem
from vggkernels.planner.simt.norm import OverChannels, OverGroups, norm_problem

GUARD_BYTES = VECTOR_BYTES


@dataclass(frozen=True)
class NarrowingPlan(Plan):
    kernel: str  # "factors" or "narrow_weights"
    reach: float = 0.0

    def __str__(self) -> str:
        return self.kernel.replace("_", " ")


def reach_of(norm: OverGroups | OverChannels, shape: Shape) -> float:
    """The largest normalised value, which a single one reaches if all the others are at the mean."""
    if isinstance(norm, OverChannels):
        return math.sqrt(norm.divisor)
    return math.sqrt(math.prod(shape[0 if norm.batch else 1 :]) / norm.groups)


def describe_factors(
    operands: Operands, extra: ExtraOperands, on_gpu: bool, norm: OverGroups | OverChannels, dtype: Dtype
) -> Description:
    """The operands are the norm's, and only its scale and bias are read. The kept tensor is the others' `control`."""
    problem, shape = norm_problem(operands, extra, norm, None), operands.input.shape
    problem = replace(problem, extras=problem.extras._replace(result=dtype))
    control = Operand((GUARD_BYTES + shape[1] * Dtype.float32.bytes,), (1,))
    plan = NarrowingPlan("factors", reach_of(norm, shape))
    return Description(problem, None, control, planner=lambda _: plan, kept_dtype="uint8")


def describe_narrow_weights(operands: Operands, extra: ExtraOperands, on_gpu: bool, dtype: Dtype) -> Description:
    """The input is the layer's weight. The kept tensor has a row of scales and a row of biases."""
    shape = operands.input.shape
    output, terms = dense(shape, len(shape) - 2, True), dense((2, shape[0]), 0, False)
    given, written = (Layout.of(*each[:3]) for each in (operands.input, output))
    floats = any(vector and vector.wide for vector in (operands.bias, extra.scale))
    extras = Extras(float_channels=floats, scale_stride=step_of(extra.scale), result=dtype)
    problem = Problem(operands.dtype, given, given, written, bias_stride=step_of(operands.bias), extras=extras)
    return Description(problem, output, terms, planner=lambda _: NarrowingPlan("narrow_weights"), kept_dtype="float32")
