"""Errors against the float64 result of the same operands."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from vggkernels.bench.layers import FORWARD, INPUT_GRADIENT, Case, Layer
from vggkernels.bench.measuring.peers import Contender, Operands
from vggkernels.bench.measuring.switches import autotuning
from vggkernels.bench.records import Error

SLICE_ELEMENTS = 1 << 22


def image_elements(layer: Layer) -> int:
    return max(layer.inputs * math.prod(layer.pixels), layer.outputs * math.prod(layer.output_pixels))


def errors(case: Case, operands: Operands, outputs: Mapping[Contender, Tensor]) -> dict[Contender, Error]:
    """Each output's error. The reference is computed once, and forward a few images at a time."""
    if case.direction != FORWARD:
        gradient = _gradient(case, operands.input.double(), operands.weight.double())
        return {who: error_of(got, gradient) for who, got in outputs.items()}
    layer, batch, expected_shape = case.layer, case.batch, case.output_shape
    step = max(1, SLICE_ELEMENTS // image_elements(layer))
    weight = operands.weight.double()
    bias = operands.bias.double().view(-1, *(1 for _ in layer.pixels))

    sizes: dict[Contender, list[Tensor]] = {who: [] for who, got in outputs.items() if got.shape == expected_shape}
    for start in range(0, batch, step):
        with autotuning(False):
            product = layer.operator(torch.nn.functional)(operands.input[start : start + step].double(), weight)
        activated = (product + bias).relu_()
        for who, slices in sizes.items():
            want = product if who.bare else activated
            slices.append(torch.stack([_size(outputs[who][start : start + step] - want), _size(want)]))
    return {who: _relative(torch.stack(sizes[who])) if who in sizes else Error(None, None) for who in outputs}


def _gradient(case: Case, first: Tensor, second: Tensor) -> Tensor:
    """A layer is linear in each operand, so any value serves for the one that is differentiated."""
    leaf, convolve = first.new_zeros(case.shapes[2]).requires_grad_(), case.layer.operator(torch.nn.functional)
    with autotuning(False):
        if case.direction == INPUT_GRADIENT:
            return torch.autograd.grad(convolve(leaf, second), leaf, first)[0]
        return torch.autograd.grad(convolve(first, leaf), leaf, second)[0]


def error_of(got: Tensor, want: Tensor) -> Error:
    if got.shape != want.shape:
        return Error(None, None)
    return _relative(torch.stack([_size(got - want), _size(want)])[None])


def _size(values: Tensor) -> Tensor:
    """The 2-norm and the largest magnitude. Both keep a NaN."""
    return torch.stack([torch.linalg.vector_norm(values), values.abs().max()])


def _relative(sizes: Tensor) -> Error:
    """Combine sizes indexed by [slice, miss or reference, norm or largest]."""
    norm_miss, norm_want = torch.linalg.vector_norm(sizes[..., 0], dim=0)
    largest_miss, largest_want = sizes[..., 1].amax(dim=0)
    ratios = (float(norm_miss / norm_want), float(largest_miss / largest_want))
    return Error(*(ratio if math.isfinite(ratio) else None for ratio in ratios))
