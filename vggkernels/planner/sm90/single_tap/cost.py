"""The cost of the single-tap kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from vggkernels.planner.estimate import (
    DRAM,
    ISSUE,
    L2,
    LATENCY,
    LAUNCH,
    TENSOR_CORES,
    Estimate,
    Level,
    operand_bytes,
    slowest,
)
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import ROW_BYTES, ceil_div
from vggkernels.planner.sm90.single_tap.tiles import GROUP_PIXELS, Tiles

if TYPE_CHECKING:
    from vggkernels.planner.sm90.single_tap.plan import SingleTapPlan


MOST_SURPLUS = 3  # blocks beyond its even share that a multiprocessor may get


class Fit(NamedTuple):
    """Nanoseconds and shares that are fitted to timings of the candidate plans of real and random layers on an H200."""

    launch: float
    crowding: float  # extra, where the blocks of the next launch find no room to start early
    block: float  # to start one
    chunk: float  # a warpgroup's barriers, and in NCHW its copies
    loose_chunk: float  # extra, to copy single elements
    column: float  # of one chunk's wgmmas
    wait: float  # for a slot's load
    tile: float  # a warp's epilogue
    stored_column: float
    loose_column: float  # extra, to store single elements
    busy: float  # the share of a warpgroup's own time in which it keeps others waiting
    row: float  # to load 128 bytes into one multiprocessor
    ragged: float  # extra, as a share, where pixels do not start on a cache line
    l2: float  # L2's time, relative to its peak rate
    read: float  # likewise DRAM's
    written: float
    unevenness: float  # the share of a multiprocessor's spare room that an overlapped launch fills all the same
    request: float  # L2 serves the requests for one line of weights in turn
    sharpness: float  # the power for `slowest`


FITS = {  # by whether it is planar
    False: Fit(500, 930, 2200, 0.71, 0, 1, 690, 110, 3, 3.1, 0.99, 0.5, 0.13, 0.8, 1.3, 0.95, 0.35, 3.9, 2.3),
    True: Fit(500, 1100, 2900, 120, 120, 1, 200, 150, 7.6, 7.7, 0.8, 0.72, 3.3, 0.8, 1, 0.95, 0.23, 1.4, 2.1),
}


def estimate_single_tap(plan: SingleTapPlan, tiles: Tiles, machine: Machine) -> Estimate:
    problem, fit, sms, chunks = tiles.problem, FITS[plan.access.planar], machine.multiprocessors, tiles.chunks
    blocks, rounds = plan.walkers * tiles.column_tiles, ceil_div(tiles.pixel_tiles, plan.walkers)
    busiest, resident = ceil_div(blocks, sms), tiles.resident_blocks(machine, plan.shared_bytes)
    jobs = max(rounds + (busiest - 1) * tiles.pixel_tiles / plan.walkers, tiles.jobs / sms)  # of that multiprocessor
    jobs += fit.unevenness * rounds * min(max(resident - busiest, 0), MOST_SURPLUS) * min(blocks / sms, 1)

    multiplying = fit.column * machine.wgmma_slowness * max(plan.columns, GROUP_PIXELS * (not plan.access.planar))
    chunk = fit.chunk + fit.loose_chunk * (plan.access.planar and not plan.access.input_vectors)
    storing = fit.tile + plan.columns * (fit.stored_column + fit.loose_column * (not plan.access.output_vectors))
    refills = max(rounds * chunks - plan.pipeline.slots, 0) / max(plan.pipeline.slots - 1, 1)
    alone = slowest(rounds * (chunks * (chunk + plan.groups * multiplying) + storing), refills * fit.wait)

    step = problem.input.stride.c if plan.access.planar else problem.input.size.c
    share = (1 + fit.ragged * bool(step * problem.dtype.bytes % ROW_BYTES)) * (
        problem.stride.x if plan.access.planar else 1
    )
    rows = chunks * (tiles.pixels * share + tiles.weight_rows / (rounds if plan.resident else 1))
    inputs, weights, outputs = operand_bytes(problem)
    inputs, residual = (
        inputs // (problem.stride.y if plan.access.planar else 1),
        outputs * bool(problem.extras.residual),
    )
    readers = plan.walkers if plan.resident else tiles.pixel_tiles
    readers = ceil_div(readers, plan.cluster.rows)
    fetched = inputs * tiles.column_tiles // plan.cluster.columns + weights * readers + residual
    queueing = readers * _requests_per_line(tiles) * fit.request
    bounds = {
        TENSOR_CORES: jobs * plan.groups * chunks * multiplying,
        ISSUE: jobs * plan.groups * (chunks * chunk + storing) * fit.busy,
        LATENCY: ceil_div(busiest, resident) * (fit.block + alone),
        L2: slowest(jobs * rows * fit.row, (fetched + outputs) * fit.l2 / machine.l2_gbs, queueing),
        DRAM: ((inputs + weights + residual) * fit.read + outputs * fit.written) / machine.dram_gbs,
    }
    launch = fit.launch + fit.crowding * min(max(2 * blocks / (resident * sms) - 1, 0), 1)
    moved = inputs + weights + residual + outputs
    return Estimate(
        launch + slowest(*bounds.values(), power=fit.sharpness),
        bounds | {LAUNCH: launch},
        min(blocks / sms, 1),
        Level(plan.shared_bytes, fetched + outputs),
        Level(weights, fetched + outputs),
        Level(moved, moved),
        moved - outputs,
    )


def _requests_per_line(tiles: Tiles) -> float:
    """Each row of weights is a request, so short or misaligned rows ask for the same line several times."""
    weight = tiles.problem.weight
    pitch = (weight.size.n if tiles.access.weights_across else weight.size.c) * tiles.problem.dtype.bytes
    return max(ROW_BYTES / pitch, 1) + bool(ROW_BYTES % pitch and pitch % ROW_BYTES)
