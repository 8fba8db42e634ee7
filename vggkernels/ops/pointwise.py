"""The passes that take a gradient back through an epilogue. Each can also add up every channel of its result.

`sums` is the dtype of those totals, the gradient's or float32, or None for no totals.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vggkernels import runtime
from vggkernels.ops.activations import ACTIVATIONS, per_channel
from vggkernels.ops.dispatch import DIFFERENTIABLE, DIRECT, DISPATCHED, Route, define, fake, filled
from vggkernels.planner.arguments import DEFAULT_ALPHA, DEFAULT_BETA, DEFAULT_NUMBERS, MASK_CHANNELS, dense
from vggkernels.planner.describe import describe_pointwise_gradient, masked_shape

PASS_BITS = 0x0F  # of a mask's byte: where ReLU lets a gradient through. The others mark a pool's winners


def channels_innermost(tensor: Tensor) -> bool:
    return bool(tensor.stride(1) == 1)


def through_mask(
    gradient: Tensor,
    channels_last: bool,
    mask: Tensor,
    residual: Tensor | None = None,
    sums: torch.dtype | None = None,
    route: Route = DIRECT,
) -> tuple[Tensor, Any]:
    """The gradient, un-pooled if the mask is larger, plus `residual`, and 0 where ReLU cut."""
    if route is DIFFERENTIABLE:
        masked = _masked_in_pytorch(gradient, mask, residual)
        return masked, sums and channel_sums(masked, sums, route)
    if route is DISPATCHED:
        masked, totals = torch.ops.vggkernels._gate(gradient, mask, residual, channels_last, sums)
        return masked, sums and totals
    return launch_mask(gradient, channels_last, mask, residual, sums)


def launch_mask(
    gradient: Tensor, channels_last: bool, mask: Tensor | None, residual: Tensor | None, sums: torch.dtype | None = None
) -> tuple[Tensor, Any]:
    """`through_mask` on the direct route. Without a mask it only adds the residual."""
    options = (channels_last, False, True, sums is not None, sums is torch.float32)
    tensors = (gradient, None, None, None, residual, None, mask)
    return runtime.run(describe_pointwise_gradient, options, tensors, DEFAULT_NUMBERS)[:2]


def through_activation(
    gradient: Tensor, channels_last: bool, name: str, before: Tensor, slope: Any, sums: torch.dtype | None, route: Route
) -> tuple[Tensor, Any]:
    """The kernel takes one slope for all channels, so PReLU's are left to PyTorch."""
    if route is not DIRECT or isinstance(slope, Tensor):
        return ACTIVATIONS[name].backward(gradient, before, slope), None
    options = (channels_last, False, True, sums is not None, sums is torch.float32, name)
    tensors = (gradient, before, None, None, None, None, None)
    return runtime.run(describe_pointwise_gradient, options, tensors, (DEFAULT_ALPHA, DEFAULT_BETA, slope))[:2]


def relaid(gradient: Tensor, channels_last: bool, sums: torch.dtype | None = None) -> tuple[Tensor, Any]:
    """A dense copy, on the direct route. PyTorch's own takes several times as long."""
    options = (channels_last, False, True, sums is not None, sums is torch.float32)
    return runtime.run(describe_pointwise_gradient, options, (gradient, *[None] * 6), DEFAULT_NUMBERS)[:2]


def copy(source: Tensor, out: Tensor) -> None:
    """Between any two layouts."""
    runtime.run(
        describe_pointwise_gradient, (False, False, True, False, False), (source, *[None] * 6), DEFAULT_NUMBERS, out
    )


def through_scale(gradient: Tensor, scale: Tensor | None, alpha: float, dtype: torch.dtype, route: Route) -> Tensor:
    """`alpha * scale * gradient` in `dtype`. Folded into the weights instead, a small scale would underflow float16."""
    if scale is None and alpha == 1:
        return gradient if gradient.dtype is dtype else gradient.to(dtype)
    if route is not DIRECT or gradient.dtype is not dtype:
        return (gradient * (alpha if scale is None else per_channel(scale * alpha, gradient))).to(dtype)
    options = (channels_innermost(gradient), alpha != 1, True, False, scale is not None and scale.dtype is not dtype)
    tensors = (gradient, None, None, scale, None, None, None)
    scaled: Tensor = runtime.run(describe_pointwise_gradient, options, tensors, (alpha, DEFAULT_BETA, 0.0))[0]
    return scaled


def channel_sums(gradient: Tensor, sums: torch.dtype, route: Route = DIRECT) -> Any:
    if route is DIFFERENTIABLE:
        return gradient.sum((0, *range(2, gradient.dim())), dtype=torch.promote_types(gradient.dtype, sums)).to(sums)
    if route is DISPATCHED:
        return torch.ops.vggkernels._bias_gradient(gradient, sums)
    options = (channels_innermost(gradient), False, False, True, sums is torch.float32)
    return runtime.run(describe_pointwise_gradient, options, (gradient, *[None] * 6), DEFAULT_NUMBERS)[1]


def _masked_in_pytorch(gradient: Tensor, mask: Tensor, residual: Tensor | None) -> Tensor:
    shifts = torch.arange(2 * MASK_CHANNELS, dtype=torch.uint8, device=mask.device).view(2, MASK_CHANNELS)
    bits = ((mask[..., None, None] >> shifts) & 1).bool()
    passes, wins = (half.flatten(-2).movedim(-1, 1)[:, : gradient.shape[1]] for half in bits.unbind(-2))
    if passes.shape != gradient.shape:
        spread = gradient.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)
        gradient = F.pad(spread, (0, wins.shape[3] % 2, 0, wins.shape[2] % 2)).where(wins, 0)
    return (gradient if residual is None else gradient + residual).where(passes, 0)


def _real_mask(gradient: Tensor, mask: Tensor, residual: Any, channels_last: bool, sums: Any) -> tuple[Tensor, ...]:
    return filled(gradient, *through_mask(gradient, channels_last, mask, residual, sums))


def _fake_mask(gradient: Tensor, mask: Tensor, residual: Any, channels_last: bool, sums: Any) -> tuple[Tensor, ...]:
    shape = masked_shape(tuple(gradient.shape), tuple(mask.shape))
    masked = fake(gradient, dense(shape, len(shape) - 2, channels_last))
    return filled(gradient, masked, sums and _fake_sums(gradient, sums))


def _fake_sums(gradient: Tensor, sums: torch.dtype) -> Tensor:
    return gradient.new_empty(gradient.shape[1], dtype=sums)


define(
    "_gate(Tensor gradient, Tensor mask, Tensor? residual, bool channels_last, ScalarType? sums) -> (Tensor, Tensor)",
    _real_mask,
    _fake_mask,
)
define("_bias_gradient(Tensor gradient, ScalarType dtype) -> Tensor", channel_sums, _fake_sums)
