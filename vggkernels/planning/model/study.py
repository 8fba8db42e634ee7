"""The study's kernels. Their innermost loop is two dependent scalar loads and one multiply-add.

The threads of a warp, of a multiprocessor or of the whole card form a team that spans some output channels and
some pixel tiles (or rows of the batch). A cache serves its team once for all the loops whose data it can hold.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from vggkernels.planning.machine import WARP_SCHEDULERS, Machine
from vggkernels.planning.model.estimate import (
    DRAM,
    ISSUE,
    L1,
    L2,
    LATENCY,
    LINE_BYTES,
    SECTOR_BYTES,
    Estimate,
    Level,
    Reuse,
    fetched,
    l2_nanoseconds,
    operand_bytes,
    slowest,
)
from vggkernels.planning.plans import WARP, ceil_div, round_up
from vggkernels.planning.problem import Problem
from vggkernels.planning.study import StudyLaunch

FLOAT = 4
TAPS = 9
# Estimated from the machine code.
LOOP_INSTRUCTIONS, TILE_INSTRUCTIONS = 12, 16  # of one multiply-add, and around each run of Ti
REGISTERS = 64
CYCLES_PER_INSTRUCTION = 3  # for a warp on its own: every other one waits four cycles for a result


class Team(NamedTuple):
    """Neighbouring threads, each doing one work item."""

    rows: float  # separate rows of inputs or weights that they read in one trip of the innermost loop
    tile: Reuse  # that of the loop over the register tile
    whole: Reuse  # that of all its loops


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
        if self.by_pixel:
            self.items = self.tiles * launch.ty * launch.tx
            self.live_share = self.pixels / self.items
            self.trips = self.longest_trips = self.outputs * self.inputs * live_taps
        else:
            self.items = round_up(self.outputs, launch.tn) * self.tiles
            self.live_share = self.outputs / round_up(self.outputs, launch.tn)
            self.longest_trips = self.tx * self.ty * self.inputs * live_taps
            alike = launch.tn >= WARP  # otherwise a warp holds several tiles, and waits for the largest
            self.trips = self.pixels / self.tiles * self.inputs * live_taps if alike else self.longest_trips

    def team(self, threads: float) -> Team:
        return self._pixel_team(threads * self.live_share) if self.by_pixel else self._channel_team(threads)

    def _run_bytes(self) -> int:
        return round_up(self.ti * FLOAT, SECTOR_BYTES)

    def _pixel_team(self, pixels: float) -> Team:
        """Loops, outermost first: tiles of Tn outputs, taps, runs of Ti inputs, the Tn outputs."""
        across = min(self.width, max(self.tx, pixels / self.ty))
        halo = (1 + 2 / across * (across < self.width)) * (1 + 2 * across / pixels * (pixels < self.height * across))
        patch = pixels * halo * self.inputs * FLOAT
        weights, passes = self.trips * FLOAT, ceil_div(self.outputs, self.tn)
        tile = Reuse((pixels + self.tn) * self._run_bytes(), pixels * weights / self.outputs * passes + weights)
        return Team(pixels + 1, tile, Reuse(patch + self.tn * self._run_bytes(), patch + weights))

    def _channel_team(self, threads: float) -> Team:
        """Loops, outermost first: the tile's rows, taps, runs of Ti inputs, the Tx pixels of a row."""
        groups = max(threads / self.launch.tn, 1)
        tiles = min(groups, self.tiles)
        channels = min(threads, self.launch.tn * max(groups / self.tiles, 1)) * self.live_share
        stream, row = self.trips * FLOAT, self.inputs * FLOAT
        tile = Reuse((channels + tiles) * self._run_bytes(), stream * (channels / min(self.tx, 16) + tiles))
        patch = (self.tx + 2) * (self.ty + 2) if self.taps > 1 else 1
        whole = channels * self.taps * row + min(tiles * patch, self.pixels) * row
        return Team(channels + tiles, tile, Reuse(whole, whole))

    def fetched(self, threads: float, capacity: float) -> float:
        """The bytes that all teams of this size draw through a cache."""
        team = self.team(threads)
        rungs = [
            Reuse(0, team.rows * self.trips * SECTOR_BYTES),
            Reuse(team.rows * SECTOR_BYTES, team.rows * self.trips * FLOAT),
            team.tile,
            team.whole,
        ]
        return fetched(capacity, rungs) * self.items / threads


def work_items(kernel: str, launch: StudyLaunch, problem: Problem) -> int:
    return _Walk(kernel, launch, problem).items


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

    warps = ceil_div(block_threads, WARP)
    rows = walk.team(min(block_threads, WARP)).rows
    lines = max(2, rows * min(1, walk.inputs * FLOAT / LINE_BYTES))
    requested = jobs * warps * walk.trips * rows * SECTOR_BYTES
    instructions = LOOP_INSTRUCTIONS + TILE_INSTRUCTIONS / walk.ti
    trip = machine.l1_latency_ns + lines * machine.line_ns + instructions * CYCLES_PER_INSTRUCTION / machine.clock_ghz
    trip += min(1, l2_read / requested) * (machine.l2_latency_ns - machine.l1_latency_ns)
    trip += min(1, dram_read / requested) * (machine.dram_latency_ns - machine.l2_latency_ns)

    warp_trips = queued * rounds * warps * walk.trips
    bounds = {
        L1: warp_trips * lines * machine.line_ns,
        LATENCY: rounds * max(walk.longest_trips, ceil_div(queued, resident) * walk.trips) * trip,
        ISSUE: warp_trips * instructions / WARP_SCHEDULERS / machine.clock_ghz,
        L2: l2_nanoseconds(l2_read + outputs, queued / blocks, machine),
        DRAM: (dram_read + outputs) / machine.dram_gbs,
    }
    return Estimate(
        machine.launch_ns + slowest(*bounds.values()),
        bounds,
        busy / machine.multiprocessors,
        Level(resident * walk.team(block_threads).tile.working_set, requested + outputs),
        Level(walk.team(card_threads).tile.working_set, l2_read + outputs),
        Level(inputs + weights + outputs, dram_read + outputs),
        dram_read,
    )


def launches(problem: Problem) -> Iterator[StudyLaunch]:
    """The tiles and blocks that a search tries."""
    sides = [8] if problem.linear else [1, 2, 4, 8, 16, 32]
    runs = [ti for ti in (8, 16, 32, 64, 128, 256) if ti < 2 * max(problem.input.size.c, 8)]
    for tn, ti, tx, ty, block in product((1, 2, 4, 8, 16, 32), runs, sides, sides[:4], (32, 64, 128, 256, 512, 1024)):
        yield StudyLaunch(tn, ti, tx, ty, block)
