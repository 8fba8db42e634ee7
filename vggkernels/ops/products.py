"""A layer's sums and their two gradients, differentiable to any order, in forward mode and under torch.func.

`sum(convolution(input, weight) * gradient)` is linear in each of its three tensors. Every product here is that
number's derivative by one tensor, made from the other two. So the derivative of a product is again a product.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vggkernels.ops.operators import backend_for
from vggkernels.ops.primitives import channels_innermost
from vggkernels.planner.arguments import Epilogue, Layer, Shape

INPUT, WEIGHT, OUTPUT = range(3)


@dataclass(frozen=True)
class _Wanted:
    layer: Layer
    role: int  # of the result; the factors have the other two, in order
    shape: Shape = ()
    channels_last: bool | None = None
    wide: bool = False

    @property
    def factor_roles(self) -> list[int]:
        return [role for role in (INPUT, WEIGHT, OUTPUT) if role != self.role]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(first: Tensor, second: Tensor, wanted: _Wanted) -> Any:
        backend, layer = backend_for(first, second), wanted.layer
        if wanted.role == INPUT:
            return backend.input_gradient(layer, second, first, wanted.shape, wanted.channels_last)
        if wanted.role == WEIGHT:
            return backend.weight_gradient(layer, first, second, wanted.shape, wanted.channels_last)
        epilogue = Epilogue(wide=wanted.wide, channels_last=wanted.channels_last)
        return backend.forward(layer, first, second, None, epilogue)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, _Wanted], output: Tensor) -> None:
        *factors, ctx.wanted = inputs
        ctx.save_for_backward(*factors)
        ctx.save_for_forward(*factors)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        wanted, factors = ctx.wanted, ctx.saved_tensors
        tensors = {**dict(zip(wanted.factor_roles, factors, strict=True)), wanted.role: upstream.to(factors[0].dtype)}

        def gradient(role: int) -> Any:
            result = _Wanted(derived(wanted.layer), role, tensors[role].shape, channels_innermost(tensors[role]))
            return _product(*(tensors[other] for other in result.factor_roles), result)

        asked = zip(wanted.factor_roles, ctx.needs_input_grad, strict=False)
        return *(gradient(role) if needed else None for role, needed in asked), None

    @staticmethod
    def jvp(ctx: Any, first_tangent: Tensor, second_tangent: Tensor, _: None) -> Any:
        first, second = ctx.saved_tensors
        return _product(first_tangent, second, ctx.wanted) + _product(first, second_tangent, ctx.wanted)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], first: Tensor, second: Tensor, wanted: _Wanted) -> tuple[Tensor, int]:
        """Where only an activation is mapped, its examples join the batch. Otherwise each is a call."""
        count, roles = info.batch_size, wanted.factor_roles
        factors = [t if dim is None else t.movedim(dim, 0) for t, dim in zip((first, second), dims, strict=False)]
        if WEIGHT in roles and dims[roles.index(WEIGHT)] is None:
            mapped = 1 - roles.index(WEIGHT)
            batch, factors[mapped] = factors[mapped].shape[1], factors[mapped].flatten(0, 1)
            joined = replace(wanted, shape=(count * batch, *wanted.shape[1:]))
            return _product(*factors, joined).unflatten(0, (count, batch)), 0
        examples = [[t] * count if dim is None else t.unbind() for t, dim in zip(factors, dims, strict=False)]
        return torch.stack([_product(*pair, wanted) for pair in zip(*examples, strict=True)]), 0


_product: Callable[..., Tensor] = _Product.apply


def derived(layer: Layer) -> Layer:
    """For the further products of a backward pass: the caller's plan is not theirs, and they read no flags."""
    return layer._replace(plan=None, tf32=bool(layer.tf32))


def sums(layer: Layer, input: Tensor, weight: Tensor, channels_last: bool | None = None) -> Tensor:
    """In float32 if the operands have 16 bits."""
    wanted = _Wanted(layer, OUTPUT, channels_last=channels_last, wide=input.dtype.itemsize == 2)
    return _product(input, weight, wanted)


def input_gradient(layer: Layer, gradient: Tensor, weight: Tensor, input_shape: Shape, channels_last: bool) -> Tensor:
    return _product(weight, gradient, _Wanted(layer, INPUT, input_shape, channels_last))


def weight_gradient(layer: Layer, input: Tensor, gradient: Tensor, weight_shape: Shape, channels_last: bool) -> Tensor:
    return _product(input, gradient, _Wanted(layer, WEIGHT, weight_shape, channels_last))


def pointwise_gradient(
    gradient: Tensor, channels_last: bool, mask: Tensor, residual: Tensor | None, sums: torch.dtype | None = None
) -> tuple[Tensor, Any]:
    """`primitives.pointwise_gradient` in PyTorch's own differentiable operations."""
    shifts = torch.arange(8, dtype=torch.uint8, device=mask.device).view(2, 4)
    bits = ((mask[..., None, None] >> shifts) & 1).bool()
    passes, wins = (half.flatten(-2).movedim(-1, 1)[:, : gradient.shape[1]] for half in bits.unbind(-2))
    if passes.shape != gradient.shape:
        spread = gradient.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)
        gradient = torch.nn.functional.pad(spread, (0, wins.shape[3] % 2, 0, wins.shape[2] % 2)).where(wins, 0)
    masked = (gradient if residual is None else gradient + residual).where(passes, 0)
    return masked, sums and bias_gradient(masked, sums)


def bias_gradient(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.sum((0, *range(2, gradient.dim())), dtype=torch.promote_types(gradient.dtype, dtype)).to(dtype)
