"""Where a step writes its output: into a tensor of its own, or into its share of one that several steps fill."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from vggkernels import runtime
from vggkernels.planner.arguments import Shape, dense_strides


class Home(NamedTuple):
    """The first step of a shared buffer allocates it. Each later one has an earlier share as its last operand."""

    order: Shape  # the dimensions, innermost first
    axis: int = 1
    start: int = 0
    length: int | None = None  # of a shared buffer, along that axis
    neighbour: int | None = None  # where that earlier share starts

    def settle(self, step: Any, operands: Sequence[Any]) -> tuple[Sequence[Any], Tensor]:
        """The step's own operands, and its output."""
        own = operands if self.neighbour is None else operands[:-1]
        return own, self._place(step.shape(own), operands)

    def _place(self, shape: Shape, operands: Sequence[Any]) -> Tensor:
        if self.length is None:
            return runtime.allocate(operands[0], shape, dense_strides(shape, self.order))
        whole = self._lengthened(shape)
        strides = dense_strides(whole, self.order)
        buffer = runtime.allocate(operands[0], whole, strides) if self.neighbour is None else operands[-1]
        if (self._lengthened(buffer.shape), buffer.stride(), buffer.dtype) != (whole, strides, operands[0].dtype):
            raise RuntimeError(f"Sizes of tensors must match except in dimension {self.axis}")
        return runtime.view(buffer, shape, strides, (self.start - (self.neighbour or 0)) * strides[self.axis])

    def _lengthened(self, shape: Shape) -> Shape:
        return *shape[: self.axis], self.length or 0, *shape[self.axis + 1 :]
