"""`vk.plans`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from vggkernels import functional, runtime
from vggkernels.planner import constraints
from vggkernels.planner.constraints import DIRECTIONS, Plan
from vggkernels.planner.describe import Description, sums_of
from vggkernels.planner.machine import Machine
from vggkernels.planner.registry import refusals
from vggkernels.runtime.operands import NARROW

_FUNCTIONS = [getattr(functional, name) for name in functional.__all__]


@dataclass(frozen=True)
class Choices:
    """What can run one direction of a call."""

    candidates: tuple[Plan, ...]  # the default comes first
    refused: dict[str, str]  # why each other kernel cannot run it

    def __str__(self) -> str:
        times = ["" if plan.microseconds is None else f"{plan.microseconds:.1f} µs" for plan in self.candidates]
        lines = [f"{time:>12}  {plan.name}" for time, plan in zip(times, self.candidates, strict=True)]
        return "\n".join(lines + [f"{'refused':>12}  {kernel}: {why}" for kernel, why in self.refused.items()])


def plans(
    function: Callable[..., Any], /, input: Any, weight: Any, *arguments: Any, **keywords: Any
) -> dict[str, Choices]:
    """The plans for `function(input, weight, ...)`, under "forward", "input_gradient" and "weight_gradient".

    `function` is one of our convolutions or `linear`. Nothing is launched, and no gradient is touched.
    """
    if not any(function is each for each in _FUNCTIONS):
        raise TypeError(f"function must be vk.linear or one of vk's convolutions, not {function!r}")
    narrow = keywords.get("out_dtype") in NARROW or getattr(input, "dtype", None) in NARROW
    in_int8 = narrow and keywords.get("out_dtype") not in (None, torch.int32)
    for name, tensor in (("input", input), ("weight", weight)):
        if not isinstance(tensor, torch.Tensor) or not (tensor.is_floating_point() or in_int8) or tensor.is_meta:
            raise TypeError(f"{name} must be a real floating-point tensor on the CPU or a GPU")
    found: dict[str, Choices] = {}

    def note(description: Description, machine: Machine | None) -> None:
        problem, direction = description.problem, description.direction
        if not description.planner and direction not in found:
            offered = constraints.listed(problem, sums_of(problem), machine, direction)
            kernels = {each.public.kernel for each in offered}
            refused = {name: why for name, why in refusals(problem, machine).items() if name not in kernels}
            found[direction] = Choices(tuple(each.public for each in offered), refused)

    keywords.pop("plan", None)
    with runtime.rehearsing(note):
        function(input, weight, *arguments, **keywords)  # with or without a mask, as the caller's own call would be
        if narrow or keywords.get("scatter") is not None:  # these have no gradients
            return found
        with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            input, weight = (_ordinary(tensor).requires_grad_() for tensor in (input, weight))
            keywords = {name: _ordinary(value) for name, value in keywords.items()}
            result = function(input, weight, *map(_ordinary, arguments), **keywords)
            output = result[-1] if isinstance(result, tuple) else result
            torch.autograd.grad(output, (input, weight), torch.empty_like(output))
    return {direction: found[direction] for direction in DIRECTIONS}


def _ordinary(value: Any) -> Any:
    """A tensor that autograd can save, outside the caller's graph."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.clone() if value.is_inference() else value.detach()
