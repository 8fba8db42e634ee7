"""The plans of the gathering mma.sync kernels."""

from __future__ import annotations

from collections.abc import Iterator

from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Kernel, Plan
from vggkernels.planner.problem import Problem
from vggkernels.planner.sm80.gather.band import band_plans
from vggkernels.planner.sm80.gather.gemm import gemm_plans
from vggkernels.planner.sm80.gather.limits import in_reach
from vggkernels.planner.sm80.gather.patch_gradient import patch_gradient_plans
from vggkernels.planner.sm80.gather.scatter import scatter_plans
from vggkernels.planner.sm80.gather.stem import stem_plans


def gather_plans(problem: Problem, machine: Machine) -> Iterator[Plan]:
    if in_reach(problem, machine):
        for plans in (stem_plans, scatter_plans, band_plans, patch_gradient_plans, gemm_plans):
            yield from plans(problem, machine)


KERNEL = Kernel(
    "gather",
    gather_plans,
    takes="layers without pool, mask or second output, on a card with mma.sync for their precision",
)
