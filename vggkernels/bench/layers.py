"""What can be measured: the named layers, the precisions and layouts, and their combinations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from vggkernels.planner.describe import Operand, dense_strides, describe_conv2d, describe_linear
from vggkernels.planner.problem import Dtype, Pair, Problem

LAYOUTS = ("NHWC", "NCHW")
ONE = Pair(1, 1)


@dataclass(frozen=True)
class Layer:
    """A convolution over images of `size` pixels, or a linear layer where `size` is None."""

    name: str
    inputs: int
    outputs: int
    size: Pair | None = None
    filter: Pair = ONE
    stride: Pair = ONE
    padding: Pair = Pair(0, 0)
    dilation: Pair = ONE
    groups: int = 1

    @classmethod
    def vgg(cls, name: str, inputs: int, outputs: int, height: int, width: int) -> Layer:
        return cls(name, inputs, outputs, Pair(height, width), filter=Pair(3, 3), padding=ONE)

    @property
    def is_conv(self) -> bool:
        return self.size is not None

    @property
    def pixels(self) -> tuple[int, ...]:
        return tuple(self.size or ())

    @property
    def output_pixels(self) -> tuple[int, ...]:
        axes = zip(self.pixels, self.filter, self.stride, self.padding, self.dilation, strict=False)
        return tuple((side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, step, pad, gap in axes)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.outputs, self.inputs // self.groups, *(self.filter if self.is_conv else ()))

    @property
    def geometry(self) -> dict[str, Any]:
        """The keywords of `conv2d`."""
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups") if self.is_conv}

    @property
    def study_kernel(self) -> str | None:
        """The study's kernel that takes this layer: its namesake, or the one whose threads have more to divide."""
        if LAYERS.get(self.name) == self:
            return self.name
        if self.size is None:
            return "Classifier1"
        if self != Layer.vgg(self.name, self.inputs, self.outputs, *self.size):
            return None
        return "Conv1" if math.prod(self.size) >= self.outputs else "Conv2"

    def __str__(self) -> str:
        parts = [f"{self.inputs} to {self.outputs}"]
        if self.size:
            pairs = {name: getattr(self, name) for name in ("size", "filter", "stride", "padding", "dilation")}
            parts += [f"{name} {y}x{x}" for name, (y, x) in pairs.items() if name != "dilation" or (y, x) != ONE]
        return ", ".join(parts + [f"{self.groups} groups"] * (self.groups > 1))


LAYERS = {
    layer.name: layer
    for layer in (
        Layer.vgg("Conv1", 64, 64, 224, 224),
        Layer.vgg("Conv2", 512, 512, 14, 14),
        Layer("Classifier1", 25088, 4096),
        Layer("Classifier2", 4096, 1024),
    )
}

Workload = tuple[Layer, int]  # with its batch


@dataclass(frozen=True)
class Precision:
    """A storage type, the value of PyTorch's `fp32_precision` flags, and the error that our kernels may have."""

    name: str
    dtype: torch.dtype
    fp32_precision: str
    error_limit: float


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp32", torch.float32, "ieee", 1e-6),
        Precision("tf32", torch.float32, "tf32", 5e-4),
        Precision("fp16", torch.float16, "ieee", 4e-4),
        Precision("bf16", torch.bfloat16, "ieee", 3e-3),
    )
}


@dataclass(frozen=True)
class Case:
    """One problem. `layout` is None for a linear layer."""

    layer: Layer
    batch: int
    precision: Precision
    layout: str | None

    def __str__(self) -> str:
        return f"{self.layer.name} batch {self.batch} {self.precision.name} {self.layout or ''}".rstrip()

    @property
    def key(self) -> tuple[str, int, str, str | None]:
        return self.layer.name, self.batch, self.precision.name, self.layout

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, self.layer.inputs, *self.layer.pixels)

    @property
    def flop(self) -> int:
        """Two for each multiply-add of the direct method, whichever method a contender uses."""
        return self.problem.flop

    @property
    def operand_bytes(self) -> int:
        elements = math.prod(self.input_shape) + math.prod(self.layer.weight_shape) + self.layer.outputs
        return elements * self.precision.dtype.itemsize

    @property
    def output_bytes(self) -> int:
        return self.batch * self.layer.outputs * math.prod(self.layer.output_pixels) * self.precision.dtype.itemsize

    @property
    def traffic_bytes(self) -> int:
        """The traffic that no kernel can avoid: each operand read once, and the output written once."""
        return self.operand_bytes + self.output_bytes

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of a dense operand in this case's layout."""
        channels_last = self.layout == "NHWC" and len(shape) == 4
        return dense_strides(shape, (1, 3, 2, 0) if channels_last else tuple(reversed(range(len(shape)))))

    @cached_property
    def problem(self) -> Problem:
        """What the planner sees when this case runs, with its bias and ReLU."""
        shapes = (self.input_shape, self.layer.weight_shape, (self.layer.outputs,))
        input, weight, bias = (Operand(shape, self.strides(shape)) for shape in shapes)
        dtype = Dtype[str(self.precision.dtype).removeprefix("torch.")]
        options = {"activation": "relu", "tf32": self.precision.name == "tf32", **self.layer.geometry}
        if self.layer.is_conv:
            return describe_conv2d(dtype, input, weight, bias, **options).problem
        return describe_linear(dtype, input, weight, bias, **options).problem


def cases(layer: Layer, batch: int, precisions: Sequence[str], layouts: Sequence[str]) -> list[Case]:
    """Every precision in every layout that applies to the layer."""
    applicable: Sequence[str | None] = layouts if layer.is_conv else [None]
    return [Case(layer, batch, PRECISIONS[precision], layout) for precision in precisions for layout in applicable]


def channels_last(layer: Layer, batch: int, precision: str = "fp32") -> Case:
    return cases(layer, batch, [precision], ["NHWC"])[0]
