"""Whether an input gradient should apply its layer's mask as it loads, or leave that to a pass of its own."""

from __future__ import annotations

from dataclasses import replace

from vggkernels.planner.arguments import dense
from vggkernels.planner.machine import Machine
from vggkernels.planner.problem import Layout, Problem
from vggkernels.planner.selection import choose


def masks_while_loading(problem: Problem, machine: Machine) -> bool:
    """Only loading warps can apply a mask. They are slower than TMA, so the pass that they save must cost more."""
    assert problem.input_mask
    passed = dense((*problem.input.size[:2], *problem.input_mask), 2, channels_last=problem.input.stride.c == 1)
    apart = replace(problem, input=Layout.of(passed.shape, passed.strides), input_mask=None)
    moved = (problem.input.elements + apart.input.elements) * problem.dtype.bytes
    fused, rest = (choose(each, machine).nanoseconds(each, machine) for each in (problem, apart))
    return fused < rest + machine.launch_ns + moved / machine.dram_gbs
