"""Choose the plan with the least modelled time. Nothing is timed at run time."""

from __future__ import annotations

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


def fastest_of(kernel: Kernel, problem: Problem, machine: Machine) -> Plan | None:
    return min(kernel.plans(problem, machine), key=lambda plan: plan.nanoseconds(problem, machine), default=None)
