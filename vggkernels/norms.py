"""The public norms, each with a residual and an activation in the same pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict

import torch
from torch import Tensor

from vggkernels.ops import norm
from vggkernels.ops.distance import real_of
from vggkernels.ops.options import fused, integers
from vggkernels.ops.out import check_out, deliver
from vggkernels.runtime.operands import check_types

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["group_norm", "layer_norm", "rms_norm"]


class Keywords(TypedDict, total=False):
    activation: str | None
    slope: float | None
    residual: Tensor | None
    out: Tensor | None


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`activation(torch.nn.functional.group_norm(...) + residual)`, with the keywords of `conv2d` that it names.

    It also takes `slope` and `out`. It is fastest in channels_last, and its result has the input's layout and dtype.
    """
    return _call(input, integers("num_groups", num_groups), (), True, weight, bias, eps, **keywords)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`torch.nn.functional.layer_norm`, with the keywords of `group_norm`."""
    return _call(input, None, normalized_shape, True, weight, bias, eps, **keywords)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`torch.nn.functional.rms_norm`, with the keywords of `group_norm`."""
    return _call(input, None, normalized_shape, False, weight, None, eps, **keywords)


def _call(
    input: Tensor,
    groups: int | None,
    last: Sequence[int],
    centres: bool,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    *,
    activation: str | None = None,
    slope: float | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Without groups, the norm is over the `last` dimensions, which become the channels of a matrix."""
    check_types((input, weight, bias, None, residual), required=1)
    if out is not None:
        check_out(out, (input, weight, bias, residual))
    if isinstance(slope, Tensor) or activation == "prelu":
        raise ValueError("a norm's slope is a number, for activation='leaky_relu'")
    vector, shape = tuple(last) if groups is None else tuple(input.shape[1:2]), input.shape
    if groups is None and (not vector or shape[-len(vector) :] != vector):
        raise ValueError(f"normalized_shape is {vector}, but input has shape {tuple(shape)}")
    for name, tensor, wanted in (("weight", weight, vector), ("bias", bias, vector), ("residual", residual, shape)):
        if tensor is not None and tensor.shape != wanted:
            raise ValueError(f"{name} must have shape {tuple(wanted)}, but has shape {tuple(tensor.shape)}")
    tensors = [input, residual, weight, bias]
    if groups is None:
        rows, channels = math.prod(shape[: -len(vector)]), math.prod(vector)
        shapes = [(rows, channels)] * 2 + [(channels,)] * 2
        tensors = [each if each is None else each.reshape(size) for each, size in zip(tensors, shapes, strict=True)]
    epsilon = torch.finfo(real_of(input.dtype)).eps if eps is None else float(eps)
    options = groups, centres, epsilon, activation, fused(activation, slope=slope).numbers[2]
    result = norm.run(tensors, options, out if out is not None and out.shape == shape else None)
    result = result if result.shape == shape else result.view(shape)
    return result if out is None else deliver(result, out)
