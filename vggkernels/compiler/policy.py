"""Whether we expect a match to beat PyTorch. Nothing is timed: both sides are modelled."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from vggkernels import _torch, runtime
from vggkernels.compiler.facts import facts
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.compiler.matches import Match
from vggkernels.planner import selection
from vggkernels.planner.arguments import Epilogue, ExtraOperands, Operand, Operands, dense
from vggkernels.planner.describe import describe_forward, describe_input_gradient, describe_weight_gradient
from vggkernels.planner.estimate import operand_bytes
from vggkernels.planner.machine import HOPPER, Machine
from vggkernels.planner.problem import Dtype, Problem
from vggkernels.runtime.operands import DTYPES

# cuDNN and cuBLAS on an H100, as shares of the machine's rates, and the least that one of their kernels takes.
VENDOR_ARITHMETIC, VENDOR_BANDWIDTH, VENDOR_LAUNCH_NS = 1.0, 0.85, 4000
# How often PyTorch's separate kernels read or write a tensor of the output's size. Any other part takes two passes.
PASSES = {"residual": 3.0, "2×2 max-pool": 1.25}
FEW_CHANNELS = 8  # an image, which stays in its own layout

_taking_everything = False


@contextmanager
def taking_everything() -> Iterator[None]:
    """For tests: take every match, on the CPU too."""
    global _taking_everything
    before, _taking_everything = _taking_everything, True
    try:
        yield
    finally:
        _taking_everything = before


def takes_everything() -> bool:
    return _taking_everything


def could_win(inputs: Iterable[object]) -> bool:
    """Whether a call may run on a card where we expect to win. Its first input on a GPU decides."""
    if _taking_everything or not torch.cuda.is_initialized():
        return _taking_everything
    for each in inputs:
        if isinstance(each, torch.Tensor) and each.is_cuda:
            return _hopper(each.device) is not None
    # The call may find its tensors elsewhere, but only on a card that has a context. These questions open none.
    in_use = filter(_torch.has_context, range(torch.cuda.device_count()))
    return any(torch.cuda.get_device_capability(index) == divmod(HOPPER, 10) for index in in_use)


@functools.cache
def _hopper(device: torch.device) -> Machine | None:
    try:
        machine = runtime.machine_of(device)
    except RuntimeError:  # this build has no code for the card
        return None
    return machine if machine and machine.hopper else None


def objection(match: Match) -> str | None:
    """Why the match should stay with PyTorch."""
    if _taking_everything:
        return None
    result = facts(match.nodes[0])
    if result.device.type == "cpu":
        return "it runs on the CPU, where PyTorch is faster"
    machine = _hopper(result.device)
    if not machine:
        return "the Hopper kernels do not run on this card or were not built, and cuDNN is faster than the others"
    if not isinstance(match.step, LayerStep):
        return None
    if result.dtype is torch.float64:
        return "only the slow direct kernel computes in float64"
    problems = list(_problems(match, match.step))
    ours = sum(_our_nanoseconds(problem, machine) for problem in problems)
    if ours == math.inf:
        return "only the slow direct kernel takes it, or one of its gradients"
    parts = [part for part in match.step.parts if part != "bias" or match.step.layer.rank]  # cuBLAS adds its own
    output_bytes = math.prod(result.shape) * result.dtype.itemsize
    theirs = sum(_vendor_nanoseconds(problem, machine) for problem in problems)
    theirs += sum(_streaming_nanoseconds(PASSES.get(part, 2) * output_bytes, machine) for part in parts)
    return None if ours <= theirs else f"modelled at {ours / 1e3:.1f} µs, and PyTorch at {theirs / 1e3:.1f} µs"


def _problems(match: Match, step: LayerStep) -> Iterator[Problem]:
    """The bare layer and the gradients that it will be asked for, with activations in the fast layout."""
    x, weight, result, layer = facts(match.reads[0]), facts(match.reads[1]), facts(match.nodes[0]), step.layer
    dtype, nothing, filters = DTYPES[result.dtype], ExtraOperands(), Operand(weight.shape, weight.strides)
    fast = x.shape[1] >= FEW_CHANNELS or x.strides[1] == 1
    input, output = dense(x.shape, layer.rank, fast), dense(result.shape, layer.rank, True)
    yield describe_forward(Operands(dtype, input, filters), nothing, True, layer, Epilogue(channels_last=True)).problem
    if result.requires_grad and x.requires_grad:
        yield describe_input_gradient(Operands(dtype, output, filters), nothing, True, layer, x.shape, fast).problem
    if result.requires_grad and weight.requires_grad:
        pair = Operands(dtype, *((output, input) if layer.transposed else (input, output)))
        yield describe_weight_gradient(pair, nothing, True, layer, weight.shape, weight.strides[1] == 1).problem


@functools.lru_cache(runtime.CACHED_CALLS)
def _our_nanoseconds(problem: Problem, machine: Machine) -> float:
    return selection.choose(problem, machine).nanoseconds(problem, machine)


def _vendor_nanoseconds(problem: Problem, machine: Machine) -> float:
    tflops = machine.mma_tflops / 2 if problem.tf32 else machine.mma_tflops
    if problem.dtype is Dtype.float32 and not problem.tf32:
        tflops = machine.fp32_tflops
    arithmetic = problem.flop / (tflops * 1e3 * VENDOR_ARITHMETIC) + VENDOR_LAUNCH_NS
    return max(arithmetic, _streaming_nanoseconds(sum(operand_bytes(problem)), machine))


def _streaming_nanoseconds(traffic: float, machine: Machine) -> float:
    return traffic / (machine.dram_gbs * VENDOR_BANDWIDTH) + VENDOR_LAUNCH_NS
