"""The steps of a region that are no layer. Each fills an output that its caller brings."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vggkernels import runtime
from vggkernels.ops import pointwise
from vggkernels.ops.shares import Share, total
from vggkernels.planner.arguments import DEFAULT_NUMBERS, Shape, dense
from vggkernels.planner.problem import Layout
from vggkernels.planner.simt.resample import (
    SHUFFLES,
    Method,
    Resampling,
    describe_resampling,
    describe_resampling_gradient,
)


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

    def differentiable(self, needs: Sequence[bool]) -> Sequence[bool]:
        return (any(needs),)

    def run(self, operands: Sequence[Any]) -> Sequence[Any]:
        return self.write(operands, new_rows(operands[0], self.shape(operands)))


@dataclass(frozen=True)
class ResamplePass(Pass):
    how: Resampling
    original: Callable[[Tensor], Tensor]

    def shape(self, operands: Sequence[Any]) -> Shape:
        return self.how.shape(operands[0].shape)

    def write(self, operands: Sequence[Any], out: Tensor) -> Sequence[Any]:
        _resample(self.how, operands[0], out, keeps_winners=False)
        return (out,)

    def record(self, operands: Sequence[Any], needs: Sequence[bool], out: Tensor) -> tuple[Sequence[Any], Any, Any]:
        return (out,), [_resample(self.how, operands[0], out, self.how.method is Method.max)], tuple(operands[0].shape)

    def backward(
        self, shares: Sequence[Sequence[Share]], saved: Sequence[Any], shape: Shape, needs: Sequence[bool]
    ) -> Sequence[Share | None]:
        upstream = as_rows(total(shares[0], channels_last=True), axes="")
        out = new_rows(upstream, shape)
        if reverse := SHUFFLES.get(self.how.method):
            _resample(self.how._replace(method=reverse), upstream, out, keeps_winners=False)
        else:
            runtime.run(
                describe_resampling_gradient, (self.how,), (upstream, *[None] * 5, saved[0]), DEFAULT_NUMBERS, out
            )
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

    def record(self, operands: Sequence[Any], needs: Sequence[bool], out: Tensor) -> tuple[Sequence[Any], Any, Any]:
        return self.write(operands, out), (), [part.shape[self.axis] for part in operands]

    def backward(
        self, shares: Sequence[Sequence[Share]], saved: Sequence[Any], lengths: Sequence[int], needs: Sequence[bool]
    ) -> Sequence[Share | None]:
        whole, axis = total(shares[0], channels_last=True), self.axis
        if len(lengths) == 1:  # autograd would take an alias for a tensor that no one else has, and add into it
            return [whole]
        starts = itertools.accumulate(lengths, initial=0)
        return [
            runtime.view(
                whole,
                (*whole.shape[:axis], length, *whole.shape[axis + 1 :]),
                whole.stride(),
                start * whole.stride(axis),
            )
            for start, length in zip(starts, lengths, strict=False)
        ]


def _resample(how: Resampling, x: Tensor, out: Tensor, keeps_winners: bool) -> Any:
    """Returns the winners, or None."""
    tensors = (as_rows(x, axes=""), *[None] * 6)
    with through_rows(out) as rows:
        return runtime.run(describe_resampling, (how, keeps_winners), tensors, DEFAULT_NUMBERS, rows)[1]


def new_rows(like: Tensor, shape: Shape) -> Tensor:
    return runtime.allocate(like, shape, dense(shape, len(shape) - 2, True).strides)


def has_rows(tensor: Tensor, axes: str) -> bool:
    layout = Layout.of(tensor.shape, tensor.stride())
    broadcast = any(size > 1 and not step for size, step in zip(layout.size, layout.stride, strict=True))
    return (layout.stride.c == 1 or layout.size.c == 1) and layout.folds(axes) and not broadcast


def as_rows(tensor: Tensor, axes: str = "zyx") -> Tensor:
    """With adjacent channels, and equal steps along these axes together."""
    return tensor if has_rows(tensor, axes) else pointwise.relaid(tensor, True)[0]


@contextmanager
def through_rows(out: Tensor, axes: str = "zyx") -> Iterator[Tensor]:
    """The kernels write channels_last, and any other layout takes a copy."""
    rows = out if has_rows(out, axes) else new_rows(out, tuple(out.shape))
    yield rows
    if rows is not out:
        pointwise.copy(rows, out)
