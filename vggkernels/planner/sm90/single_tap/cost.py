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

    launch: float = 1800
    crowding: float = 330  # extra, where the blocks of the next launch find no room to start early
    piling: float = 1500  # extra, times the room that is left, since its late blocks then pile onto few multiprocessors
    late: float = 2300  # extra, for more than one wave of blocks
    packing: float = 1600  # extra, for the kernel that packs the weights
    block: float = 13  # to start each wave of blocks
    chunk: float = 17  # a warpgroup's barriers, and in NCHW its loads from shared memory
    loose_chunk: float = 1  # extra, to copy single elements
    column: float = 1  # of one chunk's wgmmas
    wait: float = 1100  # for a slot's load
    peer: float = 69  # extra, for each other block of the cluster
    tile: float = 550  # a warp's epilogue
    stored_column: float = 1.9
    threads_column: float = 3.2  # extra, where TMA does not store
    loose_column: float = 11  # extra, to store single elements
    activated_column: float = 11  # extra, for an activation that is no floor
    residual_column: float = 4.5
    busy: float = 0.37  # the share of a warpgroup's own time in which it keeps others waiting
    row: float = 0.5  # to load 128 bytes into one multiprocessor
    ragged: float = 0.034  # extra, as a share, where rows do not start on a cache line
    l2_read: float = 1.26  # L2's time, relative to its peak rate
    l2_written: float = 0.064
    read: float = 1  # likewise DRAM's
    written: float = 0.9
    unevenness: float = 0.37  # the share of a multiprocessor's spare room that an overlapped launch fills all the same
    cluster_unevenness: float = 0.36
    request: float = 9.6  # L2 serves the requests for one line of weights in turn
    last_stores: float = 0.35  # the time to store each block's last tile, relative to L2's peak rate
    sharpness: float = 2.2  # the power for `slowest`


# By whether it is planar. The defaults above are those of channels_last.
FITS = {
    False: Fit(),
    True: Fit(
        launch=590,
        crowding=1500,
        piling=210,
        late=2000,
        packing=310,
        block=880,
        chunk=140,
        loose_chunk=120,
        wait=960,
        peer=44,
        tile=90,
        stored_column=10,
        threads_column=1.15,
        loose_column=2.1,
        activated_column=3,
        residual_column=1,
        busy=0.61,
        row=1.18,
        ragged=0.27,
        l2_read=1.06,
        l2_written=0.077,
        unevenness=0.9,
        cluster_unevenness=0.41,
        request=8.2,
        last_stores=0.47,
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
    column += fit.activated_column * (not problem.activation.is_floor)
    column += fit.residual_column * bool(problem.extras.residual)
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
