"""The cost of the depthwise kernels."""

from __future__ import annotations

import math
from typing import NamedTuple

from vggkernels.planner.estimate import (
    DRAM,
    ISSUE,
    L1,
    LATENCY,
    LAUNCH,
    LINE_BYTES,
    Estimate,
    Level,
    operand_bytes,
    slowest,
)
from vggkernels.planner.machine import WARP_SCHEDULERS, Machine
from vggkernels.planner.plans import WARP, ceil_div
from vggkernels.planner.problem import Dtype, Form
from vggkernels.planner.simt.depthwise.segments import Walk
from vggkernels.planner.simt.thread_group import QUAD, TILE_PIXELS, ThreadGroup


class Fit(NamedTuple):
    """Constants that are fitted to timings of the candidate plans of 22 layers on an H100."""

    block: float  # instructions of a thread, once
    shared: float  # for each quad of weights that it stages, or of totals that it adds up
    lane: float  # the part of that for each term of a total
    run: float
    segment: float
    load: float
    issue: float  # cycles of a scheduler for each instruction
    lone: float  # cycles of a warp for each instruction, where it has the scheduler to itself
    block_waits: float  # as a multiple of L2's latency
    run_waits: float
    segment_waits: float
    lines: float  # L1's time for a line, as a multiple of the machine's
    dram: float
    start_ns: float
    second_pass_ns: float
    scatter: float  # L1's lines for each total that a block writes
    sharpness: float  # the power for `slowest`


FITS = {  # by whether it is a weight gradient
    False: Fit(41, 100, 0.03, 150, 31, 1.1, 0.93, 3.8, 0.72, 2, 1.6, 0.86, 1.1, 2200, 1400, 1, 1.7),
    True: Fit(34, 33, 0.033, 120, 33, 2.7, 1, 2, 0.63, 2.1, 1, 0.1, 1.1, 1500, 1400, 1.2, 1.7),
}


class Work(NamedTuple):
    """The work of one thread."""

    instructions: float
    waits: float
    lines: float  # of its whole warp


def estimate_depthwise(walk: Walk, threads: ThreadGroup, parts: int, machine: Machine) -> Estimate:
    problem = walk.problem
    gradient = problem.form is Form.weight_gradient
    fit = FITS[gradient]
    shares, warps = threads.shares(walk.runs), ceil_div(threads.size, WARP)
    blocks = walk.column_blocks(threads, parts) * shares
    per_sm = ceil_div(blocks, machine.multiprocessors)
    waves = ceil_div(per_sm, machine.resident_blocks(warps * WARP, walk.registers))
    work = _work(walk, threads, parts, fit)

    inputs, weights, outputs = operand_bytes(problem)
    outputs *= (1 + problem.extras.wide) * (1 + bool(problem.extras.residual))
    moved = inputs + weights + outputs
    partials = shares * problem.weight.elements * Dtype.float32.bytes if gradient and shares > 1 else 0
    cycle = 1 / machine.clock_ghz
    bounds = {
        ISSUE: per_sm * warps / WARP_SCHEDULERS * work.instructions * fit.issue * cycle,
        L1: per_sm * warps * work.lines * fit.lines * machine.line_ns,
        LATENCY: waves * (work.waits * machine.l2_latency_ns + work.instructions * fit.lone * cycle),
        DRAM: moved * fit.dram / machine.dram_gbs,
    }
    busy = slowest(*bounds.values(), power=fit.sharpness)
    totals = threads.columns * QUAD * walk.width * walk.axes[2].taps / walk.segments * gradient
    scatter = per_sm * totals * fit.scatter * machine.line_ns
    launches = fit.start_ns + fit.second_pass_ns * bool(partials)
    l1 = Level(threads.size * TILE_PIXELS * QUAD * problem.dtype.bytes, blocks * warps * work.lines * LINE_BYTES)
    return Estimate(
        busy + launches + scatter + 2 * partials / machine.l2_gbs,
        bounds | {LAUNCH: launches},
        blocks / (per_sm * machine.multiprocessors),
        l1,
        Level(weights + partials, moved + 2 * partials),
        Level(moved, moved),
        inputs + (outputs if gradient else weights),
    )


def _work(walk: Walk, threads: ThreadGroup, parts: int, fit: Fit) -> Work:
    problem, (depth, across, along) = walk.problem, walk.axes
    loads_per_pixel = 1 if walk.vectors else QUAD
    widening = QUAD * (problem.dtype.bytes == 2)
    taps: float = along.taps / walk.segments
    lines = _lines(walk, threads, parts) * loads_per_pixel
    slots = TILE_PIXELS + walk.segment_taps - 1
    if problem.form is Form.weight_gradient:
        segments, taps, slots = 1.0, float(walk.segment_taps), slots + TILE_PIXELS
        pixels, stores = 2 * TILE_PIXELS + taps - 1, 0
        shared = ceil_div(threads.columns * QUAD * walk.width, threads.size) * (1 + threads.lanes * taps * fit.lane)
    else:
        segments = float(walk.parts)
        if problem.form is Form.transposed:  # the lanes of a warp wait for those that meet the most taps
            segments *= math.prod(ceil_div(axis.taps, axis.stride) / axis.taps for axis in (depth, across))
            segments /= min(along.stride, along.taps)
        pixels, stores = TILE_PIXELS + taps - 1, TILE_PIXELS
        shared = math.ceil(threads.columns * problem.weight.elements / problem.weight.size.n / threads.size)
    segment = (
        fit.segment + slots * loads_per_pixel * fit.load + pixels * widening + taps * walk.width * TILE_PIXELS * QUAD
    )
    run = fit.run + stores * loads_per_pixel * fit.load + segments * segment
    return Work(
        fit.block + shared * fit.shared + threads.rounds * run,
        fit.block_waits + threads.rounds * (fit.run_waits + segments * fit.segment_waits),
        threads.rounds * (segments * pixels + stores) * lines,
    )


def _lines(walk: Walk, threads: ThreadGroup, parts: int) -> float:
    """How many of L1's lines one load of a warp touches. Its lanes form pieces that are adjacent in memory."""
    size, across = walk.problem.dtype.bytes, walk.axes[1]
    if walk.channels_adjacent:
        quads = threads.columns // parts
        return WARP / quads * math.ceil(quads * QUAD * size / LINE_BYTES)
    if not walk.along_y:
        piece, step = min(WARP, threads.adjacent_lanes), 1 if walk.output_step >= WARP else TILE_PIXELS
    else:
        piece, step = min(WARP, threads.adjacent_lanes, across.outputs), across.stride
    return WARP / piece * (1 + (piece - 1) * step * size / LINE_BYTES)
