"""The cost of the single-tap kernel."""

from __future__ import annotations

import math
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
from vggkernels.planner.problem import Form
from vggkernels.planner.sm90.single_tap.tiles import GROUP_PIXELS, Tiles

if TYPE_CHECKING:
    from vggkernels.planner.sm90.single_tap.plan import SingleTapPlan


MOST_SURPLUS = 3  # blocks beyond its even share that a multiprocessor may get


class Fit(NamedTuple):
    """Nanoseconds and shares that are fitted to timings of the candidate plans of real and random layers on an H100."""

    launch: float
    crowding: float  # extra, where the blocks of the next launch find no room to start early
    piling: float  # extra, times the room that is left, since its late blocks then pile onto few multiprocessors
    late: float  # extra, for more than one wave of blocks
    packing: float  # extra, for the kernel that packs the weights
    block: float  # to start each wave of blocks
    chunk: float  # a warpgroup's barriers, and in NCHW its loads from shared memory
    loose_chunk: float  # extra, to copy single elements
    column: float  # of one chunk's wgmmas
    wait: float  # for a slot's load
    peer: float  # extra, for each other block of the cluster
    tile: float  # a warp's epilogue
    stored_column: float
    threads_column: float  # extra, where TMA does not store
    loose_column: float  # extra, to store single elements
    activated_column: float  # extra, for an activation that is no floor
    residual_column: float
    busy: float  # the share of a warpgroup's own time in which it keeps others waiting
    row: float  # to load 128 bytes into one multiprocessor
    ragged: float  # extra, as a share, where rows do not start on a cache line
    l2_read: float  # L2's time, relative to its peak rate
    l2_written: float
    read: float  # likewise DRAM's
    written: float
    unevenness: float  # the share of a multiprocessor's spare room that an overlapped launch fills all the same
    cluster_unevenness: float
    request: float  # L2 serves the requests for one line of weights in turn
    last_stores: float  # the time to store each block's last tile, relative to L2's peak rate
    sharpness: float  # the power for `slowest`


FITS = {  # by whether it is planar
    False: Fit(
        1800,
        330,
        1500,
        2300,
        1600,
        13,
        17,
        1,
        1,
        1100,
        69,
        550,
        1.9,
        3.2,
        11,
        11,
        4.5,
        0.37,
        0.5,
        0.034,
        1.26,
        0.064,
        1,
        0.9,
        0.37,
        0.36,
        9.6,
        0.35,
        2.2,
    ),
    True: Fit(
        590,
        1500,
        210,
        2000,
        310,
        880,
        140,
        120,
        1,
        960,
        44,
        90,
        10,
        1.15,
        2.1,
        3,
        1,
        0.61,
        1.18,
        0.27,
        1.06,
        0.077,
        1,
        0.9,
        0.9,
        0.41,
        8.2,
        0.47,
        2.2,
    ),
}


def estimate_single_tap(plan: SingleTapPlan, tiles: Tiles, machine: Machine) -> Estimate:
    fit, work = FITS[plan.access.planar], _Work.of(plan, tiles, machine)
    inputs, weights, outputs = operand_bytes(problem := tiles.problem)
    inputs //= problem.stride.y if problem.form is Form.forward else 1
    residual = outputs * bool(problem.extras.residual)
    readers = ceil_div(plan.walkers if plan.resident else tiles.pixel_tiles, plan.cluster.rows)
    fetched = inputs * tiles.column_tiles // plan.cluster.columns + weights * readers + residual
    through_l2 = (fetched * fit.l2_read + outputs * fit.l2_written) / machine.l2_gbs
    bounds = _own_bounds(plan, tiles, work, machine) | {
        L2: slowest(_loading(plan, tiles, work), through_l2, readers * _requests_per_line(tiles) * fit.request),
        DRAM: ((inputs + weights + residual) * fit.read + outputs * fit.written) / machine.dram_gbs,
    }
    room = 1 - work.filled / work.resident
    launch = fit.launch + (room < 1 / 2) * (fit.crowding + fit.piling * max(room, 0)) + (room < 0) * fit.late
    launch += bool(plan.workspace_bytes) * (fit.packing + 2 * plan.workspace_bytes / machine.dram_gbs)
    ends = fit.last_stores * outputs / work.rounds / machine.l2_gbs
    moved = inputs + weights + residual + outputs
    return Estimate(
        launch + ends + slowest(*bounds.values(), power=fit.sharpness),
        bounds | {LAUNCH: launch},
        min(work.filled, 1),
        Level(plan.shared_bytes, fetched + outputs),
        Level(weights, fetched + outputs),
        Level(moved, moved),
        moved - outputs,
    )


class _Work(NamedTuple):
    """How the tiles fall to the multiprocessors."""

    rounds: int  # tiles of one block
    filled: float  # blocks for each multiprocessor, on average
    resident: int  # blocks that one holds
    jobs: float  # tiles of the busiest

    @classmethod
    def of(cls, plan: SingleTapPlan, tiles: Tiles, machine: Machine) -> _Work:
        fit, rounds = FITS[plan.access.planar], ceil_div(tiles.pixel_tiles, plan.walkers)
        filled = plan.walkers * tiles.column_tiles / machine.concurrent_blocks(plan.cluster.ranks)
        busiest, resident = math.ceil(filled), tiles.resident_blocks(machine, plan.shared_bytes)
        surplus = min(max(resident - busiest, 0), MOST_SURPLUS) * min(filled, 1)
        surplus *= fit.unevenness if plan.cluster.ranks == 1 else fit.cluster_unevenness
        return cls(rounds, filled, resident, rounds * (1 + surplus) + (busiest - 1) * tiles.pixel_tiles / plan.walkers)


def _own_bounds(plan: SingleTapPlan, tiles: Tiles, work: _Work, machine: Machine) -> dict[str, float]:
    """The times that a multiprocessor needs for its work, whatever the others do."""
    access, problem, fit = plan.access, tiles.problem, FITS[plan.access.planar]
    # Below 64 columns, wgmma waits for shared memory to deliver the pixels.
    columns = plan.columns * machine.wgmma_slowness
    columns = columns if access.planar else max(columns, (plan.columns + GROUP_PIXELS) / 2)
    multiplying = plan.groups * tiles.chunks * fit.column * columns * access.row_bytes / ROW_BYTES
    column = fit.stored_column + fit.threads_column * (not access.tma_store)
    column += fit.loose_column * (not access.output_vectors) / (1 + access.output_pairs)
    column += fit.activated_column * (not problem.activation.is_floor) + fit.residual_column * bool(
        problem.extras.residual
    )
    issuing = tiles.chunks * (fit.chunk + fit.loose_chunk * (access.planar and not access.input_vectors))
    storing = fit.tile + plan.columns * column
    refills = max(work.rounds * tiles.chunks - plan.pipeline.slots, 0) / max(plan.pipeline.slots - 1, 1)
    waiting = refills * (fit.wait + fit.peer * (plan.cluster.ranks - 1))
    alone = slowest(work.rounds * (slowest(issuing, multiplying) + storing), waiting)
    return {
        TENSOR_CORES: work.jobs * multiplying,
        ISSUE: work.jobs * plan.groups * (issuing + storing) * fit.busy,
        LATENCY: math.ceil(work.filled / work.resident) * (fit.block + alone),
    }


def _loading(plan: SingleTapPlan, tiles: Tiles, work: _Work) -> float:
    """The time that the busiest multiprocessor's port needs."""
    problem, planar, fit = tiles.problem, plan.access.planar, FITS[plan.access.planar]
    step = (problem.input.stride.c if planar else problem.input.size.c) * problem.dtype.bytes
    skipped = problem.stride.x if problem.form is Form.forward else 1
    pixels = tiles.pixels * skipped * plan.access.row_bytes / ROW_BYTES
    pixels *= 1 + fit.ragged * bool(step % plan.access.row_bytes)
    weights = tiles.weight_rows / (work.rounds if plan.resident else 1)
    return work.jobs * tiles.chunks * (pixels + weights) * fit.row


def _requests_per_line(tiles: Tiles) -> float:
    """Each row of weights is a request, so short or misaligned rows ask for the same line several times."""
    if tiles.access.packed_bytes:
        return 1
    weight = tiles.problem.weight
    pitch = (weight.size.n if tiles.access.weights_across else weight.size.c) * tiles.problem.dtype.bytes
    return max(ROW_BYTES / pitch, 1) + bool(ROW_BYTES % pitch and pitch % ROW_BYTES)
