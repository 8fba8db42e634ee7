"""Choose the plan with the least modelled time. Nothing is timed here."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from vggkernels.planner.describe import sums_of
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import DirectPlan, Kernel, Plan
from vggkernels.planner.problem import Problem
from vggkernels.planner.registry import families
from vggkernels.planner.sm90.tiled.plan import TiledPlan

MOST_RIVALS = 9
NEAR_TIE, WORTH_SAVING_BYTES = 1.05, 64 << 20  # the model's times err by about that factor


def choose(problem: Problem, machine: Machine | None) -> Plan:
    """From the first family of kernels that has any plan. `machine` is None for the host."""
    for family in families(problem, machine) if machine else ():
        assert machine
        if plans := [plan for kernel in family for plan in (kernel.shortlist or kernel.plans)(problem, machine)]:
            return _best({plan: plan.nanoseconds(problem, machine) for plan in plans})
    return DirectPlan()


def _best(times: Mapping[Plan, float]) -> Plan:
    """The fastest, unless another is about as fast and needs far less workspace."""
    fastest = min(times, key=times.__getitem__)
    lean = (plan for plan in times if plan.workspace_bytes + WORTH_SAVING_BYTES <= fastest.workspace_bytes)
    return min(
        (plan for plan in lean if times[plan] <= NEAR_TIE * times[fastest]), key=times.__getitem__, default=fastest
    )


def ranked(problem: Problem, machine: Machine) -> list[Plan]:
    """The chosen plan, then the others of its family, fastest first."""
    chosen = choose(problem, machine)
    for family in families(problem, machine):
        if plans := [plan for kernel in family for plan in kernel.plans(problem, machine)]:
            return sorted(plans, key=lambda plan: (plan != chosen, plan.nanoseconds(problem, machine)))
    return [chosen]


def rivals(others: Sequence[Plan]) -> list[Plan]:
    """The next two in the model's order, then the best of each other way to load, schedule and split the work."""
    kinds: dict[object, Plan] = {}
    for plan in others:
        tiled = isinstance(plan, TiledPlan) and (
            plan.loading.loader,
            plan.loading.pack_input,
            plan.schedule,
            plan.ranks,
        )
        kinds.setdefault(tiled or plan, plan)
    return list(dict.fromkeys([*others[:2], *kinds.values()]))[:MOST_RIVALS]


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
