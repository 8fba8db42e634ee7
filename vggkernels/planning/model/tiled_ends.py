"""What stands around the tiled kernel's main loop: the packing kernel, the converting loaders and the epilogue."""

from __future__ import annotations

from math import gcd

from vggkernels.planning.machine import Machine
from vggkernels.planning.model.estimate import LINE_BYTES, LONE_PASS, SECTOR_BYTES, slowest
from vggkernels.planning.plans import GROUP_CHANNELS, ROW_BYTES, WARP, Drain, Loader, Math, TiledPlan, ceil_div
from vggkernels.planning.problem import VECTOR_BYTES, Mask, Problem
from vggkernels.planning.tiles import OCTET

GROUP_WARPS, DRAIN_BATCH, QUAD = 4, 4, 4  # as in csrc/hopper/stage.cuh and rows.cuh
# Estimates, in batches of the plain drain: no probe reaches these.
CORNER_BATCHES, WINDOW_BATCHES = 1 / 6, 0.8
DRAIN_BATCHES = {Drain.plain: 1.0, Drain.packed: 1.3, Drain.general: 5.0}


def packing(plan: TiledPlan, problem: Problem, machine: Machine) -> float:
    feed, costs = plan.feed, machine.costs
    read = (feed.pack_input * problem.input.elements + feed.pack_weight * problem.weight.elements) * problem.dtype.bytes
    if not read:
        return 0
    moved = read + feed.workspace_bytes
    # Each half of L2 keeps its own copy of what its multiprocessors read.
    spilled = min(max(moved - machine.l2_bytes / 2, 0), feed.workspace_bytes)
    own = moved / ROW_BYTES * costs.pack_row_ns
    return costs.pack_launch_ns + own + spilled / machine.dram_gbs


def loading(plan: TiledPlan, problem: Problem, machine: Machine, busy: float) -> tuple[float, float]:
    """The time that the input warps need for one chunk, and the passes that they add in L1 and shared memory."""
    feed, box, costs = plan.feed, plan.tiling.box, machine.costs
    if feed.loader in (Loader.tma, Loader.im2col):
        return 0, 0
    if feed.loader is Loader.transpose:
        return _transposing(plan, problem, machine)
    fresh = busy * plan.tiling.tiles.volume / plan.jobs  # other blocks of output channels find their input in L2
    loads = real = float(plan.math.chunk_channels)
    if feed.loader is Loader.quads:
        loads, real = loads / QUAD, loads / 2 / QUAD  # two loads share a sector
    elif feed.loader is Loader.gather:
        real, fresh = problem.filter.volume * problem.input.size.c / feed.chunks, fresh / problem.filter.volume
    else:
        real = min(real, problem.input.size.c)
    pitch = problem.input.stride.x * problem.dtype.bytes
    lines = real * min(box.volume, box.n * box.y + box.volume * (1 / WARP + pitch / LINE_BYTES))
    trips = max(ceil_div(box.volume, WARP) / feed.input_warps, 1 / plan.shared.inputs.slots)
    trip = (
        costs.trip_ns
        + fresh * machine.dram_latency_ns
        + loads * costs.element_ns
        + (plan.math is Math.fp32) * costs.splitting_ns
    )
    return slowest(trips * trip, lines * machine.line_ns, power=2) + lines * fresh * costs.fresh_line_ns, lines


def _transposing(plan: TiledPlan, problem: Problem, machine: Machine) -> tuple[float, float]:
    """Neighbouring lanes take neighbouring rows of the box, which share banks if they lie an even step apart."""
    box, warps, costs = plan.tiling.box, plan.feed.input_warps, machine.costs
    side, split = VECTOR_BYTES // problem.dtype.bytes, plan.math is Math.fp32
    across, slabs = plan.shared.slab_width // side, plan.math.chunk_channels // side
    reads = across * box.y * side / OCTET * min(gcd(across, OCTET), box.y)
    writes = (1 + split) * box.volume / OCTET * max(gcd(plan.tiling.row_step.y, OCTET), OCTET / box.y)
    squares = costs.split_squares_ns if split else costs.half_squares_ns if side == OCTET else costs.float_squares_ns
    slab = ceil_div(across * box.y, WARP) * squares + (reads + writes) * LONE_PASS * machine.line_ns
    wait = machine.dram_latency_ns / (plan.shared.slabs.slots - warps)
    return slabs * slowest(slab / warps, wait), slabs * (reads + writes)


def epilogue(plan: TiledPlan, problem: Problem, machine: Machine, busy: float) -> tuple[float, float]:
    """The time that a warpgroup needs to stage and drain its part, and that TMA then needs to store it."""
    part, size, costs = plan.tiling.part, problem.output_dtype.bytes, machine.costs
    staging, corners = costs.epilogue_ns + plan.tiling.columns * machine.line_ns, problem.pool**2
    if plan.drain in (Drain.copy_rows, Drain.copy_planes):
        return staging, part.volume * size * GROUP_CHANNELS / ROW_BYTES * costs.port_row_ns

    pixels, vectors = part.volume // corners, GROUP_CHANNELS * (4 if plan.float_stage else 2) // VECTOR_BYTES
    batch, pieces = costs.batch_ns * DRAIN_BATCHES[plan.drain], DRAIN_BATCH
    if plan.drain is not Drain.plain:
        batch *= 3 if problem.extras.mask is Mask.unpool else corners
    elif plan.ranks > 1 and corners > 1:
        batch, pieces = batch * WINDOW_BATCHES, 1
    else:
        batch *= 1 + (corners - 1) * CORNER_BATCHES
    storing = 0.0
    if problem.output.has_vectors(problem.output_dtype):
        draining = ceil_div(pixels * vectors, GROUP_WARPS * WARP * pieces * plan.ranks) * batch
        remote_row = costs.remote_row_ns
    else:
        remote_row = costs.remote_plane_ns
        draining = ceil_div(ceil_div(pixels, WARP) * vectors, GROUP_WARPS * pieces * plan.ranks) * batch
        storing = _ragged_pieces(plan, problem) * costs.ragged_piece_ns * busy / plan.ranks
    if plan.ranks > 1:  # each rank reads its share of every rank's stage
        remote = part.volume * vectors * VECTOR_BYTES / ROW_BYTES
        draining += (plan.ranks + 1) * costs.rank_ns + remote * remote_row
    return staging + draining, storing


def _ragged_pieces(plan: TiledPlan, problem: Problem) -> int:
    """The rows of a part that end inside a sector of an NCHW output. L2 has to merge each with its neighbour's."""
    part, whole = plan.tiling.part, problem.output.size.x
    width = part.x // problem.pool
    ragged = width < whole and gcd(width, whole) * problem.output_dtype.bytes % SECTOR_BYTES != 0
    return ragged * part.n * max(part.y // problem.pool, 1)
