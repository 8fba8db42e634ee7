"""A layer with its fused epilogue as one autograd node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress, count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vggkernels._torch import bare_apply, prelu_backward, transformed, will_run_node
from vggkernels.ops import primitives, products
from vggkernels.ops.operators import backend_for
from vggkernels.ops.primitives import channels_innermost
from vggkernels.planner.arguments import Epilogue, Layer, Numbers

# Their derivatives need the value before the activation. That of ReLU needs only a mask.
SLOPED = ("leaky_relu", "prelu", "silu")
ALL_PASS = 0x0F  # a mask's ReLU bits


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (like.dim() - 2))


class Recipe(NamedTuple):
    """All of a call but its tensors."""

    backend: Any
    layer: Layer
    epilogue: Epilogue
    numbers: Numbers

    @classmethod
    def of(cls, backend: Any, layer: Layer, epilogue: Epilogue, numbers: Numbers) -> Recipe:
        """With an epilogue that also stores what backward needs."""
        activation, pool, keep, _, wide, channels_last = epilogue
        keep, mask = "before" if activation in SLOPED else keep, activation == "relu" or bool(pool)
        return cls(backend, layer, Epilogue(activation, pool, keep, mask, wide, channels_last), numbers)


class _FusedLayer(torch.autograd.Function):
    """Takes batched activations. `keep="after"` must not come with a sloped activation."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: Tensor | None,
        residual: Tensor | None,
        slopes: Tensor | None,
        recipe: Recipe,
    ) -> tuple[Tensor, Any]:
        backend, layer, epilogue, numbers = ctx.recipe = recipe
        output, kept, mask = backend.forward(layer, input, weight, bias, epilogue, scale, residual, slopes, *numbers)
        needs = ctx.needs_input_grad
        ctx.save_for_backward(
            input if needs[1] or needs[3] else None,
            weight if needs[0] or needs[3] else None,
            scale,
            slopes,
            kept if epilogue.activation in SLOPED else None,
            mask,
        )
        ctx.set_materialize_grads(False)
        ctx.facts = (
            (input.shape, channels_innermost(input)),
            (weight.shape, channels_innermost(weight)),
            (output if kept is None else kept).stride(),
            input.dtype,
            None if bias is None else bias.dtype,
            (True, True, bias is not None, scale is not None, residual is not None, slopes is not None),
        )
        return output, kept

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, kept_gradient: Tensor | None) -> tuple[Any, ...]:
        if gradient is None and kept_gradient is None:
            return (None,) * 7
        backend, layer, epilogue, (alpha, beta, slope) = ctx.recipe
        input_form, weight_form, strides, dtype, bias_dtype, present = ctx.facts
        input, weight, scale, slopes, before, mask = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if backend is primitives:
            backend = backend_for(gradient, kept_gradient)
            needs = _asked_for(ctx, present) if backend is primitives else needs
        if torch.is_grad_enabled() or transformed():
            backend = products
        to_input = to_weight = to_bias = to_scale = to_residual = to_slopes = None

        after, late = (kept_gradient, None) if epilogue.keep == "after" else (None, kept_gradient)
        if gradient is None:
            gradient, after = after, None
        if gradient is not None and mask is not None:
            mask = mask if epilogue.activation == "relu" else mask | ALL_PASS
            plain = kept_gradient is None and before is None and scale is None and alpha == 1
            if plain and backend is primitives and needs[0] and not any(needs[1:]) and _lies_as(gradient, strides):
                to_input = primitives.masked_input_gradient(layer, gradient, mask, weight, *input_form)
                if to_input is not None:
                    return to_input, *[None] * 6
            summed = bias_dtype if needs[2] and late is None and before is None and not epilogue.wide else None
            gradient, to_bias = backend.pointwise_gradient(gradient, strides[1] == 1, mask, after, sums=summed)
        elif gradient is not None and after is not None:
            gradient = gradient + after
        if gradient is not None and before is not None:
            gradient, to_slopes = _through_activation(epilogue.activation, gradient, before, slopes, slope)
            to_slopes = products.bias_gradient(to_slopes, slopes.dtype) if needs[5] else None
        if late is not None:
            gradient = late if gradient is None else gradient + late
        assert gradient is not None
        if gradient.stride() != strides:
            gradient = _laid_out(gradient, strides[1] == 1)

        if needs[2] and to_bias is None:
            to_bias = backend.bias_gradient(gradient, gradient.dtype if epilogue.wide else bias_dtype)
        if needs[3]:
            sums = products.sums(products.derived(layer), input, weight, strides[1] == 1)
            to_scale = alpha * products.bias_gradient(gradient * sums, sums.dtype)
        if needs[4]:
            to_residual = gradient if beta == 1 else gradient * beta
        if needs[0] or needs[1]:
            if scale is not None:
                gradient = gradient * per_channel(scale if alpha == 1 else scale * alpha, gradient)
            elif alpha != 1:
                gradient = gradient * alpha
            if gradient.dtype is not dtype:
                gradient = gradient.to(dtype)
        if needs[0]:
            to_input = backend.input_gradient(layer, gradient, weight, *input_form)
        if needs[1]:
            to_weight = backend.weight_gradient(layer, input, gradient, *weight_form)
        return to_input, to_weight, to_bias, to_scale, to_residual, to_slopes, None


# Function.apply first does some microseconds of work for torch.func, which never gets here.
fused_layer: Callable[..., tuple[Tensor, Any]] = bare_apply(_FusedLayer)


def _asked_for(ctx: Any, present: Sequence[bool]) -> list[bool]:
    """`needs_input_grad` also names the operands that `torch.autograd.grad` or `backward(inputs=...)` leave out."""
    needs = [False] * len(present)
    for (node, _), index in zip(ctx.next_functions, compress(count(), present), strict=True):
        # Beside the weight's gradient, the bias's costs less than the question does.
        needs[index] = node is not None and ((index == 2 and needs[1]) or _will_run(node))
    return needs


def _will_run(node: Any) -> bool:
    try:
        return bool(will_run_node(node))
    except RuntimeError:  # its answer for a leaf whose gradient torch.autograd.grad returns
        return True


def _through_activation(name: str, gradient: Tensor, before: Tensor, slopes: Any, slope: float) -> tuple[Tensor, Any]:
    """The gradient before a sloped activation, and PReLU's for each element's slope."""
    aten, differentiable = torch.ops.aten, torch.is_grad_enabled() or transformed()
    if name == "leaky_relu":
        return aten.leaky_relu_backward(gradient, before, slope, False), None
    if name == "silu" and differentiable:
        sigmoid = before.sigmoid()
        return gradient * sigmoid * (1 + before * (1 - sigmoid)), None
    if name == "silu":
        return aten.silu_backward(gradient, before), None
    slopes = per_channel(slopes, before).to(before.dtype)
    if differentiable:  # the derivative of PyTorch's kernel takes the other branch at zero
        return gradient.where(before > 0, gradient * slopes), (gradient * before).masked_fill(before > 0, 0)
    return tuple(prelu_backward(gradient, before, slopes))


def _lies_as(gradient: Tensor, strides: tuple[int, ...]) -> bool:
    return gradient.stride(1 if strides[1] == 1 else -1) == 1


def _laid_out(gradient: Tensor, channels_last: bool) -> Tensor:
    """One copy is cheaper than two kernels that read across their layout."""
    return gradient.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else gradient.contiguous()
