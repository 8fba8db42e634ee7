"""From one block's cost to a launch's, for the mma.sync kernel and the ladder's matrix products.

Blocks that share a multiprocessor add to the load on each of its resources, but their waits for memory overlap.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from vggkernels.planner.estimate import (
    CROWDED,
    DRAM,
    L2,
    LATENCY,
    LAUNCH,
    Estimate,
    Level,
    blockwise_dram,
    l2_nanoseconds,
    operand_bytes,
    slowest,
)
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import ROW_BYTES, ceil_div
from vggkernels.planner.problem import Problem


class Block(NamedTuple):
    """What one block needs."""

    resident: int  # blocks that a multiprocessor can hold
    busy_ns: Mapping[str, float]  # on each resource of its multiprocessor
    alone_ns: float  # with the multiprocessor to itself
    l1: Level
    l2_read: float

    def wave_ns(self, count: int) -> float:
        """The time of that many blocks at once on one multiprocessor."""
        busy = slowest(*self.busy_ns.values())
        added = slowest(self.alone_ns, count * busy, power=CROWDED) - slowest(self.alone_ns, busy, power=CROWDED)
        return self.alone_ns + added if count else 0


def grid_estimate(
    block: Block, blocks: int, channel_blocks: int, launch: float, problem: Problem, machine: Machine
) -> Estimate:
    queued = ceil_div(blocks, machine.multiprocessors)
    resident = min(queued, block.resident)
    inputs, weights, outputs = operand_bytes(problem)
    l2_set, dram_read = blockwise_dram(
        problem, machine, blocks / max(resident * machine.multiprocessors, channel_blocks)
    )
    l2_traffic = max(blocks * block.l2_read, dram_read) + outputs
    l2 = l2_nanoseconds(l2_traffic, queued / blocks, machine) * machine.costs.copying_l2_share
    dram = (dram_read + outputs) / machine.dram_gbs
    waves, rest = divmod(queued, resident)
    # The first blocks all ask for their first chunk at once, with nothing else to do.
    first = min(resident * machine.multiprocessors / blocks, 1) * (dram_read - weights) / machine.dram_gbs
    launch += 2 * max(first, 0) / ceil_div(problem.input.size.c * problem.dtype.bytes, ROW_BYTES)
    bounds = {name: queued * time for name, time in block.busy_ns.items()}
    waiting = ceil_div(queued, resident) * (block.alone_ns - max(block.busy_ns.values()))
    return Estimate(
        launch + slowest(waves * block.wave_ns(resident) + block.wave_ns(rest), l2, dram, power=CROWDED),
        bounds | {L2: l2, DRAM: dram, LATENCY: waiting, LAUNCH: launch},
        min(1, blocks / machine.multiprocessors),
        Level(resident * block.l1.working_set, blocks * block.l1.traffic),
        Level(l2_set, l2_traffic),
        Level(inputs + weights + outputs, dram_read + outputs),
        dram_read,
    )
