"""The plan cache and the launch. This is the only module that imports the extension."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from vggkernels.operands import Signature, operands, signature
from vggkernels.planning.cost import choose
from vggkernels.planning.describe import Description, describe_conv2d, describe_linear
from vggkernels.planning.machine import HOST, Machine
from vggkernels.planning.plans import DirectPlan, FirstLayerPlan, MatvecPlan, Plan, StreamPlan, TiledPlan
from vggkernels.planning.problem import Problem
from vggkernels.planning.study import KERNELS, StudyLaunch

try:
    import vggkernels._C as _C
except ModuleNotFoundError as error:
    raise ImportError("vggkernels' extension is not built here: run `pip install -e .` in this checkout") from error

HAS_CUDA = _C.HAS_CUDA
CACHED_CALLS = 4096

Launcher = Callable[[int, int, int, int, int, int, bool, int], None]
Chooser = Callable[[Problem, Machine], Plan]

_KERNELS: dict[type, Callable[[Any, Problem, int], Launcher]] = {
    DirectPlan: lambda _, problem, device: _C.direct(problem, device)
}
if HAS_CUDA:
    _KERNELS |= {TiledPlan: _C.tiled, StreamPlan: _C.stream, MatvecPlan: _C.matvec, FirstLayerPlan: _C.first_layer}


@dataclass
class _Settings:
    """Switches for tests and measurements. They hold for every thread."""

    overlap: bool = True
    record: list[Plan] | None = None
    chooser: Chooser | None = None


_settings = _Settings()


@contextmanager
def _setting(name: str, value: Any) -> Iterator[Any]:
    before = getattr(_settings, name)
    setattr(_settings, name, value)
    try:
        yield value
    finally:
        setattr(_settings, name, before)


def overlapped_launch(enabled: bool) -> AbstractContextManager[bool]:
    """Whether a Hopper kernel may start while the kernel before it drains."""
    return _setting("overlap", enabled)


def recording() -> AbstractContextManager[list[Plan]]:
    """A list that gains the plan of every call."""
    return _setting("record", [])


def choosing(chooser: Chooser) -> AbstractContextManager[Chooser]:
    """Let `chooser` pick each call's plan in place of the cost model."""
    return _setting("chooser", chooser)


def machine_of(device: torch.device) -> Machine:
    if device.type == "cpu":
        return HOST
    if not HAS_CUDA:
        raise RuntimeError(f"input is on {device}, but vggkernels was built without nvcc and has no GPU kernels")
    card = torch.cuda.get_device_properties(device)
    return Machine(card.multi_processor_count, hopper=(card.major, card.minor) == (9, 0))


def _device_index(device: torch.device) -> int:
    return _C.HOST if device.type == "cpu" else device.index


def _launch(
    launcher: Launcher, call: Description, device: int, workspace_bytes: int, x: Tensor, w: Tensor, b: Tensor | None
) -> Tensor:
    output = x.new_empty_strided(call.shape, call.strides)
    # The workspace is this call's own. PyTorch's allocator hands it on only in stream order.
    workspace = x.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    on_host = device == _C.HOST
    launcher(
        x.data_ptr(),
        w.data_ptr(),
        0 if b is None else b.data_ptr(),
        output.data_ptr(),
        0 if workspace is None else workspace.data_ptr(),
        0 if on_host else torch._C._cuda_getCurrentRawStream(device),
        _settings.overlap,
        torch.get_num_threads() if on_host else 0,
    )
    return output


class PreparedCall:
    """A checked and planned signature. It holds no tensor and nothing derived from a tensor's values."""

    def __init__(self, description: Description, device: torch.device, chooser: Chooser = choose) -> None:
        problem = description.problem
        self._description, self._device, self._index = description, device, _device_index(device)
        self._plan = plan = chooser(problem, machine_of(device))
        self._workspace_bytes = plan.workspace_bytes
        self._launcher = _KERNELS[type(plan)](plan, problem, self._index)

    def run(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        call = self if _settings.chooser is None else PreparedCall(self._description, self._device, _settings.chooser)
        if _settings.record is not None:
            _settings.record.append(call._plan)
        return _launch(call._launcher, call._description, call._index, call._workspace_bytes, input, weight, bias)


@lru_cache(CACHED_CALLS, typed=True)
def prepare_conv2d(
    input: Signature,
    weight: Signature,
    bias: Signature | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    activation: Any,
    pool: Any,
    tf32: bool,
) -> PreparedCall:
    description = describe_conv2d(
        *operands(input, weight, bias),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        activation=activation,
        pool=pool,
        tf32=tf32,
        on_gpu=input[3].type == "cuda",
    )
    return PreparedCall(description, input[3])


@lru_cache(CACHED_CALLS, typed=True)
def prepare_linear(
    input: Signature, weight: Signature, bias: Signature | None, activation: Any, tf32: bool
) -> PreparedCall:
    return PreparedCall(describe_linear(*operands(input, weight, bias), activation=activation, tf32=tf32), input[3])


def study_kernel(
    name: str, input: Tensor, weight: Tensor, bias: Tensor | None, launch: StudyLaunch | None = None
) -> Tensor:
    """One of the study's kernels, ReLU included, on dense fp32 operands with channels innermost."""
    if name not in KERNELS:
        raise ValueError(f"name must be one of {', '.join(KERNELS)}, but is {name!r}")
    checked = operands(
        signature("input", input), signature("weight", weight), None if bias is None else signature("bias", bias)
    )
    convolves = name.startswith("Conv")
    dims, order = (4, torch.channels_last) if convolves else (2, torch.contiguous_format)
    for argument, tensor in (("input", input), ("weight", weight)):
        if tensor.dtype != torch.float32 or tensor.dim() != dims or not tensor.is_contiguous(memory_format=order):
            raise ValueError(f"{argument} must be a float32 tensor of {dims} dimensions in {order}")
    if convolves and weight.shape[2:] != (3, 3):
        raise ValueError(f"weight must be a 3×3 filter, but has shape {tuple(weight.shape)}")
    if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous()):
        raise ValueError(f"bias must be contiguous and have shape ({len(weight)},)")
    if convolves:
        call = describe_conv2d(*checked, padding=1)
        _, channels, height, width = call.shape
        call = call._replace(strides=(height * width * channels, 1, width * channels, channels))
    else:
        call = describe_linear(*checked)
    device = _device_index(input.device)
    launcher = _C.study(KERNELS.index(name), launch or StudyLaunch(), call.problem, device)
    return _launch(launcher, call, device, 0, input, weight, bias)
