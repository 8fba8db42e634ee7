"""Choose the plan with the least modelled time. Nothing is timed at run time."""

from __future__ import annotations

import functools

from vggkernels.planner.describe import sums_of
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import DirectPlan, Kernel, Plan
from vggkernels.planner.problem import Problem
from vggkernels.planner.registry import families


def ranked(problem: Problem, machine: Machine) -> list[Plan]:
    """The plans of the first family of kernels that has any, fastest first."""
    for family in families(problem, machine):
        if plans := [plan for kernel in family for plan in kernel.plans(problem, machine)]:
            return sorted(plans, key=lambda plan: plan.nanoseconds(problem, machine))
    return [DirectPlan()]


def choose(problem: Problem, machine: Machine | None) -> Plan:
    """`machine` is None for the host."""
    return ranked(problem, machine)[0] if machine else DirectPlan()


@functools.lru_cache(maxsize=4096)
def solution(problem: Problem, machine: Machine | None) -> tuple[Plan, Problem | None]:
    """A plan. Where no fast kernel has the epilogue, it is for the sums alone, and their problem comes with it."""
    plan = choose(problem, machine)
    if isinstance(plan, DirectPlan) and (sums := sums_of(problem)):
        first = choose(sums, machine)
        if not isinstance(first, DirectPlan):
            return first, sums
    return plan, None


def fastest_of(kernel: Kernel, problem: Problem, machine: Machine) -> Plan | None:
    return min(kernel.plans(problem, machine), key=lambda plan: plan.nanoseconds(problem, machine), default=None)
