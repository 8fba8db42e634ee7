"""The calls that compete on a layer (the study's kernel, ours and the vendor's), and their random operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import vggkernels as vk
from vggkernels import _torch, runtime
from vggkernels.bench.layers import FORWARD, INPUT_GRADIENT, Case, Layer
from vggkernels.ops import convolution
from vggkernels.planner.plans import Plan
from vggkernels.planner.problem import Problem
from vggkernels.planner.study.launch import StudyLaunch

Call = Callable[[Tensor, Tensor, Tensor], Tensor]


class Operands(NamedTuple):
    """For a gradient, the first two are the factors of `Case.shapes`."""

    input: Tensor
    weight: Tensor
    bias: Tensor

    def widened(self) -> Operands:
        """In the bias's dtype, for a vendor that has no FP8."""
        return Operands(self.input.to(self.bias.dtype), self.weight.to(self.bias.dtype), self.bias)


def random_operands(case: Case, count: int, seed: int, device: torch.device) -> list[Operands]:
    """`count` independent sets of normal data, with weights scaled so that the outputs have unit variance too."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(shape: tuple[int, ...], deviation: float = 1.0) -> Tensor:
        values = torch.empty(math.prod(shape), dtype=case.precision.result, device=device)
        values.normal_(0.0, deviation, generator=generator)
        return values.as_strided(shape, case.strides(shape))

    (first, second, _), dtype = case.shapes, case.precision.dtype
    deviation = 1 / math.sqrt(math.prod(case.layer.weight_shape[1:]))
    return [
        Operands(normal(first).to(dtype), normal(second, deviation).to(dtype), normal((case.layer.outputs,)))
        for _ in range(count)
    ]


@dataclass(frozen=True)
class Contender:
    """A call on (input, weight, bias). A `bare` one is let off the bias and the ReLU."""

    name: str
    call: Call
    bare: bool = False
    widens: bool = False  # it gets 16-bit copies of FP8 operands

    def own(self, sets: list[Operands]) -> list[Operands]:
        return [each.widened() for each in sets] if self.widens else sets


def study(layer: Layer, launch: StudyLaunch) -> Contender:
    kernel = layer.study_kernel or ""
    return Contender(str(launch), lambda x, weight, bias: runtime.study_kernel(kernel, x, weight, bias, launch))


def ours(case: Case) -> Contender:
    if case.direction == FORWARD:
        result = {"out_dtype": case.precision.result} if case.precision.narrow else {}
        return Contender("ours", partial(case.layer.operator(vk), activation="relu", **result))
    gradient = convolution.input_gradient if case.direction == INPUT_GRADIENT else convolution.weight_gradient
    return Contender("ours", lambda a, b, _: gradient(case.options, a, b, case.shapes[2], case.layout == "NHWC"))


def forced(case: Case, plan: Plan) -> Contender:
    """Our call, on this plan in place of the model's choice."""
    call, planned = ours(case).call, case.problem

    def chooser(problem: Problem, _: object) -> Plan:
        if problem != planned:
            raise ValueError(f"the plan was made for {planned}, not for {problem}")
        return plan

    def run(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        with runtime.choosing(chooser):
            return call(x, weight, bias)

    return Contender(str(plan), run)


def without_overlap(call: Call) -> Call:
    """The same call, with a launch that waits for the end of the kernel before it."""

    def serialized(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        with runtime.overlapped_launch(False):
            return call(x, weight, bias)

    return serialized


def _cublas_fused(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _torch.linear_relu(bias, x, weight.t())


def _cublas_fp8(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _torch.scaled_product(x, weight.t(), _one(x.device), _one(x.device), out_dtype=bias.dtype)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def gpu_vendors(case: Case) -> list[Contender]:
    """The library's bare call, then its fused call. Either can be the faster, and the faster is the one to beat.

    PyTorch has no convolution in FP8, so these two race FP8 in bf16.
    """
    layer, widens = case.layer, case.precision.narrow
    library, fused = "cuBLAS", _cublas_fused
    if layer.is_conv:
        library, fused = "cuDNN", partial(torch.cudnn_convolution_relu, **layer.geometry)
    operator, note = layer.operator(functional), " in bf16" * widens
    return [
        Contender(f"{library} bare{note}", lambda x, weight, _: operator(x, weight), True, widens),
        Contender(f"{library} fused{note}", fused, False, widens),
        *[Contender("cuBLAS bare", _cublas_fp8, bare=True)] * (widens and not layer.is_conv),
    ]


def host_vendor(layer: Layer) -> Contender:
    operator = layer.operator(functional)
    return Contender("PyTorch", lambda x, weight, bias: operator(x, weight, bias).relu_())
