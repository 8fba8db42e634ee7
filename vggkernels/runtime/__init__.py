"""The plan cache and the launch. This is the only module that imports the extension."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vggkernels._torch import current_gpu, current_stream, deterministic, empty_on_current_gpu, empty_on_host
from vggkernels.planner import constraints
from vggkernels.planner.arguments import DEFAULT_NUMBERS, Epilogue, ExtraOperands, Layer, Numbers, Shape, dense
from vggkernels.planner.describe import Description, describe_forward, sums_of
from vggkernels.planner.machine import HOPPER, Machine, resembling
from vggkernels.planner.plans import DirectPlan, Plan
from vggkernels.planner.problem import VECTOR_BYTES, Form, Problem
from vggkernels.planner.selection import choose
from vggkernels.planner.simt.distance import DistanceProblem
from vggkernels.planner.simt.pointwise import pointwise_plan
from vggkernels.planner.study.launch import KERNELS, StudyLaunch
from vggkernels.planner.study.microbench import MicrobenchPlan
from vggkernels.runtime.operands import operands, read

try:
    import vggkernels._C as _C
except ModuleNotFoundError as error:
    raise ImportError("vggkernels' extension is not built here: run `pip install -e .` in this checkout") from error

HAS_CUDA = _C.HAS_CUDA
CACHED_CALLS = 4096
_HOST = _C.HOST
_DEFAULT_EXTRAS = (0, 0, 0, 0, 0, *DEFAULT_NUMBERS)  # no further tensor has an address

Launcher = Callable[[int, int, int, int, int, int, bool, int, tuple[float, ...] | None], None]
Results = tuple[Any, Any, Any]  # the output, the kept tensor or the channels' sums, and the mask; or None
Start = Callable[[Tensor, Sequence[int]], Sequence[Any]]  # a planned launch: the first operand, and all addresses
Describe = Callable[..., Description]
Chooser = Callable[[Problem, Machine | None], Plan]
Observer = Callable[[Plan, Problem, Machine | None], None]


@dataclass
class _Settings:
    """Switches for tests and measurements. They hold for every thread."""

    overlap: bool = True
    observer: Observer | None = None
    chooser: Chooser | None = None


class _Thread(threading.local):
    notify: Callable[[Description, Machine | None], None] | None = None
    launch: Callable[[Start, Sequence[Any], Sequence[int]], Any] | None = None


_settings, _thread = _Settings(), _Thread()


@contextmanager
def _setting(name: str, value: Any) -> Iterator[Any]:
    before = getattr(_settings, name)
    setattr(_settings, name, value)
    try:
        yield value
    finally:
        setattr(_settings, name, before)


def overlapped_launch(enabled: bool) -> AbstractContextManager[bool]:
    """Whether a Hopper kernel may start while the kernel before it ends."""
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


@contextmanager
def rehearsing(notify: Callable[[Description, Machine | None], None]) -> Iterator[None]:
    """This thread's calls tell `notify` what they would compute, and return tensors that nothing has filled."""
    _thread.notify = notify
    try:
        yield
    finally:
        _thread.notify = None


@contextmanager
def launching_through(launch: Callable[[Start, Sequence[Any], Sequence[int]], Any]) -> Iterator[None]:
    """This thread's `run` and `distance` leave it to `launch` to start what they planned."""
    before, _thread.launch = _thread.launch, launch
    try:
        yield
    finally:
        _thread.launch = before


def plans_anew() -> bool:
    """Whether an earlier call's plan may not be used."""
    return bool(_settings.chooser or _thread.notify)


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


def _index_of(device: torch.device) -> int:
    """How the extension names a device."""
    return _HOST if device.type == "cpu" else device.index


def _empty(like: Tensor, device: int, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    """By the allocator that Inductor's code calls, if it will do: the dispatcher's takes a microsecond longer."""
    if not deterministic():
        if device == _HOST:
            return empty_on_host(shape, strides, dtype)
        if device == current_gpu():
            return empty_on_current_gpu(shape, strides, dtype)
    return like.new_empty_strided(shape, strides, dtype=dtype)


class _Launch:
    """A kernel bound to its problem. It holds no tensor, and nothing derived from a tensor's values."""

    __slots__ = ("device", "launcher", "plan", "problem", "workspace_bytes")

    def __init__(self, plan: Plan, problem: Problem, device: torch.device) -> None:
        self.plan, self.problem, self.workspace_bytes = plan, problem, plan.workspace_bytes
        self.device = _index_of(device)
        self.launcher: Launcher = getattr(_C, plan.kernel)(plan, problem, self.device)

    def start(self, like: Tensor, input: int, weight: int, bias: int, output: int, extras: Any = None) -> None:
        if _settings.observer:
            _settings.observer(self.plan, self.problem, machine_of(like.device))
        # The workspace is this call's own. PyTorch's allocator hands it on only in stream order.
        size = self.workspace_bytes
        workspace = _empty(like, self.device, (size,), (1,), torch.uint8) if size else None
        on_host = self.device == _HOST
        self.launcher(
            input,
            weight,
            bias,
            output,
            0 if workspace is None else workspace.data_ptr(),
            0 if on_host else current_stream(self.device),
            _settings.overlap,
            torch.get_num_threads() if on_host else 0,
            extras,
        )


class _TwoLaunches(NamedTuple):
    """For an epilogue that no fast kernel has: one kernel stores the sums, and another finishes them."""

    sums: _Launch
    epilogue: _Launch

    def start(self, like: Tensor, input: int, weight: int, bias: int, output: int, extras: Any = None) -> None:
        sums = like.new_empty(self.sums.problem.output.elements, dtype=torch.float32)
        self.sums.start(like, input, weight, 0, sums.data_ptr())
        self.epilogue.start(like, sums.data_ptr(), 0, bias, output, extras)


class _NoLaunch:
    def start(self, like: Tensor, input: int, weight: int, bias: int, output: int, extras: Any = None) -> None:
        pass


class Prepared:
    """A checked and planned call."""

    __slots__ = ("kept", "mask", "output", "start", "sums", "writes_weight")

    def __init__(self, description: Description, device: torch.device) -> None:
        problem, dtype = description.problem, getattr(torch, description.problem.output_dtype.name)
        index = _index_of(device)
        sums_dtype = torch.float32 if problem.extras.float_channels else dtype
        # The arguments of `_empty` for each result, or None.
        self.output: Any = description.output and (index, *description.output[:2], dtype)
        self.kept: Any = description.kept and (index, *description.kept[:2], dtype)
        self.mask: Any = description.mask and (index, *dense(description.mask, 0, False)[:2], torch.uint8)
        self.sums: Any = (index, (problem.output.size.c,), (1,), sums_dtype) if description.channel_sums else None
        self.writes_weight = problem.form is Form.weight_gradient
        self.start = _launches(description, device).start

    def run(self, numbers: Numbers, input: Tensor, addresses: Sequence[int]) -> Results:
        """`addresses` come in the order of `operands.NAMES`, aligned as they were when the call was planned."""
        x, weight, bias, scale, residual, slopes, mask_address = addresses
        output = kept = mask = None
        output_address = kept_address = 0
        if self.output:
            output = _empty(input, *self.output)
            output_address = output.data_ptr()
        if self.writes_weight:
            weight, output_address = output_address, weight
        if self.kept:
            kept = _empty(input, *self.kept)
            kept_address = kept.data_ptr()
        if self.mask:
            mask = _empty(input, *self.mask)
            mask_address = mask.data_ptr()
        if self.sums:
            kept = _empty(input, *self.sums)
            bias = kept.data_ptr()
        extras = (scale, residual, slopes, kept_address, mask_address, *numbers)
        self.start(input, x, weight, bias, output_address, extras)
        return output, kept, mask


def _launches(description: Description, device: torch.device) -> _Launch | _TwoLaunches | _NoLaunch:
    problem, machine = description.problem, machine_of(device)
    if _thread.notify:
        _thread.notify(description, machine)
        return _NoLaunch()
    if description.elementwise:
        plan = pointwise_plan(problem, machine, float_input=False, channel_sums=description.channel_sums)
        return _Launch(plan, problem, device)
    if _settings.chooser:
        return _Launch(_settings.chooser(problem, machine), problem, device)
    plan, solved = _pick(description, machine)
    if solved is problem:
        return _Launch(plan, problem, device)
    rest = replace(problem, input=solved.output)
    epilogue = pointwise_plan(rest, machine, float_input=solved.extras.wide, channel_sums=False)
    return _TwoLaunches(_Launch(plan, solved, device), _Launch(epilogue, rest, device))


def _pick(description: Description, machine: Machine | None) -> tuple[Plan, Problem]:
    """A plan, and what it solves: the whole problem, or only its sums."""
    problem, direction = description.problem, description.direction
    if wanted_plan := constraints.decode(description.plan, direction):
        offered = constraints.listed(problem, sums_of(problem), machine, direction)
        return constraints.granted(wanted_plan, offered, problem, machine)[:2]
    plan = choose(problem, machine)
    if isinstance(plan, DirectPlan) and (sums := sums_of(problem)):
        first = choose(sums, machine)
        if not isinstance(first, DirectPlan):
            return first, sums
    return plan, problem


_prepared: dict[Hashable, Prepared] = {}


def _prepare(describe: Describe, options: tuple[Any, ...], tensors: Sequence[Any], key: Hashable) -> Prepared:
    checked = read(tensors)
    device = tensors[0].device
    prepared = Prepared(describe(*checked, device.type == "cuda", *options), device)
    if not plans_anew():
        if len(_prepared) >= CACHED_CALLS:
            _prepared.clear()
        _prepared[key] = prepared
    return prepared


def call(describe: Describe, options: tuple[Any, ...], input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`run` for one output and no keywords. A small layer takes less time than this function, so it is flat."""
    try:
        x, w, b = input.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()
        # fmt: off
        key = (
            options, describe, x % VECTOR_BYTES, w % VECTOR_BYTES,
            input.shape, input.stride(), input.dtype, input.device, input.is_neg(), not x,
            weight.shape, weight.stride(), weight.dtype, weight.device, weight.is_neg(), not w,
            bias is None or (bias.shape, bias.stride(), bias.dtype, bias.device, bias.is_neg(), not b),
        )
        # fmt: on
        prepared = _prepared.get(key)
    except (AttributeError, RuntimeError, TypeError):
        describe(*read((input, weight, bias)), False, *options)  # names the argument at fault
        raise
    if prepared is None or _settings.chooser or _thread.notify:
        prepared = _prepare(describe, options, (input, weight, bias), key)
    output = _empty(input, *prepared.output)
    prepared.start(input, x, w, b, output.data_ptr(), _DEFAULT_EXTRAS)
    return output


def run(describe: Describe, options: tuple[Any, ...], tensors: Sequence[Any], numbers: Numbers) -> Results:
    """Launch `describe(operands, extra operands, on_gpu, *options)`. `tensors` holds all of `operands.NAMES`."""
    try:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        parts: list[Any] = [describe, options]
        for i, t in enumerate(tensors):
            if t is not None:
                parts += (
                    i,
                    t.shape,
                    t.stride(),
                    t.dtype,
                    t.device,
                    t.is_neg(),
                    addresses[i] % VECTOR_BYTES,
                    not addresses[i],
                )
        prepared = _prepared.get(key := tuple(parts))
    except (AttributeError, RuntimeError, TypeError):
        describe(*read(tensors), False, *options)  # names the argument at fault
        raise
    if prepared is None or _settings.chooser or _thread.notify:
        prepared = _prepare(describe, options, tensors, key)
    if _thread.launch:
        results: Results = _thread.launch(functools.partial(prepared.run, numbers), tensors, addresses)
        return results
    return prepared.run(numbers, tensors[0], addresses)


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
    layer = Layer(2, padding=1) if convolves else Layer(0)
    problem, result, *_ = describe_forward(checked, ExtraOperands(), True, layer, Epilogue(channels_last=True))
    assert result
    output = input.new_empty_strided(result.shape, result.strides)
    device = _index_of(input.device)
    launcher = _C.study(KERNELS.index(name), launch or StudyLaunch(), problem, device)
    x, w, b, y = (0 if tensor is None else tensor.data_ptr() for tensor in (input, weight, bias, output))
    stream = current_stream(device) if input.is_cuda else 0
    launcher(x, w, b, y, 0, stream, _settings.overlap, torch.get_num_threads(), None)
    return output


def microbench(plan: MicrobenchPlan, input: Tensor, output: Tensor) -> None:
    device = input.device.index
    stream = current_stream(device)
    _C.microbench(plan, device)(input.data_ptr(), 0, 0, output.data_ptr(), 0, stream, False, 0, None)


@functools.lru_cache(CACHED_CALLS)
def _distance_launch(problem: DistanceProblem, device: int) -> Start:
    launcher = _C.distance(problem, device)

    def start(_: Tensor, addresses: Sequence[int]) -> Sequence[Any]:
        on_host = device == _HOST
        launcher(
            addresses,
            0 if on_host else current_stream(device),
            torch.get_num_threads() if on_host else 0,
        )
        return ()

    return start


def distance(problem: DistanceProblem, device: torch.device, *tensors: Tensor | None) -> None:
    """`tensors` are the fields of csrc/simt/distance.h's DistanceOperands."""
    start: Any = _distance_launch(problem, _index_of(device))
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    if _thread.launch:
        _thread.launch(start, tensors, addresses)
    else:
        start(tensors[0], addresses)
