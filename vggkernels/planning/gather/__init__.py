"""The plans of the gathering mma.sync kernels. docs/gather-kernels.md describes them."""

from __future__ import annotations

from collections.abc import Iterator

from vggkernels.planning.gather.band import band_plans
from vggkernels.planning.gather.gemm import gemm_plans
from vggkernels.planning.gather.limits import in_reach
from vggkernels.planning.gather.patch_gradient import patch_gradient_plans
from vggkernels.planning.gather.scatter import scatter_plans
from vggkernels.planning.gather.stem import stem_plans
from vggkernels.planning.machine import Machine
from vggkernels.planning.plans import Plan
from vggkernels.planning.problem import Problem


def gather_plans(problem: Problem, machine: Machine) -> Iterator[Plan]:
    if in_reach(problem, machine):
        for plans in (stem_plans, scatter_plans, band_plans, patch_gradient_plans, gemm_plans):
            yield from plans(problem, machine)
