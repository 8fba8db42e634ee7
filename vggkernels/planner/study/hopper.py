"""The plans of the ladder's Hopper steps, and a rough cost that has no constant of its own."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from vggkernels.planner.estimate import (
    DRAM,
    L2,
    LATENCY,
    LAUNCH,
    SHARED,
    TENSOR_CORES,
    Estimate,
    Level,
    blockwise_dram,
    l2_nanoseconds,
    operand_bytes,
    slowest,
)
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import GROUP_CHANNELS, GROUP_WARPS, ROW_BYTES, Math, Plan, ceil_div
from vggkernels.planner.problem import Problem

# As in csrc/study/hopper.cu.
SIDE, PATCH_SIDE, TAPS = 16, 18, 9
PIXELS, CHUNK = SIDE * SIDE, Math.fp16.chunk_channels
GROUPS = 2


class HopperStep(IntEnum):
    """Each keeps all that come before it."""

    plain = 0
    wgmma = 1
    tma = 2
    pipeline = 3
    patch = 4
    overlapped_epilogue = 5
    overlapped_launch = 6


def _jobs(problem: Problem) -> int:
    size = problem.output.size
    return size.n * ceil_div(size.y, SIDE) * ceil_div(size.x, SIDE) * ceil_div(size.c, GROUP_CHANNELS)


@dataclass(frozen=True)
class HopperPlan(Plan):
    """For the ladder alone: 3×3 filters of stride 1 on dense fp16 operands, with multiples of 8 channels innermost."""

    step: HopperStep
    blocks: int
    kernel = "hopper_step"

    @classmethod
    def of(cls, step: HopperStep, problem: Problem, machine: Machine) -> HopperPlan:
        return cls(step, min(_jobs(problem), machine.multiprocessors))

    def __str__(self) -> str:
        return f"short Hopper kernel (up to {self.step.name.replace('_', ' ')})"

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        jobs, costs = _jobs(problem), machine.costs
        rounds, taps = ceil_div(jobs, self.blocks), TAPS * ceil_div(problem.input.size.c, CHUNK)
        rows = GROUP_CHANNELS + (PATCH_SIDE**2 / TAPS if self.step >= HopperStep.patch else PIXELS)
        tap = self._tap_bounds(rows, machine)
        if self.step >= HopperStep.pipeline:
            tap_ns = slowest(*tap.values())
        else:
            tap[LATENCY] = machine.dram_latency_ns
            tap_ns = tap[LATENCY] + tap[L2] + max(tap[TENSOR_CORES], tap[SHARED])
        epilogue = costs.epilogue_ns + costs.stage_column_ns * PIXELS / GROUPS
        epilogue += costs.port_row_ns * PIXELS * (self.step < HopperStep.overlapped_epilogue)
        launch = costs.tiled_launch_ns + machine.launch_ns * (self.step < HopperStep.overlapped_launch)

        inputs, weights, outputs = operand_bytes(problem)
        l2_set, dram_read = blockwise_dram(problem, machine, rounds)
        dram, traffic = (dram_read + outputs) / machine.dram_gbs, jobs * taps * rows * ROW_BYTES + outputs
        return Estimate(
            launch + slowest(rounds * (taps * tap_ns + epilogue), dram),
            {name: rounds * taps * time for name, time in tap.items()} | {DRAM: dram, LAUNCH: launch},
            min(1, self.blocks / machine.multiprocessors),
            Level((GROUP_CHANNELS + PIXELS) * ROW_BYTES, traffic),
            Level(l2_set, traffic),
            Level(inputs + weights + outputs, dram_read + outputs),
            dram_read,
        )

    def _tap_bounds(self, loaded_rows: float, machine: Machine) -> dict[str, float]:
        """What one tap of one chunk needs of each resource. With mma.sync, every warp reads its warpgroup's pixels."""
        if self.step >= HopperStep.wgmma:
            products, readers = PIXELS * machine.costs.column_ns, 1
        else:
            flop = 2 * PIXELS * GROUP_CHANNELS * CHUNK
            products, readers = flop * machine.multiprocessors / machine.mma_tflops / 1e3, GROUP_WARPS
        return {
            TENSOR_CORES: products,
            SHARED: (loaded_rows + GROUPS * GROUP_CHANNELS + readers * PIXELS) * machine.line_ns,
            L2: l2_nanoseconds(self.blocks * loaded_rows * ROW_BYTES, 1 / self.blocks, machine),
        }
