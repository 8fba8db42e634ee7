"""Read off a call's tensors what planning needs, and refuse tensors that no kernel takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vggkernels.planner.arguments import ExtraOperands, Operand, Operands
from vggkernels.planner.problem import VECTOR_BYTES, Dtype

DTYPES = {getattr(torch, dtype.name): dtype for dtype in Dtype if dtype.bytes > 1}
NARROW = {getattr(torch, dtype.name): dtype for dtype in Dtype if dtype.bytes == 1}
_KNOWN = DTYPES | NARROW
NAMES = ("input", "weight", "bias", "scale", "residual", "slope", "mask", "out", "second", "control")


def operands(input: Any, weight: Any, bias: Any) -> Operands:
    return read((input, weight, bias))[0]


def read(tensors: Sequence[Any], real: bool = True) -> tuple[Operands, ExtraOperands]:
    """`tensors` come in the order of NAMES. They may be fake or meta tensors unless `real`.

    Whatever this looks at must also be in the keys of cache.py, or a cached plan would skip the check.
    """
    check_types(tensors, required=1)
    input = tensors[0]
    if input.dtype not in _KNOWN:
        raise TypeError(f"input must be float16, bfloat16, float32 or float64, but is {input.dtype}")
    if real and input.device.type not in ("cpu", "cuda"):
        raise ValueError(f"input must be on the CPU or a CUDA device, but is on {input.device}")
    found: list[Any] = [
        None if tensor is None else _operand(name, tensor, input, real)
        for name, tensor in zip(NAMES, tensors, strict=False)
    ]
    return Operands(_KNOWN[input.dtype], *found[:3]), ExtraOperands(*found[3:])


def check_types(tensors: Sequence[Any], required: int) -> None:
    for name, tensor in zip(NAMES, tensors, strict=False):
        if tensor is None and name not in NAMES[:required]:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a plain dense tensor, not a sparse or nested one")


def _operand(name: str, tensor: Tensor, input: Tensor, real: bool) -> Operand:
    wide = tensor.dtype is torch.float32 and input.dtype.itemsize <= 2 and name != "weight"
    checked = name in ("out", "control") or (
        input.dtype in NARROW and name not in ("weight", "second")
    )  # by the caller
    if name == "mask":
        if tensor.dtype is not torch.uint8 or not tensor.is_contiguous():
            raise TypeError("mask must be a contiguous uint8 tensor")
    elif tensor.dtype != input.dtype and not (wide or checked):
        raise TypeError(f"{name} is {tensor.dtype}, but input is {input.dtype}")
    if tensor.device != input.device:
        raise ValueError(f"{name} is on {tensor.device}, but input is on {input.device}")
    if not real:
        return Operand(tuple(tensor.shape), tensor.stride(), wide=wide)
    if tensor.is_neg():
        raise TypeError(f"{name} must be a plain dense tensor, not a lazily negated one")
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise ValueError(f"{name} holds no data: its storage has been freed")
    if name == "mask" and address % VECTOR_BYTES:
        raise ValueError(f"mask must start on a {VECTOR_BYTES}-byte boundary")
    return Operand(tuple(tensor.shape), tensor.stride(), address % VECTOR_BYTES == 0, wide)
