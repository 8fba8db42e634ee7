"""What can be measured: the named layers, the precisions and layouts, and their combinations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from vggkernels.planner.describe import Operand, dense_strides, describe_conv2d, describe_linear
from vggkernels.planner.problem import Dtype, Problem

LAYOUTS = ("NHWC", "NCHW")
ONE = (1, 1)

Sides = tuple[int, ...]  # one number for each axis of an image


def spelled(sides: Sides) -> str:
    return "x".join(map(str, sides))


@dataclass(frozen=True)
class Layer:
    """A convolution over images of `size` pixels, or a linear layer where `size` is None."""

    name: str
    inputs: int
    outputs: int
    size: Sides | None = None
    filter: Sides = ONE
    stride: Sides = ONE
    padding: Sides = (0, 0)
    dilation: Sides = ONE
    groups: int = 1
    output_padding: Sides | None = None  # makes it a transposed convolution, which only the survey takes
    batch: int | None = None  # where a list of layers gives one

    @classmethod
    def vgg(cls, name: str, inputs: int, outputs: int, height: int, width: int) -> Layer:
        return cls(name, inputs, outputs, (height, width), filter=(3, 3), padding=ONE)

    @property
    def is_conv(self) -> bool:
        return self.size is not None

    @property
    def transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def pixels(self) -> Sides:
        return self.size or ()

    @property
    def output_pixels(self) -> Sides:
        axes = zip(self.pixels, self.filter, self.stride, self.padding, self.dilation, strict=False)
        return tuple((side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, step, pad, gap in axes)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        whole, grouped = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return (whole, grouped // self.groups, *(self.filter if self.is_conv else ()))

    @property
    def geometry(self) -> dict[str, Any]:
        """The keywords of a convolution."""
        names = ["stride", "padding", "dilation", "groups", *["output_padding"] * self.transposed]
        return {name: getattr(self, name) for name in names if self.is_conv}

    def operator(self, library: object) -> Callable[..., torch.Tensor]:
        """The layer as a function from `vggkernels` or from `torch.nn.functional`."""
        name = f"conv{'_transpose' * self.transposed}{len(self.pixels)}d" if self.is_conv else "linear"
        return partial(getattr(library, name), **self.geometry)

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
            names = ["size", "filter", "stride", "padding", *["dilation"] * (self.dilation != ONE)]
            parts += [f"{name} {spelled(getattr(self, name))}" for name in names]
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
        order = tuple(reversed(range(len(shape))))
        return dense_strides(shape, (1, *order[:-2], 0) if self.layout == "NHWC" and len(shape) > 2 else order)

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
