"""Calls that are put together from several of our products and PyTorch's elementwise operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vggkernels.ops import products
from vggkernels.ops.autograd import per_channel
from vggkernels.planner.arguments import Epilogue, Layer, Numbers, outputs_of
from vggkernels.runtime.operands import read

# Integers are cut into digits, whose products float64 can add up this often without rounding.
DIGIT_BITS = 16
MAX_EXACT_TERMS = 2 ** (53 - 2 * DIGIT_BITS)

RealLayer = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def unfused(layer: Layer, epilogue: Epilogue, tensors: tuple[Any, ...], numbers: Numbers) -> tuple[Tensor, Any]:
    """The output and the kept tensor, rounded once as the kernels round them."""
    input, weight, bias, scale, residual, slopes = tensors
    alpha, beta, slope = numbers
    outputs_of(*read(tensors, real=False), input.is_cuda, layer, epilogue)
    value = products.sums(layer, input, weight, epilogue.channels_last)
    dtype = value.dtype if epilogue.wide else input.dtype
    if alpha != 1:
        value = value * alpha
    if scale is not None:
        value = value * per_channel(scale, value)
    if bias is not None:
        value = value + per_channel(bias, value)
    if residual is not None:
        value = value.add(residual, alpha=beta)
    after = _activated(epilogue.activation, value, slope if slopes is None else per_channel(slopes, value)).to(dtype)
    kept = {None: None, "after": after, "before": value}[epilogue.keep]
    return F.max_pool2d(after, 2) if epilogue.pool else after, None if kept is None else kept.to(dtype, copy=True)


def _activated(name: str | None, value: Tensor, slope: float | Tensor) -> Tensor:
    if name in ("leaky_relu", "prelu"):
        return value.where(value > 0, value * slope)
    return F.silu(value) if name == "silu" else value.relu() if name else value


def complex_layer(real: RealLayer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Four real layers: the three of Gauss's method would cost a small part its precision."""
    input, weight = input.resolve_conj(), weight.resolve_conj()
    real_bias, imaginary_bias = (None, None) if bias is None else torch.view_as_real(bias.resolve_conj()).unbind(-1)
    (a, b), (c, d) = ((tensor.real.clone(), tensor.imag.clone()) for tensor in (input, weight))
    return torch.complex(real(a, c, real_bias) - real(b, d, None), real(a, d, imaginary_bias) + real(b, c, None))


def integer_layer(real: RealLayer, layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Exact, and it wraps around as integer arithmetic does."""
    terms = math.prod(weight.shape[2:]) * math.prod(weight.shape[:1] if layer.transposed else weight.shape[1:2])
    if terms >= MAX_EXACT_TERMS:
        raise ValueError(f"weight makes sums of {terms} integers, and only fewer than {MAX_EXACT_TERMS} stay exact")
    places = range(0, 8 * input.dtype.itemsize, DIGIT_BITS)

    def digit(tensor: Tensor, place: int) -> Tensor:
        return torch.bitwise_and(tensor.long() >> place, 2**DIGIT_BITS - 1).double()

    parts = [
        real(digit(input, i), digit(weight, j), None if bias is None or j else digit(bias, i)).long() << (i + j)
        for i, j in product(places, places)
        if i + j in places
    ]
    return torch.stack(parts).sum(0).to(input.dtype)
