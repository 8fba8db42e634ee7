"""The one description of a call that every kernel takes. csrc/common/problem.h reads it field by field."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

VECTOR_BYTES = 16


class Dtype(Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    float64 = 3
    float8_e4m3fn = 4
    int8 = 5

    @cached_property
    def bytes(self) -> int:
        return (2, 2, 4, 8, 1, 1)[self.value]


class Dims(NamedTuple):
    """Five numbers in PyTorch's order. For weights, n is the output channel and c the input channel of its group."""

    n: int
    c: int
    z: int
    y: int
    x: int

    @property
    def pixels(self) -> Triple:
        return Triple(self.z, self.y, self.x)


class Triple(NamedTuple):
    z: int
    y: int
    x: int

    @property
    def volume(self) -> int:
        return self.z * self.y * self.x


class Pair(NamedTuple):
    y: int
    x: int


class Layout(NamedTuple):
    size: Dims
    stride: Dims  # in elements; 0 along a dimension of size 1
    aligned: bool = True  # the first element lies on a 16-byte boundary

    @classmethod
    def of(cls, size: tuple[int, ...], stride: tuple[int, ...], aligned: bool = True) -> Layout:
        """Of a batch, channels, and up to three axes of pixels. Those that are missing come first, with size 1."""
        missing = len(Dims._fields) - len(size)
        steps = [0 if count == 1 else step for count, step in zip(size, stride, strict=True)]
        return cls(
            Dims._make((*size[:2], *[1] * missing, *size[2:])),
            Dims._make((*steps[:2], *[0] * missing, *steps[2:])),
            aligned,
        )

    @property
    def elements(self) -> int:
        return math.prod(self.size)

    @property
    def span(self) -> int:
        """The distance in elements from the first in memory to the last."""
        return sum((count - 1) * abs(step) for count, step in zip(self.size, self.stride, strict=True))

    @property
    def is_dense(self) -> bool:
        """Whether it spans as many places in memory as it has elements."""
        return self.span + 1 == self.elements

    @property
    def pitch(self) -> int:
        """From one pixel to the next, where they lie at equal steps."""
        return self.stride.x or self.stride.y or self.stride.z or self.stride.n

    def swapped(self) -> Layout:
        """A weight, with its outputs and its channels in each other's place."""
        size, stride = (Dims(dims.c, dims.n, *dims.pixels) for dims in (self.size, self.stride))
        return self._replace(size=size, stride=stride)

    def folds(self, axes: str) -> bool:
        """Whether these axes, outermost first, step through memory as one."""
        used = [(getattr(self.size, axis), getattr(self.stride, axis)) for axis in axes]
        used = [(size, stride) for size, stride in used if size > 1]
        return all(outer == size * stride for (_, outer), (size, stride) in pairwise(used))

    def has_aligned_rows(self, dtype: Dtype) -> bool:
        """Whether every row's pixels are adjacent and start on a 16-byte boundary."""
        steps = (self.stride.n, self.stride.c, self.stride.z, self.stride.y)
        return self.aligned and self.stride.x == 1 and all(n * dtype.bytes % VECTOR_BYTES == 0 for n in steps)

    def has_vectors(self, dtype: Dtype) -> bool:
        """Whether every pixel's channels are adjacent and come in whole, aligned 16-byte vectors."""
        lengths = (self.size.c, self.stride.n, self.stride.z, self.stride.y, self.stride.x)
        return self.aligned and self.stride.c == 1 and all(n * dtype.bytes % VECTOR_BYTES == 0 for n in lengths)


class Form(Enum):
    forward = 0
    transposed = 1
    weight_gradient = 2


class Activation(Enum):
    """As in csrc/common/activations.h. vggkernels/ops/activations.py has each one's counterpart in PyTorch."""

    none = 0
    relu = 1
    leaky_relu = 2
    prelu = 3
    silu = 4
    gelu = 5
    gelu_tanh = 6
    hardswish = 7
    relu6 = 8
    sigmoid = 9
    tanh = 10

    @property
    def is_floor(self) -> bool:
        """Whether it only raises values to a floor, so that it commutes with rounding and with max-pooling."""
        return self in (Activation.none, Activation.relu)


class Keep(Enum):
    nothing = 0
    before = 1
    after = 2
    saved = 3


class Mask(Enum):
    none = 0
    write = 1
    apply = 2
    unpool = 3


class Extras(NamedTuple):
    """What an epilogue does besides bias, activation and pool."""

    scaled: bool = False
    wide: bool = False
    float_channels: bool = False
    keep: Keep = Keep.nothing
    mask: Mask = Mask.none
    residual: Layout | None = None
    kept: Layout | None = None
    scale_stride: int = 0
    slope_stride: int = 0
    moments: bool = False  # for a norm after the layer. Only the tiled kernel has this
    second: Layout | None = None  # the frames before a layer's input, or an addend of a norm's gradient
    result: Dtype | None = None  # of the outputs and the residual, if narrow operands or results make it another
    rounded: bool = False  # as in `Epilogue`
    guarded: bool = False
    gathered_from: int = 0
    scattered_to: int = 0


@dataclass(frozen=True)
class Problem:
    """A convolution with its epilogue. csrc/common/problem.h says what the fields mean."""

    dtype: Dtype
    input: Layout
    weight: Layout
    output: Layout  # after pooling
    form: Form = Form.forward
    stride: Triple = Triple(1, 1, 1)
    padding: Triple = Triple(0, 0, 0)
    dilation: Triple = Triple(1, 1, 1)
    groups: int = 1
    group_stride: int = 0
    bias_stride: int = 0
    pool: int = 1
    activation: Activation = Activation.none
    extras: Extras = Extras()
    tf32: bool = False  # fp32 operands may be rounded to TF32
    linear: bool = False
    input_mask: Pair | None = None  # the size of a mask that the input passes first. Only the tiled kernel has this

    @property
    def filter(self) -> Triple:
        return self.weight.size.pixels

    @property
    def output_dtype(self) -> Dtype:
        return Dtype.float32 if self.extras.wide else self.extras.result or self.dtype

    @property
    def indexed(self) -> bool:
        return bool(self.extras.gathered_from or self.extras.scattered_to)

    @property
    def mixed(self) -> bool:
        """Whether it needs the tiled kernel's mixed variant."""
        return self.extras.result is not None or self.extras.guarded or self.indexed

    @property
    def pixels(self) -> Triple:
        """Those of one image for which a sum is computed."""
        depth, height, width = (self.extras.kept or self.output).size.pixels
        if self.extras.mask is Mask.unpool:
            return Triple(depth, height // 2, width // 2)
        side = 1 if self.extras.kept else self.pool
        return Triple(depth, height * side, width * side)

    @property
    def flop(self) -> int:
        """Two for each multiply-add of the direct method."""
        coarse = self.input.size.pixels if self.form is Form.transposed else self.pixels
        return 2 * self.input.size.n * coarse.volume * self.weight.elements

    @property
    def plain(self) -> bool:
        """A forward layer of depth 1 whose epilogue is at most bias, activation and pool."""
        flat = (self.input.size.z, self.output.size.z, self.filter.z, self.padding.z) == (1, 1, 1, 0)
        return self.form is Form.forward and flat and self.extras == Extras()
