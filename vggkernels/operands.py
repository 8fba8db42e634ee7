"""Read off a call's tensors what planning needs, and refuse tensors that no kernel takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from vggkernels.planning.describe import Operand
from vggkernels.planning.problem import VECTOR_BYTES, Dtype

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in Dtype}


class Operands(NamedTuple):
    dtype: Dtype
    input: Operand
    weight: Operand
    bias: Operand | None


def operands(input: Any, weight: Any, bias: Any) -> Operands:
    """Whatever this looks at must also be in `runtime.call`'s key, or a cached plan would skip the check."""
    if torch._C._is_tracing():  # traced shapes are tensors, so they never hit the cache
        raise NotImplementedError("torch.jit.trace cannot record vggkernels' calls, and would replay an empty output")
    read = _operand("input", input), _operand("weight", weight), None if bias is None else _operand("bias", bias)
    if input.dtype not in _DTYPES:
        raise TypeError(f"input must be float16, bfloat16, float32 or float64, but is {input.dtype}")
    if input.device.type not in ("cpu", "cuda"):
        raise ValueError(f"input must be on the CPU or a CUDA device, but is on {input.device}")
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.dtype != input.dtype:
            raise TypeError(f"{name} is {other.dtype}, but input is {input.dtype}")
        if other is not None and other.device != input.device:
            raise ValueError(f"{name} is on {other.device}, but input is on {input.device}")
    return Operands(_DTYPES[input.dtype], *read)


def _operand(name: str, tensor: Any) -> Operand:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if (tensor.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(
            f"{name} asks for a gradient, and vggkernels computes none: call it under torch.no_grad(), or detach {name}"
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise TypeError(f"{name} must be a plain dense tensor, not a sparse, nested or lazily negated one")
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise ValueError(f"{name} holds no data: it is a meta, fake or wrapper tensor")
    return Operand(tuple(tensor.shape), tensor.stride(), address % VECTOR_BYTES == 0)
