"""What can be measured: the named layers, the precisions and layouts, and their combinations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

FILTER = 3
PADDING = 1
LAYOUTS = ("NHWC", "NCHW")


@dataclass(frozen=True)
class Layer:
    """A padded 3×3 convolution over square images of `side` pixels, or a linear layer where `side` is None."""

    name: str
    inputs: int
    outputs: int
    side: int | None = None

    @property
    def is_conv(self) -> bool:
        return self.side is not None

    @property
    def pixels(self) -> tuple[int, ...]:
        return () if self.side is None else (self.side, self.side)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.outputs, self.inputs, *(FILTER for _ in self.pixels))


LAYERS = {
    layer.name: layer
    for layer in (
        Layer("Conv1", 64, 64, side=224),
        Layer("Conv2", 512, 512, side=14),
        Layer("Classifier1", 25088, 4096),
        Layer("Classifier2", 4096, 1024),
    )
}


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
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, self.layer.inputs, *self.layer.pixels)

    @property
    def flop(self) -> int:
        """Two for each multiply-add of the direct method, whichever method a contender uses."""
        return 2 * self.batch * math.prod(self.layer.pixels) * math.prod(self.layer.weight_shape)

    @property
    def operand_bytes(self) -> int:
        elements = math.prod(self.input_shape) + math.prod(self.layer.weight_shape) + self.layer.outputs
        return elements * self.precision.dtype.itemsize

    @property
    def output_bytes(self) -> int:
        return self.batch * self.layer.outputs * math.prod(self.layer.pixels) * self.precision.dtype.itemsize

    @property
    def traffic_bytes(self) -> int:
        """The traffic that no kernel can avoid: each operand read once, and the output written once."""
        return self.operand_bytes + self.output_bytes


def cases(layer: Layer, batch: int, precisions: Sequence[str], layouts: Sequence[str]) -> list[Case]:
    """Every precision in every layout that applies to the layer."""
    applicable: Sequence[str | None] = layouts if layer.is_conv else [None]
    return [Case(layer, batch, PRECISIONS[precision], layout) for precision in precisions for layout in applicable]
