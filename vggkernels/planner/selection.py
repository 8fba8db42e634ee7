"""Choose the plan with the least modelled time. Nothing is timed at run time."""

from __future__ import annotations

import functools
from operator import methodcaller

from vggkernels.planner.describe import sums_of
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import DirectPlan, Kernel, Plan
from vggkernels.planner.problem import Problem
from vggkernels.planner.registry import families


def choose(problem: Problem, machine: Machine | None) -> Plan:
    """From the first family of kernels that has any plan. `machine` is None for the host."""
    for family in families(problem, machine) if machine else ():
        assert machine
        if plans := [plan for kernel in family for plan in (kernel.shortlist or kernel.plans)(problem, machine)]:
            return min(plans, key=methodcaller("nanoseconds", problem, machine))
    return DirectPlan()


def ranked(problem: Problem, machine: Machine) -> list[Plan]:
    """The chosen plan, then the others of its family, fastest first."""
    chosen = choose(problem, machine)
    for family in families(problem, machine):
        if plans := [plan for kernel in family for plan in kernel.plans(problem, machine)]:
            return sorted(plans, key=lambda plan: (plan != chosen, plan.nanoseconds(problem, machine)))
    return [chosen]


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
