"""The plans and the cost of the kernel for a linear layer of one row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import sqrt

from vggkernels.planner.estimate import CROWDED, DRAM, ISSUE, LATENCY, LAUNCH, Estimate, slowest
from vggkernels.planner.limits import MAX_MATVEC_STEPS, row_vectors
from vggkernels.planner.machine import WARP_SCHEDULERS, Machine
from vggkernels.planner.plans import WARP, Kernel, Plan, ceil_div
from vggkernels.planner.problem import VECTOR_BYTES, Problem
from vggkernels.planner.sm90.cost import LOADS_IN_FLIGHT, dram_nanoseconds, linear_estimate

TAIL_WARPS = 4  # in the block for which `matvec_tail_share` was measured
# Counted in the machine code, by the element's bytes and then by the block's outputs.
REGISTERS = {2: {1: 96, 2: 80, 4: 72}, 4: {1: 96, 2: 72, 4: 72}}
TRIP_INSTRUCTIONS = {2: {1: 335, 2: 270, 4: 245}, 4: {1: 153, 2: 127, 4: 119}}  # of one warp in one trip of the loop
END_INSTRUCTIONS = 150


@dataclass(frozen=True)
class MatvecPlan(Plan):
    outputs: int
    warps: int
    kernel = "matvec"

    def __str__(self) -> str:
        return f"matvec ({self.outputs} outputs, {self.warps} warps)"

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        """A warp waits for its loads and then multiplies, so these times add up."""
        blocks = ceil_div(problem.output.size.c, self.outputs)
        costs, size, queued = machine.costs, problem.dtype.bytes, ceil_div(blocks, machine.multiprocessors)
        resident = machine.resident_blocks(self.warps * WARP, REGISTERS[size][self.outputs])
        trips = ceil_div(self.outputs * problem.input.size.c * size, self.warps * WARP * LOADS_IN_FLIGHT * VECTOR_BYTES)
        instructions = queued * self.warps * (trips * TRIP_INSTRUCTIONS[size][self.outputs] + END_INSTRUCTIONS)
        issue = instructions / WARP_SCHEDULERS / machine.clock_ghz * costs.matvec_issue_share
        latency = ceil_div(queued, resident) * trips * costs.matvec_trip_ns
        dram = dram_nanoseconds(problem, machine) * costs.matvec_dram_share
        # The last wave's blocks end one by one, which leaves DRAM short of loads. Smaller blocks end further apart.
        last_wave = dram * min(1, resident * machine.multiprocessors / blocks)
        tail = last_wave * costs.matvec_tail_share * sqrt(TAIL_WARPS / self.warps)
        time = costs.matvec_launch_ns + slowest(dram, latency + issue, power=CROWDED) + tail
        bounds = {DRAM: dram + tail, LATENCY: latency, ISSUE: issue, LAUNCH: costs.matvec_launch_ns}
        return linear_estimate(time, bounds, blocks, self.warps, self.outputs + 1, problem, machine)


def matvec_plans(problem: Problem, machine: Machine) -> Iterator[MatvecPlan]:
    for outputs, warps in product((1, 2, 4), (2, 4, 8)):
        if problem.input.size.x == 1 and 0 < row_vectors(problem) <= MAX_MATVEC_STEPS * warps * WARP:
            yield MatvecPlan(outputs, warps)


KERNEL = Kernel(
    "matvec",
    matvec_plans,
    takes="a linear layer of one row, in aligned 16-byte vectors, with at most bias and activation",
)
