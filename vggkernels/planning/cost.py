"""Model each candidate's time, and choose the least. Nothing is timed at run time."""

from __future__ import annotations

import math

from vggkernels.planning.candidates import STREAM_ROWS, candidates
from vggkernels.planning.machine import Machine
from vggkernels.planning.plans import (
    GROUP_CHANNELS,
    ROW_BYTES,
    WARP,
    FirstLayerPlan,
    Loader,
    Math,
    MatvecPlan,
    Plan,
    StreamPlan,
    Teaming,
    TiledPlan,
    ceil_div,
)
from vggkernels.planning.problem import VECTOR_BYTES, Problem
from vggkernels.planning.rates import RATES, Rates

SECTOR_BYTES = 32
LOADS_IN_FLIGHT = 8  # vectors of weights for each thread of the stream and matvec kernels
MATVEC_WARPS_PER_SM = 24


def choose(problem: Problem, machine: Machine) -> Plan:
    return min(candidates(problem, machine), key=lambda plan: nanoseconds(plan, problem, machine))


def nanoseconds(plan: Plan, problem: Problem, machine: Machine, rates: Rates = RATES) -> float:
    traffic = sum(tensor.elements for tensor in (problem.input, problem.weight, problem.output)) * problem.dtype.bytes
    dram = traffic / rates.dram_bytes
    if isinstance(plan, TiledPlan):
        return _tiled(plan, problem, machine, rates, dram)
    if isinstance(plan, StreamPlan):
        return rates.register_launch + _slowest(dram * rates.stream_dram, *_stream(plan, problem, machine, rates))
    if isinstance(plan, MatvecPlan):
        return rates.register_launch + _slowest(dram, *_matvec(plan, problem, machine, rates))
    if isinstance(plan, FirstLayerPlan):
        return rates.register_launch + dram
    return math.inf  # the direct kernel runs only what nothing else can


def _slowest(*times: float) -> float:
    """A maximum with rounded corners: two resources that are both nearly full get in each other's way."""
    return float(sum(time**8 for time in times) ** 0.125)


def _tiled(plan: TiledPlan, problem: Problem, machine: Machine, rates: Rates, dram: float) -> float:
    active = min(plan.blocks, machine.concurrent_blocks(plan.ranks))
    jobs = ceil_div(plan.jobs * plan.ranks, active)
    loading = _loading(plan, problem, rates)
    chunk = _slowest(loading, *_chunk_bounds(plan, rates, active, active / machine.multiprocessors))
    chunk += loading * (rates.transposing if plan.feed.loader is Loader.transpose else rates.converting)
    main = chunk * ceil_div(plan.feed.chunks, plan.ranks) + rates.handoff
    epilogue, stages = _epilogue(plan, problem, rates), plan.shared.stages.slots
    if plan.teaming is Teaming.alternate:
        period, last = _slowest(main, (main + epilogue) / 2, epilogue / stages), epilogue
    else:
        period, last = main + epilogue * rates.exposed * (1 + 1 / stages), epilogue * 2 / stages
    first_load = loading + plan.shared.inputs.slot_bytes / rates.port_bytes
    ends = rates.tiled_launch + first_load + last + rates.crowding * (2 * active > machine.multiprocessors)
    dram *= max(1 + rates.lopsided * (plan.ranks > 2), rates.dram_bytes / (active * rates.dram_port_bytes))
    return _packing(plan, problem, rates) + ends + _slowest(main + (jobs - 1) * period, dram)


def _chunk_bounds(plan: TiledPlan, rates: Rates, active: int, busy: float) -> tuple[float, ...]:
    """The time that each resource needs for one chunk of one job."""
    tiling, feed, shared = plan.tiling, plan.feed, plan.shared
    groups = 1 if plan.teaming is Teaming.alternate else 2
    split = plan.math is Math.fp32
    filled = 1 - (feed.half_last_chunk and not split) / (2 * feed.chunks)
    columns = tiling.columns * filled * rates.column * (1 + rates.throttle * busy)
    flush = split * tiling.columns * rates.flush / groups
    tensor_cores = feed.taps * max(groups * columns + rates.tap + flush, rates.least_tap)

    weights = 0 if shared.resident else feed.taps * shared.weights.slot_bytes
    inputs = tiling.shifts * tiling.box.volume * ROW_BYTES
    reads = feed.taps * groups * filled * (GROUP_CHANNELS + tiling.columns) * ROW_BYTES
    shared_memory = (reads + weights + inputs * (1 if feed.loader is Loader.tma else 3)) / rates.shared_bytes
    l2 = (weights + inputs) / min(rates.port_bytes, rates.l2_bytes / active)

    # A ring hides the latency of its loads behind the slots that it holds beyond those in use.
    loads = ceil_div(feed.chunks, plan.ranks) * tiling.shifts * ceil_div(plan.jobs * plan.ranks, plan.blocks)
    weight_wait = 0 if shared.resident else feed.taps * rates.latency / max(shared.weights.slots - 1.5, 1)
    input_wait = 0 if loads <= shared.inputs.slots else tiling.shifts * rates.latency / (shared.inputs.slots - 1)
    tensor_cores += (weights + inputs) * busy * rates.hot_byte
    return tensor_cores, shared_memory, l2, weight_wait * (loads * feed.taps > shared.weights.slots), input_wait


def _loading(plan: TiledPlan, problem: Problem, rates: Rates) -> float:
    """The time that the input warps need for one chunk."""
    feed, box, channels = plan.feed, plan.tiling.box, plan.math.chunk_channels
    if feed.loader is Loader.tma:
        return 0
    if feed.loader is Loader.transpose:
        side = VECTOR_BYTES // problem.dtype.bytes
        rounds = ceil_div(box.y * plan.shared.slab_width // side, WARP)
        stores = 1 if plan.math is Math.tf32 else 2
        slabs = channels / side
        work = slabs * (rates.slab + rounds * stores * rates.square) / feed.input_warps
        return _slowest(work, slabs * rates.latency / (plan.shared.slabs.slots - feed.input_warps))
    trips = max(ceil_div(box.volume, WARP) / feed.input_warps, 1 / plan.shared.inputs.slots)
    row_lines = 1 + box.x * problem.dtype.bytes / ROW_BYTES
    lines = (
        box.n * box.y * row_lines * min(channels, problem.input.size.c) if problem.input.stride.x == 1 else box.volume
    )
    fresh = plan.tiling.tiles.volume / plan.jobs  # the other blocks of output channels find their input in L2
    return _slowest(trips * (rates.trip + channels * rates.element), lines * (rates.line + fresh * rates.fresh_line))


def _epilogue(plan: TiledPlan, problem: Problem, rates: Rates) -> float:
    """The time that one warpgroup needs to stage and drain its part."""
    part, size = plan.tiling.part, problem.dtype.bytes
    if problem.output.has_vectors(problem.dtype):
        drain = part.volume * size * rates.vector_byte
    else:
        ragged = part.x < problem.output.size.x * problem.pool and part.x * size % SECTOR_BYTES != 0
        row_cost = rates.ragged_row * (ragged + SECTOR_BYTES / (part.x * size))
        drain = part.volume * rates.plane_pixel + part.n * part.y * row_cost
    if plan.ranks == 1:
        return rates.epilogue + drain
    remote_pixels = part.volume * (1 if plan.teaming is Teaming.alternate else 2)
    return (
        rates.epilogue + drain / plan.ranks + rates.cluster + plan.ranks * rates.rank + remote_pixels * rates.rank_pixel
    )


def _packing(plan: TiledPlan, problem: Problem, rates: Rates) -> float:
    feed = plan.feed
    read = (feed.pack_input * problem.input.elements + feed.pack_weight * problem.weight.elements) * problem.dtype.bytes
    return rates.pack_launch + (read + feed.workspace_bytes) / rates.pack_bytes if read else 0


def _stream(plan: StreamPlan, problem: Problem, machine: Machine, rates: Rates) -> tuple[float, ...]:
    rows, row_bytes = problem.input.size.x, problem.input.size.c * problem.dtype.bytes
    blocks = ceil_div(rows, STREAM_ROWS) * ceil_div(problem.output.size.c, plan.outputs)
    blocks_per_sm = ceil_div(blocks, machine.multiprocessors)
    waves = ceil_div(blocks_per_sm * plan.warps, 16)  # registers allow 16 warps on a multiprocessor
    trips = ceil_div(plan.outputs * row_bytes, plan.warps * WARP * LOADS_IN_FLIGHT * VECTOR_BYTES)
    moved = blocks_per_sm * (plan.outputs + min(rows, STREAM_ROWS)) * row_bytes / rates.stream_bytes
    split = blocks_per_sm * (plan.outputs + STREAM_ROWS) * row_bytes * rates.split_byte * (plan.math is Math.fp32)
    return (waves * trips * rates.round_trip + _slowest(moved, split),)


def _matvec(plan: MatvecPlan, problem: Problem, machine: Machine, rates: Rates) -> tuple[float, ...]:
    row_bytes = problem.input.size.c * problem.dtype.bytes
    blocks_per_sm = ceil_div(ceil_div(problem.output.size.c, plan.outputs), machine.multiprocessors)
    waves = ceil_div(blocks_per_sm * plan.warps, MATVEC_WARPS_PER_SM)
    trips = ceil_div(plan.outputs * row_bytes, plan.warps * WARP * LOADS_IN_FLIGHT * VECTOR_BYTES)
    return (
        waves * trips * rates.round_trip + blocks_per_sm * rates.matvec_block,
        blocks_per_sm * plan.outputs * row_bytes / rates.stream_bytes,
    )
