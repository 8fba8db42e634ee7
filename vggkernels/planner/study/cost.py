"""The cost of the study's kernels. Their innermost loop is two dependent scalar loads and one multiply-add.

The threads of a warp, of a multiprocessor or of the whole card form a thread group that spans some output channels and
some pixel tiles (or rows of the batch). A cache fetches only once for the loops whose data it can hold.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from statistics import fmean
from typing import NamedTuple

from vggkernels.planner.estimate import (
    DRAM,
    ISSUE,
    L1,
    L2,
    LATENCY,
    LINE_BYTES,
    LONE_PASS,
    QUEUEING,
    SECTOR_BYTES,
    Estimate,
    Level,
    Reuse,
    fetched,
    l2_nanoseconds,
    operand_bytes,
    slowest,
)
from vggkernels.planner.machine import WARP_SCHEDULERS, Machine
from vggkernels.planner.plans import WARP, ceil_div, round_up
from vggkernels.planner.problem import Problem
from vggkernels.planner.study.launch import StudyLaunch

FLOAT = 4
TAPS = 9
REGISTERS, BANKS = 64, 32


class _Code(NamedTuple):
    """Counted in the machine code for sm_90. Cycles are those that a lone warp needs to issue the instructions."""

    instructions: int  # of one multiply-add
    cycles: int
    run_cycles: int  # around each run of Ti


PIXEL_CODE, CHANNEL_CODE, CLASSIFIER_CODE = _Code(16, 51, 40), _Code(15, 53, 60), _Code(12, 34, 66)


class ThreadGroup(NamedTuple):
    """Neighbouring threads, each doing one work item."""

    rows: float  # separate rows of inputs or weights that they read in one trip of the innermost loop
    tile: Reuse  # within the loop over the register tile
    whole: Reuse  # across all its loops


class Warp(NamedTuple):
    launched: int
    trips: float  # of the innermost loop, on average
    longest_trips: float
    ways: float  # passes that a trip's two loads need through L1's banks
    lines: float  # that they touch
    fresh: float  # the share of its sectors that no cache can have seen


def _strips(side: int, tile: int, strip: int) -> int:
    whole, rest = divmod(side, tile)
    return whole * ceil_div(tile, strip) + ceil_div(rest, strip)


def _taps(side: int, tile: int) -> list[int]:
    """Along one axis: the pairs of pixel and tap in the first tile, in the last, and in up to 30 between."""
    starts = [*range(0, side - tile, tile)[:31], (side - 1) // tile * tile]
    return [3 * min(tile, side - start) - (start == 0) - (start + tile >= side) for start in starts]


def _ways(rows: float, stride: int) -> float:
    """Rows that lie `stride` words apart share few banks."""
    return max(1, rows * math.gcd(stride, BANKS) / BANKS)


class _Walk:
    """How one kernel's threads divide a problem."""

    def __init__(self, kernel: str, launch: StudyLaunch, problem: Problem) -> None:
        self.batch, self.inputs, _, self.height, self.width = problem.input.size
        self.outputs = problem.output.size.c
        self.by_pixel, self.launch = kernel == "Conv1", launch
        self.tn, self.ti = min(launch.tn, self.outputs), min(launch.ti, self.inputs)
        if problem.linear:
            self.taps, self.tx, self.ty, self.tiles = 1, 1, 1, self.width
            live_taps = 1.0
        else:
            self.taps, self.tx, self.ty = TAPS, min(launch.tx, self.width), min(launch.ty, self.height)
            self.tiles = self.batch * ceil_div(self.height, launch.ty) * ceil_div(self.width, launch.tx)
            live_taps = (3 - 2 / self.height) * (3 - 2 / self.width)
        self.pixels = self.batch * self.height * self.width
        self.code = CLASSIFIER_CODE if problem.linear else PIXEL_CODE if self.by_pixel else CHANNEL_CODE
        if self.by_pixel:
            self.items = self.tiles * launch.ty * launch.tx
            self.live_share = self.pixels / self.items
            self.trips = self.outputs * self.inputs * live_taps
        else:
            self.items = round_up(self.outputs, launch.tn) * self.tiles
            self.live_share = self.outputs / round_up(self.outputs, launch.tn)
            alike = launch.tn >= WARP  # otherwise a warp holds several tiles, and waits for the largest
            self.trips = (self.pixels / self.tiles if alike else self.tx * self.ty) * self.inputs * live_taps

    def warp(self, threads: int) -> Warp:
        """The average warp among those that have work, and the slowest."""
        launch, lanes = self.launch, min(threads, WARP)
        if self.by_pixel:
            across = min(lanes, launch.tx)
            down = min(ceil_div(lanes, across), launch.ty)
            parts = self.batch * ceil_div(self.width, across) * _strips(self.height, launch.ty, down)
            count = min(parts, ceil_div(self.items, lanes))
            trips = self.outputs * self.inputs * min(3, 2 * self.height - 1) * min(3, 2 * self.width - 1)
            rows = self.pixels / count * self.trips / trips
            return Warp(count, trips, trips, _ways(rows, self.inputs) + 1, rows + 1, 1)
        tiles = min(max(lanes / launch.tn, 1), self.tiles)
        channels = min(max(min(launch.tn, lanes), lanes / tiles), self.outputs)
        count = ceil_div(self.items, lanes)
        ways = _ways(channels, self.taps * self.inputs) + _ways(tiles, self.tx * self.inputs)
        if self.taps == 1:
            return Warp(count, self.inputs, self.inputs, ways, channels + tiles, 1)
        # A warp that holds several tiles waits for the largest.
        sides = [_taps(side, tile) for side, tile in ((self.height, self.ty), (self.width, self.tx))]
        longest = math.prod(map(max, sides)) * self.inputs
        columns = max(sides[1]) if tiles > 1 else fmean(sides[1])
        rows = max(sides[0]) if tiles >= len(sides[1]) * len(sides[0]) / 2 else fmean(sides[0])
        fresh = (self.tx + 2) * (self.ty + 2) / (self.tx * self.ty * TAPS) + 1 / self.tx / self.ty
        return Warp(count, columns * rows * self.inputs, longest, ways, channels + tiles, min(fresh, 1))

    def thread_group(self, threads: float) -> ThreadGroup:
        return (
            self._pixel_thread_group(threads * self.live_share)
            if self.by_pixel
            else self._channel_thread_group(threads)
        )

    def _run_bytes(self) -> int:
        return round_up(self.ti * FLOAT, SECTOR_BYTES)

    def _pixel_thread_group(self, pixels: float) -> ThreadGroup:
        """Loops, outermost first: tiles of Tn outputs, taps, runs of Ti inputs, the Tn outputs."""
        across = min(self.width, max(self.tx, pixels / self.ty))
        halo = (1 + 2 / across * (across < self.width)) * (1 + 2 * across / pixels * (pixels < self.height * across))
        patch = pixels * halo * self.inputs * FLOAT
        weights, passes = self.trips * FLOAT, ceil_div(self.outputs, self.tn)
        tile = Reuse((pixels + self.tn) * self._run_bytes(), pixels * weights / self.outputs * passes + weights)
        return ThreadGroup(pixels + 1, tile, Reuse(patch + self.tn * self._run_bytes(), patch + weights))

    def _channel_thread_group(self, threads: float) -> ThreadGroup:
        """Loops, outermost first: the tile's rows, taps, runs of Ti inputs, the Tx pixels of a row."""
        groups = max(threads / self.launch.tn, 1)
        tiles = min(groups, self.tiles)
        channels = min(threads, self.launch.tn * max(groups / self.tiles, 1)) * self.live_share
        stream, row = self.trips * FLOAT, self.inputs * FLOAT
        tile = Reuse((channels + tiles) * self._run_bytes(), stream * (channels / min(self.tx, 16) + tiles))
        patch = (self.tx + 2) * (self.ty + 2) if self.taps > 1 else 1
        whole = channels * self.taps * row + min(tiles * patch, self.pixels) * row
        return ThreadGroup(channels + tiles, tile, Reuse(whole, whole))

    def fetched(self, threads: float, capacity: float) -> float:
        """The bytes that all thread groups of this size draw through a cache."""
        thread_group = self.thread_group(threads)
        loops = [
            Reuse(0, thread_group.rows * self.trips * SECTOR_BYTES),
            Reuse(thread_group.rows * SECTOR_BYTES, thread_group.rows * self.trips * FLOAT),
            thread_group.tile,
            thread_group.whole,
        ]
        return fetched(capacity, loops) * self.items / threads


def work_items(kernel: str, launch: StudyLaunch, problem: Problem) -> int:
    return _Walk(kernel, launch, problem).items


def _trip_ns(walk: _Walk, warp: Warp, passes: float, l1_misses: float, l2_misses: float, machine: Machine) -> float:
    """The time of one trip for a warp that has its multiprocessor to itself. It waits for the slowest of its lanes."""
    cycles = walk.code.cycles + walk.code.run_cycles / walk.ti
    hit = machine.l1_latency_ns + LONE_PASS * passes * machine.line_ns + cycles / machine.clock_ghz
    l1_misses = max(l1_misses, warp.fresh * FLOAT / SECTOR_BYTES)
    far = (
        machine.dram_latency_ns
        - machine.l2_latency_ns
        + warp.lines * machine.costs.straggler_cycles / machine.clock_ghz
    )
    if walk.taps == 1:
        # Every weight is new. L2 fetches whole lines, which rows that lie askew begin at different times.
        l2_misses = FLOAT / max(math.gcd(walk.inputs * FLOAT, LINE_BYTES), SECTOR_BYTES)
    else:
        l2_misses *= SECTOR_BYTES / LINE_BYTES
    return hit + l1_misses * (machine.l2_latency_ns - machine.l1_latency_ns) + l2_misses * far


def estimate_study(kernel: str, launch: StudyLaunch, problem: Problem, machine: Machine) -> Estimate:
    walk, threads = _Walk(kernel, launch, problem), round_up(launch.block, WARP)
    jobs = ceil_div(walk.items, launch.block)
    blocks = min(launch.grid or jobs, jobs)
    busy, rounds = min(blocks, machine.multiprocessors), ceil_div(jobs, blocks)
    queued = ceil_div(blocks, machine.multiprocessors)  # on the busiest multiprocessor
    resident = min(queued, machine.resident_blocks(threads, REGISTERS))
    block_threads = min(launch.block, walk.items)
    card_threads = min(min(blocks, busy * resident) * block_threads, walk.items)

    inputs, weights, outputs = operand_bytes(problem)
    dram_read = float(inputs + weights)
    if dram_read > machine.l2_bytes:
        dram_read = max(dram_read, walk.fetched(card_threads, machine.l2_bytes))
    # Blocks on one multiprocessor lie far apart in the grid, so they share nothing but its L1.
    l2_read = max(dram_read, walk.fetched(block_threads, machine.l1_bytes / resident))

    warp = walk.warp(block_threads)
    warps = ceil_div(block_threads, WARP) * warp.launched / ceil_div(walk.items, min(block_threads, WARP))
    requested = warp.launched * warp.trips * warp.lines * SECTOR_BYTES
    missed, costs = min(1, l2_read / requested), machine.costs
    passes = max(warp.ways, warp.lines * costs.tag_passes) + missed * warp.lines * costs.fill_passes
    trip = _trip_ns(walk, warp, passes, missed, min(1, dram_read / requested), machine)

    warp_trips = queued * rounds * warps * warp.trips
    bounds = {
        L1: warp_trips * passes * machine.line_ns,
        LATENCY: rounds * max(warp.longest_trips, ceil_div(queued, resident) * warp.trips) * trip,
        ISSUE: warp_trips * walk.code.instructions / WARP_SCHEDULERS / machine.clock_ghz,
        L2: l2_nanoseconds(l2_read + outputs, queued / blocks, machine),
        DRAM: (dram_read + outputs) / machine.dram_gbs,
    }
    return Estimate(
        machine.launch_ns + slowest(*bounds.values(), power=QUEUEING),
        bounds,
        busy / machine.multiprocessors,
        Level(resident * walk.thread_group(block_threads).tile.working_set, requested + outputs),
        Level(walk.thread_group(card_threads).tile.working_set, l2_read + outputs),
        Level(inputs + weights + outputs, dram_read + outputs),
        dram_read,
    )


def launches(problem: Problem) -> Iterator[StudyLaunch]:
    """The tiles and blocks that a search tries."""
    sides = [8] if problem.linear else [1, 2, 4, 8, 16, 32]
    runs = [ti for ti in (8, 16, 32, 64, 128, 256) if ti < 2 * max(problem.input.size.c, 8)]
    for tn, ti, tx, ty, block in product((1, 2, 4, 8, 16, 32), runs, sides, sides[:4], (32, 64, 128, 256, 512, 1024)):
        yield StudyLaunch(tn, ti, tx, ty, block)
