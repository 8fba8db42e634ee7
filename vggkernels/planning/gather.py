"""The plans of the gathering mma.sync kernels."""

from __future__ import annotations

from collections.abc import Iterator

from vggkernels.planning.machine import Machine
from vggkernels.planning.plans import Plan
from vggkernels.planning.problem import Problem


def gather_plans(problem: Problem, machine: Machine) -> Iterator[Plan]:
    yield from ()
