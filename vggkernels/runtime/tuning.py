"""Time the best few plans of a call, and keep the fastest. Only `vk.accelerate(model, tune=True)` comes here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from vggkernels import _torch
from vggkernels.planner import selection
from vggkernels.planner.arguments import Numbers, Shape
from vggkernels.planner.describe import Description
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Plan
from vggkernels.planner.problem import Problem
from vggkernels.runtime import switches, timing, winners
from vggkernels.runtime.extension import machine_of
from vggkernels.runtime.launch import CACHED_CALLS, GIVEN_OUTPUT, Prepared

LEAST_GAIN = 1.02  # over the model's choice. Less may be noise
QUIET_SECONDS = 0.2  # shorter work shows no progress bar

Item = TypeVar("Item")


def with_progress(items: Sequence[Item]) -> Iterable[Item]:
    """The items, with a progress bar while this thread tunes."""
    if not switches.is_tuning():
        return items
    bar: Iterable[Item] = tqdm(items, "vk.accelerate is tuning", leave=False, unit="step", delay=QUIET_SECONDS)
    return bar


def tuned(description: Description, tensors: Sequence[Any], numbers: Numbers) -> Prepared:
    """The fastest way to run a call. Its tensors come in the order of `operands.NAMES`, and none is written."""
    device, out = tensors[0].device, tensors[GIVEN_OUTPUT]
    contenders = _contenders(description, device, out is not None)
    default = next(iter(contenders.values()))
    if len(contenders) == 1 or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return default

    def operands() -> Sequence[Any]:
        scratch = None if out is None else noise(out.shape, out.stride(), out.dtype, device)
        return *tensors[:GIVEN_OUTPUT], scratch, *tensors[GIVEN_OUTPUT + 1 :]

    return contenders.get(_winner(contenders, device, operands, numbers).name, default)


def our_microseconds(
    description: Description, device: torch.device, operands: Callable[[], Sequence[Any]], numbers: Numbers
) -> float:
    """The time of a call's fastest plan. `operands` makes its tensors, unless the time has been saved."""
    return _winner(_contenders(description, device, False), device, operands, numbers).microseconds


def fastest(contest: object, device: torch.device, timers: Callable[[], Mapping[str, timing.Timer]]) -> winners.Winner:
    """The saved winner, or that of a race between the `timers`. The first wins unless another is clearly faster."""

    def run() -> winners.Winner:
        with _torch.without_torch_functions(), switches.observing(None):
            times = {name: each.median_us for name, each in timing.race(timers()).items()}
        first, best = next(iter(times)), min(times, key=times.__getitem__)
        name = best if times[first] > LEAST_GAIN * times[best] else first
        return winners.Winner(name, times[name])

    machine = machine_of(device)
    return winners.recalled(f"{machine.name} {machine.multiprocessors}" if machine else "host", contest, run)


def noise(shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Normal values, since zeros draw less power and so run faster. PyTorch's generators stay as they were."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    values = torch.randn(max(span, 0), dtype=dtype, device=device, generator=torch.Generator(device))
    return values.as_strided(shape, strides)


def _winner(
    contenders: Mapping[str, Prepared], device: torch.device, operands: Callable[[], Sequence[Any]], numbers: Numbers
) -> winners.Winner:
    def timers() -> Mapping[str, timing.Timer]:
        tensors = tuple(operands())
        return {
            name: timing.queued_timer(functools.partial(_start, prepared, numbers), [tensors])
            for name, prepared in contenders.items()
        }

    problems = [launch.problem for launch, _ in next(iter(contenders.values())).launches]
    return fastest((problems, list(contenders)), device, timers)


def _start(prepared: Prepared, numbers: Numbers, *tensors: Any) -> None:
    prepared.run(numbers, tensors[0], [0 if tensor is None else tensor.data_ptr() for tensor in tensors])


def _contenders(description: Description, device: torch.device, given_output: bool) -> dict[str, Prepared]:
    """By name, with the model's choice first. A call that has a planner of its own, or two launches, has no other."""
    found = [Prepared.of(description, device, given_output)]
    if not description.planner and len(found[0].launches) == 1:
        chosen = found[0].launches[0][0]
        settled = description._replace(problem=chosen.problem)
        rivals = (
            plan for plan in _rivals(chosen.problem, machine_of(device)) if plan.sums_bias == chosen.plan.sums_bias
        )
        found += [Prepared.of(settled, device, given_output, plan) for plan in rivals]
    named: dict[str, Prepared] = {}
    for prepared in found:
        named.setdefault(" + ".join(str(launch.plan) for launch, _ in prepared.launches), prepared)
    return named


@functools.lru_cache(CACHED_CALLS)
def _rivals(problem: Problem, machine: Machine | None) -> list[Plan]:
    return selection.rivals(selection.ranked(problem, machine)[1:]) if machine else []
