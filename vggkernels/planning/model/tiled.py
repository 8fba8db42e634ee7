"""The Hopper tiled kernel. Its pipeline runs at the pace of the slowest stage, between ends that nothing hides.

Traffic is counted in rows of 128 bytes: one chunk of one pixel's channels, or of one output's weights.
"""

from __future__ import annotations

from math import sqrt

from vggkernels.planning.machine import Machine
from vggkernels.planning.model.estimate import (
    CROWDED,
    DRAM,
    ISSUE,
    L2,
    LATENCY,
    LAUNCH,
    QUEUEING,
    SECTOR_BYTES,
    SHARED,
    TENSOR_CORES,
    Estimate,
    Level,
    blockwise_dram,
    operand_bytes,
    slowest,
)
from vggkernels.planning.model.tiled_ends import epilogue, loading, packing
from vggkernels.planning.plans import GROUP_CHANNELS, ROW_BYTES, Loader, Math, Teaming, TiledPlan, ceil_div
from vggkernels.planning.problem import Layout, Problem

STAGES = 5  # for `slowest`: they share one multiprocessor
FIRST_BOXES = 3


def estimate_tiled(plan: TiledPlan, problem: Problem, machine: Machine) -> Estimate:
    costs, feed = machine.costs, plan.feed
    active = min(plan.blocks, machine.concurrent_blocks(plan.ranks))
    busy = active / machine.multiprocessors
    jobs, chunks = ceil_div(plan.jobs * plan.ranks, active), ceil_div(feed.chunks, plan.ranks)
    inputs, weights, outputs = operand_bytes(problem)

    converting, converted = loading(plan, problem, machine, busy)
    stages, fetched, moved = _chunk(plan, problem, machine, busy, jobs * chunks, converted)
    multiplying = slowest(*stages.values(), power=STAGES)
    chunk = slowest(multiplying, converting, power=QUEUEING) + converting * costs.converting_share
    main = chunks * chunk
    period, last = _turns(plan, main, *epilogue(plan, problem, machine, busy), machine)

    # Nothing hides the first boxes, nor the last results, which all blocks write at once.
    box = plan.tiling.box.volume * (min(plan.tiling.shifts, FIRST_BOXES) if feed.loader is Loader.tma else 1)
    cold = 0 if feed.pack_input else min(active * box * ROW_BYTES, inputs) / machine.dram_gbs
    first = box * costs.port_row_ns + cold + converting - (chunk - multiplying)
    flow = first + main + (jobs - 1) * period + last + outputs / jobs / machine.l2_gbs
    # A launch prepares during the one before it, on multiprocessors that that one leaves free.
    crowding = costs.crowding_ns * (2 * plan.blocks > machine.multiprocessors)
    launch = costs.tiled_launch_ns + crowding + packing(plan, problem, machine)
    launch += costs.unfolding_ns * (feed.loader is Loader.im2col)

    l2_set, dram_read = blockwise_dram(problem, machine, min(jobs, plan.tiling.tiles.volume))
    extras = problem.extras
    dram_read += extras.residual.elements * problem.dtype.bytes if extras.residual else 0
    outputs += extras.kept.elements * problem.dtype.bytes if extras.kept else 0
    dram = dram_read + outputs + _wasted_bytes(plan, problem, machine)
    dram *= costs.tiled_dram_share / machine.dram_gbs

    bounds = {name: jobs * chunks * time for name, time in stages.items()}
    bounds |= {"loading warps": jobs * chunks * converting, "epilogue": last + (jobs - 1) * (period - main)}
    all_bytes = plan.jobs * feed.chunks * ROW_BYTES
    kept = plan.shared.resident * plan.blocks * chunks * feed.taps * plan.shared.weights.slot_bytes
    return Estimate(
        launch + slowest(flow, dram + last, power=CROWDED),
        bounds | {DRAM: dram, LAUNCH: launch},
        busy,
        Level(plan.shared.bytes, all_bytes * moved + kept + 2 * outputs),
        Level(l2_set, max(all_bytes * fetched + kept, dram_read) + outputs + 2 * plan.workspace_bytes),
        Level(inputs + weights + outputs, dram_read + outputs),
        dram_read,
    )


def _chunk(
    plan: TiledPlan, problem: Problem, machine: Machine, busy: float, count: int, converted: float
) -> tuple[dict[str, float], float, float]:
    """For one of a block's `count` chunks: each resource's time, and the rows fetched and moved in shared memory."""
    costs, feed, tiling, shared = machine.costs, plan.feed, plan.tiling, plan.shared
    groups, split = 1 if plan.teaming is Teaming.alternate else 2, plan.math is Math.fp32
    products = feed.taps * groups * (1 - (feed.half_last_chunk and not split) / (2 * feed.chunks))
    inputs = tiling.shifts * tiling.box.volume
    weights = 0 if shared.resident else feed.taps * shared.weights.slot_bytes // ROW_BYTES
    moved = products * (GROUP_CHANNELS + tiling.columns) + inputs + weights + converted

    unfolds = feed.loader is Loader.im2col
    multiplying = products * tiling.columns * (costs.column_ns + busy * costs.busy_column_ns)
    multiplying += split * feed.taps * tiling.columns * costs.flush_ns / groups

    # A ring hides the latency of its loads behind the slots that it holds beyond those in use.
    waits, latency = [0.0], machine.dram_latency_ns + machine.l2_latency_ns + busy * costs.queue_ns
    if weights and count * feed.taps > shared.weights.slots:
        waits.append(latency * feed.taps / max(shared.weights.slots - 1, 1))
    if count * tiling.shifts > shared.inputs.slots:
        ahead = max(shared.inputs.slots - 1 - tiling.shifts / feed.taps / 2, 0.5)
        waits.append(latency * tiling.shifts / ahead)
    stages = {
        TENSOR_CORES: multiplying,
        ISSUE: feed.taps * (costs.unfolded_tap_ns if unfolds else costs.tap_ns),
        SHARED: moved * costs.shared_row_ns,
        L2: _fetching(plan, problem, machine, busy, inputs, weights),
        LATENCY: max(waits),
    }
    return stages, inputs + weights, moved


def _fetching(plan: TiledPlan, problem: Problem, machine: Machine, busy: float, inputs: int, weights: int) -> float:
    """The time that a chunk's rows need through one multiprocessor's port, or out of L2 with everyone else's.

    TMA takes twice as long over a row that it has to fill up with zeros.
    """
    feed, tiles, slot = plan.feed, plan.tiling.tiles.volume, plan.shared.weights.slot_bytes // ROW_BYTES
    channel_blocks = plan.jobs // tiles
    absent = -problem.output.size.c % slot / slot / (1 if plan.jobs * plan.ranks == plan.blocks else channel_blocks)
    passes = 1 if feed.pack_weight or feed.weights_across else _straddling(problem.weight, problem)
    lines = weights * (passes + absent)
    in_place = feed.loader in (Loader.tma, Loader.im2col) and not feed.pack_input
    padded = (problem.input.size.c % plan.math.chunk_channels > 0) / feed.chunks
    lines += inputs * (max(_straddling(problem.input, problem), 1 + padded) if in_place else 1)
    # Of the blocks that need a row, some ask at the same moment and get one answer.
    distinct = inputs / sqrt(channel_blocks) + weights / sqrt(tiles)
    crowded = (lines + distinct) / 2 * busy * machine.costs.crowded_row_ns
    return slowest(lines * machine.costs.port_row_ns, crowded, power=CROWDED)


def _straddling(layout: Layout, problem: Problem) -> int:
    """TMA takes twice as long over rows that start inside a sector."""
    return 2 if layout.size.c * problem.dtype.bytes % SECTOR_BYTES else 1


def _wasted_bytes(plan: TiledPlan, problem: Problem, machine: Machine) -> float:
    """Tiles cut the rows of an NCHW tensor into short runs. Beyond what L2 holds, DRAM opens a page for each."""
    if plan.tiling.tiles.x == 1 or plan.feed.loader is Loader.im2col:
        return 0
    inputs, _, outputs = operand_bytes(problem)
    planar = (problem.output.stride.x == 1) * outputs
    planar += (problem.input.stride.x == 1 and not plan.feed.pack_input) * inputs
    runs = planar / (plan.tiling.part.x * problem.dtype.bytes)
    return max(0, 1 - machine.l2_bytes / outputs) * runs * machine.costs.run_bytes


def _turns(plan: TiledPlan, main: float, working: float, storing: float, machine: Machine) -> tuple[float, float]:
    """The time from one job to the next, and that after the last one's products.

    A warpgroup is `working` on its epilogue, and then TMA is `storing` it.
    """
    costs, slots = machine.costs, plan.shared.stages.slots
    if plan.teaming is Teaming.alternate:
        shared, own = main + costs.epilogue_share * working, main + working + costs.handoff_ns
        return slowest(shared, own / 2, (working + storing) / slots, power=CROWDED), working + storing
    both = working * costs.teamed_share if slots > 1 else 2 * working + storing
    return slowest(main + both + costs.handoff_ns, 2 * storing), both + 2 * storing
