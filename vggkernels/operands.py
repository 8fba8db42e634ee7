"""Read what decides a call's plan off its tensors, and refuse tensors that no kernel takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from vggkernels.planning.describe import Operand
from vggkernels.planning.problem import VECTOR_BYTES, Dtype

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in Dtype}

Signature = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, bool]


class Operands(NamedTuple):
    dtype: Dtype
    input: Operand
    weight: Operand
    bias: Operand | None


def signature(name: str, tensor: Any) -> Signature:
    """A cache key. This runs on every call, so whatever it checks cannot go stale."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if (tensor.requires_grad and torch.is_grad_enabled()) or (
        forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
    ):
        raise NotImplementedError(
            f"{name} asks for a gradient, and vggkernels computes none: call it under torch.no_grad(), or detach {name}"
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise TypeError(f"{name} must be a plain dense tensor, not a sparse, nested or lazily negated one")
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise ValueError(f"{name} holds no data: it is a meta, fake or wrapper tensor")
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % VECTOR_BYTES == 0


def operands(input: Signature, weight: Signature, bias: Signature | None) -> Operands:
    if torch._C._is_tracing():  # traced shapes are tensors, so they never hit the cache
        raise NotImplementedError("torch.jit.trace cannot record vggkernels' calls, and would replay an empty output")
    dtype, device = input[2:4]
    if dtype not in _DTYPES:
        raise TypeError(f"input must be float16, bfloat16, float32 or float64, but is {dtype}")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"input must be on the CPU or a CUDA device, but is on {device}")
    for name, other in (("weight", weight), ("bias", bias)):
        if other and other[2] != dtype:
            raise TypeError(f"{name} is {other[2]}, but input is {dtype}")
        if other and other[3] != device:
            raise ValueError(f"{name} is on {other[3]}, but input is on {device}")
    return Operands(_DTYPES[dtype], _operand(input), _operand(weight), _operand(bias) if bias else None)


def _operand(tensor: Signature) -> Operand:
    return Operand(tuple(tensor[0]), tensor[1], tensor[4])
