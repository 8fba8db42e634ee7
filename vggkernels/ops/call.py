"""Any call of a public function: autocast and odd shapes are resolved here, and a way to run is picked."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vggkernels._torch import any_autocast, any_requires_grad, transformed
from vggkernels.ops import convolution, indexed, narrow, other_dtypes
from vggkernels.ops.activations import MASKED
from vggkernels.ops.dispatch import route_for
from vggkernels.ops.layer import Recipe, fused_layer, unfused
from vggkernels.ops.options import Fused, fused
from vggkernels.ops.out import writable
from vggkernels.planner.arguments import DEFAULT_NUMBERS, Epilogue, Layer, Numbers, Operand, broadcast, check_epilogue
from vggkernels.runtime.operands import DTYPES, NAMES, NARROW, check_types

_NO_EPILOGUE = Epilogue()
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_CAST_BY_AUTOCAST = (torch.float16, torch.bfloat16, torch.float32)


def run(
    layer: Layer,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    asked: Fused,
    out: Tensor | None = None,
    lists: indexed.ImageLists | None = None,
) -> Any:
    """The output, or the kept tensor and the output. The output may be `out`.

    With `lists`, it returns None unless a kernel follows them.
    """
    activation, pool, keep, scale, residual, slopes, numbers, flip, out_dtype = asked
    tensors: tuple[Any, ...] = (input, weight, bias, scale, residual, slopes)
    check_types(tensors, required=2)
    if flip:
        if not layer.rank:
            raise ValueError("flip mirrors a convolution's filter, and linear has none")
        tensors = (input, narrow.flipped(weight), *tensors[2:])
    if _is_exact(input.dtype, out_dtype):
        bare = all(each is None for each in (activation, pool, keep, *tensors[3:])) and numbers == DEFAULT_NUMBERS
        return None if lists else _not_floating(layer, input, tensors[1], bias, bare, out_dtype)
    if any_autocast() and input.dtype not in NARROW:
        tensors = autocast(tensors, out_dtype and narrow.addend_dtype(out_dtype))
    epilogue = _NO_EPILOGUE
    if input.dtype in NARROW or out_dtype in NARROW:
        tensors = narrow.checked(tensors, out_dtype)
        epilogue = Epilogue(activation, pool, keep, result=narrow.name_of(out_dtype or input.dtype))
    else:
        wide = out_dtype is not None and _is_wide(out_dtype, tensors[0].dtype)
        if wide or scale is not None or slopes is not None:
            tensors = _widened(tensors, wide)
        if wide or activation is not None or pool is not None or keep is not None:
            epilogue = Epilogue(activation, pool, keep, False, wide)
    if lists:
        dtype = convolution.output_dtype(epilogue, tensors[0])
        if not (results := indexed.without_copies(layer, epilogue, tensors, numbers, dtype, out, lists)):
            return None
        output, kept = results
    elif not layer.rank:
        output, kept = _linear(layer, epilogue, tensors, numbers, out)
    elif input.dim() == layer.rank + 1:
        output, kept = apply(layer, epilogue, (tensors[0].unsqueeze(0), *tensors[1:]), numbers)
        output, kept = output.squeeze(0), kept.squeeze(0) if keep else None
    else:
        output, kept = apply(layer, epilogue, tensors, numbers, out)
    return (kept, output) if keep else output


def apply(
    layer: Layer, epilogue: Epilogue, tensors: tuple[Any, ...], numbers: Numbers, out: Tensor | None = None
) -> tuple[Tensor, Any]:
    """The output and the kept tensor of a batched call, with gradients if an operand asks for them.

    `tensors` holds input, weight, bias, scale, residual and slopes, and `numbers` alpha, beta and slope.
    """
    if transformed() and not epilogue.result:
        return unfused(layer, epilogue, tensors, numbers)
    route = route_for(*tensors)
    if not (torch.is_grad_enabled() and any_requires_grad(*tensors)):
        out = writable(out, convolution.output_dtype(epilogue, tensors[0]), tensors)
        output, kept, _ = convolution.forward(layer, epilogue, tensors, numbers, route, out)
    elif epilogue.keep == "after" and epilogue.activation not in MASKED:  # the gradient would need a third output
        return unfused(layer, epilogue, tensors, numbers)
    else:
        if epilogue.keep is not None:  # the node may replace it
            check_epilogue(epilogue, layer.rank)
        output, kept = fused_layer(*tensors, Recipe.of(layer, epilogue, numbers), route)
    return output, kept


def _linear(
    layer: Layer, epilogue: Epilogue, tensors: tuple[Any, ...], numbers: Numbers, out: Tensor | None
) -> tuple[Tensor, Any]:
    """Makes matrices of input, weight and residual."""
    input, weight, bias, scale, residual, slopes = tensors
    bias_is_matrix = bias is not None and bias.dim() > 1
    if (input.dim() == weight.dim() == 2 and not bias_is_matrix) or not input.dim() or weight.dim() not in (1, 2):
        return apply(layer, epilogue, tensors, numbers, out)
    shape = (*input.shape[:-1], *weight.shape[:-1])
    input = input.flatten(0, -2) if input.dim() > 1 else input.unsqueeze(0)
    weight = weight if weight.dim() == 2 else weight.unsqueeze(0)

    def as_matrix(name: str, tensor: Tensor) -> Tensor:
        broadcast(name, Operand(tuple(tensor.shape), tensor.stride()), shape)
        return tensor.expand(shape).reshape(input.shape[0], weight.shape[0])

    if residual is not None:
        residual = as_matrix("residual", residual)
    if bias_is_matrix:
        addend = as_matrix("bias", bias).to(narrow.addend_dtype(convolution.output_dtype(epilogue, input)))
        if bias.dtype not in (input.dtype, torch.float32) and not epilogue.result:
            raise TypeError(f"bias is {bias.dtype}, but input is {input.dtype}")
        bias, residual = None, addend if residual is None else addend.add(residual, alpha=numbers[1])
        numbers = (numbers[0], 1.0, numbers[2])
    output, kept = apply(layer, epilogue, (input, weight, bias, scale, residual, slopes), numbers)
    return output.view(shape), kept.view(shape) if epilogue.keep else None


def _is_wide(out_dtype: torch.dtype, dtype: torch.dtype) -> bool:
    if out_dtype is not dtype and (out_dtype is not torch.float32 or dtype.itemsize != 2):
        others = "float8_e4m3fn, int8, or float32 if they have 16 bits"
        raise TypeError(f"out_dtype must be the operands' {dtype}, {others}, but is {out_dtype}")
    return out_dtype is not dtype


def autocast(tensors: tuple[Any, ...], out_dtype: torch.dtype | None) -> tuple[Any, ...]:
    """PyTorch's rule for input, weight and bias. A scale or slopes keep the vectors in float32."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device) or tensors[0].dtype is torch.float64:
        return tensors
    low = torch.get_autocast_dtype(device)
    vectors = low if tensors[3] is None and tensors[5] is None else torch.float32
    dtypes = (low, low, vectors, vectors, out_dtype or low, vectors)
    return tuple(
        tensor if tensor is None or tensor.dtype is dtype or tensor.dtype not in _CAST_BY_AUTOCAST else tensor.to(dtype)
        for tensor, dtype in zip(tensors, dtypes, strict=True)
    )


def _widened(tensors: tuple[Any, ...], wide: bool) -> tuple[Any, ...]:
    """The kernels take bias, scale and slopes in one dtype, and the residual in the output's."""
    input, weight, *vectors = tensors
    residual = vectors.pop(2)
    if input.dtype.itemsize != 2:
        return tensors
    if any(vector is not None and vector.dtype is torch.float32 for vector in vectors):
        vectors = [each.float() if each is not None and each.dtype is input.dtype else each for each in vectors]
    if wide and residual is not None and residual.dtype is input.dtype:
        residual = residual.float()
    return input, weight, vectors[0], vectors[1], residual, vectors[2]


def _is_exact(dtype: torch.dtype, out_dtype: torch.dtype | None) -> bool:
    """Whether `other_dtypes` has the call, or refuses it."""
    if dtype is torch.int8:
        return out_dtype in (None, torch.int32)
    return dtype not in DTYPES and dtype not in NARROW


def _not_floating(
    layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None, bare: bool, out_dtype: torch.dtype | None
) -> Tensor:
    if not input.is_complex() and input.dtype not in _INTEGERS:
        kinds = "float16, bfloat16, float32, float64, float8_e4m3fn, complex or integer"
        raise TypeError(f"input must be {kinds}, but is {input.dtype}")
    if input.dtype is weight.dtype is torch.int8 and out_dtype:
        input, weight, out_dtype = input.int(), weight.int(), None
    for name, tensor in zip(NAMES[1:], (weight, bias), strict=False):
        if tensor is not None and tensor.dtype != input.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but input is {input.dtype}")
    if not bare or out_dtype:
        rule = "only real floating-point layers have an epilogue, and int8 ones with an out_dtype other than int32"
        raise TypeError(f"input is {input.dtype}, and {rule}")

    def real(input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        with torch.autocast("cuda" if input.is_cuda else "cpu", enabled=False):
            return run(layer, input, weight, bias, fused())

    if input.is_complex():
        return other_dtypes.complex_layer(real, input, weight, bias)
    return other_dtypes.integer_layer(real, layer, input, weight, bias)
