"""The primitives as `torch.library` operators, for tensors that are traced, faked or wrapped."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from vggkernels._torch import dispatch_modes, has_storage, is_zero_tensor
from vggkernels.ops import primitives
from vggkernels.ops.primitives import NO_EPILOGUE
from vggkernels.planner.arguments import (
    DEFAULT_ALPHA,
    DEFAULT_BETA,
    DEFAULT_SLOPE,
    Epilogue,
    Layer,
    Operand,
    Shape,
    dense,
    mask_shape,
    outputs_of,
)
from vggkernels.planner.describe import masked_shape
from vggkernels.runtime.operands import read
from vggkernels.runtime.precision import allows_tf32

LIBRARY = torch.library.Library("vggkernels", "FRAGMENT")
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_Options = TypeVar("_Options", Layer, Epilogue)


def backend_for(*tensors: Tensor | None) -> Any:
    """`primitives` if the kernels can read these tensors and nothing listens to the dispatcher; else this module."""
    direct = not dispatch_modes()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or tensor.is_meta
            or not has_storage(tensor)
            or tensor.is_neg()
            or is_zero_tensor(tensor)
        ):
            direct = False
    return primitives if direct else sys.modules[__name__]


def forward(
    layer: Layer,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    slopes: Tensor | None = None,
    alpha: float = DEFAULT_ALPHA,
    beta: float = DEFAULT_BETA,
    slope: float = DEFAULT_SLOPE,
) -> tuple[Tensor, Any, Any]:
    tensors = (input, weight, bias, scale, residual, slopes)
    unpooled = outputs_of(*read(tensors, real=False), input.is_cuda, layer, epilogue).unpooled
    # The layout is fixed now, as a compiler may change the strides that would imply it.
    epilogue = epilogue._replace(channels_last=bool(layer.rank and unpooled.strides[-1] != 1))
    output, kept, mask = torch.ops.vggkernels._forward(*tensors, _text(layer), _text(epilogue), alpha, beta, slope)
    return output, kept if epilogue.keep else None, mask if epilogue.mask else None


def input_gradient(layer: Layer, gradient: Tensor, weight: Tensor, input_shape: Shape, channels_last: bool) -> Any:
    return torch.ops.vggkernels._input_gradient(gradient, weight, _text(layer), input_shape, channels_last)


def weight_gradient(layer: Layer, input: Tensor, gradient: Tensor, weight_shape: Shape, channels_last: bool) -> Any:
    return torch.ops.vggkernels._weight_gradient(input, gradient, _text(layer), weight_shape, channels_last)


def pointwise_gradient(
    gradient: Tensor, channels_last: bool, mask: Tensor, residual: Tensor | None, sums: torch.dtype | None = None
) -> tuple[Tensor, Any]:
    masked, summed = torch.ops.vggkernels._gate(gradient, mask, residual, channels_last, sums)
    return masked, summed if sums else None


def bias_gradient(gradient: Tensor, dtype: torch.dtype) -> Any:
    return torch.ops.vggkernels._bias_gradient(gradient, dtype)


def _text(options: Layer | Epilogue) -> str:
    return json.dumps(options)


@functools.lru_cache(maxsize=4096)
def _parsed(kind: type[_Options], text: str) -> _Options:
    return kind._make(tuple(value) if isinstance(value, list) else value for value in json.loads(text))


def _forward_layer(text: str) -> Layer:
    layer: Layer = _parsed(Layer, text)
    return layer._replace(tf32=allows_tf32(layer.rank)) if layer.tf32 is None else layer


def _empty(like: Tensor, operand: Operand, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty_strided(operand.shape, operand.strides, dtype=dtype)


def _filled(like: Tensor, *results: Tensor | None) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    return tuple(like.new_empty(0) if result is None else result for result in results)


def _real_forward(*arguments: Any) -> tuple[Tensor, ...]:
    input, weight, bias, scale, residual, slopes, layer, epilogue, *numbers = arguments
    options = _parsed(Epilogue, epilogue)
    return _filled(
        input,
        *primitives.forward(_forward_layer(layer), input, weight, bias, options, scale, residual, slopes, *numbers),
    )


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    input, layer, epilogue = arguments[0], _parsed(Layer, arguments[6]), _parsed(Epilogue, arguments[7])
    output, unpooled = outputs_of(*read(arguments[:6], real=False), input.is_cuda, layer, epilogue)
    dtype = torch.float32 if epilogue.wide else input.dtype
    kept = _empty(input, unpooled, dtype) if epilogue.keep else None
    mask = input.new_empty(mask_shape(unpooled.shape), dtype=torch.uint8) if epilogue.mask else None
    return _filled(input, _empty(input, output, dtype), kept, mask)


def _real_gradient(
    primitive: Callable[..., Tensor], first: Tensor, second: Tensor, layer: str, shape: list[int], channels_last: bool
) -> Tensor:
    return primitive(_parsed(Layer, layer), first, second, tuple(shape), channels_last)


def _fake_gradient(first: Tensor, second: Tensor, layer: str, shape: list[int], channels_last: bool) -> Tensor:
    return _empty(first, dense(tuple(shape), len(shape) - 2, channels_last))


def _real_pointwise_gradient(
    gradient: Tensor, mask: Tensor, residual: Any, channels_last: bool, sums: Any
) -> tuple[Tensor, ...]:
    return _filled(gradient, *primitives.pointwise_gradient(gradient, channels_last, mask, residual, sums=sums))


def _fake_pointwise_gradient(
    gradient: Tensor, mask: Tensor, residual: Any, channels_last: bool, sums: Any
) -> tuple[Tensor, ...]:
    shape = masked_shape(tuple(gradient.shape), tuple(mask.shape))
    masked = _empty(gradient, dense(shape, len(shape) - 2, channels_last))
    return _filled(gradient, masked, sums and _fake_bias_gradient(gradient, sums))


def _fake_bias_gradient(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(gradient.shape[1], dtype=dtype)


def _refuse_gradient(context: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError("vggkernels::layer was decomposed for inference, and no longer has gradients")


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"vggkernels::{name}", fake, lib=LIBRARY)
    torch.library.register_autograd(f"vggkernels::{name}", _refuse_gradient, lib=LIBRARY)


_define(
    "_forward(Tensor input, Tensor weight, Tensor? bias, Tensor? scale, Tensor? residual, Tensor? slopes, "
    "str layer, str epilogue, float alpha, float beta, float slope) -> (Tensor, Tensor, Tensor)",
    _real_forward,
    _fake_forward,
)
_define(
    "_input_gradient(Tensor gradient, Tensor weight, str layer, SymInt[] shape, bool channels_last) -> Tensor",
    functools.partial(_real_gradient, primitives.input_gradient),
    _fake_gradient,
)
_define(
    "_weight_gradient(Tensor input, Tensor gradient, str layer, SymInt[] shape, bool channels_last) -> Tensor",
    functools.partial(_real_gradient, primitives.weight_gradient),
    _fake_gradient,
)
_define(
    "_gate(Tensor gradient, Tensor mask, Tensor? residual, bool channels_last, ScalarType? sums) -> (Tensor, Tensor)",
    _real_pointwise_gradient,
    _fake_pointwise_gradient,
)
_define("_bias_gradient(Tensor gradient, ScalarType dtype) -> Tensor", primitives.bias_gradient, _fake_bias_gradient)
