"""`vk.explain`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from vggkernels import runtime
from vggkernels.planning import cost
from vggkernels.planning.candidates import why_direct
from vggkernels.planning.machine import Machine
from vggkernels.planning.plans import Plan
from vggkernels.planning.problem import Problem

RUNNERS_UP = 2


def explain(function_or_model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> str:
    """Call `function_or_model` once, without gradients, and say which kernel each of our calls in it ran, and why.

    The text is for people to read, and its wording may change.
    """
    if not callable(function_or_model):
        raise TypeError(f"function_or_model must be callable, not {type(function_or_model).__name__}")
    calls: list[tuple[Plan, Problem, Machine | None]] = []
    caller = threading.get_ident()

    def observe(plan: Plan, problem: Problem, machine: Machine | None) -> None:
        if threading.get_ident() == caller:
            calls.append((plan, problem, machine))

    with runtime.observing(observe), torch.no_grad():
        function_or_model(*inputs, **keywords)
    paragraphs = [f"{number}. " + "\n   ".join(_lines(*call)) for number, call in enumerate(calls, start=1)]
    return "\n".join(paragraphs) or "No call of vk.conv2d or vk.linear was made."


def _lines(plan: Plan, problem: Problem, machine: Machine | None) -> list[str]:
    fused = ["ReLU"] * problem.relu + ["2×2 max-pool"] * (problem.pool > 1)
    lines = [_call(problem), f"kernel: {plan}" + f", with {' and '.join(fused)} fused" * bool(fused)]
    modelled = machine and cost.estimate(plan, problem, machine)
    if not machine or not modelled:
        return [*lines, f"why: {why_direct(problem, machine)}"]
    others = [other for other in cost.ranked(problem, machine) if other != plan]
    lines.append(
        f"modelled: {modelled.nanoseconds / 1e3:.1f} µs, bottleneck {modelled.bottleneck}; "
        f"the fastest of {len(others) + 1} plans on the {machine.name}"
    )
    return lines + [
        f"next: {other}, {cost.nanoseconds(other, problem, machine) / 1e3:.1f} µs" for other in others[:RUNNERS_UP]
    ]


def _call(problem: Problem) -> str:
    dtype = "TF32" if problem.tf32 else problem.dtype.name
    if problem.linear:
        return f"linear, {dtype}, {problem.input.size.x} rows, {problem.input.size.c} → {problem.output.size.c}"
    shapes = [
        "×".join(map(str, sides))
        for sides in (*[s[:2] + s[3:] for s in (problem.input.size, problem.output.size)], problem.filter[1:])
    ]
    return f"conv2d, {dtype}, {shapes[0]} → {shapes[1]}, {shapes[2]} filter"
