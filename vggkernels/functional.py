"""The public functions, and the short cut for a call that needs nothing but a launch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypedDict

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from vggkernels import runtime
from vggkernels._torch import any_autocast, dispatch_modes, dual_level, functorch_active, is_tracing, without_dynamo
from vggkernels.ops import call, composite, indexed
from vggkernels.ops.dispatch import DIRECT, PLAIN_TYPES
from vggkernels.ops.layer import Recipe, fused_layer
from vggkernels.ops.options import fused, holds_data, plain
from vggkernels.ops.out import check_out, deliver
from vggkernels.planner.arguments import DEFAULT_NUMBERS, Epilogue, ExtraOperands, Layer, Operands
from vggkernels.planner.constraints import Plan, encode
from vggkernels.planner.describe import Description, describe_forward
from vggkernels.runtime.precision import allows_tf32, tf32_of_call

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linear"]

Steps = SupportsIndex | Sequence[SupportsIndex]


class Keywords(TypedDict, total=False):
    slope: float | Tensor | None
    scale: Tensor | None
    residual: Tensor | None
    alpha: float
    beta: float
    keep: str | None
    flip: bool
    out_dtype: torch.dtype | None
    out: Tensor | None
    gather: Tensor | None
    scatter: Tensor | None
    plan: Plan | Sequence[Plan] | None


_KEYWORDS = tuple(Keywords.__annotations__)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps | str = 0,
    dilation: Steps = 1,
    groups: SupportsIndex = 1,
    *,
    activation: str | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """`torch.nn.functional.conv1d`, with the keywords of `conv2d` but `pool`."""
    options = (1, False, stride, padding, dilation, groups, 0, activation, None)
    return _call(options, input, weight, bias, keywords)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps | str = 0,
    dilation: Steps = 1,
    groups: SupportsIndex = 1,
    *,
    activation: str | None = None,
    pool: int | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """`torch.nn.functional.conv2d`, with a fused epilogue.

    The result is `pool(activation(alpha * scale * convolution + bias + beta * residual))`. `activation` is "relu",
    "leaky_relu", "prelu", "relu6", "silu", "hardswish", "gelu", "gelu_tanh", "sigmoid" or "tanh", and `pool=2` is a
    2×2 max-pool. The further keywords are:

    - `slope`: leaky ReLU's number, or PReLU's tensor.
    - `scale`: a factor for each output channel.
    - `residual`, `alpha`, `beta`: as in the formula.
    - `keep`: "before" or "after" the activation. The call returns those unpooled values, then the result.
    - `flip`: mirror the filter, for a true convolution.
    - `out_dtype`: torch.float32 for 16-bit operands. With it, operands and results may also be FP8 (e4m3) or int8.
    - `out`: a tensor for the result, which may be a slice of a larger one. The call then has no gradient.
    - `gather`, `scatter`: indices of the images to read from the input, and of those to write in `out`.
    - `plan`: a `Plan` to force, or one for each direction.

    float32 on a GPU is computed in TF32 where PyTorch's settings allow its own convolutions that.
    """
    options = (2, False, stride, padding, dilation, groups, 0, activation, pool)
    return _call(options, input, weight, bias, keywords)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps | str = 0,
    dilation: Steps = 1,
    groups: SupportsIndex = 1,
    *,
    activation: str | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """`torch.nn.functional.conv3d`, with the keywords of `conv2d` but `pool`."""
    options = (3, False, stride, padding, dilation, groups, 0, activation, None)
    return _call(options, input, weight, bias, keywords)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    output_padding: Steps = 0,
    groups: SupportsIndex = 1,
    dilation: Steps = 1,
    *,
    activation: str | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """`torch.nn.functional.conv_transpose1d`, with the keywords of `conv2d` but `pool`."""
    options = (1, True, stride, padding, dilation, groups, output_padding, activation, None)
    return _call(options, input, weight, bias, keywords)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    output_padding: Steps = 0,
    groups: SupportsIndex = 1,
    dilation: Steps = 1,
    *,
    activation: str | None = None,
    pool: int | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """`torch.nn.functional.conv_transpose2d`, with the keywords of `conv2d`."""
    options = (2, True, stride, padding, dilation, groups, output_padding, activation, pool)
    return _call(options, input, weight, bias, keywords)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    output_padding: Steps = 0,
    groups: SupportsIndex = 1,
    dilation: Steps = 1,
    *,
    activation: str | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """`torch.nn.functional.conv_transpose3d`, with the keywords of `conv2d` but `pool`."""
    options = (3, True, stride, padding, dilation, groups, output_padding, activation, None)
    return _call(options, input, weight, bias, keywords)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """`torch.nn.functional.linear`, with the keywords of `conv2d` but `pool`, `flip`, `gather` and `scatter`.

    float32 on a GPU is computed in TF32 where PyTorch's settings allow its own matrix products that.
    """
    return _call((0, False, 1, 0, 1, 1, 0, activation, None), input, weight, bias, keywords)


def _call(
    options: tuple[Any, ...],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    keywords: Any,
    into: Tensor | None = None,
) -> Any:
    """`options` are a Layer's fields up to its output padding, then the activation and the pool.

    The result may have been written `into` the caller's tensor.
    """
    if keywords and ("gather" in keywords or "scatter" in keywords):
        return _call_indexed(options, input, weight, bias, keywords)
    if keywords and (out := keywords.pop("out", None)) is not None:
        check_out(out, (input, weight, bias, *keywords.values()))
        result = _call(options, input, weight, bias, keywords, out)
        return (result[0], deliver(result[1], out)) if isinstance(result, tuple) else deliver(result, out)
    compiling = is_dynamo_compiling()
    if compiling and holds_data(options, keywords):
        return _call_outside_the_graph(options, input, weight, bias, keywords)
    options, plan = plain(options), None
    if keywords:
        _check_names(keywords)
        plan = encode(keywords.pop("plan", None))
    if compiling or type(input) not in PLAIN_TYPES or type(weight) not in PLAIN_TYPES or is_tracing():
        return composite.record(options[:7], input, weight, bias, fused(*options[7:], **keywords), plan)
    if not (
        keywords
        or plan
        or into is not None
        or dispatch_modes()
        or functorch_active()
        or dual_level() >= 0
        or (bias is not None and type(bias) not in PLAIN_TYPES)
    ):
        rank = options[0]
        if any_autocast():
            input, weight, bias = call.autocast((input, weight, bias, None, None, None), None)[:3]
        key = (*options, input.dtype is torch.float32 and allows_tf32(rank))
        try:
            rows = input if rank or input.ndim <= 2 else input.flatten(0, -2)
            trains = input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
            if not (trains and torch.is_grad_enabled()):
                output = runtime.call(_describe, key, rows, weight, bias)
            elif rows.ndim == weight.ndim == rank + 2:
                output = fused_layer(rows, weight, bias, None, None, None, _recipe(*key), DIRECT)[0]
            else:
                output = None
        except (TypeError, ValueError):  # an odd call that the long way takes, or a bad one that it refuses again
            output = None
        if output is not None:
            return output if rows is input else output.view(input.shape[:-1] + output.shape[1:])
    layer = Layer._make((*options[:7], tf32_of_call(options[0], input.dtype), plan))
    return call.run(layer, input, weight, bias, fused(*options[7:], **keywords), into)


def _check_names(keywords: Any) -> None:
    for name in keywords:
        if name not in _KEYWORDS:
            raise TypeError(f"unexpected keyword argument {name!r}")


def _call_indexed(options: tuple[Any, ...], input: Tensor, weight: Tensor, bias: Tensor | None, keywords: Any) -> Any:
    gather, scatter = lists = indexed.ImageLists(keywords.pop("gather", None), keywords.pop("scatter", None))
    if gather is None and scatter is None:
        return _call(options, input, weight, bias, keywords)
    _check_names(keywords)
    if (out := keywords.pop("out", None)) is not None:
        check_out(out, (input, weight, bias, *keywords.values()))
    lists.check(options[0], input, out)
    result = None
    if not (is_dynamo_compiling() or is_tracing()):
        own, others = plain(options), {name: value for name, value in keywords.items() if name != "plan"}
        layer = Layer._make((*own[:7], tf32_of_call(own[0], input.dtype), encode(keywords.get("plan"))))
        result = call.run(layer, input, weight, bias, fused(*own[7:], **others), out, lists)
    if result is None:
        result = _call(options, input if gather is None else indexed.gathered(input, gather), weight, bias, keywords)
    *kept, output = result if isinstance(result, tuple) else (result,)
    if out is not None and output is not out:
        output = deliver(output, out) if scatter is None else indexed.scattered(output, scatter, out)
    return (*kept, output) if kept else output


_call_outside_the_graph = without_dynamo(_call)


@functools.lru_cache(maxsize=runtime.CACHED_CALLS)
def _recipe(*key: Any) -> Recipe:
    *geometry, activation, pool, tf32 = key
    return Recipe.of(Layer._make((*geometry, tf32, None)), Epilogue(activation, pool), DEFAULT_NUMBERS)


def _describe(operands: Operands, extra: ExtraOperands, on_gpu: bool, *options: Any) -> Description:
    *geometry, activation, pool, tf32 = options
    return describe_forward(operands, extra, on_gpu, Layer._make((*geometry, tf32, None)), Epilogue(activation, pool))
