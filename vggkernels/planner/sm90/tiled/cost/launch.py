"""The time before the tiled kernel's first load: its launch, and the kernel that packs its operands."""

from __future__ import annotations

from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import ROW_BYTES, WARP, ceil_div
from vggkernels.planner.sm90.tiled.cost.work import Work

PACK_BLOCK_BYTES = 4 * WARP * ROW_BYTES  # as in csrc/sm90/pack.cu
SPILL_SHARE = 0.7  # the share of a packed copy's trip through DRAM that the packing does not hide
CLUSTER_ROOM = 0.9  # the share of the multiprocessors that clusters of three or more can use
FEW_LATE = 8  # about this many late blocks start on the multiprocessors that come free first


def launching(work: Work) -> float:
    return work.machine.costs.tiled_launch_ns + _crowding(work) + _packing(work)


def lateness(blocks: int, before: int, ranks: int, machine: Machine) -> float:
    """A launch overlaps its start with the blocks `before` it, but only on the multiprocessors that are free."""
    everywhere = machine.multiprocessors
    room = everywhere * (CLUSTER_ROOM if ranks > 2 else 1)
    late = min(blocks, max(0, blocks + min(before, everywhere) - room))
    return min(late / FEW_LATE, 1) * machine.costs.late_block_ns + late / everywhere * machine.costs.crowding_ns


def _crowding(work: Work) -> float:
    plan, everywhere = work.plan, work.machine.multiprocessors
    before = ceil_div(plan.workspace_bytes, PACK_BLOCK_BYTES) or plan.blocks
    delay = lateness(work.blocks, before, plan.ranks, work.machine)
    # The last blocks to start may have one job fewer than the first.
    return delay * (1 if work.jobs == 1 else ((plan.jobs * plan.ranks - 1) % work.blocks + 1) / everywhere)


def _packing(work: Work) -> float:
    problem, machine, loading = work.problem, work.machine, work.plan.loading
    costs, written = machine.costs, loading.workspace_bytes
    if not written:
        return 0
    read = (
        loading.pack_input * problem.input.elements + loading.pack_weight * problem.weight.elements
    ) * problem.dtype.bytes
    # Each half of L2 keeps its own copy of what its multiprocessors read.
    spilled = min(max(read + written - machine.l2_bytes / 2, 0), written)
    launch = costs.pack_launch_ns + work.blocks / machine.multiprocessors * costs.busy_pack_ns
    launch += (4 // problem.dtype.bytes - 1) * costs.half_pack_ns + loading.pack_input * costs.input_pack_ns
    return launch + 2 * written / ROW_BYTES * costs.pack_row_ns + spilled * SPILL_SHARE / machine.dram_gbs
