"""The distance between two feature maps: its launch, its gradients and its meaning."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vggkernels import runtime
from vggkernels.ops.shares import Share, total
from vggkernels.planner.arguments import Shape
from vggkernels.planner.problem import VECTOR_BYTES
from vggkernels.planner.simt.distance import (
    SAVED_REALS,
    SUBTOTALS,
    Distance,
    DistanceProblem,
    Metric,
    describe_distance,
)
from vggkernels.runtime.operands import DTYPES


def real_of(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the kernels finish their sums."""
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True)
class DistanceStep:
    """Reads two maps and, for `Metric.unit`, a 1×1 filter of reals. Writes the distance."""

    name: str
    parts: tuple[str, ...]
    distance: Distance
    dtype: torch.dtype  # of the result
    detached: tuple[bool, bool]

    def run(self, operands: Sequence[Any]) -> Sequence[Any]:
        return self._launch(operands, saving=False)[0]

    def write(self, operands: Sequence[Any], out: None) -> Sequence[Any]:
        return self.run(operands)

    def differentiable(self, needs: Sequence[bool]) -> Sequence[bool]:
        return (any(self._wanted(needs)),)

    def record(self, operands: Sequence[Any], needs: Sequence[bool], out: None) -> tuple[Sequence[Any], Any, Any]:
        return self._launch(operands, saving=True)

    def backward(
        self, shares: Sequence[Sequence[Share]], saved: Sequence[Any], note: Any, needs: Sequence[bool]
    ) -> Sequence[Share | None]:
        """One launch makes all the gradients, when the first is needed."""
        wanted, upstream = self._wanted(needs), total(shares[0])
        gradients: dict[int, Tensor] = {}

        def take(index: int) -> Tensor:
            if not gradients:
                gradients.update(_gradients(upstream, saved, note, wanted))
            return gradients.pop(index)

        return [functools.partial(take, index) if want else None for index, want in enumerate(wanted)]

    def reference(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The same result from PyTorch's own operations."""
        metric, mean, inner, outer = self.distance
        maps = [each.detach() if cut else each for each, cut in zip(operands[:2], self.detached, strict=True)]
        if metric is Metric.unit:
            u, v = (each / ((each.square().sum(1, keepdim=True) + inner).sqrt() + outer) for each in maps)
            return (F.conv2d((u - v).square().to(self.dtype), operands[2].to(self.dtype)),)
        loss: Any = F.l1_loss if metric is Metric.absolute else F.mse_loss
        return (loss(*(each.to(self.dtype) for each in maps), reduction="mean" if mean else "sum"),)

    def _wanted(self, needs: Sequence[bool]) -> list[bool]:
        return [need and not cut for need, cut in zip(needs, (*self.detached, False), strict=True)]

    def _launch(self, operands: Sequence[Any], saving: bool) -> tuple[Sequence[Any], Any, Any]:
        first, second, weights = operands
        layout = torch.channels_last if first.stride(1) == 1 else torch.contiguous_format
        first, second = _dense(first, layout), _dense(second, layout)
        real, saved, sums, narrow = real_of(first.dtype), None, None, self.dtype is first.dtype
        problem = describe_distance(
            self.distance, DTYPES[first.dtype], first.shape, layout == torch.channels_last, narrow
        )
        shape = (len(first), 1, *first.shape[2:]) if problem.metric is Metric.unit else ()
        result = first.new_empty(shape, dtype=first.dtype if narrow else real)
        if problem.metric is Metric.unit:
            weights = _dense(weights, torch.contiguous_format)
            saved = first.new_empty(result.numel() * SAVED_REALS, dtype=real) if saving else None
            kept: tuple[Any, ...] = (saved, first, second, weights)
        else:
            sums = first.new_empty(problem.rows + SUBTOTALS, dtype=real)
            if saving:
                saved = torch.empty_like(first, dtype=torch.int8 if problem.metric is Metric.absolute else None)
            kept = (saved, None, None, None)
        runtime.distance(problem, first, second, weights, sums, saved, result, None, None, None)
        return (result.to(self.dtype),), kept, (problem, first.shape, first.stride(), first.dtype)


def _dense(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    if tensor.is_contiguous(memory_format=layout) and not tensor.data_ptr() % VECTOR_BYTES:
        return tensor
    return tensor.clone(memory_format=layout)


def _gradients(
    upstream: Tensor,
    saved: Sequence[Any],
    note: tuple[DistanceProblem, Shape, Shape, torch.dtype],
    wanted: Sequence[bool],
) -> dict[int, Tensor]:
    problem, shape, strides, dtype = note
    layout = torch.channels_last if problem.vectors else torch.contiguous_format
    terms, first, second, weights = (  # a hook may have changed their strides
        None if each is None else _dense(each, layout if each.shape == shape else torch.contiguous_format)
        for each in saved
    )
    upstream = upstream if problem.narrow else upstream.to(real_of(dtype))
    found = {side: upstream.new_empty_strided(shape, strides, dtype=dtype) for side in (0, 1) if wanted[side]}
    sums = upstream.new_empty(problem.rows, problem.channels, dtype=real_of(dtype)) if wanted[2] else None
    runtime.distance(problem, first, second, weights, sums, terms, None, upstream, *map(found.get, (0, 1)))
    return found if sums is None else found | {2: sums.sum(0).view(1, -1, 1, 1)}
