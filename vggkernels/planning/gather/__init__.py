"""The plans of the gathering mma.sync kernels. docs/gather-kernels.md describes them."""

from __future__ import annotations

from collections.abc import Iterator

from vggkernels.planning.gather.gemm import gemm_plans
from vggkernels.planning.gather.limits import in_reach
from vggkernels.planning.machine import Machine
from vggkernels.planning.plans import Plan
from vggkernels.planning.problem import Problem


def gather_plans(problem: Problem, machine: Machine) -> Iterator[Plan]:
    if in_reach(problem, machine):
        yield from gemm_plans(problem, machine)
