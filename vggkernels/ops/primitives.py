"""The raw operations. They know nothing of autograd, autocast or the dispatcher, and take real tensors.

Except in `forward`, activations are batched, and a linear layer's are matrices. Results are fresh dense tensors.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from vggkernels.planner.arguments import (
    DEFAULT_ALPHA,
    DEFAULT_BETA,
    DEFAULT_NUMBERS,
    DEFAULT_SLOPE,
    Epilogue,
    ExtraOperands,
    Layer,
    Operands,
    Shape,
)
from vggkernels.planner.describe import (
    describe_forward,
    describe_input_gradient,
    describe_masked_input_gradient,
    describe_pointwise_gradient,
    describe_weight_gradient,
)
from vggkernels.planner.input_mask import masks_while_loading
from vggkernels.planner.machine import Machine
from vggkernels.runtime import machine_of, run
from vggkernels.runtime.operands import read

__all__ = ["Epilogue", "Layer"]

NO_EPILOGUE = Epilogue()


def channels_innermost(tensor: Tensor) -> bool:
    return bool(tensor.stride(1) == 1)


def forward(
    layer: Layer,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    slopes: Tensor | None = None,
    alpha: float = DEFAULT_ALPHA,
    beta: float = DEFAULT_BETA,
    slope: float = DEFAULT_SLOPE,
) -> tuple[Tensor, Any, Any]:
    """The output, then the kept tensor and the mask, or None for each. A mask covers every unpooled pixel."""
    tensors = (input, weight, bias, scale, residual, slopes, None)
    output, kept, mask = run(describe_forward, (layer, epilogue, alpha != 1), tensors, (alpha, beta, slope))
    return output, kept if epilogue.keep else None, mask


def input_gradient(
    layer: Layer,
    gradient: Tensor,
    weight: Tensor,
    input_shape: Shape,
    channels_last: bool,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    alpha: float = DEFAULT_ALPHA,
    beta: float = DEFAULT_BETA,
) -> Tensor:
    """The gradient of the layer's input, behind the mask of the layer that made that input."""
    if mask is not None and layer.rank == 2 and _unpools_to_odd_size(mask.shape, input_shape):
        pooled = input_gradient(layer, gradient, weight, input_shape, channels_last, None, None, scale, alpha)
        return pointwise_gradient(pooled, channels_last, mask, residual, beta=beta)[0]
    tensors = (gradient, weight, None, scale, residual, None, mask)
    options = (layer, input_shape, channels_last, alpha != 1)
    result: Tensor = run(describe_input_gradient, options, tensors, (alpha, beta, 0.0))[0]
    return result


def masked_input_gradient(
    layer: Layer, gradient: Tensor, mask: Tensor, weight: Tensor, input_shape: Shape, channels_last: bool
) -> Tensor | None:
    """`input_gradient` that masks its gradient as it loads; None where two are modelled to be faster."""
    machine = machine_of(gradient.device)
    if not (machine and machine.hopper) or layer.rank != 2 or layer.plan or gradient.dtype is not weight.dtype:
        return None
    tensors, options = (gradient, weight, None, None, None, None, mask), (layer, input_shape, channels_last)
    if not _masks_while_loading(*read(tensors), machine, *options):
        return None
    result: Tensor = run(describe_masked_input_gradient, options, tensors, DEFAULT_NUMBERS)[0]
    return result


@lru_cache(maxsize=1024)
def _masks_while_loading(operands: Operands, extra: ExtraOperands, machine: Machine, *options: Any) -> bool:
    return masks_while_loading(describe_masked_input_gradient(operands, extra, True, *options).problem, machine)


def _unpools_to_odd_size(mask: Shape, input: Shape) -> bool:
    """Which no convolution kernel does."""
    return mask[1] != input[2] and bool((mask[1] | mask[2]) % 2)


def weight_gradient(layer: Layer, input: Tensor, gradient: Tensor, weight_shape: Shape, channels_last: bool) -> Tensor:
    """`channels_last` is the result's layout: `channels_innermost(weight)` gives the weight's own."""
    fine, coarse = (gradient, input) if layer.transposed else (input, gradient)
    tensors = (fine, coarse, None, None, None, None, None)
    result: Tensor = run(describe_weight_gradient, (layer, weight_shape, channels_last), tensors, DEFAULT_NUMBERS)[0]
    return result


def pointwise_gradient(
    gradient: Tensor,
    channels_last: bool,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    alpha: float = DEFAULT_ALPHA,
    beta: float = DEFAULT_BETA,
    sums: torch.dtype | None = None,
) -> tuple[Tensor, Any]:
    """`alpha * scale * gradient`, un-pooled if the mask is larger, plus `beta * residual`, and 0 where ReLU cut.

    The second result is its sum for each channel in the dtype `sums`, the gradient's or float32; or None.
    """
    tensors = (gradient, None, None, scale, residual, None, mask)
    options = (channels_last, alpha != 1, True, sums is not None, sums is torch.float32)
    return run(describe_pointwise_gradient, options, tensors, (alpha, beta, 0.0))[:2]


def bias_gradient(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum for each channel, in the gradient's dtype or float32."""
    options = (channels_innermost(gradient), False, False, True, dtype is torch.float32)
    sums: Tensor = run(
        describe_pointwise_gradient, options, (gradient, None, None, None, None, None, None), DEFAULT_NUMBERS
    )[1]
    return sums
