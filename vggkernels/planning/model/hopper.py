"""The Hopper kernels that take their operands straight into registers. The tiled kernel has a file of its own."""

from __future__ import annotations

from math import ceil

from vggkernels.planning.candidates import FIRST_LAYER_WARPS, PATCH, STREAM_ROWS
from vggkernels.planning.machine import WARP_SCHEDULERS, Machine
from vggkernels.planning.model.estimate import (
    CROWDED,
    DRAM,
    ISSUE,
    L1,
    LATENCY,
    LAUNCH,
    LINE_BYTES,
    QUEUEING,
    Estimate,
    Level,
    operand_bytes,
    slowest,
)
from vggkernels.planning.model.tiled import estimate_tiled
from vggkernels.planning.plans import (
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
from vggkernels.planning.problem import VECTOR_BYTES, Problem
from vggkernels.planning.tiles import OCTET

Bounds = dict[str, float]

LOADS_IN_FLIGHT = 8  # vectors of weights for each thread of the stream and matvec kernels
STREAM_REGISTERS = 128
STREAM_MOST_GBS = 3400  # that its loads in flight draw from an H200, whose DRAM is faster
# From the machine code, by the element's bytes and the block's outputs.
MATVEC_REGISTERS = {2: {1: 88, 2: 80, 4: 120}, 4: {1: 96, 2: 80, 4: 72}}
MATVEC_TRIP = {2: {1: 410, 2: 350, 4: 280}, 4: {1: 220, 2: 200, 4: 140}}  # one warp's instructions
MATVEC_ENDS = 150
STREAM_TRIP, SPLIT_STREAM_TRIP = {8: 264, 16: 229, 32: 178}, {8: 320, 16: 486, 32: 422}
STEP_BYTES, SPLIT_DEPTH = 64, 4  # of a row for each warp, as in csrc/hopper/stream.cu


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
        queued = ceil_div(blocks, machine.multiprocessors)
        if isinstance(plan, StreamPlan):
            time, bounds = _stream(plan, problem, machine, queued, dram)
        else:
            time, bounds = _matvec(plan, problem, machine, queued, dram)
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


def _stream(plan: StreamPlan, problem: Problem, machine: Machine, queued: int, dram: float) -> tuple[float, Bounds]:
    """A block's warps load, wait and multiply in step, so these add up. A second block keeps DRAM at work."""
    costs, row_bytes, split = machine.costs, problem.input.size.c * problem.dtype.bytes, plan.math is Math.fp32
    depth = min(LOADS_IN_FLIGHT * OCTET // plan.outputs, SPLIT_DEPTH if split else LOADS_IN_FLIGHT)
    trips = ceil_div(row_bytes, plan.warps * depth * STEP_BYTES)
    resident = min(queued, machine.resident_blocks(plan.warps * WARP, STREAM_REGISTERS))
    waves, rows = ceil_div(queued, resident), min(problem.input.size.x, STREAM_ROWS)
    instructions = queued * plan.warps * trips * (SPLIT_STREAM_TRIP if split else STREAM_TRIP)[plan.outputs]
    # Each block of rows reads the weights again, which then miss L1 and crowd L2.
    lines = queued * (plan.outputs * ceil_div(problem.input.size.x, STREAM_ROWS) + rows) * row_bytes / LINE_BYTES
    own = {
        LATENCY: waves * trips * costs.stream_trip_ns,
        L1: lines * costs.stream_line_ns,
        ISSUE: instructions / WARP_SCHEDULERS / machine.clock_ghz,
    }
    dram *= max(costs.stream_dram_share, machine.dram_gbs / STREAM_MOST_GBS)
    launch = costs.stream_launch_ns + waves * costs.stream_block_ns * (1 + plan.outputs / STREAM_ROWS) / 2
    ragged = (resident == 1) * costs.lone_block_ns * 2 * dram / (dram + sum(own.values()))
    return launch + ragged + slowest(dram, sum(own.values()), power=CROWDED), own | {DRAM: dram, LAUNCH: launch}


def _matvec(plan: MatvecPlan, problem: Problem, machine: Machine, queued: int, dram: float) -> tuple[float, Bounds]:
    """A warp waits for its loads and then multiplies, so these add up too."""
    costs, size = machine.costs, problem.dtype.bytes
    resident = machine.resident_blocks(plan.warps * WARP, MATVEC_REGISTERS[size][plan.outputs])
    trips = ceil_div(plan.outputs * problem.input.size.c * size, plan.warps * WARP * LOADS_IN_FLIGHT * VECTOR_BYTES)
    instructions = queued * plan.warps * (trips * MATVEC_TRIP[size][plan.outputs] + MATVEC_ENDS)
    issue = instructions / WARP_SCHEDULERS / machine.clock_ghz * costs.matvec_issue_share
    latency = ceil_div(queued, resident) * trips * costs.matvec_trip_ns
    # Blocks crowd onto the multiprocessors that come free first, unless the launch before left room for all.
    waves = problem.output.size.c / plan.outputs / resident / machine.multiprocessors
    dram *= costs.matvec_dram_share + (waves > 1 / 2) * (ceil(waves) / waves - 1) * costs.matvec_tail_share
    time = costs.matvec_launch_ns + slowest(dram, latency + issue, power=QUEUEING)
    return time, {DRAM: dram, LATENCY: latency, ISSUE: issue, LAUNCH: costs.matvec_launch_ns}
