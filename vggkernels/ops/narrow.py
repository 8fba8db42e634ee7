"""Layers whose operands or results are FP8 or int8: their checks, and what runs where the tiled kernel cannot.

Both types fit into 16 bits exactly, so such a call widens its operands first, and rounds its results last.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vggkernels import runtime
from vggkernels._torch import any_requires_grad
from vggkernels.planner.arguments import Epilogue, Layer, Numbers
from vggkernels.planner.describe import describe_forward
from vggkernels.runtime.operands import NAMES, NARROW

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
RESULTS = (*FLOATS, *NARROW)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def addend_dtype(result: torch.dtype) -> torch.dtype:
    """Of a residual, as the kernels read it."""
    return torch.float32 if result in NARROW else result


def checked(tensors: Sequence[Any], out_dtype: Any) -> tuple[Any, ...]:
    """The tensors of a public call, with the vectors and the residual in the dtypes that the kernels read."""
    input, weight, bias, scale, residual, slopes = tensors
    if out_dtype not in RESULTS:
        names = ", ".join(map(name_of, RESULTS))
        raise TypeError(f"input is {input.dtype}, so out_dtype must be one of {names}, but is {out_dtype}")
    if input.dtype not in RESULTS:
        raise TypeError(f"out_dtype is {out_dtype}, which no kernel makes from an input of {input.dtype}")
    if torch.is_grad_enabled() and any_requires_grad(*tensors):
        raise RuntimeError("a call in FP8 or int8 has no gradient, but one of its tensors requires one")
    for name, tensor in zip(NAMES[2:], tensors[2:], strict=False):
        if tensor is not None and (tensor.is_complex() or tensor.dtype is torch.bool):
            raise TypeError(f"{name} must hold real numbers, but is {tensor.dtype}")
    if residual is not None and out_dtype.itemsize == 2 and residual.dtype is not out_dtype:
        raise TypeError(f"residual must have the output's dtype, {out_dtype}, but is {residual.dtype}")
    own = addend_dtype(out_dtype)
    vectors = own if all(each is None or each.dtype is own for each in (bias, scale, slopes)) else torch.float32
    dtypes = (vectors, vectors, own, vectors)
    return input, weight, *(each if each is None else each.to(to) for each, to in zip(tensors[2:], dtypes, strict=True))


def flipped(weight: Tensor) -> Tensor:
    """PyTorch flips no FP8."""
    bits = weight.view(torch.uint8) if weight.dtype in NARROW else weight
    mirrored = bits.flip(list(range(2, weight.dim())))
    return mirrored if bits is weight else mirrored.view(weight.dtype)


def forward(
    layer: Layer, epilogue: Epilogue, tensors: Sequence[Any], numbers: Numbers, out: Tensor | None, moments: bool
) -> tuple[Any, Any, Any]:
    """`convolution.forward` on the direct route, for an epilogue that names its result."""
    options, tensors = (layer, epilogue, numbers[0] != 1), (*tensors, None)
    if runtime.has_fast_plan(describe_forward, options, tensors, out):
        return runtime.run(describe_forward, (*options, moments), tensors, numbers, out)
    result = getattr(torch, epilogue.result or "")
    if result in NARROW:
        values = forward(layer, epilogue._replace(result="float32"), tensors[:-1], numbers, None, False)
        output, kept = (None if each is None else saturated(each, result) for each in values[:2])
        return output, kept, None
    work = result if result.itemsize == 2 else torch.float16
    input, weight = (each.to(work) if each.dtype in NARROW else each for each in tensors[:2])
    epilogue = epilogue._replace(result=None, wide=input.dtype is not result)
    return runtime.run(describe_forward, (layer, epilogue, options[2]), (input, weight, *tensors[2:]), numbers, out)


def saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    """As the kernels round."""
    if dtype is torch.int8:
        return values.nan_to_num(0).clamp_(torch.iinfo(dtype).min, torch.iinfo(dtype).max).round_().to(dtype)
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
