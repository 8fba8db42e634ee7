"""The plan of GroupNorm's passes. csrc/simt/plans.h says what the fields mean."""

from __future__ import annotations

from dataclasses import dataclass

from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Plan, ceil_div
from vggkernels.planner.problem import VECTOR_BYTES, Problem

THREADS, RESIDENT_BLOCKS, PIXELS_IN_FLIGHT = 256, 3, 4  # as in csrc/simt/norm.cu
LEAST_ROUNDS = 2  # so that a block reads more than it spends on adding up its threads' sums
PAIR_BYTES = 16  # of the moments of one chunk and channel, and of the statistics of one group


@dataclass(frozen=True)
class NormPlan(Plan):
    epsilon: float
    columns: int
    lanes: int
    slabs: int
    chunks: int
    pairs: int
    kernel = "norm"

    @property
    def workspace_bytes(self) -> int:
        return self.pairs * PAIR_BYTES

    def __str__(self) -> str:
        return self.kernel


def norm_plan(problem: Problem, machine: Machine | None, epsilon: float) -> NormPlan:
    """The blocks of all images together make one wave, if they can."""
    size = problem.input.size
    vectors = size.c * problem.dtype.bytes // VECTOR_BYTES
    slabs = ceil_div(vectors, THREADS)
    columns = ceil_div(vectors, slabs)
    lanes, wave = THREADS // columns, RESIDENT_BLOCKS * (machine.multiprocessors if machine else 1)
    most = ceil_div(size.pixels.volume, lanes * PIXELS_IN_FLIGHT * LEAST_ROUNDS)
    chunks = min(max(wave // (size.n * slabs), 1), most)
    return NormPlan(epsilon, columns, lanes, slabs, chunks, size.n * (size.c * chunks + problem.groups))
