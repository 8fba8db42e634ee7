"""The steps of a region that are no layer and have no gradient. Each fills an output that its caller brings."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vggkernels import runtime
from vggkernels.ops import pointwise
from vggkernels.ops.activations import activated, per_channel
from vggkernels.planner.arguments import DEFAULT_NUMBERS, Numbers, Shape, dense
from vggkernels.planner.problem import Layout
from vggkernels.planner.simt.norm import Norm, OverChannels, describe_norm
from vggkernels.planner.simt.resample import Resampling, describe_resampling


@dataclass(frozen=True)
class Pass:
    name: str
    parts: tuple[str, ...]  # what was fused, in words

    def shape(self, operands: Sequence[Any]) -> Shape:
        return tuple(operands[0].shape)

    def write(self, operands: Sequence[Any], out: Tensor) -> Sequence[Any]:
        raise NotImplementedError

    def reference(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The same result from PyTorch's own operations."""
        raise NotImplementedError

    def run(self, operands: Sequence[Any]) -> Sequence[Any]:
        return self.write(operands, _new_rows(operands[0], self.shape(operands)))


@dataclass(frozen=True)
class NormPass(Pass):
    """activation(alpha * scale * norm(input + beta * shift) + bias + residual), with a norm or without.

    It reads the input, shift, scale, bias and residual, and the moments that the input's layer may have left.
    The three vectors may differ from image to image, except in a norm over channels, which has no shift either.
    """

    norm: Norm = None
    activation: str | None = None
    numbers: Numbers = DEFAULT_NUMBERS

    def write(self, operands: Sequence[Any], out: Tensor) -> Sequence[Any]:
        x, shift, scale, bias, residual, moments = operands
        tensors = (_as_rows(x), None, bias, scale, None if residual is None else _as_rows(residual), shift, moments)
        with _through_rows(out) as rows:
            runtime.run(describe_norm, (self.norm, self.activation), tensors, self.numbers, rows)
        return (out,)

    def reference(self, operands: Sequence[Any]) -> Sequence[Any]:
        x, shift, scale, bias, residual, _ = operands
        (alpha, beta, slope), dtype = self.numbers, x.dtype
        shift, scale, bias = (
            each if each is None or each.dim() > 1 else per_channel(each, x) for each in (shift, scale, bias)
        )
        x = _normalised(x if shift is None else x.add(shift, alpha=beta), self.norm)
        x = x if alpha == 1 else x * alpha
        x = x if scale is None else x * scale
        for addend in (bias, residual):
            x = x if addend is None else x + addend
        return (activated(self.activation, x, slope).to(dtype),)


def _normalised(x: Tensor, norm: Norm) -> Tensor:
    if not isinstance(norm, OverChannels):
        return F.group_norm(x, norm.groups, eps=norm.epsilon) if norm else x
    rows, channels = x.movedim(1, -1), x.shape[1]
    if norm.floor:
        return F.normalize(x, eps=norm.floor)
    function = F.layer_norm if norm.centres else F.rms_norm
    normal = function(rows, [channels], eps=norm.epsilon * norm.divisor / channels).movedim(-1, 1)
    return normal if norm.divisor == channels else normal * math.sqrt(norm.divisor / channels)


@dataclass(frozen=True)
class ResamplePass(Pass):
    how: Resampling
    original: Callable[[Tensor], Tensor]

    def shape(self, operands: Sequence[Any]) -> Shape:
        return self.how.shape(operands[0].shape)

    def write(self, operands: Sequence[Any], out: Tensor) -> Sequence[Any]:
        x = operands[0] if operands[0].stride(1) == 1 else _as_rows(operands[0])
        with _through_rows(out) as rows:
            runtime.run(describe_resampling, (self.how,), (x, *[None] * 6), DEFAULT_NUMBERS, rows)
        return (out,)

    def reference(self, operands: Sequence[Any]) -> Sequence[Any]:
        return (self.original(operands[0]),)


@dataclass(frozen=True)
class JoinPass(Pass):
    """A concatenation, or the copy of one tensor. The parts that are `in_place` already lie in the output."""

    axis: int
    in_place: frozenset[int] = frozenset()

    def shape(self, operands: Sequence[Any]) -> Shape:
        shapes = [list(part.shape) for part in operands]
        length = sum(shape.pop(self.axis) for shape in shapes)
        if any(shape != shapes[0] for shape in shapes):
            raise RuntimeError(f"Sizes of tensors must match except in dimension {self.axis}")
        return *shapes[0][: self.axis], length, *shapes[0][self.axis :]

    def write(self, operands: Sequence[Any], out: Tensor) -> Sequence[Any]:
        start = 0
        for index, part in enumerate(operands):
            if index not in self.in_place:
                pointwise.copy(part, runtime.view(out, part.shape, out.stride(), start * out.stride(self.axis)))
            start += part.shape[self.axis]
        return (out,)

    def reference(self, operands: Sequence[Any]) -> Sequence[Any]:
        return (torch.cat(list(operands), self.axis),)


def _new_rows(like: Tensor, shape: Shape) -> Tensor:
    return runtime.allocate(like, shape, dense(shape, len(shape) - 2, True).strides)


def _has_rows(tensor: Tensor) -> bool:
    layout = Layout.of(tensor.shape, tensor.stride())
    broadcast = layout.size.pixels.volume > 1 and not any(layout.stride.pixels)
    return (layout.stride.c == 1 or layout.size.c == 1) and layout.folds("zyx") and not broadcast


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if _has_rows(tensor) else pointwise.relaid(tensor, True)[0]


@contextmanager
def _through_rows(out: Tensor) -> Iterator[Tensor]:
    """The kernels write channels_last, and any other layout takes a copy."""
    rows = out if _has_rows(out) else _new_rows(out, tuple(out.shape))
    yield rows
    if rows is not out:
        pointwise.copy(rows, out)
