"""Pick a call's plan, bind it to its kernel, and start that with fresh results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vggkernels._torch import (
    alias,
    current_gpu,
    current_stream,
    deterministic,
    empty_on_current_gpu,
    empty_on_host,
    without_torch_functions,
)
from vggkernels.planner import constraints, moments
from vggkernels.planner.arguments import DEFAULT_NUMBERS, Numbers, Operand, Shape, dense
from vggkernels.planner.describe import Description, sums_of
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Plan
from vggkernels.planner.problem import Dtype, Form, Keep, Problem
from vggkernels.planner.selection import solution
from vggkernels.planner.simt.distance import DistanceProblem
from vggkernels.planner.simt.pointwise import pointwise_plan
from vggkernels.runtime.extension import _C, HOST, index_of, machine_of
from vggkernels.runtime.switches import Chooser, settings, this_thread

CACHED_CALLS = 4096

Results = tuple[Any, Any, Any]  # the output, the kept tensor or the channels' sums, and the mask; or None


def empty(like: Tensor, device: int, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    """By the allocator that Inductor's code calls, if it will do: the dispatcher's takes a microsecond longer."""
    if not deterministic():
        if device == HOST:
            return empty_on_host(shape, strides, dtype)
        if device == current_gpu():
            return empty_on_current_gpu(shape, strides, dtype)
    return like.new_empty_strided(shape, strides, dtype=dtype)


def allocator(like: Tensor, device: int) -> Callable[[Shape, Shape, torch.dtype], Tensor]:
    """`empty` for several tensors in a row."""
    direct = device != HOST and device == current_gpu() and not deterministic()
    return empty_on_current_gpu if direct else functools.partial(empty, like, device)


class Launch:
    """A kernel bound to its problem. It holds no tensor, and nothing derived from a tensor's values."""

    __slots__ = ("device", "launch", "launcher", "plan", "problem", "workspace_bytes")

    def __init__(self, plan: Plan, problem: Problem, device: torch.device) -> None:
        self.plan, self.problem, self.workspace_bytes = plan, problem, plan.workspace_bytes
        self.device = index_of(device)
        self.launcher = getattr(_C, plan.kernel)(plan, problem, self.device)
        self.launch = self.launcher.start

    def start(self, like: Tensor, input: int, weight: int, bias: int, output: int, extras: Any = None) -> None:
        if settings.observer:
            settings.observer(self.plan, self.problem, machine_of(like.device))
        # The workspace is this call's own. PyTorch's allocator hands it on only in stream order.
        size = self.workspace_bytes
        workspace = empty(like, self.device, (size,), (1,), torch.uint8) if size else None
        on_host = self.device == HOST
        self.launch(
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


# Where a launch finds each operand: the call's ten tensors, its three results, the unfinished sums, or nowhere.
X, WEIGHT, BIAS, SCALE, RESIDUAL, SLOPES, GIVEN_MASK, GIVEN_OUTPUT, SECOND, CONTROL = range(10)
OUTPUT, KEPT, MASK, SUMS, NOWHERE = range(10, 15)


class Prepared(NamedTuple):
    """A checked and planned call.

    `allocations` has the arguments of `empty`, or None, for each place from OUTPUT to SUMS. Each launch comes
    with the places of its input, weight, bias and output, and then those of its extras.
    """

    allocations: Sequence[Any]
    launches: Sequence[tuple[Launch, Sequence[int]]] = ()

    @classmethod
    def of(
        cls, description: Description, device: torch.device, given_output: bool, plan: Plan | None = None
    ) -> Prepared:
        """A `plan` stands in for the model's choice."""
        chooser: Chooser | None = (lambda *_: plan) if plan else settings.chooser
        if description.problem.extras.moments:
            description = moments.settled(description, machine_of(device), chooser)
        problem, dtype = description.problem, getattr(torch, description.problem.output_dtype.name)
        launches, index = _launches(description, device, chooser), index_of(device)
        results: list[Any] = [
            (None if given_output else description.output, dtype),
            (description.kept, getattr(torch, description.kept_dtype or "", dtype)),
        ]
        trains_weight = problem.form is Form.weight_gradient
        sums = description.channel_sums and (not trains_weight or any(each.plan.sums_bias for each in launches))
        if sums:
            results[1] = _flat(problem.output.size.c), torch.float32 if problem.extras.float_channels else dtype
        results.append((description.mask and dense(description.mask, 0, False), torch.uint8))
        results.append((_flat(launches[0].problem.output.elements) if len(launches) > 1 else None, torch.float32))
        allocations = [each and (index, *each[:2], dtype) for each, dtype in results]

        result = GIVEN_OUTPUT if given_output else OUTPUT
        weight, output = (result, WEIGHT) if trains_weight else (WEIGHT, result)
        bias, kept = KEPT if sums else BIAS, WEIGHT if problem.extras.keep is Keep.saved else KEPT
        mask = MASK if description.mask else GIVEN_MASK
        rest = (weight, bias, output, SCALE, RESIDUAL, SLOPES, kept, mask, SECOND, CONTROL)
        places = [(X, *rest)] if len(launches) < 2 else [(X, WEIGHT, NOWHERE, SUMS, *[NOWHERE] * 7), (SUMS, *rest)]
        return cls(allocations, list(zip(launches, places, strict=False)))

    def run(self, numbers: Numbers, input: Tensor, addresses: Sequence[int]) -> Results:
        """`addresses` come in the order of `operands.NAMES`, aligned as they were when the call was planned."""
        made = [each and empty(input, *each) for each in self.allocations]
        at = [*addresses, *[0 if tensor is None else tensor.data_ptr() for tensor in made], 0]
        for launch, (x, weight, bias, output, *further) in self.launches:
            extras = (*map(at.__getitem__, further), *numbers_for(output, numbers))
            launch.start(input, at[x], at[weight], at[bias], at[output], extras)
        return made[0], made[1], made[2]


def allocate(like: Tensor, shape: Shape, strides: Shape, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor for launches to fill. A replay can keep it among its temporaries."""
    prepared = Prepared([(index_of(like.device), shape, strides, dtype or like.dtype), None, None, None])
    if this_thread.recorder:
        made: Tensor = this_thread.recorder.run(prepared, DEFAULT_NUMBERS, [like], [0])[0]
        return made
    return empty(like, *prepared.allocations[0])


def view(tensor: Tensor, shape: Shape, strides: Shape, offset: int, dtype: torch.dtype | None = None) -> Tensor:
    """Other elements of the tensor's storage, from `offset` elements after its first. It costs a replay nothing.

    A view as a smaller `dtype` starts with the tensor, and only launches may read it.
    """
    with without_torch_functions():
        result = alias(alias(tensor, (1,), (1,), 0).view(dtype) if dtype else tensor, shape, strides, offset)
    if this_thread.recorder:
        this_thread.recorder.note_view(result, tensor, offset)
    return result


def foreign(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Some of PyTorch's operations, which a replay repeats as one call, whatever they did the first time."""
    with without_torch_functions():
        result = function(*tensors)
    if this_thread.recorder:
        this_thread.recorder.note(function, tensors, [result])
    return result


def numbers_for(output: int, numbers: Numbers) -> Numbers:
    """Unfinished sums have no epilogue."""
    return DEFAULT_NUMBERS if output == SUMS else numbers


def _flat(elements: int) -> Operand:
    return Operand((elements,), (1,))


def _launches(description: Description, device: torch.device, chooser: Chooser | None) -> list[Launch]:
    """There are two for an epilogue that no fast kernel has: one stores the sums, and the other applies it."""
    problem, machine = description.problem, machine_of(device)
    if this_thread.notify:
        this_thread.notify(description, machine)
        return []
    if description.planner:
        return [Launch(description.planner(machine), problem, device)]
    plan, sums = (chooser(problem, machine), None) if chooser else _pick(description, machine)
    if not sums:
        return [Launch(plan, problem, device)]
    rest = replace(problem, input=sums.output)
    epilogue = pointwise_plan(rest, machine, float_input=sums.extras.wide, channel_sums=False)
    return [Launch(plan, sums, device), Launch(epilogue, rest, device)]


def _pick(description: Description, machine: Machine | None) -> tuple[Plan, Problem | None]:
    problem, direction = description.problem, description.direction
    if wanted_plan := constraints.decode(description.plan, direction):
        offered = constraints.listed(problem, sums_of(problem), machine, direction)
        plan, solved = constraints.granted(wanted_plan, offered, problem, machine)[:2]
        return plan, None if solved is problem else solved
    return solution(problem, machine)


_distance_launcher = functools.lru_cache(CACHED_CALLS)(_C.distance)


def distance(problem: DistanceProblem, *tensors: Tensor | None) -> None:
    """`tensors` are the fields of csrc/simt/distance.h's DistanceOperands."""
    if this_thread.recorder:
        this_thread.recorder.note(functools.partial(distance, problem), tensors, ())
    device = index_of(next(tensor for tensor in tensors if tensor is not None).device)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    _distance_launcher(problem, device)(addresses, *queue_of(device))


_cast_launcher = functools.lru_cache(CACHED_CALLS)(_C.cast)


def cast(rows: tuple[Shape, ...], dtype: Dtype, buffer: Tensor, *weights: Tensor) -> None:
    """csrc/runtime/cast.h says what a weight's row holds."""
    if this_thread.recorder:
        this_thread.recorder.note(functools.partial(cast, rows, dtype), (buffer, *weights), ())
    device, sources = index_of(buffer.device), [each.data_ptr() for each in weights]
    _cast_launcher(rows, dtype, device)(buffer.data_ptr(), sources, *queue_of(device), settings.overlap)


def queue_of(device: int) -> tuple[int, int]:
    """The stream, and the number of the host's threads."""
    return (0, torch.get_num_threads()) if device == HOST else (current_stream(device), 0)
