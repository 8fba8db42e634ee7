"""A public call of a norm: its checks, its launch, its gradient and its operator.

Its tensors are the input, the residual, the weight and the bias. Its options are the groups, or None for a norm over
the columns of a matrix, then whether it centres, its epsilon, its activation and that one's slope.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from vggkernels._torch import any_requires_grad, is_tracing, transformed
from vggkernels.ops.dispatch import DIRECT, define, fake, route_for
from vggkernels.ops.distance import real_of
from vggkernels.ops.norm_pass import NormPass
from vggkernels.ops.out import writable
from vggkernels.ops.shares import total
from vggkernels.planner.arguments import DEFAULT_ALPHA, DEFAULT_BETA, Epilogue, check_epilogue, dense
from vggkernels.planner.simt.norm import MOST_CHANNELS, OverChannels, OverGroups
from vggkernels.runtime.operands import DTYPES, check_types

TENSORS = 4


def run(tensors: Sequence[Any], options: tuple[Any, ...], out: Tensor | None) -> Tensor:
    """The result may be `out`."""
    traced = is_compiling() or is_tracing() or transformed() or route_for(*tensors) is not DIRECT
    if traced or (torch.is_grad_enabled() and any_requires_grad(*tensors)):
        has_rule = (
            not traced and tensors[0].numel() and _pass(tensors[0], *options).has_gradient_rule(tensors[1] is not None)
        )
        result: Tensor = (_Differentiated.apply if has_rule else torch.ops.vggkernels._norm)(*tensors, *options)
        return result
    fits = out is not None and out.shape == tensors[0].shape
    return _real(*tensors, *options, out=writable(out, tensors[0].dtype, tensors) if fits else None)


def _fake(input: Tensor, residual: Any, weight: Any, bias: Any, *options: Any) -> Tensor:
    groups, activation = options[0], options[3]
    check_epilogue(Epilogue(activation), 0)
    for name, tensor in (("weight", weight), ("bias", bias), ("residual", residual)):
        allowed = (input.dtype, input.dtype if name == "residual" else real_of(input.dtype))
        if tensor is not None and (tensor.dtype not in allowed or tensor.device != input.device):
            raise TypeError(
                f"{name} is {tensor.dtype} on {tensor.device}, but input is {input.dtype} on {input.device}"
            )
    if input.dtype not in DTYPES:
        raise TypeError(f"input must be float16, bfloat16, float32 or float64, but is {input.dtype}")
    check_types((input,), required=1)
    if not 2 <= input.dim() <= 5:
        raise ValueError(f"input must have 2 to 5 dimensions, but has shape {tuple(input.shape)}")
    if groups is None and input.shape[1] > MOST_CHANNELS:
        raise ValueError(f"normalized_shape may hold at most {MOST_CHANNELS} values, but holds {input.shape[1]}")
    if groups is not None and (groups < 1 or input.shape[1] % groups):
        raise ValueError(f"num_groups={groups} does not divide input's {input.shape[1]} channels")
    return fake(input, dense(tuple(input.shape), input.dim() - 2, input.stride(1) == 1))


def _real(*arguments: Any, out: Tensor | None = None) -> Tensor:
    fresh = _fake(*arguments)
    out = fresh if out is None else out
    if out.numel():
        step, operands = _step(*arguments)
        step.write(operands, out)
    return out


def _step(input: Tensor, residual: Any, weight: Any, bias: Any, *options: Any) -> tuple[NormPass, list[Any]]:
    if weight is not None and bias is not None and weight.dtype != bias.dtype:
        weight, bias = weight.float(), bias.float()
    return _pass(input, *options), [input, None, weight, bias, residual, None]


def _pass(input: Tensor, *options: Any) -> NormPass:
    groups, centres, epsilon, activation, slope = options
    norm = OverChannels(centres, input.shape[1], epsilon) if groups is None else OverGroups(groups, epsilon)
    return NormPass("", (), norm, activation, (DEFAULT_ALPHA, DEFAULT_BETA, slope))


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:TENSORS])
    ctx.options = inputs[TENSORS:]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """From PyTorch's own operations, which can be traced and differentiated again."""
    present = {at: each for at, each in enumerate(ctx.saved_tensors[:TENSORS]) if each is not None}

    def in_pytorch(tensors: dict[int, Tensor]) -> Any:
        wide = {at: each.to(real_of(each.dtype)) for at, each in tensors.items()}
        step, operands = _step(wide[0].contiguous(), *map(wide.get, range(1, TENSORS)), *ctx.options)
        return step.reference(operands)[0].to(gradient.dtype)

    found = torch.func.vjp(in_pytorch, present)[1](gradient)[0]
    return *map(found.get, range(TENSORS)), *[None] * len(ctx.options)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        out = _fake(*arguments)
        ctx.step, operands = _step(*arguments)
        ctx.save_for_backward(*arguments[:TENSORS], *ctx.step.record(operands, (), out)[1])
        ctx.options = arguments[TENSORS:]
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled() or transformed() or route_for(gradient) is not DIRECT:
            return _gradients(ctx, gradient)
        input, residual, weight, bias = ctx.needs_input_grad[:TENSORS]
        needs = (input, False, weight, bias, residual)
        of_input, _, of_weight, of_bias, of_residual = ctx.step.backward(
            [[gradient], []], ctx.saved_tensors[TENSORS:], None, needs
        )
        return (
            total([of_input]) if input else None,
            of_residual if residual else None,
            of_weight,
            of_bias,
            *[None] * len(ctx.options),
        )


define(
    "_norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, "
    "int? groups, bool centres, float epsilon, str? activation, float slope) -> Tensor",
    _real,
    _fake,
    _gradients,
    _save,
)
