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
PAIR, STRIDES = 2, (1, 2)
REGISTERS = {3: 80, 5: 128}  # by the filter's side


class Tile(NamedTuple):
    """A thread's outputs."""

    channels: int
    rows: int
    columns: int

    @classmethod
    def of(cls, problem: Problem, planar: bool) -> Tile:
        strided = problem.stride.x > 1
        return cls(1, 4 if strided and problem.filter.x == 5 else 7, 1) if planar else cls(PAIR, 2, 4 if strided else 7)

    def count(self, problem: Problem) -> int:
        """For one group of channels."""
        size = problem.output.size
        return size.n * ceil_div(size.y, self.rows) * ceil_div(size.x, self.columns)


class Fit(NamedTuple):
    """Constants that are fitted to timings of the candidate plans of real and random layers on an H100."""

    launch_ns: float
    block_ns: float  # its waits for memory
    thread: float  # instructions, besides the products and the loads
    load: float  # instructions for each
    staged: float  # for each word of the filters that a thread copies
    lone: float  # cycles of a warp for each instruction, where it has the scheduler to itself
    narrow: float  # extra instructions for each load, times the runs of memory that a warp spans
    dram: float  # DRAM's time, relative to its peak rate
    sharpness: float  # the power for `slowest`


FITS = {  # by whether it is planar
    False: Fit(1700, 28, 260, 9.7, 29, 1.9, 0.66, 1, 1.6),
    True: Fit(2100, 280, 130, 11, 8.2, 0.79, 1.05, 1.05, 6.5),
}


@dataclass(frozen=True)
class StencilPlan(Plan):
    threads: ThreadGroup
    planar: bool
    kernel = "stencil"

    def __str__(self) -> str:
        across = "planar," if self.planar else f"{self.threads.columns * PAIR} channels by"
        return f"depthwise stencil ({across} {self.threads.lanes} tiles)"

    @property
    def settings(self) -> Settings:
        return Settings((self.threads.lanes, 1 if self.planar else self.threads.columns * PAIR))

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        threads, side, stride = self.threads, problem.filter.x, problem.stride.x
        fit, tile = FITS[self.planar], Tile.of(problem, self.planar)
        if self.planar:
            blocks, staged = threads.shares(tile.count(problem) * problem.groups), fit.staged
            spans = ceil_div(WARP, problem.output.size.x) + stride
        else:
            blocks = ceil_div(problem.groups, threads.columns * PAIR) * threads.shares(tile.count(problem))
            staged, spans = fit.staged / threads.lanes, WARP // math.gcd(threads.columns, WARP)
        busiest, warps = ceil_div(blocks, machine.multiprocessors), ceil_div(threads.size, WARP)
        waves = ceil_div(busiest, machine.resident_blocks(warps * WARP, REGISTERS[side]))
        loads = ((tile.rows - 1) * stride + side) * ((tile.columns - 1) * stride + side)
        instructions = fit.thread + side**2 * (math.prod(tile) + staged) + loads * (fit.load + fit.narrow * spans)
        inputs, weights, outputs = operand_bytes(problem)
        moved = inputs + weights + outputs
        bounds = {
            ISSUE: busiest * warps / WARP_SCHEDULERS * instructions / machine.clock_ghz,
            LATENCY: waves * (fit.block_ns + instructions * fit.lone / machine.clock_ghz),
            DRAM: moved * fit.dram / machine.dram_gbs,
        }
        loaded = blocks * threads.size * loads * tile.channels * problem.dtype.bytes
        return Estimate(
            fit.launch_ns + slowest(*bounds.values(), power=fit.sharpness),
            bounds | {LAUNCH: fit.launch_ns},
            min(blocks / machine.multiprocessors, 1),
            Level(loaded / blocks, loaded + outputs),
            Level(weights, moved),
            Level(moved, moved),
            inputs + weights,
        )


def stencil_plans(problem: Problem) -> Iterator[StencilPlan]:
    """For a problem that suits the other depthwise kernels."""
    planar = problem.input.stride.x == problem.output.stride.x == 1
    tiles, sizes = Tile.of(problem, planar).count(problem), (MOST_THREADS // 2, MOST_THREADS)
    if not _is_stencil(problem) or tiles * problem.groups >= MOST_INDEX:
        return
    if planar:
        yield from (StencilPlan(ThreadGroup(1, threads, 1, 1), planar) for threads in sizes)
    elif problem.dtype.bytes == 2 and has_quads(problem.input) and has_quads(problem.output):
        yield from dict.fromkeys(
            StencilPlan(ThreadGroup(pairs, evened(tiles, threads // pairs), 1, 1), planar)
            for threads, most in product(sizes, (16, 32, 64, 128))
            for pairs in [evened(problem.groups // PAIR, most, 8)]
        )


def _is_stencil(problem: Problem) -> bool:
    weight, side, stride = problem.weight, problem.filter.x, problem.stride.x
    if problem.form is Form.weight_gradient or problem.extras.wide or problem.extras.residual:
        return False
    square = problem.filter == (1, side, side) and problem.stride.y == stride and problem.dilation[1:] == (1, 1)
    flat = problem.input.size.z == problem.output.size.z == 1 and not problem.padding.z
    built = side in REGISTERS and stride in STRIDES and (problem.form is Form.forward or stride == 1)
    packed = weight.aligned and (problem.group_stride, weight.stride.y, weight.stride.x) == (side * side, side, 1)
    single = problem.groups == problem.input.size.c == problem.output.size.c
    return square and flat and built and packed and single
