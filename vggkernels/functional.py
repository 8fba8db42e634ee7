"""The public functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vggkernels import runtime
from vggkernels.planning.arguments import Epilogue, ExtraOperands, Layer, Operands
from vggkernels.planning.describe import Description, describe_forward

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
    tf32 = getattr(input, "dtype", None) is torch.float32 and _CONV_FLAGS.fp32_precision == "tf32"
    return runtime.call(_conv2d, (stride, padding, dilation, groups, activation, pool, tf32), input, weight, bias)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    """`torch.nn.functional.linear`, then ReLU if `activation="relu"`.

    float32 on a GPU follows `torch.backends.cuda.matmul.fp32_precision`. There are no gradients: an operand
    that requires one raises NotImplementedError unless gradients are disabled.
    """
    if getattr(input, "ndim", 0) > 2:
        rows = linear(input.reshape(input.shape[:-1].numel(), input.shape[-1]), weight, bias, activation=activation)
        return rows.view(input.shape[:-1] + rows.shape[1:])
    tf32 = getattr(input, "dtype", None) is torch.float32 and _MATMUL_FLAGS.fp32_precision == "tf32"
    return runtime.call(_linear, (activation, tf32), input, weight, bias)


def _conv2d(operands: Operands, extra: ExtraOperands, on_gpu: bool, *options: Any) -> Description:
    return describe_forward(
        operands, extra, on_gpu, Layer(2, False, *options[:4], 0, options[6]), Epilogue(*options[4:6])
    )


def _linear(operands: Operands, extra: ExtraOperands, on_gpu: bool, activation: Any, tf32: bool) -> Description:
    return describe_forward(operands, extra, on_gpu, Layer(0, tf32=tf32), Epilogue(activation))
