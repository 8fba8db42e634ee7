"""Cast all of a region's float32 weights in one launch, into the layout that the kernels read as it lies."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from vggkernels import runtime
from vggkernels.planner.arguments import dense
from vggkernels.planner.plans import ROW_BYTES, round_up
from vggkernels.runtime.operands import DTYPES

QUAD = 4  # channels that a thread takes together


def cast_together(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """They share one buffer. Those whose channels come in quads become channels_last."""
    weights = [each if _is_channels_last(each) else each.contiguous() for each in weights]
    lengths = (round_up(each.numel(), ROW_BYTES // dtype.itemsize) for each in weights)
    *starts, length = itertools.accumulate(lengths, initial=0)
    buffer, rows, casts = runtime.allocate(weights[0], (length,), (1,), dtype), [], []
    for weight, start in zip(weights, starts, strict=True):
        shape, elements = tuple(weight.shape), weight.numel()
        planar = weight.is_contiguous()
        taps = elements // (shape[0] * shape[1]) if planar and shape[1] % QUAD == 0 else 1
        rows.append((start * dtype.itemsize, elements, shape[1], taps))
        strides = dense(shape, len(shape) - 2, taps > 1 or not planar).strides
        casts.append(runtime.view(buffer, shape, strides, start))
    runtime.cast(tuple(rows), DTYPES[dtype], buffer, *weights)
    return casts


def _is_channels_last(weight: Tensor) -> bool:
    shape = tuple(weight.shape)
    steps = zip(shape, weight.stride(), dense(shape, len(shape) - 2, True).strides, strict=True)
    return all(size == 1 or own == wanted for size, own, wanted in steps)
