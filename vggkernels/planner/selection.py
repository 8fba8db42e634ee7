"""Model each candidate's time, and choose the least. Nothing is timed at run time."""

from __future__ import annotations

import math
from typing import cast

from vggkernels.planner.estimate import Estimate
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import DirectPlan, HopperPlan, MmaPlan, Plan, ProductPlan
from vggkernels.planner.problem import Problem
from vggkernels.planner.registry import families
from vggkernels.planner.sm80.cost import estimate_mma, estimate_product
from vggkernels.planner.sm80.mma import mma_plans
from vggkernels.planner.sm90.cost import estimate_hopper


def estimate(plan: Plan, problem: Problem, machine: Machine) -> Estimate | None:
    """The direct kernel has no model: it runs only what nothing else can."""
    if hasattr(plan, "estimate"):  # the kernels outside the study keep their models beside their plans
        return cast(Estimate, plan.estimate(problem, machine))
    if isinstance(plan, MmaPlan):
        return estimate_mma(plan, problem, machine)
    if isinstance(plan, ProductPlan):
        return estimate_product(plan, problem, machine)
    return estimate_hopper(plan, problem, machine) if isinstance(plan, HopperPlan) else None


def nanoseconds(plan: Plan, problem: Problem, machine: Machine) -> float:
    modelled = estimate(plan, problem, machine)
    return modelled.nanoseconds if modelled else math.inf


def fastest_mma(problem: Problem, machine: Machine) -> MmaPlan | None:
    """What a card without the Hopper kernels would run."""
    return min(mma_plans(problem, machine), key=lambda plan: nanoseconds(plan, problem, machine), default=None)


def ranked(problem: Problem, machine: Machine) -> list[Plan]:
    """The plans of the best family of kernels that has any, fastest first."""
    for family in families(problem, machine):
        if plans := list(family):
            return sorted(plans, key=lambda plan: nanoseconds(plan, problem, machine))
    return [DirectPlan()]


def choose(problem: Problem, machine: Machine | None) -> Plan:
    """`machine` is None for the host."""
    return ranked(problem, machine)[0] if machine else DirectPlan()
