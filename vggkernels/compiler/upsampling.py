"""A 3×3 filter after nearest upsampling by two is a transposed 4×4 filter on the small image.

That takes four ninths of the products, and the large image is never made.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from vggkernels.compiler.calls import arguments, operation, sole_user
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts, known
from vggkernels.planner.arguments import Layer, Operand

PART = "nearest ×2"
SIDE = 4  # of the spread filter


def small_image(node: Node, layer: Layer, x: Node, weight: Node, effects: Effects) -> Node | None:
    """What `x` is upsampled from, if the layer `node` may read that in its place."""
    unused = dict.fromkeys(("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias"))
    given = arguments(x, "input", **unused | {"mode": "nearest"}) if operation(x) == "interpolate" else None
    if not given or not known(small := given["input"]) or sole_user(x) is not node:
        return None
    doubles = _both(given["scale_factor"], 2) and given["mode"] in ("nearest", "nearest-exact")
    steps = _both(layer.stride, 1) and _both(layer.dilation, 1) and (layer.padding == "same" or _both(layer.padding, 1))
    plain = operation(node) == "conv2d" and facts(weight).shape[2:] == (3, 3) and steps and layer.groups == 1
    alike = facts(small).dtype == facts(node).dtype and facts(small).sure_dtype and not facts(node).requires_grad
    unchanged = effects.quiet(effects.position[x], effects.position[node], [small, x], [])
    stored = weight.op == "placeholder"  # so that its taps can be summed before the region runs
    return small if doubles and plain and alike and unchanged and stored else None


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
