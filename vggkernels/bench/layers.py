"""What can be measured: the named layers, the precisions and layouts, and their combinations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from vggkernels.ops.narrow import name_of
from vggkernels.planner import arguments, describe
from vggkernels.planner.describe import Operand, dense_strides
from vggkernels.planner.problem import Dtype, Problem

LAYOUTS = ("NHWC", "NCHW")
ONE = (1, 1)
FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = "forward", "input gradient", "weight gradient"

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
    output_padding: Sides | None = None  # makes it a transposed convolution, which `run` and `model` do not take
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
        if self.output_padding is not None:
            sides = ((side - 1) * step - 2 * pad + gap * (taps - 1) + 1 for side, taps, step, pad, gap in axes)
            return tuple(map(sum, zip(sides, self.output_padding, strict=True)))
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

    @property
    def narrow(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def result(self) -> torch.dtype:
        """Of the output and the bias."""
        return torch.bfloat16 if self.narrow else self.dtype


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp32", torch.float32, "ieee", 1e-6),
        Precision("tf32", torch.float32, "tf32", 5e-4),
        Precision("fp16", torch.float16, "ieee", 4e-4),
        Precision("bf16", torch.bfloat16, "ieee", 3e-3),
    )
}
FP8 = Precision("fp8", torch.float8_e4m3fn, "ieee", 3e-3)  # only where it is asked for by name
EVERY_PRECISION = PRECISIONS | {FP8.name: FP8}


@dataclass(frozen=True)
class Case:
    """One problem. `layout` is None for a linear layer. Only trials have other directions than forward."""

    layer: Layer
    batch: int
    precision: Precision
    layout: str | None
    direction: str = FORWARD

    def __str__(self) -> str:
        return f"{self.layer.name} batch {self.batch} {self.precision.name} {self.layout or ''}".rstrip()

    @property
    def key(self) -> tuple[str, int, str, str | None]:
        return self.layer.name, self.batch, self.precision.name, self.layout

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, self.layer.inputs, *self.layer.pixels)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.batch, self.layer.outputs, *self.layer.output_pixels)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the two factors, and of their product."""
        x, w, y = self.input_shape, self.layer.weight_shape, self.output_shape
        return {FORWARD: (x, w, y), INPUT_GRADIENT: (y, w, x), WEIGHT_GRADIENT: (x, y, w)}[self.direction]

    @property
    def flop(self) -> int:
        """Two for each multiply-add of the direct method, whichever method a contender uses."""
        return self.problem.flop

    @property
    def operand_bytes(self) -> int:
        factors = sum(map(math.prod, self.shapes[:2])) * self.precision.dtype.itemsize
        return factors + self.layer.outputs * self.precision.result.itemsize

    @property
    def output_bytes(self) -> int:
        return math.prod(self.shapes[2]) * self.precision.result.itemsize

    @property
    def traffic_bytes(self) -> int:
        """The traffic that no kernel can avoid: each operand read once, and the output written once."""
        return self.operand_bytes + self.output_bytes

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of a dense operand in this case's layout."""
        order = tuple(reversed(range(len(shape))))
        return dense_strides(shape, (1, *order[:-2], 0) if self.layout == "NHWC" and len(shape) > 2 else order)

    @property
    def options(self) -> arguments.Layer:
        layer = self.layer
        return arguments.Layer(
            len(layer.pixels), layer.transposed, tf32=self.precision.name == "tf32", **layer.geometry
        )

    @cached_property
    def problem(self) -> Problem:
        """What the planner sees when this case runs. Forward, it has a bias and ReLU."""
        factors = [Operand(shape, self.strides(shape)) for shape in self.shapes[:2]]
        if self.direction == WEIGHT_GRADIENT and self.layer.transposed:
            factors.reverse()  # the fine side comes first
        bias = Operand((self.layer.outputs,), (1,)) if self.direction == FORWARD else None
        call = arguments.Operands(Dtype[name_of(self.precision.dtype)], factors[0], factors[1], bias)
        common = call, arguments.ExtraOperands(), True, self.options
        if self.direction == FORWARD:
            result = name_of(self.precision.result) if self.precision.narrow else None
            return describe.describe_forward(*common, arguments.Epilogue("relu", result=result)).problem
        of_input = self.direction == INPUT_GRADIENT
        gradient = describe.describe_input_gradient if of_input else describe.describe_weight_gradient
        return gradient(*common, self.shapes[2], self.layout == "NHWC").problem


def cases(layer: Layer, batch: int, precisions: Sequence[str], layouts: Sequence[str]) -> list[Case]:
    """Every precision in every layout that applies to the layer."""
    applicable: Sequence[str | None] = layouts if layer.is_conv else [None]
    return [Case(layer, batch, EVERY_PRECISION[name], layout) for name in precisions for layout in applicable]


def channels_last(layer: Layer, batch: int, precision: str = "fp32") -> Case:
    return cases(layer, batch, [precision], ["NHWC"])[0]
