"""The Hopper kernels that take their operands straight into registers. The tiled kernel has a file of its own."""

from __future__ import annotations

from math import sqrt

from vggkernels.planner.estimate import (
    CROWDED,
    DRAM,
    ISSUE,
    L1,
    L2,
    LATENCY,
    LAUNCH,
    LINE_BYTES,
    QUEUEING,
    Estimate,
    Level,
    operand_bytes,
    slowest,
)
from vggkernels.planner.machine import WARP_SCHEDULERS, Machine
from vggkernels.planner.plans import (
    GROUP_CHANNELS,
    WARP,
    FirstLayerPlan,
    HopperPlan,
    Math,
    MatvecPlan,
    StreamPlan,
    TiledPlan,
    ceil_div,
)
from vggkernels.planner.problem import VECTOR_BYTES, Problem
from vggkernels.planner.registry import FIRST_LAYER_WARPS, PATCH, STREAM_ROWS
from vggkernels.planner.sm90.tiled.cost import estimate_tiled
from vggkernels.planner.sm90.tiled.tiles import OCTET

Bounds = dict[str, float]

LOADS_IN_FLIGHT = 8  # vectors of weights for each thread of the stream and matvec kernels
STEP_BYTES, MOST_DEPTH = 64, 4  # of a row for each warp, as in csrc/sm90/stream.cu
STREAM_MOST_GBS = 3400  # that its loads in flight draw from an H200, whose DRAM is faster
TAIL_WARPS = 4  # of a block for which `matvec_tail_share` holds as it stands
# From the machine code, by the block's outputs. A trip is one warp's instructions.
MATVEC_REGISTERS = {2: {1: 96, 2: 80, 4: 72}, 4: {1: 96, 2: 72, 4: 72}}  # and first by the element's bytes
MATVEC_TRIP = {2: {1: 335, 2: 270, 4: 245}, 4: {1: 153, 2: 127, 4: 119}}
MATVEC_ENDS = 150
STREAM_REGISTERS, SPLIT_STREAM_REGISTERS = {8: 80, 16: 112, 32: 104}, {8: 96, 16: 120, 32: 128}
STREAM_TRIP = {2: {8: 76, 16: 126, 32: 110}, 4: {8: 123, 16: 190, 32: 174}}
SPLIT_STREAM_TRIP = {8: 270, 16: 384, 32: 328}


def estimate_hopper(plan: HopperPlan, problem: Problem, machine: Machine) -> Estimate:
    if isinstance(plan, TiledPlan):
        return estimate_tiled(plan, problem, machine)
    inputs, weights, outputs = operand_bytes(problem)
    traffic, row_bytes = inputs + weights + outputs, problem.input.size.c * problem.dtype.bytes
    dram = traffic / machine.dram_gbs
    if isinstance(plan, FirstLayerPlan):
        blocks = plan.blocks * ceil_div(problem.output.size.c, GROUP_CHANNELS)
        halo = (PATCH.y + 2) * (PATCH.x + 2)
        l1_set = FIRST_LAYER_WARPS * halo * row_bytes
        reads = blocks // plan.blocks * inputs * halo // PATCH.volume + plan.blocks * weights
        time, bounds = _first_layer(plan, problem, machine, dram)
    else:
        rows = min(problem.input.size.x, STREAM_ROWS)
        blocks = ceil_div(problem.input.size.x, rows) * ceil_div(problem.output.size.c, plan.outputs)
        l1_set, reads = plan.warps * WARP * LOADS_IN_FLIGHT * VECTOR_BYTES, blocks * (plan.outputs + rows) * row_bytes
        if isinstance(plan, StreamPlan):
            time, bounds = _stream(plan, problem, machine, blocks, dram)
        else:
            time, bounds = _matvec(plan, problem, machine, blocks, dram)
    return Estimate(
        time,
        bounds,
        min(1, blocks / machine.multiprocessors),
        Level(l1_set, reads + outputs),
        Level(min(inputs, weights), reads + outputs),
        Level(traffic, traffic),
        inputs + weights,
    )


def _first_layer(plan: FirstLayerPlan, problem: Problem, machine: Machine, dram: float) -> tuple[float, Bounds]:
    costs, (_, height, width) = machine.costs, problem.pixels
    patches = problem.output.size.n * ceil_div(height, PATCH.y) * ceil_div(width, PATCH.x)
    issue = ceil_div(patches, plan.blocks * FIRST_LAYER_WARPS) * costs.patch_ns
    launch = costs.first_layer_launch_ns
    return launch + slowest(dram, issue, power=QUEUEING), {DRAM: dram, ISSUE: issue, LAUNCH: launch}


def _stream(plan: StreamPlan, problem: Problem, machine: Machine, blocks: int, dram: float) -> tuple[float, Bounds]:
    """A block's warps load, wait and multiply in step, so these add up. A second block keeps DRAM at work.

    Each wave of blocks has its own limit: a last one that is nearly empty waits for its loads, and not for DRAM.
    """
    costs, size, split = machine.costs, problem.dtype.bytes, plan.math is Math.fp32
    row_bytes, rows = problem.input.size.c * size, min(problem.input.size.x, STREAM_ROWS)
    depth = min(LOADS_IN_FLIGHT * OCTET // plan.outputs, MOST_DEPTH)
    trips = ceil_div(row_bytes, plan.warps * depth * STEP_BYTES)
    registers = (SPLIT_STREAM_REGISTERS if split else STREAM_REGISTERS)[plan.outputs]
    queued = ceil_div(blocks, machine.multiprocessors)
    resident = min(queued, machine.resident_blocks(plan.warps * WARP, registers))
    waves, full = ceil_div(queued, resident), resident * machine.multiprocessors

    instructions = plan.warps * trips * (SPLIT_STREAM_TRIP if split else STREAM_TRIP[size])[plan.outputs]
    # Each further block of rows reads the weights again, which then miss L1 and hold up those from DRAM.
    row_blocks = ceil_div(problem.input.size.x, STREAM_ROWS)
    again = (row_blocks - 1) * problem.output.size.c * row_bytes / machine.l2_gbs
    loading = (plan.outputs * row_blocks + rows) * row_bytes / LINE_BYTES * costs.stream_line_ns
    waiting, issuing = trips * costs.stream_trip_ns, instructions / WARP_SCHEDULERS / machine.clock_ghz
    dram *= max(costs.stream_dram_share, machine.dram_gbs / STREAM_MOST_GBS)
    l2 = blocks * (plan.outputs + rows) * row_bytes / machine.l2_gbs * costs.stream_l2_share

    def wave(count: int) -> float:
        busiest = waiting + ceil_div(count, machine.multiprocessors) * (loading + issuing)
        return slowest(slowest((dram + again) * count / blocks, busiest, power=QUEUEING), l2 * count / blocks)

    own = {LATENCY: waves * waiting, L1: queued * loading, ISSUE: queued * issuing}
    launch = costs.stream_launch_ns + waves * costs.stream_block_ns * (1 + plan.outputs / STREAM_ROWS) / 2
    ragged = (resident == 1) * costs.lone_block_ns * 2 * dram / (dram + sum(own.values()))
    time = launch + ragged + (waves - 1) * wave(full) + wave(blocks - (waves - 1) * full)
    return time, own | {DRAM: dram, L2: l2, LAUNCH: launch}


def _matvec(plan: MatvecPlan, problem: Problem, machine: Machine, blocks: int, dram: float) -> tuple[float, Bounds]:
    """A warp waits for its loads and then multiplies, so these add up too."""
    costs, size, queued = machine.costs, problem.dtype.bytes, ceil_div(blocks, machine.multiprocessors)
    resident = machine.resident_blocks(plan.warps * WARP, MATVEC_REGISTERS[size][plan.outputs])
    trips = ceil_div(plan.outputs * problem.input.size.c * size, plan.warps * WARP * LOADS_IN_FLIGHT * VECTOR_BYTES)
    instructions = queued * plan.warps * (trips * MATVEC_TRIP[size][plan.outputs] + MATVEC_ENDS)
    issue = instructions / WARP_SCHEDULERS / machine.clock_ghz * costs.matvec_issue_share
    latency = ceil_div(queued, resident) * trips * costs.matvec_trip_ns
    dram *= costs.matvec_dram_share
    # The last wave's blocks end one by one, and DRAM then runs short of loads. Blocks of few warps end further apart.
    last_wave = dram * min(1, resident * machine.multiprocessors / blocks)
    tail = last_wave * costs.matvec_tail_share * sqrt(TAIL_WARPS / plan.warps)
    time = costs.matvec_launch_ns + slowest(dram, latency + issue, power=CROWDED) + tail
    return time, {DRAM: dram + tail, LATENCY: latency, ISSUE: issue, LAUNCH: costs.matvec_launch_ns}
