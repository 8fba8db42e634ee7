"""`vk.explain`."""

from __future__ import annotations

import textwrap
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from vggkernels import _torch, runtime
from vggkernels.compiler.capture import Accelerated
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.compiler.observer import Left, Running, observing
from vggkernels.compiler.snapshot import restored
from vggkernels.ops.activations import ACTIVATIONS
from vggkernels.planner import selection
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Plan
from vggkernels.planner.problem import Form, Problem
from vggkernels.planner.registry import why_direct
from vggkernels.planner.simt.pointwise import DirectPointwisePlan

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

RUNNERS_UP = 2
INDENT, WIDTH = "   ", 110


def explain(function_or_model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> str:
    """Call `function_or_model` once, without gradients, and say which of our kernels ran, and why.

    For a model it also says what `accelerate` fuses and what it leaves, whether or not it has been applied.
    The model, the inputs and the random generators are left as they were.
    The text is for people to read, and its wording may change.
    """
    if not callable(function_or_model):
        raise TypeError(f"function_or_model must be callable, not {type(function_or_model).__name__}")
    paragraphs: list[list[str]] = []
    left: list[Left] = []
    names: list[str] = []  # of the layer that the next launch belongs to
    caller = threading.get_ident()

    def observe(plan: Plan, problem: Problem, machine: Machine | None) -> None:
        if threading.get_ident() == caller:
            call, *details = _lines(plan, problem, machine)
            paragraphs.append([f"{names.pop()}: {call}" if names else call, *details])

    def note_event(event: Running | Left) -> None:
        if isinstance(event, Left):
            left.append(event)
        elif isinstance(step := event.step, LayerStep):
            names.append(" + ".join((step.name, *step.parts)))
        else:
            paragraphs.append([f"{step.name}: {step.parts[0]}, {_sides(event.operands[0].shape)}", "kernel: distance"])

    with (
        restored(function_or_model, (inputs, keywords)),
        runtime.observing(observe),
        observing(note_event),
        torch.no_grad(),
    ):
        _accelerated(function_or_model)(*inputs, **keywords)
    lines = [f"{number}. " + "\n   ".join(paragraph) for number, paragraph in enumerate(paragraphs, start=1)]
    return "\n".join([*(lines or ["No call of our kernels was made."]), *_left_lines(left)])


def _accelerated(model: Any) -> Any:
    """A model with layers of PyTorch's is captured for this one call, and stays as it was."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    captured = any(isinstance(module.forward, Accelerated) or _torch.is_compiled(module) for module in modules)
    has_layers = any(isinstance(module, _LAYERS) for module in modules)
    return Accelerated(model, inductor=False) if has_layers and not captured else model


def _left_lines(left: Iterable[Left]) -> list[str]:
    reasons: dict[str, dict[str, None]] = defaultdict(dict)
    for name, why in left:
        reasons[why][name] = None
    lines = []
    for why, layers in reasons.items():
        lines += [
            f"Left with PyTorch: {why}",
            *textwrap.wrap(", ".join(layers), initial_indent=INDENT, subsequent_indent=INDENT, width=WIDTH),
        ]
    return lines


def _sides(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape))


def _lines(plan: Plan, problem: Problem, machine: Machine | None) -> list[str]:
    extras = problem.extras
    fused = ["scale"] * extras.scaled + ["residual"] * bool(extras.residual)
    fused += [ACTIVATIONS[problem.activation.name].words] if problem.activation.value else []
    fused += ["2×2 max-pool"] * (problem.pool > 1) + ["a second output"] * bool(extras.kept)
    lines = [_call(problem), f"kernel: {plan}" + f", with {' and '.join(fused)} fused" * bool(fused)]
    modelled = machine and plan.estimate(problem, machine)
    if isinstance(plan, DirectPointwisePlan):
        return [*lines, "why: no fast kernel has this epilogue, so it takes a pass of its own"]
    if not machine or not modelled:
        return [*lines, f"why: {why_direct(problem, machine)}"]
    others = [other for other in selection.ranked(problem, machine) if other != plan]
    lines.append(
        f"modelled: {modelled.nanoseconds / 1e3:.1f} µs, bottleneck {modelled.bottleneck}; "
        f"the fastest of {len(others) + 1} plans on the {machine.name}"
    )
    return lines + [
        f"next: {other}, {other.nanoseconds(problem, machine) / 1e3:.1f} µs" for other in others[:RUNNERS_UP]
    ]


def _call(problem: Problem) -> str:
    dtype = "TF32" if problem.tf32 else problem.dtype.name
    if problem.linear:
        return f"linear, {dtype}, {problem.input.size.x} rows, {problem.input.size.c} → {problem.output.size.c}"
    rank = 3 if max(problem.input.size.z, problem.output.size.z, problem.filter.z) > 1 else 2
    before, after = (_sides(size[:2] + size[-rank:]) for size in (problem.input.size, problem.output.size))
    name = "conv_transpose" if problem.form is Form.transposed else "conv"
    return f"{name}{rank}d, {dtype}, {before} → {after}, {_sides(problem.filter[-rank:])} filter"
