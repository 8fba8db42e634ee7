"""The plan and the cost of the ladder's Winograd step. It takes the costs of the matrix products as they are."""

from __future__ import annotations

from dataclasses import dataclass

from vggkernels.planner.estimate import CROWDED, ISSUE, L1, LINE_BYTES, Estimate, Level, slowest
from vggkernels.planner.machine import WARP_SCHEDULERS, Machine
from vggkernels.planner.plans import WARP, Plan, ceil_div
from vggkernels.planner.problem import Problem
from vggkernels.planner.sm80.cost import Block, grid_estimate
from vggkernels.planner.study.product import CHANNEL_GROUPS, CHUNK, LANES, PIXEL_GROUPS, THREADS

# As in csrc/study/winograd.cuh.
TILE, TAPS, POSITIONS, THREAD_CHANNELS, STAGED_CHUNKS = 2, 9, 16, 8, 2
BLOCK_CHANNELS = CHANNEL_GROUPS * THREAD_CHANNELS
# One warp's instructions, counted in the machine code for sm_90.
CHUNK_STEP, STAGING_STEP, ENDS = 985, 106, 1030


@dataclass(frozen=True)
class WinogradPlan(Plan):
    """For the ladder alone: 3×3 filters of stride 1, on operands as ProductPlan takes them."""

    kernel = "winograd"

    def __str__(self) -> str:
        return "Winograd F(2x2, 3x3)"

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        size, costs, warps = problem.output.size, machine.costs, THREADS // WARP
        tiles = size.n * ceil_div(size.y, TILE) * ceil_div(size.x, TILE)
        chunks, channel_blocks = ceil_div(problem.input.size.c, CHUNK), ceil_div(size.c, BLOCK_CHANNELS)
        instructions = chunks * (CHUNK_STEP + STAGING_STEP) + ENDS
        lines = warps * POSITIONS * (WARP // LANES + 2 * THREAD_CHANNELS) + BLOCK_CHANNELS * (TAPS + POSITIONS)
        issue = warps * instructions / WARP_SCHEDULERS * costs.product_issue_cycles / machine.clock_ghz
        busy = {L1: chunks * lines * machine.line_ns, ISSUE: issue}
        waits = chunks * machine.l2_latency_ns * (1 + 1 / STAGED_CHUNKS)
        alone = instructions * costs.product_lone_cycles / machine.clock_ghz + waits

        patch = PIXEL_GROUPS * POSITIONS // 2  # neighbouring tiles share half of their pixels
        l1 = Level((STAGED_CHUNKS * POSITIONS * BLOCK_CHANNELS + patch) * LINE_BYTES, chunks * lines * LINE_BYTES)
        l2_read = chunks * (patch + TAPS * BLOCK_CHANNELS) * LINE_BYTES
        block = Block(1, busy, slowest(alone, *busy.values(), power=CROWDED), l1, l2_read)
        blocks = ceil_div(tiles, PIXEL_GROUPS) * channel_blocks
        return grid_estimate(block, blocks, channel_blocks, machine.launch_ns, problem, machine)
