"""The calls that compete on a layer: the study's kernel, ours, and the vendor's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import vggkernels as vk
from vggkernels import runtime
from vggkernels.planning.study import StudyLaunch
from vggkernels.study.layers import PADDING, Layer

Call = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Contender:
    """A call on (input, weight, bias). A `bare` one is let off the bias and the ReLU."""

    name: str
    call: Call
    bare: bool = False


def pytorch_operator(layer: Layer) -> Callable[..., Tensor]:
    """PyTorch's own operator for the layer, without the ReLU."""
    return partial(functional.conv2d, padding=PADDING) if layer.is_conv else functional.linear


def study(layer: Layer, launch: StudyLaunch) -> Contender:
    settings = ((field.name, getattr(launch, field.name)) for field in fields(launch))
    name = " ".join(f"{setting}={value}" for setting, value in settings if value is not None)
    return Contender(name, lambda x, weight, bias: runtime.study_kernel(layer.name, x, weight, bias, launch))


def ours(layer: Layer) -> Contender:
    if layer.is_conv:
        return Contender("ours", partial(vk.conv2d, padding=PADDING, activation="relu"))
    return Contender("ours", partial(vk.linear, activation="relu"))


def without_overlap(call: Call) -> Call:
    """The same call, with a launch that waits for the end of the kernel before it."""

    def serialized(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        with runtime.overlapped_launch(False):
            return call(x, weight, bias)

    return serialized


def _cudnn_fused(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.cudnn_convolution_relu(x, weight, bias, (1, 1), (PADDING, PADDING), (1, 1), 1)


def _cublas_fused(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch._addmm_activation(bias, x, weight.t())


def gpu_vendors(layer: Layer) -> list[Contender]:
    """The library's fused call and its bare call. Either can be the faster, and the faster is the one to beat."""
    library, fused = ("cuDNN", _cudnn_fused) if layer.is_conv else ("cuBLAS", _cublas_fused)
    operator = pytorch_operator(layer)
    return [
        Contender(f"{library} fused", fused),
        Contender(f"{library} bare", lambda x, weight, _: operator(x, weight), bare=True),
    ]


def host_vendor(layer: Layer) -> Contender:
    operator = pytorch_operator(layer)
    return Contender("PyTorch", lambda x, weight, bias: operator(x, weight, bias).relu_())
