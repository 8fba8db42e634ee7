"""The public functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vggkernels import runtime
from vggkernels.operands import signature

_CONV_FLAGS: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
_MATMUL_FLAGS: Any = torch.backends.cuda.matmul


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    pool: int | None = None,
) -> Tensor:
    """`torch.nn.functional.conv2d`, then ReLU if `activation="relu"`, then a 2×2 max-pool if `pool=2`.

    float32 on a GPU follows `torch.backends.cudnn.conv.fp32_precision`. There are no gradients: an operand
    that requires one raises NotImplementedError unless gradients are disabled.
    """
    call = runtime.prepare_conv2d(
        signature("input", input),
        signature("weight", weight),
        None if bias is None else signature("bias", bias),
        tuple(stride) if isinstance(stride, list) else stride,
        tuple(padding) if isinstance(padding, list) else padding,
        tuple(dilation) if isinstance(dilation, list) else dilation,
        groups,
        activation,
        tuple(pool) if isinstance(pool, list) else pool,
        input.dtype is torch.float32 and _CONV_FLAGS.fp32_precision == "tf32",
    )
    return call.run(input, weight, bias)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    """`torch.nn.functional.linear`, then ReLU if `activation="relu"`.

    float32 on a GPU follows `torch.backends.cuda.matmul.fp32_precision`. There are no gradients: an operand
    that requires one raises NotImplementedError unless gradients are disabled.
    """
    key = signature("input", input)
    if len(key[0]) > 2:
        rows = linear(input.flatten(0, -2), weight, bias, activation=activation)
        return rows.view(input.shape[:-1] + rows.shape[1:])
    call = runtime.prepare_linear(
        key,
        signature("weight", weight),
        None if bias is None else signature("bias", bias),
        activation,
        input.dtype is torch.float32 and _MATMUL_FLAGS.fp32_precision == "tf32",
    )
    return call.run(input, weight, bias)
