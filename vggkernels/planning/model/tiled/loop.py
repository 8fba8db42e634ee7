"""One chunk of the main loop: the warpgroups multiply it while TMA and the loading warps bring the next."""

from __future__ import annotations

from typing import NamedTuple

from vggkernels.planning.feeds import MANY_WARPS
from vggkernels.planning.model.estimate import (
    CROWDED,
    ISSUE,
    L2,
    LATENCY,
    LINE_BYTES,
    SECTOR_BYTES,
    SHARED,
    TENSOR_CORES,
    slowest,
)
from vggkernels.planning.model.tiled.loaders import Loading, latency, loading
from vggkernels.planning.model.tiled.work import Work
from vggkernels.planning.plans import GROUP_CHANNELS, ROW_BYTES, Loader, Math
from vggkernels.planning.problem import Layout

FEEDS = 5  # for `slowest`
ISSUING_SHARE = 1 / 8  # of its wgmmas' time, for which a warpgroup is still handing them over
SHARING = 1 / 3  # a row that n blocks want costs each of them n ** -SHARING of a row of its own
DRIFT = 2  # blocks with many jobs fall out of step, and their odd rows then cost this many times more


class Chunk(NamedTuple):
    nanoseconds: float
    held_up: float  # the part of that which is spent waiting for the loading warps
    stages: dict[str, float]  # the time that each would need alone
    fetched_rows: int
    moved_rows: float  # through shared memory


def chunk_of(work: Work) -> Chunk:
    plan, costs = work.plan, work.machine.costs
    feed, tiling = plan.feed, plan.tiling
    loader = loading(work)
    inputs = tiling.shifts * tiling.box.volume
    weights = 0 if plan.shared.resident else feed.taps * plan.shared.weights.slot_bytes // ROW_BYTES
    moved = work.products * (GROUP_CHANNELS + tiling.columns) + inputs + weights + loader.passes

    column = costs.column_ns + work.busy * costs.busy_column_ns
    multiplying, sharing = work.products * tiling.columns * column, moved * costs.shared_row_ns
    issuing = _loop_overhead(work) * column / (costs.column_ns or 1) + multiplying * ISSUING_SHARE
    flushing = (plan.math is Math.fp32) * feed.taps * tiling.columns * costs.flush_ns
    consuming = slowest(multiplying, issuing, sharing) + flushing + loader.nanoseconds * costs.converting_share

    fetching, waiting = _fetching(work, loader, inputs, weights), _waiting(work)
    unfolding = (feed.loader is Loader.im2col) * feed.taps * costs.unfolded_tap_ns
    unhindered = slowest(consuming, slowest(fetching, waiting, unfolding, power=FEEDS))
    time = slowest(unhindered, loader.nanoseconds, power=CROWDED)
    stages = {
        TENSOR_CORES: multiplying + flushing,
        ISSUE: max(issuing, unfolding),
        SHARED: sharing,
        L2: fetching,
        LATENCY: waiting,
        "loading warps": loader.nanoseconds,
    }
    return Chunk(time, time - unhindered, stages, inputs + weights, moved)


def _loop_overhead(work: Work) -> float:
    """A warpgroup's barriers, descriptors and branches."""
    plan, costs = work.plan, work.machine.costs
    tap = costs.tap_ns + (work.problem.dtype.bytes == 2) * costs.half_tap_ns + (work.groups - 1) * costs.teamed_tap_ns
    tap += (plan.feed.input_warps == MANY_WARPS) * costs.many_warps_tap_ns
    return plan.feed.taps * tap + plan.tiling.shifts * costs.box_ns


def _waiting(work: Work) -> float:
    """A ring hides the latency of its loads behind the slots that it holds beyond those in use."""
    plan, count = work.plan, work.jobs * work.chunks
    taps, boxes, shared = plan.feed.taps, plan.tiling.shifts, plan.shared
    trips = 0.0
    if not shared.resident and count * taps > shared.weights.slots:
        trips = taps / max(shared.weights.slots - 1, 1)
    if plan.feed.loader in (Loader.tma, Loader.im2col) and count * boxes > shared.inputs.slots:
        trips = max(trips, boxes / max(shared.inputs.slots - 1 - boxes / taps / 2, 0.5))
    return trips * latency(work)


def _fetching(work: Work, loader: Loading, inputs: int, weights: int) -> float:
    """The time that a chunk's rows need through one multiprocessor's port, or out of L2 with everyone else's."""
    plan, problem, machine = work.plan, work.problem, work.machine
    feed, costs, tiles = plan.feed, machine.costs, plan.tiling.tiles.volume
    channel_blocks, slot = plan.jobs // tiles, plan.shared.weights.slot_bytes // ROW_BYTES
    port_row = ROW_BYTES / machine.port_gbs
    odd = 0 if feed.pack_weight or feed.weights_across else _misalignment(work, problem.weight) / 2
    # TMA fills the weights of outputs beyond the last with zeros. A block keeps its outputs, or takes all in turn.
    absent = -problem.output.size.c % slot / slot * costs.absent_row_ns
    keeps = work.jobs == 1 or plan.blocks % channel_blocks == 0
    port = weights * (port_row + odd + absent / (1 if keeps else channel_blocks))
    shared = (costs.crowded_row_ns + costs.crowded_weight_ns) / tiles**SHARING
    crowd = weights * (shared + (odd + absent / channel_blocks) * (1 + DRIFT * (1 - 1 / work.jobs)))

    rows = loader.rows
    if feed.loader in (Loader.tma, Loader.im2col):
        own = port_row * (2 if feed.loader is Loader.im2col else 1)
        port += inputs * (own + (0 if feed.pack_input else _misalignment(work, problem.input)))
        rows = inputs * (1 + feed.pack_input * costs.packed_row_share)
    crowd += rows * costs.crowded_row_ns / channel_blocks**SHARING
    return slowest(port, crowd * work.busy * (1 + 2 * work.lopsided), power=CROWDED)


def _misalignment(work: Work, layout: Layout) -> float:
    """What TMA loses on a row that starts inside a line, or even inside a sector."""
    pitch, costs = layout.size.c * work.problem.dtype.bytes, work.machine.costs
    return (pitch % LINE_BYTES > 0) * costs.split_line_ns + (pitch % SECTOR_BYTES > 0) * costs.split_sector_ns
