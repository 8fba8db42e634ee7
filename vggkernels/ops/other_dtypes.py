"""Layers of complex numbers and of integers, put together from several real ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from vggkernels.planner.arguments import Layer

# Integers are cut into digits, whose products float64 can add up this often without rounding.
DIGIT_BITS = 16
MAX_EXACT_TERMS = 2 ** (53 - 2 * DIGIT_BITS)

RealLayer = Callable[[Tensor, Tensor, Tensor | None], Tensor]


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
