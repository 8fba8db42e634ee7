"""The one description of a call that every kernel takes. csrc/problem.h reads it field by field."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

VECTOR_BYTES = 16


class Dtype(Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    float64 = 3

    @property
    def bytes(self) -> int:
        return (2, 2, 4, 8)[self.value]


class Dims(NamedTuple):
    """Four numbers in PyTorch's order. For weights, n is the output channel and c the input channel."""

    n: int
    c: int
    y: int
    x: int


class Pair(NamedTuple):
    y: int
    x: int


class Layout(NamedTuple):
    size: Dims
    stride: Dims  # in elements; 0 along a dimension of size 1
    aligned: bool = True  # the first element lies on a 16-byte boundary

    @classmethod
    def of(cls, size: tuple[int, ...], stride: tuple[int, ...], aligned: bool = True) -> Layout:
        steps = (0 if count == 1 else step for count, step in zip(size, stride, strict=True))
        return cls(Dims(*size), Dims(*steps), aligned)

    @property
    def elements(self) -> int:
        return math.prod(self.size)

    def has_aligned_rows(self, dtype: Dtype) -> bool:
        """Whether every row's pixels are adjacent and start on a 16-byte boundary."""
        steps = (self.stride.n, self.stride.c, self.stride.y)
        return self.aligned and self.stride.x == 1 and all(n * dtype.bytes % VECTOR_BYTES == 0 for n in steps)

    def has_vectors(self, dtype: Dtype) -> bool:
        """Whether every pixel's channels are adjacent and come in whole, aligned 16-byte vectors."""
        lengths = (self.size.c, self.stride.n, self.stride.y, self.stride.x)
        return self.aligned and self.stride.c == 1 and all(n * dtype.bytes % VECTOR_BYTES == 0 for n in lengths)


@dataclass(frozen=True)
class Problem:
    """A convolution with its epilogue. A linear layer is a 1×1 filter over one row of pixels."""

    dtype: Dtype
    input: Layout
    weight: Layout
    output: Layout  # after pooling
    stride: Pair = Pair(1, 1)
    padding: Pair = Pair(0, 0)
    dilation: Pair = Pair(1, 1)
    groups: int = 1
    bias_stride: int = 0
    pool: int = 1
    relu: bool = False
    tf32: bool = False  # fp32 operands may be rounded to TF32
    linear: bool = False

    @property
    def flop(self) -> int:
        """Two for each multiply-add of the direct method."""
        return 2 * self.output.elements * self.pool**2 * math.prod(self.weight.size[1:])

    @property
    def filter(self) -> Pair:
        return Pair(self.weight.size.y, self.weight.size.x)
