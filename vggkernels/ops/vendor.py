"""cuDNN's convolution inside a region, for cards on which it beats ours. A pass of ours applies the epilogue.

The functions never come here. These stand in for those of `convolution` on the direct route.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vggkernels import runtime
from vggkernels._torch import alias
from vggkernels.ops.pointwise import channels_innermost, launch_mask
from vggkernels.planner.arguments import Epilogue, Layer, Numbers, Shape, dense, steps_of
from vggkernels.planner.describe import describe_epilogue

PLAN = "cuDNN"  # as a Layer's plan
INPUT, WEIGHT = range(2)
MOST_SHAPES = 4096


def forward(
    layer: Layer, epilogue: Epilogue, tensors: Sequence[Any], numbers: Numbers, out: Tensor | None
) -> tuple[Any, Any, Any]:
    input, weight, *others = tensors
    bare = epilogue._replace(channels_last=None) == Epilogue() and numbers[0] == 1 and out is None
    bare = bare and all(each is None for each in others)
    channels_last = epilogue.channels_last if bare else channels_innermost(input) or channels_innermost(weight)
    sums = runtime.foreign(partial(_sums, _Geometry.of(layer, weight.shape), bool(channels_last)), input, weight)
    if bare:
        return sums, None, None
    return runtime.run(describe_epilogue, (epilogue, numbers[0] != 1), (sums, None, *others, None), numbers, out)


def input_gradient(
    layer: Layer,
    gradient: Tensor,
    weight: Tensor,
    shape: Shape,
    channels_last: bool,
    mask: Tensor | None,
    residual: Tensor | None,
) -> Any:
    product = partial(_gradient, _Geometry.of(layer, weight.shape), INPUT, tuple(shape), channels_last)
    sums = runtime.foreign(product, gradient, weight)
    if mask is None and residual is None:
        return sums
    return launch_mask(sums, channels_last, mask, residual)[0]


def weight_gradient(
    layer: Layer, input: Tensor, gradient: Tensor, shape: Shape, channels_last: bool, wide: bool
) -> Tensor:
    product = partial(_gradient, _Geometry.of(layer, shape), WEIGHT, tuple(shape), channels_last)
    result = runtime.foreign(product, gradient, input)
    return result.float() if wide else result


class _Geometry(NamedTuple):
    """A 1-D layer counts as a 2-D one of a single row, since PyTorch would copy its channels_last input."""

    arguments: tuple[Any, ...]  # of `torch.convolution`, after the bias
    margins: Shape  # that only `F.pad` can add, after each axis

    @classmethod
    def of(cls, layer: Layer, weight: Shape) -> _Geometry:
        stride, padding, dilation, groups, growth = steps_of(layer, tuple(weight))
        surplus = [total - 2 * before for total, before in zip(growth, padding, strict=True)]
        margins, more = ((), [-each for each in surplus]) if layer.transposed else (surplus, [0] * layer.rank)
        row = layer.rank == 1
        steps = ([1] * row + [*stride], [0] * row + [*padding], [1] * row + [*dilation])
        if any(margins):
            sides = [
                side
                for before, extra in zip(padding[::-1], margins[::-1], strict=True)
                for side in (before, before + extra)
            ]
            return cls((steps[0], [0] * len(steps[1]), steps[2], False, [0] * row + more, groups), tuple(sides))
        return cls((*steps, layer.transposed, [0] * row + more, groups), ())

    def padded(self, images: Tensor) -> Tensor:
        return F.pad(images, self.margins) if self.margins else images


def _sums(geometry: _Geometry, channels_last: bool, input: Tensor, weight: Tensor) -> Tensor:
    sums = torch.convolution(geometry.padded(_as_images(input)), _as_images(weight), None, *geometry.arguments)
    return _laid_out(sums.squeeze(2) if input.dim() == 3 else sums, channels_last)


def _gradient(
    geometry: _Geometry, role: int, shape: Shape, channels_last: bool, gradient: Tensor, other: Tensor
) -> Tensor:
    """`other` is the operand that is not differentiated. Of the one that is, PyTorch reads only shape and layout."""
    if role == INPUT and geometry.margins:
        pairs = zip(shape[:1:-1], geometry.margins[::2], geometry.margins[1::2], strict=True)
        whole = (*shape[:2], *reversed([side + before + after for side, before, after in pairs]))
        padded = _gradient(geometry._replace(margins=()), role, whole, channels_last, gradient, other)
        return _laid_out(F.pad(padded, [-each for each in geometry.margins]), channels_last)
    blank = gradient.new_empty_strided(shape, _strides(shape, channels_last))
    input, weight = map(_as_images, (blank, other) if role == INPUT else (other, blank))
    wanted = (role == INPUT, role == WEIGHT, False)
    found = torch.ops.aten.convolution_backward.default(
        _as_images(gradient), geometry.padded(input), weight, None, *geometry.arguments, wanted
    )[role]
    return _laid_out(found.squeeze(2) if len(shape) == 3 else found, channels_last)


def _as_images(tensor: Tensor) -> Tensor:
    if tensor.dim() > 3:
        return tensor
    return tensor.movedim(1, -1).unsqueeze(1).movedim(-1, 1) if channels_innermost(tensor) else tensor.unsqueeze(2)


def _laid_out(tensor: Tensor, channels_last: bool) -> Tensor:
    """PyTorch's choice of layout follows its switches, and a replay's next launch relies on one."""
    strides = _strides(tensor.shape, channels_last)
    if tensor.stride() == strides:
        return tensor
    ordered = tensor.movedim(1, -1).contiguous() if channels_last else tensor.contiguous()
    return alias(ordered, tuple(tensor.shape), strides, 0)


@lru_cache(MOST_SHAPES)
def _strides(shape: Shape, channels_last: bool) -> Shape:
    """A replay asks on every call."""
    return dense(tuple(shape), len(shape) - 2, channels_last).strides
