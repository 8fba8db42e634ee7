"""`vk.explain`."""

from __future__ import annotations

import textwrap
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from vggkernels import _torch, runtime
from vggkernels.compiler.accelerate import install, is_accelerated
from vggkernels.compiler.backend import Options
from vggkernels.compiler.capture import Acceleration
from vggkernels.compiler.layer_step import LayerStep, by_cudnn
from vggkernels.compiler.narrow_step import NarrowStep
from vggkernels.compiler.observer import Event, Graph, InPython, Left, Running, observing
from vggkernels.compiler.snapshot import restored
from vggkernels.ops.activations import ACTIVATIONS
from vggkernels.ops.passes import Pass
from vggkernels.planner import selection
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Plan
from vggkernels.planner.problem import Dims, Dtype, Extras, Form, Problem
from vggkernels.planner.registry import why_direct
from vggkernels.planner.simt.narrowing import NarrowingPlan
from vggkernels.planner.simt.norm import READ_UPSTREAM, ChannelNormPlan, NormPlan
from vggkernels.planner.simt.pointwise import DirectPointwisePlan
from vggkernels.planner.simt.resample import ResamplePlan

RUNNERS_UP, COSTLIEST = 2, 5
INDENT, WIDTH = "   ", 110
_BACKWARD, _WHOLE = "backward", "the whole model"


def explain(function_or_model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> str:
    """Call `function_or_model` once, and say how much of it ran on our kernels, on which, and why.

    For a model it also says what `accelerate` fuses and what it leaves, whether or not it has been applied.
    A module in train mode also goes through a backward pass, unless gradients are switched off.
    The model, the inputs and the random generators are left as they were.
    The text is for people to read, and its wording may change.
    """
    if not callable(function_or_model):
        raise TypeError(f"function_or_model must be callable, not {type(function_or_model).__name__}")
    module = function_or_model if isinstance(function_or_model, nn.Module) else None
    trains = module is not None and module.training and torch.is_grad_enabled()
    account = _Account()
    with restored(function_or_model, (inputs, keywords)), runtime.observing(account.launch), observing(account.event):
        if module is not None and not any(map(is_accelerated, module.modules())):
            install(module, "", Acceleration(Options()))  # until the module is restored
        with torch.set_grad_enabled(trains):
            outputs = function_or_model(*inputs, **keywords)
        if module is not None and trains:
            account.backward(outputs, module)
    return "\n".join([*_summary(account.events), *account.lines(), *_grouped_lines(account.events)])


class _Account:
    """Collects what this thread's call does."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._paragraphs: list[list[str]] = []
        self._label, self._caller = "", threading.get_ident()

    def launch(self, plan: Plan, problem: Problem, machine: Machine | None) -> None:
        prepares = isinstance(plan, NarrowingPlan) or (problem.extras.guarded and plan.kernel != "statistics")
        if threading.get_ident() == self._caller and not prepares:
            call, *details = _lines(plan, problem, machine)
            self._paragraphs.append([f"{self._label}: {call}" if self._label else call, *details])
            self._label = self._label if self._label == _BACKWARD else ""

    def event(self, event: Event) -> None:
        if self._label == _BACKWARD:  # a checkpoint's recomputation
            return
        self.events.append(event)
        if isinstance(event, Running) and isinstance(step := event.step, LayerStep | Pass):
            self._label = " + ".join((step.name, *step.parts))
            if by_cudnn(step):
                self._paragraphs.append([f"{step.name}: {_sides(event.operands[0].shape)}", "kernel: cuDNN's"])
        elif isinstance(event, Running):
            call = f"{event.step.name}: {event.step.parts[0]}, {_sides(event.operands[0].shape)}"
            self._paragraphs.append([call, "kernel: distance"])

    def backward(self, outputs: Any, module: nn.Module) -> None:
        """To the parameters alone, and without touching their `grad`."""
        ends = [each for each in _torch.tree_leaves(outputs) if isinstance(each, torch.Tensor) and each.requires_grad]
        starts, self._label = [each for each in module.parameters() if each.requires_grad], _BACKWARD
        if ends and starts:
            with torch.autograd.set_multithreading_enabled(False):
                try:
                    torch.autograd.grad(ends, starts, list(map(torch.ones_like, ends)), True, allow_unused=True)
                except RuntimeError as error:  # as under reentrant checkpointing
                    self._paragraphs.append([f"The backward pass could not be followed: {error}"])

    def lines(self) -> list[str]:
        numbered = enumerate(self._paragraphs, start=1)
        lines = [f"{number}. " + f"\n{INDENT}".join(paragraph) for number, paragraph in numbered]
        return lines or ["No call of our kernels was made."]


def _summary(events: Sequence[Event]) -> list[str]:
    """Nothing for a call that captured no graph and tried none."""
    graphs, left = (
        [each for each in events if isinstance(each, Graph)],
        [each for each in events if isinstance(each, Left)],
    )
    in_python = dict.fromkeys(each for each in events if isinstance(each, InPython))
    if not graphs and not in_python:
        return []
    steps = [each.step for each in events if isinstance(each, Running) and isinstance(each.step, LayerStep)]
    layers, taken = sum(not by_cudnn(step) for step in steps), sum(graph.taken_flop for graph in graphs)
    share = taken / max(taken + sum(graph.cudnn_flop for graph in graphs) + sum(layer.flop for layer in left), 1)
    work = sum((Counter(graph.other_work) for graph in graphs), Counter[str]())
    names = dict.fromkeys(graph.name or _WHOLE for graph in graphs)
    lines = [
        f"Our kernels ran {layers} of {len(steps) + len(left)} captured layers, with {share:.0%} of their arithmetic."
    ]
    lines += _wrapped(f"Graphs ({len(names)}): ", names)
    lines += [f"{each.name or _WHOLE} runs as Python, because {each.why}" for each in in_python]
    costliest = [f"{name} {time / 1e3:,.0f} µs" for name, time in work.most_common(COSTLIEST)]
    return [*lines, *_wrapped("PyTorch's costliest work in those graphs, as modelled for an H100: ", costliest), ""]


def _wrapped(opening: str, items: Iterable[str]) -> list[str]:
    return textwrap.wrap(", ".join(items), initial_indent=opening, subsequent_indent=INDENT, width=WIDTH)


def _grouped_lines(events: Iterable[Event]) -> list[str]:
    """The layers that are special in some way, under a heading for each way."""
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for event in events:
        if isinstance(event, Left):
            groups[f"Left with PyTorch: {event.why}"][event.name] = None
        elif isinstance(event, Running) and isinstance(event.step, LayerStep):
            for heading in _headings(event.step):
                groups[heading][event.step.name] = None
    return [line for heading, names in groups.items() for line in (heading, *_wrapped(INDENT, names))]


def _headings(step: LayerStep) -> Iterator[str]:
    if isinstance(step, NarrowStep):
        yield (
            "In FP8:" if step.dtype is Dtype.float8_e4m3fn else "In fp16, and again in TF32 if a value is out of range:"
        )
    if step.why_not_fp8:
        yield f"Not in FP8: {step.why_not_fp8}"
    if by_cudnn(step):
        yield "On cuDNN's convolution, with our epilogue and in our layout:"


def _sides(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape))


def _lines(plan: Plan, problem: Problem, machine: Machine | None) -> list[str]:
    extras = problem.extras
    fused = ["scale"] * extras.scaled + ["residual"] * (bool(extras.residual) and plan.kernel not in READ_UPSTREAM)
    fused += [ACTIVATIONS[problem.activation.name].words] if problem.activation.value else []
    fused += ["2×2 max-pool"] * (problem.pool > 1) + ["a second output"] * bool(extras.kept)
    fused += ["the next norm's moments"] * extras.moments
    lines = [_call(problem), f"kernel: {plan}" + f", with {' and '.join(fused)} fused" * bool(fused)]
    if isinstance(plan, NormPlan | ChannelNormPlan | ResamplePlan):
        return [f"{problem.dtype.name}, {_sides(problem.output.size)}", lines[1]]
    modelled = machine and plan.estimate(problem, machine)
    if isinstance(plan, DirectPointwisePlan) and problem.weight.stride == Dims(0, 0, 0, 0, 0):
        what = "a copy" if extras == Extras() and not plan.channel_sums else "a pass over a gradient"
        return [f"{what}, {_sides(problem.output.size)}", f"kernel: {plan}"]
    if isinstance(plan, DirectPointwisePlan) and problem.groups == problem.input.size.c and problem.filter.volume == 1:
        return [f"an epilogue, {_sides(problem.output.size)}", lines[1]]
    if isinstance(plan, DirectPointwisePlan):
        return [*lines, "why: no fast kernel has this epilogue, so it takes a pass of its own"]
    if not machine or not modelled:
        return [*lines, f"why: {why_direct(problem, machine)}"]
    ranked = selection.ranked(problem, machine)
    others = [other for other in ranked if other != plan]
    rank = "the fastest" if plan == ranked[0] else "chosen in place of the model's fastest"
    lines.append(
        f"modelled: {modelled.nanoseconds / 1e3:.1f} µs, bottleneck {modelled.bottleneck}; "
        f"{rank} of {len(others) + 1} plans on the {machine.name}"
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
    name = "weight gradient of conv" if problem.form is Form.weight_gradient else name
    return f"{name}{rank}d, {dtype}, {before} → {after}, {_sides(problem.filter[-rank:])} filter"
