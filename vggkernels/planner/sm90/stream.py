"""The plans and the cost of the kernel for a linear layer of a few rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from vggkernels.planner.estimate import DRAM, ISSUE, L1, L2, LATENCY, LAUNCH, LINE_BYTES, QUEUEING, Estimate, slowest
from vggkernels.planner.limits import MAX_COUNT, MAX_STEPS, row_vectors
from vggkernels.planner.machine import WARP_SCHEDULERS, Machine
from vggkernels.planner.plans import OCTET, WARP, Kernel, Math, Plan, ceil_div
from vggkernels.planner.problem import Problem
from vggkernels.planner.sm90.cost import LOADS_IN_FLIGHT, dram_nanoseconds, linear_estimate

# As in csrc/sm90/stream.cu.
STREAM_ROWS = 16  # of the input, in one block
STEP_BYTES, MOST_DEPTH = 64, 4  # of a row that a warp takes in one step, and the steps that it loads at once
MOST_GBS = 3400  # that its loads in flight can draw, even from an H200's faster DRAM
# Counted in the machine code, by the block's outputs. The split ones are for full fp32.
REGISTERS, SPLIT_REGISTERS = {8: 80, 16: 112, 32: 104}, {8: 96, 16: 120, 32: 128}
TRIP_INSTRUCTIONS = {2: {8: 76, 16: 126, 32: 110}, 4: {8: 123, 16: 190, 32: 174}}  # first by the element's bytes
SPLIT_TRIP_INSTRUCTIONS = {8: 270, 16: 384, 32: 328}


@dataclass(frozen=True)
class StreamPlan(Plan):
    math: Math
    outputs: int
    warps: int
    kernel = "stream"

    def __str__(self) -> str:
        return f"stream {self.math.name} ({self.outputs} outputs, {self.warps} warps)"

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        """A block's warps load, wait and multiply in step, so these times add up. A second block keeps DRAM busy.

        Each wave of blocks has its own limit: a last one that is nearly empty waits for its loads, and not for DRAM.
        """
        costs, size, split = machine.costs, problem.dtype.bytes, self.math is Math.fp32
        row_bytes, rows = problem.input.size.c * size, min(problem.input.size.x, STREAM_ROWS)
        blocks = _blocks(problem, self.outputs)
        depth = min(LOADS_IN_FLIGHT * OCTET // self.outputs, MOST_DEPTH)
        trips = ceil_div(row_bytes, self.warps * depth * STEP_BYTES)
        registers = (SPLIT_REGISTERS if split else REGISTERS)[self.outputs]
        queued = ceil_div(blocks, machine.multiprocessors)
        resident = min(queued, machine.resident_blocks(self.warps * WARP, registers))
        waves, full = ceil_div(queued, resident), resident * machine.multiprocessors

        instructions = (
            self.warps * trips * (SPLIT_TRIP_INSTRUCTIONS if split else TRIP_INSTRUCTIONS[size])[self.outputs]
        )
        # Each further block of rows reads the weights again, which then miss L1 and hold up those from DRAM.
        row_blocks = ceil_div(problem.input.size.x, STREAM_ROWS)
        again = (row_blocks - 1) * problem.output.size.c * row_bytes / machine.l2_gbs
        loading = (self.outputs * row_blocks + rows) * row_bytes / LINE_BYTES * costs.stream_line_ns
        waiting, issuing = trips * costs.stream_trip_ns, instructions / WARP_SCHEDULERS / machine.clock_ghz
        dram = dram_nanoseconds(problem, machine) * max(costs.stream_dram_share, machine.dram_gbs / MOST_GBS)
        l2 = blocks * (self.outputs + rows) * row_bytes / machine.l2_gbs * costs.stream_l2_share

        def wave(count: int) -> float:
            busiest = waiting + ceil_div(count, machine.multiprocessors) * (loading + issuing)
            return slowest(slowest((dram + again) * count / blocks, busiest, power=QUEUEING), l2 * count / blocks)

        own = {LATENCY: waves * waiting, L1: queued * loading, ISSUE: queued * issuing}
        launch = costs.stream_launch_ns + waves * costs.stream_block_ns * (1 + self.outputs / STREAM_ROWS) / 2
        ragged = (resident == 1) * costs.lone_block_ns * 2 * dram / (dram + sum(own.values()))
        time = launch + ragged + (waves - 1) * wave(full) + wave(blocks - (waves - 1) * full)
        bounds = own | {DRAM: dram, L2: l2, LAUNCH: launch}
        return linear_estimate(time, bounds, blocks, self.warps, self.outputs + rows, problem, machine)


def stream_plans(problem: Problem, machine: Machine) -> Iterator[StreamPlan]:
    rows, vectors = problem.input.size.x, row_vectors(problem)
    for outputs, warps in product((8, 16, 32), (8, 16)):
        if rows > 1 and vectors and vectors // 2 <= MAX_STEPS * warps and _blocks(problem, outputs) <= MAX_COUNT:
            yield StreamPlan(Math.of(problem), outputs, warps)


def _blocks(problem: Problem, outputs: int) -> int:
    return ceil_div(problem.input.size.x, STREAM_ROWS) * ceil_div(problem.output.size.c, outputs)


KERNEL = Kernel(
    "stream",
    stream_plans,
    takes="a linear layer of several rows, in aligned 16-byte vectors, with at most bias and activation",
)
