"""Whether a weight gradient should copy its activations into channels_last, where wgmma can take them."""

from __future__ import annotations

from dataclasses import replace

from vggkernels.planner.arguments import dense
from vggkernels.planner.machine import Machine
from vggkernels.planner.problem import Layout, Problem
from vggkernels.planner.selection import choose
from vggkernels.planner.sm80.gather.cost import DRAM_SHARE
from vggkernels.planner.sm90.weight_gradient import WeightGradientPlan


def copies_first(problem: Problem, machine: Machine) -> tuple[bool, bool]:
    """For the fine activation and the coarse one."""
    given = problem.input, problem.output
    copied = [not each.has_vectors(problem.dtype) for each in given]
    fine, coarse = (_channels_last(each) if copies else each for each, copies in zip(given, copied, strict=True))
    relaid = replace(problem, input=fine, output=coarse)
    if not isinstance(plan := choose(relaid, machine), WeightGradientPlan):
        return False, False
    moved = [2 * each.elements * problem.dtype.bytes for each, copies in zip(given, copied, strict=True) if copies]
    copying = sum(machine.launch_ns + each / machine.dram_gbs / DRAM_SHARE for each in moved)
    wins = copying + plan.nanoseconds(relaid, machine) < choose(problem, machine).nanoseconds(problem, machine)
    return wins and copied[0], wins and copied[1]


def _channels_last(layout: Layout) -> Layout:
    return Layout.of(*dense(layout.size, len(layout.size.pixels), True)[:2])
