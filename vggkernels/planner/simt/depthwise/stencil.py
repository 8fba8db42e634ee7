"""The plans and the cost of the unrolled kernel for the commonest depthwise layers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from vggkernels.planner.estimate import DRAM, Estimate, Level
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Plan, Settings, ceil_div
from vggkernels.planner.problem import Form, Problem
from vggkernels.planner.simt.thread_group import MOST_INDEX, MOST_THREADS, ThreadGroup, evened, has_quads

# As in csrc/simt/stencil.cu.
PAIR, TILE_ROWS, TILE_COLUMNS = 2, 2, {1: 7, 2: 4}  # the columns by stride
REGISTERS = {3: 80, 5: 128}  # by the filter's side


@dataclass(frozen=True)
class StencilPlan(Plan):
    threads: ThreadGroup
    kernel = "stencil"

    def __str__(self) -> str:
        return f"depthwise stencil ({self.threads.columns * PAIR} channels by {self.threads.lanes} tiles)"

    @property
    def settings(self) -> Settings:
        return Settings((self.threads.lanes, self.threads.columns * PAIR))

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        return Estimate(1e9, {DRAM: 1}, 1, Level(0, 0), Level(0, 0), Level(0, 0), 0)


def stencil_plans(problem: Problem) -> Iterator[StencilPlan]:
    """For a problem that suits the other depthwise kernels."""
    if _is_stencil(problem) and _tiles(problem) * problem.groups < MOST_INDEX:
        yield from dict.fromkeys(
            StencilPlan(ThreadGroup(pairs, evened(_tiles(problem), threads // pairs), 1, 1))
            for threads, most in product((MOST_THREADS // 2, MOST_THREADS), (16, 32, 64, 128))
            for pairs in [evened(problem.groups // PAIR, most, 8)]
        )


def _is_stencil(problem: Problem) -> bool:
    weight, side, stride = problem.weight, problem.filter.x, problem.stride.x
    if (
        problem.form is Form.weight_gradient
        or problem.dtype.bytes != 2
        or problem.extras.wide
        or problem.extras.residual
    ):
        return False
    square = problem.filter == (1, side, side) and problem.stride.y == stride and problem.dilation[1:] == (1, 1)
    flat = problem.input.size.z == problem.output.size.z == 1 and not problem.padding.z
    built = side in REGISTERS and stride in TILE_COLUMNS and (problem.form is Form.forward or stride == 1)
    packed = weight.aligned and (problem.group_stride, weight.stride.y, weight.stride.x) == (side * side, side, 1)
    single = problem.groups == problem.input.size.c == problem.output.size.c
    return square and flat and built and packed and single and has_quads(problem.input) and has_quads(problem.output)


def _tiles(problem: Problem) -> int:
    size = problem.output.size
    return size.n * ceil_div(size.y, TILE_ROWS) * ceil_div(size.x, TILE_COLUMNS[problem.stride.x])
