"""One chunk of the main loop: the warpgroups multiply it while TMA and the loading warps bring the next."""

from __future__ import annotations

from math import sqrt
from typing import NamedTuple

from vggkernels.planner.estimate import CROWDED, ISSUE, L2, LATENCY, SHARED, TENSOR_CORES, slowest
from vggkernels.planner.plans import GROUP_CHANNELS, ROW_BYTES, Math
from vggkernels.planner.sm90.tiled.cost.loaders import latency, loaders_time
from vggkernels.planner.sm90.tiled.cost.traffic import fetching
from vggkernels.planner.sm90.tiled.cost.work import Work
from vggkernels.planner.sm90.tiled.loading import MANY_WARPS, Loader

LOADERS = "loading warps"
STAGES = 5  # a power for `slowest`
ISSUING_SHARE = 1 / 8  # the share of its wgmmas' time that a warpgroup spends issuing them
CARRY_FLUSHES = 5  # moving the upper halves of FP8's sums, relative to one of full fp32's flushes for a tap
HELD_TAPS = 2  # a slot of weights is held for two taps, since its own is issued while the previous one runs


class Chunk(NamedTuple):
    nanoseconds: float
    unhindered: float  # its time if it never had to wait for the loading warps
    stolen: float  # the part of that time which the loading warps take from the warpgroups
    stages: dict[str, float]  # the time that each stage would need alone
    fetched_rows: int
    moved_rows: float  # through shared memory


def chunk_of(work: Work) -> Chunk:
    plan, costs = work.plan, work.machine.costs
    loading, tiling = plan.loading, plan.tiling
    loader = loaders_time(work)
    inputs = tiling.shifts * tiling.box.volume
    weights = 0 if plan.shared.resident else loading.taps * plan.shared.weights.slot_bytes // ROW_BYTES
    moved = work.products * (GROUP_CHANNELS + tiling.columns) + inputs + weights + loader.passes

    column = costs.column_ns + work.busy * costs.busy_column_ns
    multiplying, sharing = work.products * tiling.columns * column, moved * costs.shared_row_ns
    issuing = _loop_overhead(work) * column / (costs.column_ns or 1) + multiplying * ISSUING_SHARE
    flushing = (plan.math is Math.fp32) * loading.taps * tiling.columns * costs.flush_ns
    if plan.math is Math.fp8:
        flushing = loading.taps / plan.run_taps * tiling.columns * costs.flush_ns * CARRY_FLUSHES
    stolen = loader.nanoseconds * costs.converting_share * sqrt(loading.input_warps / MANY_WARPS)
    consuming = slowest(multiplying, issuing, sharing) + flushing + stolen

    fetched, waiting = fetching(work, loader, inputs, weights), _waiting(work, max(multiplying, issuing))
    unfolding = (loading.loader is Loader.im2col) * loading.taps * costs.unfolded_tap_ns
    unhindered = slowest(consuming, slowest(fetched, waiting, unfolding, power=STAGES))
    time = slowest(unhindered, loader.nanoseconds, power=CROWDED)
    stages = {
        TENSOR_CORES: multiplying + flushing,
        ISSUE: max(issuing, unfolding),
        SHARED: sharing,
        L2: fetched,
        LATENCY: waiting,
        LOADERS: loader.nanoseconds,
    }
    return Chunk(time, unhindered, stolen, stages, inputs + weights, moved)


def _loop_overhead(work: Work) -> float:
    """The time that a warpgroup spends on barriers, descriptors and branches."""
    plan, costs = work.plan, work.machine.costs
    tap = costs.tap_ns + (work.problem.dtype.bytes <= 2) * costs.half_tap_ns + (work.groups - 1) * costs.teamed_tap_ns
    tap += (plan.loading.input_warps == MANY_WARPS) * costs.many_warps_tap_ns
    return plan.loading.taps * tap + plan.tiling.shifts * costs.box_ns


def _waiting(work: Work, in_use: float) -> float:
    """A chunk's time if latency limits it: each slot waits for its load, and is then read for its part of `in_use`."""
    plan, count = work.plan, work.jobs * work.chunks
    taps, boxes, shared = plan.loading.taps, plan.tiling.shifts, plan.shared
    wait = 0.0
    if not shared.resident and count * taps > shared.weights.slots:
        wait = (taps * latency(work) + HELD_TAPS * in_use) / shared.weights.slots
    if plan.loading.loader.copies and count * boxes > shared.inputs.slots:
        arriving = latency(work) + plan.tiling.box.volume * ROW_BYTES / work.machine.port_gbs
        wait = max(wait, (boxes * arriving + (1 + boxes / taps) / 2 * in_use) / shared.inputs.slots)
    return wait
