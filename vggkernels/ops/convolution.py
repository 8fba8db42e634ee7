"""The three products of a convolution or a linear layer: its output, and the gradients of its input and its weight.

Activations are batched, and a linear layer's are matrices. Results are fresh dense tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from vggkernels import runtime
from vggkernels.ops import narrow, vendor
from vggkernels.ops.dispatch import (
    DIFFERENTIABLE,
    DIRECT,
    DISPATCHED,
    Route,
    define,
    fake,
    filled,
    parsed,
    route_for,
    text,
)
from vggkernels.ops.pointwise import channels_innermost, relaid
from vggkernels.planner.arguments import (
    DEFAULT_NUMBERS,
    Epilogue,
    ExtraOperands,
    Layer,
    Numbers,
    Operands,
    Shape,
    dense,
    mask_shape,
    outputs_of,
)
from vggkernels.planner.describe import (
    describe_forward,
    describe_input_gradient,
    describe_masked_input_gradient,
    describe_weight_gradient,
)
from vggkernels.planner.input_mask import masks_while_loading
from vggkernels.planner.machine import Machine
from vggkernels.planner.relaying import copies_first
from vggkernels.runtime.operands import DTYPES, read
from vggkernels.runtime.precision import allows_tf32

INPUT, WEIGHT, OUTPUT = range(3)  # the roles of a product's three tensors


def forward(
    layer: Layer,
    epilogue: Epilogue,
    tensors: Sequence[Any],
    numbers: Numbers,
    route: Route = DIRECT,
    out: Tensor | None = None,
    moments: bool = False,
) -> tuple[Tensor, Any, Any]:
    """The output, then the kept tensor and the mask, or None for each. A mask covers every unpooled pixel.

    `tensors` holds input, weight, bias, scale, residual and slopes, and `numbers` alpha, beta and slope.
    The direct route can write into `out`, and may return the output's moments in place of a mask. There a seventh
    tensor holds the frames that come before a 3-D layer's input.
    """
    if route is DIRECT and epilogue.result:
        output, kept, mask = narrow.forward(layer, epilogue, tensors, numbers, out, moments)
    elif layer.plan == vendor.PLAN:
        output, kept, mask = vendor.forward(layer, epilogue, tensors, numbers, out)
    elif route is DIRECT:
        options = (layer, epilogue, numbers[0] != 1, moments)
        output, kept, mask = runtime.run(describe_forward, options, (*tensors[:6], None), numbers, out, *tensors[6:])
    else:
        unpooled = outputs_of(*read(tensors, real=False), tensors[0].is_cuda, layer, epilogue).unpooled
        # The layout is fixed now, as a compiler may change the strides that would imply it.
        epilogue = epilogue._replace(channels_last=bool(layer.rank and unpooled.strides[-1] != 1))
        output, kept, mask = torch.ops.vggkernels._forward(*tensors, text(layer), text(epilogue), *numbers)
    return output, kept if epilogue.keep else None, mask if epilogue.mask or moments else None


def output_dtype(epilogue: Epilogue, input: Tensor) -> torch.dtype:
    return torch.float32 if epilogue.wide else getattr(torch, epilogue.result or "", input.dtype)


def input_gradient(
    layer: Layer,
    gradient: Tensor,
    weight: Tensor,
    shape: Shape,
    channels_last: bool,
    route: Route = DIRECT,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
) -> Any:
    """On the direct route it can add a residual, and then apply the mask of the layer that made the input."""
    if route is DIFFERENTIABLE:
        return _product(weight, gradient, _Wanted(layer, INPUT, shape, channels_last))
    if route is DISPATCHED:
        return torch.ops.vggkernels._input_gradient(gradient, weight, text(layer), shape, channels_last)
    if layer.plan == vendor.PLAN:
        return vendor.input_gradient(layer, gradient, weight, shape, channels_last, mask, residual)
    tensors = (gradient, weight, None, None, residual, None, mask)
    return runtime.run(describe_input_gradient, (layer, shape, channels_last), tensors, DEFAULT_NUMBERS)[0]


def masked_input_gradient(
    layer: Layer, gradient: Tensor, mask: Tensor, weight: Tensor, shape: Shape, channels_last: bool
) -> Any:
    """`input_gradient` that applies the layer's own mask as it loads; None where two launches are modelled faster."""
    machine = runtime.machine_of(gradient.device)
    if not (machine and machine.hopper) or layer.rank != 2 or layer.plan or gradient.dtype is not weight.dtype:
        return None
    tensors, options = (gradient, weight, None, None, None, None, mask), (layer, shape, channels_last)
    if not _masks_while_loading(*read(tensors), machine, *options):
        return None
    return runtime.run(describe_masked_input_gradient, options, tensors, DEFAULT_NUMBERS)[0]


@lru_cache(maxsize=1024)
def _masks_while_loading(operands: Operands, extra: ExtraOperands, machine: Machine, *options: Any) -> bool:
    return masks_while_loading(describe_masked_input_gradient(operands, extra, True, *options).problem, machine)


def weight_gradient(
    layer: Layer,
    input: Tensor,
    gradient: Tensor,
    shape: Shape,
    channels_last: bool,
    route: Route = DIRECT,
    wide: bool = False,
) -> Any:
    """On the direct route, 16-bit operands can give a `wide` result, in float32."""
    if route is DIFFERENTIABLE:
        return _product(input, gradient, _Wanted(layer, WEIGHT, shape, channels_last))
    if route is DISPATCHED:
        return torch.ops.vggkernels._weight_gradient(input, gradient, text(layer), shape, channels_last)
    return weight_and_bias_gradients(layer, input, gradient, shape, channels_last, wide, None)[0]


def weight_and_bias_gradients(
    layer: Layer,
    input: Tensor,
    gradient: Tensor,
    shape: Shape,
    channels_last: bool,
    wide: bool,
    sums: torch.dtype | None,
) -> tuple[Any, Any]:
    """On the direct route. The bias's has the dtype `sums`, and is None unless the same kernel can sum it."""
    if layer.plan == vendor.PLAN:
        return vendor.weight_gradient(layer, input, gradient, shape, channels_last, wide), None
    fine, coarse = (gradient, input) if layer.transposed else (input, gradient)
    of_bias = DTYPES[sums] if sums and not layer.transposed else None
    options, absent = (layer, shape, channels_last, wide, of_bias), [None] * 5
    if not (channels_innermost(fine) and channels_innermost(coarse)) and not layer.plan and fine.is_cuda:
        copies = _copies_first(*read((fine, coarse, *absent)), runtime.machine_of(fine.device), *options)
        fine, coarse = (
            relaid(each, True)[0] if copy else each for each, copy in zip((fine, coarse), copies, strict=True)
        )
    return runtime.run(describe_weight_gradient, options, (fine, coarse, *absent), DEFAULT_NUMBERS)[:2]


@lru_cache(maxsize=1024)
def _copies_first(operands: Operands, extra: ExtraOperands, machine: Machine, *options: Any) -> tuple[bool, bool]:
    return copies_first(describe_weight_gradient(operands, extra, True, *options).problem, machine)


def derived(layer: Layer) -> Layer:
    """For the further products of a backward pass: the caller's plan is not theirs, and they read no flags."""
    return layer._replace(plan=None, tf32=bool(layer.tf32))


def sums(layer: Layer, input: Tensor, weight: Tensor, channels_last: bool | None = None) -> Tensor:
    """The output without an epilogue, which can be differentiated. It is in float32 if the operands have 16 bits."""
    wanted = _Wanted(layer, OUTPUT, channels_last=channels_last, wide=input.dtype.itemsize == 2)
    return _product(input, weight, wanted)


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
    """A product that can be differentiated to any order, in forward mode and under torch.func.

    `sum(convolution(input, weight) * gradient)` is linear in each of its three tensors. Every product is that number's
    derivative by one tensor, made from the other two. So the derivative of a product is again a product.
    """

    @staticmethod
    def forward(first: Tensor, second: Tensor, wanted: _Wanted) -> Any:
        route, layer = route_for(first, second), wanted.layer
        if wanted.role == INPUT:
            return input_gradient(layer, second, first, wanted.shape, bool(wanted.channels_last), route)
        if wanted.role == WEIGHT:
            return weight_gradient(layer, first, second, wanted.shape, bool(wanted.channels_last), route)
        epilogue = Epilogue(wide=wanted.wide, channels_last=wanted.channels_last)
        return forward(layer, epilogue, (first, second, None, None, None, None), DEFAULT_NUMBERS, route)[0]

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


def _real_forward(*arguments: Any) -> tuple[Tensor, ...]:
    layer: Layer = parsed(Layer, arguments[6])
    if layer.tf32 is None:
        layer = layer._replace(tf32=allows_tf32(layer.rank))
    return filled(arguments[0], *forward(layer, parsed(Epilogue, arguments[7]), arguments[:6], arguments[8:]))


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    input, layer, epilogue = arguments[0], parsed(Layer, arguments[6]), parsed(Epilogue, arguments[7])
    output, unpooled = outputs_of(*read(arguments[:6], real=False), input.is_cuda, layer, epilogue)
    dtype = output_dtype(epilogue, input)
    kept = fake(input, unpooled, dtype) if epilogue.keep else None
    mask = input.new_empty(mask_shape(unpooled.shape), dtype=torch.uint8) if epilogue.mask else None
    return filled(input, fake(input, output, dtype), kept, mask)


def _real_gradient(
    product: Any, first: Tensor, second: Tensor, layer: str, shape: list[int], channels_last: bool
) -> Any:
    return product(parsed(Layer, layer), first, second, tuple(shape), channels_last)


def _fake_gradient(first: Tensor, second: Tensor, layer: str, shape: list[int], channels_last: bool) -> Tensor:
    return fake(first, dense(tuple(shape), len(shape) - 2, channels_last))


define(
    "_forward(Tensor input, Tensor weight, Tensor? bias, Tensor? scale, Tensor? residual, Tensor? slopes, "
    "str layer, str epilogue, float alpha, float beta, float slope) -> (Tensor, Tensor, Tensor)",
    _real_forward,
    _fake_forward,
)
define(
    "_input_gradient(Tensor gradient, Tensor weight, str layer, SymInt[] shape, bool channels_last) -> Tensor",
    partial(_real_gradient, input_gradient),
    _fake_gradient,
)
define(
    "_weight_gradient(Tensor input, Tensor gradient, str layer, SymInt[] shape, bool channels_last) -> Tensor",
    partial(_real_gradient, weight_gradient),
    _fake_gradient,
)
