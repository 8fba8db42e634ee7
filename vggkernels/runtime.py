"""The plan cache and the launch. This is the only module that imports the extension."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from vggkernels.operands import operands
from vggkernels.planning.cost import choose
from vggkernels.planning.describe import Description, describe_conv2d, describe_linear
from vggkernels.planning.machine import HOPPER, Machine, resembling
from vggkernels.planning.microbench import MicrobenchPlan
from vggkernels.planning.plans import DirectPlan, Plan
from vggkernels.planning.problem import VECTOR_BYTES, Problem
from vggkernels.planning.study import KERNELS, StudyLaunch

try:
    import vggkernels._C as _C
except ModuleNotFoundError as error:
    raise ImportError("vggkernels' extension is not built here: run `pip install -e .` in this checkout") from error

HAS_CUDA = _C.HAS_CUDA
CACHED_CALLS = 4096
_HOST = _C.HOST

Launcher = Callable[[int, int, int, int, int, int, bool, int, tuple[float, ...] | None], None]
Describe = Callable[..., Description]
Chooser = Callable[[Problem, Machine | None], Plan]
Observer = Callable[[Plan, Problem, Machine | None], None]


@dataclass
class _Settings:
    """Switches for tests and measurements. They hold for every thread."""

    overlap: bool = True
    observer: Observer | None = None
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


def observing(observer: Observer) -> AbstractContextManager[Observer]:
    """Tell `observer` of every call."""
    return _setting("observer", observer)


@contextmanager
def recording() -> Iterator[list[Plan]]:
    """A list that gains the plan of every call."""
    plans: list[Plan] = []
    with observing(lambda plan, *_: plans.append(plan)):
        yield plans


def choosing(chooser: Chooser) -> AbstractContextManager[Chooser]:
    """Let `chooser` pick each call's plan in place of the cost model."""
    return _setting("chooser", chooser)


@functools.cache
def machine_of(device: torch.device) -> Machine | None:
    """None for the host. A card counts as no newer than the code that this build has for it."""
    if device.type == "cpu":
        return None
    if not HAS_CUDA:
        raise RuntimeError(f"input is on {device}, but vggkernels was built without nvcc and has no GPU kernels")
    card = torch.cuda.get_device_properties(device)
    built, shared_bytes = _C.describe_card(device.index)
    if not built:
        raise RuntimeError(
            f"vggkernels was built without code for the {card.name}: "
            f"install it again with {card.major}.{card.minor} in TORCH_CUDA_ARCH_LIST"
        )
    capability = 10 * card.major + card.minor if built >= HOPPER else built
    return resembling(card.name, capability, card.multi_processor_count, shared_bytes, card.L2_cache_size)


def _device_index(device: torch.device) -> int:
    return _HOST if device.type == "cpu" else device.index


class _Prepared:
    """A checked and planned call. It holds no tensor, and nothing derived from a tensor's values."""

    __slots__ = ("device", "launcher", "plan", "problem", "shape", "strides", "workspace_bytes")

    def __init__(self, description: Description, device: int, plan: Plan, launcher: Launcher) -> None:
        self.problem, self.shape, self.strides = description
        self.device, self.plan, self.launcher, self.workspace_bytes = device, plan, launcher, plan.workspace_bytes

    def run(self, input: Tensor, input_address: int, weight_address: int, bias_address: int) -> Tensor:
        output = input.new_empty_strided(self.shape, self.strides)
        # The workspace is this call's own. PyTorch's allocator hands it on only in stream order.
        workspace = input.new_empty(self.workspace_bytes, dtype=torch.uint8) if self.workspace_bytes else None
        on_host = self.device == _HOST
        self.launcher(
            input_address,
            weight_address,
            bias_address,
            output.data_ptr(),
            0 if workspace is None else workspace.data_ptr(),
            0 if on_host else torch._C._cuda_getCurrentRawStream(self.device),
            _settings.overlap,
            torch.get_num_threads() if on_host else 0,
            None,
        )
        return output


_prepared: dict[Hashable, _Prepared] = {}


def call(describe: Describe, options: tuple[Any, ...], input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run `describe(operands, device, *options)`. A small layer takes less time than this function, so it is flat."""
    try:
        x, w, b = input.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()
        # fmt: off
        key = (
            options, torch.is_grad_enabled(), describe, x % VECTOR_BYTES, w % VECTOR_BYTES,
            input.shape, input.stride(), input.dtype, input.device, input.requires_grad, input.is_neg(), not x,
            weight.shape, weight.stride(), weight.dtype, weight.device, weight.requires_grad, weight.is_neg(), not w,
            bias is None or
            (bias.shape, bias.stride(), bias.dtype, bias.device, bias.requires_grad, bias.is_neg(), not b),
        )
        # fmt: on
        prepared = _prepared.get(key)
    except (AttributeError, RuntimeError, TypeError):
        frozen = tuple(tuple(option) if isinstance(option, list) else option for option in options)
        if any(map(operator.is_not, frozen, options)):
            return call(describe, frozen, input, weight, bias)
        describe(operands(input, weight, bias), input.device, *options)  # names the argument at fault
        raise
    if prepared is None or _settings.chooser or forward_ad._current_level >= 0:
        prepared = _prepare(describe(operands(input, weight, bias), input.device, *options), input.device, key)
    if observer := _settings.observer:
        observer(prepared.plan, prepared.problem, machine_of(input.device))
    return prepared.run(input, x, w, b)


def _prepare(description: Description, device: torch.device, key: Hashable) -> _Prepared:
    problem, index = description.problem, _device_index(device)
    plan = (_settings.chooser or choose)(problem, machine_of(device))
    prepared = _Prepared(description, index, plan, getattr(_C, plan.kernel)(plan, problem, index))
    if not _settings.chooser:
        if len(_prepared) >= CACHED_CALLS:
            _prepared.clear()
        _prepared[key] = prepared
    return prepared


def study_kernel(
    name: str, input: Tensor, weight: Tensor, bias: Tensor | None, launch: StudyLaunch | None = None
) -> Tensor:
    """One of the study's kernels, ReLU included, on dense fp32 operands with channels innermost."""
    if name not in KERNELS:
        raise ValueError(f"name must be one of {', '.join(KERNELS)}, but is {name!r}")
    checked = operands(input, weight, bias)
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
        layer = describe_conv2d(*checked, padding=1)
        _, channels, height, width = layer.shape
        layer = layer._replace(strides=(height * width * channels, 1, width * channels, channels))
    else:
        layer = describe_linear(*checked)
    device = _device_index(input.device)
    launcher = _C.study(KERNELS.index(name), launch or StudyLaunch(), layer.problem, device)
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (input, weight, bias))
    return _Prepared(layer, device, DirectPlan(), launcher).run(input, *addresses)  # it too needs no workspace


def microbench(plan: MicrobenchPlan, input: Tensor, output: Tensor) -> None:
    device = input.device.index
    stream = torch._C._cuda_getCurrentRawStream(device)
    _C.microbench(plan, device)(input.data_ptr(), 0, 0, output.data_ptr(), 0, stream, False, 0, None)
