"""A 3×3 filter after nearest upsampling by two is a transposed 4×4 filter on the small image.

That takes four ninths of the products, and the large image is never made.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from vggkernels.compiler.calls import operation
from vggkernels.compiler.facts import facts
from vggkernels.planner.arguments import Layer, Operand
from vggkernels.planner.simt.resample import Method, Resampling

PART = "nearest ×2"
SIDE = 4  # of the spread filter


def applies(node: Node, layer: Layer, small: Node, how: Resampling, weight: Node) -> bool:
    """Whether the layer `node` may read `small` in place of what `how` makes of it."""
    doubles = how.method in (Method.nearest, Method.nearest_exact) and how.stride == (2, 2)
    steps = _both(layer.stride, 1) and _both(layer.dilation, 1) and (layer.padding == "same" or _both(layer.padding, 1))
    plain = operation(node) == "conv2d" and facts(weight).shape[2:] == (3, 3) and steps and layer.groups == 1
    stored = weight.op == "placeholder"  # so that its taps can be summed before the region runs
    return doubles and plain and stored and facts(small).dtype == facts(node).dtype


def transposed(layer: Layer) -> Layer:
    return Layer(2, True, stride=2, padding=1, tf32=layer.tf32)


def spread(weight: Tensor) -> Tensor:
    """Each tap is the sum of the taps that would have met copies of one pixel. The sums are rounded once."""
    return F.avg_pool2d(weight, 2, stride=1, padding=1, divisor_override=1).flip(2, 3).transpose(0, 1)


def spread_operand(weight: Node) -> Operand:
    outputs, inputs = facts(weight).shape[:2]
    return Operand((inputs, outputs, SIDE, SIDE), (SIDE * SIDE, inputs * SIDE * SIDE, SIDE, 1))


def _both(given: Any, value: int) -> bool:
    return given in (value, (value,), (value, value))
