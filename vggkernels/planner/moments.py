"""Whether a layer leaves the moments of its output, so that the norm after it need not read that output twice."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from vggkernels.planner.describe import Description
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Plan
from vggkernels.planner.problem import Dtype, Problem
from vggkernels.planner.selection import choose
from vggkernels.planner.simt.thread_group import QUAD
from vggkernels.planner.sm90.tiled.plan import Schedule, TiledPlan

LEAST_L2_SHARE = 0.5  # a smaller output stays in L2, where a pass over it costs as little as merging the moments does


def settled(
    description: Description, machine: Machine | None, chooser: Callable[[Problem, Machine | None], Plan] | None
) -> Description:
    """With the shape of the moments and their plan, or without moments. A `chooser` has the last word."""
    problem = description.problem
    plain = replace(problem, extras=problem.extras._replace(moments=False))
    plan = chooser(problem, machine) if chooser else machine and _plan_if_faster(problem, plain, machine)
    if not isinstance(plan, TiledPlan):
        return description._replace(problem=plain)
    size, parts = problem.output.size, 2 if plan.schedule is Schedule.cooperative_pixels else 1
    rows = plan.tiling.tiles.volume * parts // size.n
    row_bytes = (2 * size.c + QUAD) * Dtype.float32.bytes  # as in csrc/common/problem.h
    return description._replace(mask=(size.n, rows, row_bytes), planner=lambda _: plan)


def _plan_if_faster(problem: Problem, plain: Problem, machine: Machine) -> Plan | None:
    output_bytes = problem.output.elements * problem.output_dtype.bytes
    if output_bytes < LEAST_L2_SHARE * machine.l2_bytes:
        return None
    plan, apart = choose(problem, machine), choose(plain, machine).nanoseconds(plain, machine)
    return plan if plan.nanoseconds(problem, machine) < apart + output_bytes / machine.dram_gbs else None
