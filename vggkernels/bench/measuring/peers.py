"""The calls that compete on a layer (the study's kernel, ours and the vendor's), and their random operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import vggkernels as vk
from vggkernels import _torch, runtime
from vggkernels.bench.layers import Case, Layer
from vggkernels.planner.plans import Plan
from vggkernels.planner.problem import Problem
from vggkernels.planner.study.launch import StudyLaunch

Call = Callable[[Tensor, Tensor, Tensor], Tensor]


class Operands(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor


def random_operands(case: Case, count: int, seed: int, device: torch.device) -> list[Operands]:
    """`count` independent sets of normal data, with weights scaled so that the outputs have unit variance too."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(shape: tuple[int, ...], deviation: float = 1.0) -> Tensor:
        values = torch.empty(math.prod(shape), dtype=case.precision.dtype, device=device)
        values.normal_(0.0, deviation, generator=generator)
        return values.as_strided(shape, case.strides(shape))

    weight_shape = case.layer.weight_shape
    deviation = 1 / math.sqrt(math.prod(weight_shape[1:]))
    return [
        Operands(normal(case.input_shape), normal(weight_shape, deviation), normal((case.layer.outputs,)))
        for _ in range(count)
    ]


@dataclass(frozen=True)
class Contender:
    """A call on (input, weight, bias). A `bare` one is let off the bias and the ReLU."""

    name: str
    call: Call
    bare: bool = False


def study(layer: Layer, launch: StudyLaunch) -> Contender:
    kernel = layer.study_kernel or ""
    return Contender(str(launch), lambda x, weight, bias: runtime.study_kernel(kernel, x, weight, bias, launch))


def ours(layer: Layer) -> Contender:
    return Contender("ours", partial(layer.operator(vk), activation="relu"))


def forced(case: Case, plan: Plan) -> Contender:
    """Our call, on this plan in place of the model's choice."""
    call, planned = ours(case.layer).call, case.problem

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


def gpu_vendors(layer: Layer) -> list[Contender]:
    """The library's fused call and its bare call. Either can be the faster, and the faster is the one to beat."""
    library, fused = "cuBLAS", _cublas_fused
    if layer.is_conv:
        library, fused = "cuDNN", partial(torch.cudnn_convolution_relu, **layer.geometry)
    operator = layer.operator(functional)
    return [
        Contender(f"{library} fused", fused),
        Contender(f"{library} bare", lambda x, weight, _: operator(x, weight), bare=True),
    ]


def host_vendor(layer: Layer) -> Contender:
    operator = layer.operator(functional)
    return Contender("PyTorch", lambda x, weight, bias: operator(x, weight, bias).relu_())
