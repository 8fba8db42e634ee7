"""The Hopper kernels. A pipeline runs at the pace of its slowest stage, between ends that nothing hides."""

from __future__ import annotations

from vggkernels.planning.candidates import FIRST_LAYER_WARPS, PATCH, STREAM_ROWS
from vggkernels.planning.machine import Machine
from vggkernels.planning.model.estimate import (
    DRAM,
    L2,
    LATENCY,
    LAUNCH,
    SECTOR_BYTES,
    SHARED,
    TENSOR_CORES,
    Estimate,
    Level,
    blockwise_dram,
    operand_bytes,
    slowest,
)
from vggkernels.planning.model.rates import RATES, Rates
from vggkernels.planning.plans import (
    GROUP_CHANNELS,
    ROW_BYTES,
    WARP,
    FirstLayerPlan,
    HopperPlan,
    Loader,
    Math,
    MatvecPlan,
    StreamPlan,
    Teaming,
    TiledPlan,
    ceil_div,
)
from vggkernels.planning.problem import VECTOR_BYTES, Problem

LOADS_IN_FLIGHT = 8  # vectors of weights for each thread of the stream and matvec kernels
MATVEC_WARPS_PER_SM = 24


def estimate_hopper(plan: HopperPlan, problem: Problem, machine: Machine, rates: Rates = RATES) -> Estimate:
    if isinstance(plan, TiledPlan):
        return _tiled(plan, problem, machine, rates)
    inputs, weights, outputs = operand_bytes(problem)
    traffic, row_bytes = inputs + weights + outputs, problem.input.size.c * problem.dtype.bytes
    bounds = {DRAM: traffic / (machine.dram_gbs * rates.dram_share)}
    if isinstance(plan, FirstLayerPlan):
        blocks = plan.blocks * ceil_div(problem.output.size.c, GROUP_CHANNELS)
        halo = (PATCH.y + 2) * (PATCH.x + 2)
        l1_set = FIRST_LAYER_WARPS * halo * row_bytes
        reads = blocks // plan.blocks * inputs * halo // PATCH.volume + plan.blocks * weights
    else:
        rows = min(problem.input.size.x, STREAM_ROWS)
        blocks = ceil_div(problem.input.size.x, rows) * ceil_div(problem.output.size.c, plan.outputs)
        l1_set, reads = plan.warps * WARP * LOADS_IN_FLIGHT * VECTOR_BYTES, blocks * (plan.outputs + rows) * row_bytes
        if isinstance(plan, StreamPlan):
            bounds[DRAM] = max(bounds[DRAM], traffic / rates.stream_dram_bytes)
            bounds[LATENCY] = _stream(plan, problem, machine, rates)
        else:
            bounds[LATENCY], bounds[L2] = _matvec(plan, problem, machine, rates)
    return Estimate(
        rates.register_launch + slowest(*bounds.values()),
        bounds | {LAUNCH: rates.register_launch},
        min(1, blocks / machine.multiprocessors),
        Level(l1_set, reads + outputs),
        Level(min(inputs, weights), reads + outputs),
        Level(traffic, traffic),
        inputs + weights,
    )


def _tiled(plan: TiledPlan, problem: Problem, machine: Machine, rates: Rates) -> Estimate:
    active = min(plan.blocks, machine.concurrent_blocks(plan.ranks))
    jobs, chunks = ceil_div(plan.jobs * plan.ranks, active), ceil_div(plan.feed.chunks, plan.ranks)
    loading, busy = _loading(plan, problem, rates), active / machine.multiprocessors
    tensor_cores, shared_memory, l2, *waits = _chunk_bounds(plan, rates, active, busy)
    chunk = slowest(loading, tensor_cores, shared_memory, l2, *waits)
    chunk += loading * (rates.transposing if plan.feed.loader is Loader.transpose else rates.converting)
    main = chunk * chunks + rates.handoff
    epilogue, stages = _epilogue(plan, problem, rates), plan.shared.stages.slots
    if plan.teaming is Teaming.alternate:
        period, last = slowest(main, (main + epilogue) / 2, epilogue / stages), epilogue
    else:
        period, last = main + epilogue * rates.exposed * (1 + 1 / stages), epilogue * 2 / stages
    first_load = loading + plan.shared.inputs.slot_bytes / rates.port_bytes
    launch = _packing(plan, problem, rates) + rates.tiled_launch + rates.crowding * (busy > 0.5)

    inputs, weights, outputs = operand_bytes(problem)
    traffic, bandwidth = inputs + weights + outputs, machine.dram_gbs * rates.dram_share
    dram = traffic * max((1 + rates.lopsided * (plan.ranks > 2)) / bandwidth, 1 / (active * rates.dram_port_bytes))
    steps, all_chunks = jobs * chunks, plan.jobs * plan.feed.chunks
    bounds = {
        TENSOR_CORES: steps * tensor_cores,
        SHARED: steps * shared_memory,
        L2: steps * l2,
        DRAM: dram,
        LATENCY: first_load + steps * max(waits),
        "loading warps": steps * loading,
        "epilogue": last + (jobs - 1) * (period - main),
        LAUNCH: launch,
    }
    fetched, moved = _chunk_bytes(plan)
    kept = plan.shared.resident * plan.blocks * chunks * plan.feed.taps * plan.shared.weights.slot_bytes
    l2_set, dram_read = blockwise_dram(problem, machine, min(jobs, plan.tiling.tiles.volume))
    return Estimate(
        launch + first_load + last + slowest(main + (jobs - 1) * period, dram),
        bounds,
        busy,
        Level(plan.shared.bytes, all_chunks * moved + kept + 2 * outputs),
        Level(l2_set, max(all_chunks * fetched + kept, dram_read) + outputs + 2 * plan.workspace_bytes),
        Level(traffic, dram_read + outputs),
        dram_read,
    )


def _filled(plan: TiledPlan) -> float:
    """The share of its chunks' channels that the main loop multiplies."""
    return 1 - (plan.feed.half_last_chunk and plan.math is not Math.fp32) / (2 * plan.feed.chunks)


def _chunk_bytes(plan: TiledPlan) -> tuple[float, float]:
    """What one chunk of one job fetches from L2, and what it moves through shared memory."""
    tiling, feed, shared = plan.tiling, plan.feed, plan.shared
    groups = 1 if plan.teaming is Teaming.alternate else 2
    weights = 0 if shared.resident else feed.taps * shared.weights.slot_bytes
    inputs = tiling.shifts * tiling.box.volume * ROW_BYTES
    reads = feed.taps * groups * _filled(plan) * (GROUP_CHANNELS + tiling.columns) * ROW_BYTES
    return weights + inputs, reads + weights + inputs * (1 if feed.loader is Loader.tma else 3)


def _chunk_bounds(plan: TiledPlan, rates: Rates, active: int, busy: float) -> tuple[float, ...]:
    """The time that each resource needs for one chunk of one job."""
    tiling, feed, shared = plan.tiling, plan.feed, plan.shared
    groups = 1 if plan.teaming is Teaming.alternate else 2
    split = plan.math is Math.fp32
    columns = tiling.columns * _filled(plan) * rates.column * (1 + rates.throttle * busy)
    flush = split * tiling.columns * rates.flush / groups
    tensor_cores = feed.taps * max(groups * columns + rates.tap + flush, rates.least_tap)

    fetched, moved = _chunk_bytes(plan)
    shared_memory = moved / rates.shared_bytes
    l2 = fetched / min(rates.port_bytes, rates.l2_bytes / active)

    # A ring hides the latency of its loads behind the slots that it holds beyond those in use.
    loads = ceil_div(feed.chunks, plan.ranks) * tiling.shifts * ceil_div(plan.jobs * plan.ranks, plan.blocks)
    weight_wait = 0 if shared.resident else feed.taps * rates.latency / max(shared.weights.slots - 1.5, 1)
    input_wait = 0 if loads <= shared.inputs.slots else tiling.shifts * rates.latency / (shared.inputs.slots - 1)
    tensor_cores += fetched * busy * rates.hot_byte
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
        return slowest(work, slabs * rates.latency / (plan.shared.slabs.slots - feed.input_warps))
    trips = max(ceil_div(box.volume, WARP) / feed.input_warps, 1 / plan.shared.inputs.slots)
    row_lines = 1 + box.x * problem.dtype.bytes / ROW_BYTES
    lines = (
        box.n * box.y * row_lines * min(channels, problem.input.size.c) if problem.input.stride.x == 1 else box.volume
    )
    fresh = plan.tiling.tiles.volume / plan.jobs  # the other blocks of output channels find their input in L2
    return slowest(trips * (rates.trip + channels * rates.element), lines * (rates.line + fresh * rates.fresh_line))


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


def _stream(plan: StreamPlan, problem: Problem, machine: Machine, rates: Rates) -> float:
    rows, row_bytes = problem.input.size.x, problem.input.size.c * problem.dtype.bytes
    blocks = ceil_div(rows, STREAM_ROWS) * ceil_div(problem.output.size.c, plan.outputs)
    blocks_per_sm = ceil_div(blocks, machine.multiprocessors)
    waves = ceil_div(blocks_per_sm * plan.warps, 16)  # registers allow 16 warps on a multiprocessor
    trips = ceil_div(plan.outputs * row_bytes, plan.warps * WARP * LOADS_IN_FLIGHT * VECTOR_BYTES)
    moved = blocks_per_sm * (plan.outputs + min(rows, STREAM_ROWS)) * row_bytes / rates.stream_bytes
    split = blocks_per_sm * (plan.outputs + STREAM_ROWS) * row_bytes * rates.split_byte * (plan.math is Math.fp32)
    return waves * trips * rates.round_trip + slowest(moved, split)


def _matvec(plan: MatvecPlan, problem: Problem, machine: Machine, rates: Rates) -> tuple[float, ...]:
    row_bytes = problem.input.size.c * problem.dtype.bytes
    blocks_per_sm = ceil_div(ceil_div(problem.output.size.c, plan.outputs), machine.multiprocessors)
    waves = ceil_div(blocks_per_sm * plan.warps, MATVEC_WARPS_PER_SM)
    trips = ceil_div(plan.outputs * row_bytes, plan.warps * WARP * LOADS_IN_FLIGHT * VECTOR_BYTES)
    return (
        waves * trips * rates.round_trip + blocks_per_sm * rates.matvec_block,
        blocks_per_sm * plan.outputs * row_bytes / rates.stream_bytes,
    )
