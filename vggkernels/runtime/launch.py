"""Pick a call's plan, bind it to its kernel, and start that with fresh results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vggkernels._torch import current_gpu, current_stream, deterministic, empty_on_current_gpu, empty_on_host
from vggkernels.planner import constraints
from vggkernels.planner.arguments import Numbers, Shape, dense
from vggkernels.planner.describe import Description, sums_of
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import DirectPlan, Plan
from vggkernels.planner.problem import Form, Keep, Problem
from vggkernels.planner.selection import choose
from vggkernels.planner.simt.distance import DistanceProblem
from vggkernels.planner.simt.pointwise import pointwise_plan
from vggkernels.runtime.extension import _C, HOST, index_of, machine_of
from vggkernels.runtime.switches import Start, settings, this_thread

CACHED_CALLS = 4096

Launcher = Callable[[int, int, int, int, int, int, bool, int, tuple[float, ...] | None], None]
Results = tuple[Any, Any, Any]  # the output, the kept tensor or the channels' sums, and the mask; or None


def empty(like: Tensor, device: int, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    """By the allocator that Inductor's code calls, if it will do: the dispatcher's takes a microsecond longer."""
    if not deterministic():
        if device == HOST:
            return empty_on_host(shape, strides, dtype)
        if device == current_gpu():
            return empty_on_current_gpu(shape, strides, dtype)
    return like.new_empty_strided(shape, strides, dtype=dtype)


class _Launch:
    """A kernel bound to its problem. It holds no tensor, and nothing derived from a tensor's values."""

    __slots__ = ("device", "launcher", "plan", "problem", "workspace_bytes")

    def __init__(self, plan: Plan, problem: Problem, device: torch.device) -> None:
        self.plan, self.problem, self.workspace_bytes = plan, problem, plan.workspace_bytes
        self.device = index_of(device)
        self.launcher: Launcher = getattr(_C, plan.kernel)(plan, problem, self.device)

    def start(self, like: Tensor, input: int, weight: int, bias: int, output: int, extras: Any = None) -> None:
        if settings.observer:
            settings.observer(self.plan, self.problem, machine_of(like.device))
        # The workspace is this call's own. PyTorch's allocator hands it on only in stream order.
        size = self.workspace_bytes
        workspace = empty(like, self.device, (size,), (1,), torch.uint8) if size else None
        on_host = self.device == HOST
        self.launcher(
            input,
            weight,
            bias,
            output,
            0 if workspace is None else workspace.data_ptr(),
            0 if on_host else current_stream(self.device),
            settings.overlap,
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

    __slots__ = ("kept", "mask", "output", "reads_kept", "start", "sums", "writes_weight")

    def __init__(self, description: Description, device: torch.device) -> None:
        problem, dtype = description.problem, getattr(torch, description.problem.output_dtype.name)
        index = index_of(device)
        sums_dtype = torch.float32 if problem.extras.float_channels else dtype
        # The arguments of `empty` for each result, or None.
        self.output: Any = description.output and (index, *description.output[:2], dtype)
        self.kept: Any = description.kept and (index, *description.kept[:2], dtype)
        self.mask: Any = description.mask and (index, *dense(description.mask, 0, False)[:2], torch.uint8)
        self.sums: Any = (index, (problem.output.size.c,), (1,), sums_dtype) if description.channel_sums else None
        self.writes_weight = problem.form is Form.weight_gradient
        self.reads_kept = problem.extras.keep is Keep.saved  # it comes in the weight's place
        self.start = _launches(description, device).start

    def run(self, numbers: Numbers, input: Tensor, addresses: Sequence[int]) -> Results:
        """`addresses` come in the order of `operands.NAMES`, aligned as they were when the call was planned."""
        x, weight, bias, scale, residual, slopes, mask_address = addresses
        output = kept = mask = None
        output_address, kept_address = 0, weight if self.reads_kept else 0
        if self.output:
            output = empty(input, *self.output)
            output_address = output.data_ptr()
        if self.writes_weight:
            weight, output_address = output_address, weight
        if self.kept:
            kept = empty(input, *self.kept)
            kept_address = kept.data_ptr()
        if self.mask:
            mask = empty(input, *self.mask)
            mask_address = mask.data_ptr()
        if self.sums:
            kept = empty(input, *self.sums)
            bias = kept.data_ptr()
        extras = (scale, residual, slopes, kept_address, mask_address, *numbers)
        self.start(input, x, weight, bias, output_address, extras)
        return output, kept, mask


def _launches(description: Description, device: torch.device) -> _Launch | _TwoLaunches | _NoLaunch:
    problem, machine = description.problem, machine_of(device)
    if this_thread.notify:
        this_thread.notify(description, machine)
        return _NoLaunch()
    if description.elementwise:
        plan = pointwise_plan(problem, machine, float_input=False, channel_sums=description.channel_sums)
        return _Launch(plan, problem, device)
    if settings.chooser:
        return _Launch(settings.chooser(problem, machine), problem, device)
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


@functools.lru_cache(CACHED_CALLS)
def _distance_launch(problem: DistanceProblem, device: int) -> Start:
    launcher = _C.distance(problem, device)

    def start(_: Tensor, addresses: Sequence[int]) -> Sequence[Any]:
        on_host = device == HOST
        launcher(
            addresses,
            0 if on_host else current_stream(device),
            torch.get_num_threads() if on_host else 0,
        )
        return ()

    return start


def distance(problem: DistanceProblem, device: torch.device, *tensors: Tensor | None) -> None:
    """`tensors` are the fields of csrc/simt/distance.h's DistanceOperands."""
    start: Any = _distance_launch(problem, index_of(device))
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    if this_thread.launch:
        this_thread.launch(start, tensors, addresses)
    else:
        start(tensors[0], addresses)
