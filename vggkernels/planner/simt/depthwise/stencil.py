"""The plans and the cost of the unrolled kernel for the commonest depthwise layers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from vggkernels.planner.estimate import DRAM, ISSUE, LATENCY, LAUNCH, Estimate, Level, operand_bytes, slowest
from vggkernels.planner.machine import WARP_SCHEDULERS, Machine
from vggkernels.planner.plans import WARP, Plan, Settings, ceil_div
from vggkernels.planner.problem import Form, Problem
from vggkernels.planner.simt.thread_group import MOST_INDEX, MOST_THREADS, ThreadGroup, evened, has_quads

# As in csrc/simt/stencil.cu.
PAIR, TILE_ROWS, TILE_COLUMNS = 2, 2, {1: 7, 2: 4}  # the columns by stride
REGISTERS = {3: 80, 5: 128}  # by the filter's side


class Fit(NamedTuple):
    """Constants that are fitted to timings of the candidate plans of real and random layers on an H200."""

    launch_ns: float
    block_ns: float  # its waits for memory
    thread: float  # instructions, besides the products and the loads
    load: float  # instructions for each
    staged: float  # for each word of the filters that a thread copies
    lone: float  # cycles of a warp for each instruction, where it has the scheduler to itself
    narrow: float  # extra instructions for each load, times the pixels that a warp spans
    dram: float  # DRAM's time, relative to its peak rate
    sharpness: float  # the power for `slowest`


FIT = Fit(1500, 57, 460, 9.9, 24, 1.9, 0.34, 1, 1.6)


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
        threads, side, stride = self.threads, problem.filter.x, problem.stride.x
        blocks = ceil_div(problem.groups, threads.columns * PAIR) * threads.shares(_tiles(problem))
        busiest, warps = ceil_div(blocks, machine.multiprocessors), ceil_div(threads.size, WARP)
        waves = ceil_div(busiest, machine.resident_blocks(warps * WARP, REGISTERS[side]))
        loads = ((TILE_ROWS - 1) * stride + side) * ((TILE_COLUMNS[stride] - 1) * stride + side)
        instructions = FIT.thread + side**2 * (TILE_ROWS * TILE_COLUMNS[stride] * PAIR + FIT.staged / threads.lanes)
        instructions += loads * (FIT.load + FIT.narrow * WARP / math.gcd(threads.columns, WARP))
        inputs, weights, outputs = operand_bytes(problem)
        moved = inputs + weights + outputs
        bounds = {
            ISSUE: busiest * warps / WARP_SCHEDULERS * instructions / machine.clock_ghz,
            LATENCY: waves * (FIT.block_ns + instructions * FIT.lone / machine.clock_ghz),
            DRAM: moved * FIT.dram / machine.dram_gbs,
        }
        loaded = blocks * threads.size * loads * PAIR * problem.dtype.bytes
        return Estimate(
            FIT.launch_ns + slowest(*bounds.values(), power=FIT.sharpness),
            bounds | {LAUNCH: FIT.launch_ns},
            min(blocks / machine.multiprocessors, 1),
            Level(loaded / blocks, loaded + outputs),
            Level(weights, moved),
            Level(moved, moved),
            inputs + weights,
        )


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
