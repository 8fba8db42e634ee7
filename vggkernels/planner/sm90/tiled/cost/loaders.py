"""The cost of the warps that convert an input on its way into shared memory."""

from __future__ import annotations

from math import gcd, sqrt
from typing import NamedTuple

from vggkernels.planner.estimate import LINE_BYTES, SECTOR_BYTES, slowest
from vggkernels.planner.plans import OCTET, ROW_BYTES, WARP, Math, ceil_div
from vggkernels.planner.problem import VECTOR_BYTES
from vggkernels.planner.sm90.tiled.cost.work import Work
from vggkernels.planner.sm90.tiled.loading import Loader

QUAD = 4  # as in csrc/sm90/rows.cuh
READ_PASSES, WRITE_PASSES = 3, 6  # shared-memory passes that a warp waits for each of its own, while wgmma runs


class Conversion(NamedTuple):
    """The loading warps' work on one chunk."""

    nanoseconds: float = 0
    passes: float = 0  # through L1 and shared memory
    rows: float = 0  # from L2


def latency(work: Work) -> float:
    machine = work.machine
    return machine.dram_latency_ns + machine.l2_latency_ns + work.busy * machine.costs.queue_ns


def loaders_time(work: Work) -> Conversion:
    loader = work.plan.loading.loader
    if loader.copies:
        return Conversion()
    return _transposing(work) if loader is Loader.transpose else _reading(work)


def _reading(work: Work) -> Conversion:
    """A warp's loads go out together and come back together, so their latency and their lines add up."""
    plan, problem, machine = work.plan, work.problem, work.machine
    loading, tiling, box, costs = plan.loading, plan.tiling, plan.tiling.box, machine.costs
    loads, real = float(plan.math.chunk_channels), work.channels
    # Other blocks of output channels find their input in L2, and other taps theirs in L1.
    fetches = 1 + 1 / plan.channel_blocks
    if loading.loader is Loader.quads:
        loads, real = loads / QUAD, real / 2 / QUAD  # two loads share a sector
    elif loading.loader is Loader.gather:
        real, fetches = problem.filter.volume * problem.input.size.c / loading.chunks, fetches / problem.filter.volume
    # Nothing is read beyond the image. The busiest block lies between the average one and a full one.
    pixels = problem.output.size.n * problem.pixels.volume
    real *= sqrt(min(1, pixels / tiling.tiles.volume / tiling.tile.volume))

    bundles, runs = ceil_div(box.volume, WARP), box.n * (box.y if tiling.tiles.x > 1 else 1)
    span = box.volume * problem.input.stride.x * problem.dtype.bytes
    lines = real * min(box.volume, runs + bundles + span / LINE_BYTES)
    sectors = real * min(box.volume, runs + span / SECTOR_BYTES)
    trips = max(bundles / loading.input_warps, 1 / plan.shared.inputs.slots)
    trip = costs.trip_ns + loads * costs.element_ns + (plan.math is Math.fp32) * costs.splitting_ns
    time = trips * trip + lines * machine.line_ns + sectors * fetches * work.busy * costs.fresh_line_ns
    return Conversion(time, lines, lines / 2)


def _transposing(work: Work) -> Conversion:
    """Neighbouring lanes take neighbouring rows of the box, which share banks if they lie an even step apart."""
    plan, machine, size = work.plan, work.machine, work.problem.dtype.bytes
    box, warps, costs = plan.tiling.box, plan.loading.input_warps, machine.costs
    side, split = VECTOR_BYTES // size, plan.math is Math.fp32
    across, raw_boxes = plan.shared.raw_box_width // side, plan.math.chunk_channels // side
    reads = across * box.y * side / OCTET * min(gcd(across, OCTET), box.y)
    writes = (1 + split) * box.volume / OCTET * max(gcd(plan.tiling.row_step.y, OCTET), ceil_div(OCTET, box.y))
    squares = costs.split_squares_ns if split else costs.half_squares_ns if side == OCTET else costs.float_squares_ns
    raw_box = (
        costs.slab_ns
        + ceil_div(across * box.y, WARP) * squares
        + (reads * READ_PASSES + writes * WRITE_PASSES) * machine.line_ns
    )
    wait = latency(work) / (plan.shared.raw_boxes.slots - warps)
    rows = plan.math.chunk_channels * box.y * plan.shared.raw_box_width * size / ROW_BYTES
    return Conversion(raw_boxes * slowest(raw_box / warps, wait), raw_boxes * (reads + writes), rows)
