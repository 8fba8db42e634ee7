"""The plans and the cost of the kernel for inputs with few channels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from vggkernels.planner.estimate import Estimate
from vggkernels.planner.machine import REGISTERS, Machine
from vggkernels.planner.plans import WARP, Math, Plan, Settings, ceil_div
from vggkernels.planner.problem import Form, Problem, Triple
from vggkernels.planner.sm80 import SIDE
from vggkernels.planner.sm80.gather.cost import (
    Work,
    launch_estimate,
    memory_ns,
    products_per_mma,
    run_waste,
    split_instructions,
)
from vggkernels.planner.sm80.gather.shapes import CHANNEL_BYTES, THREADS, WARPS
from vggkernels.planner.sm80.gather.tiling import FEW_CHANNELS, Tile, patch_of, tiles_of, walkers

FRAGMENT_BYTES, TABLE_BYTES = 512, 8 * THREADS + WARPS * 8 * (WARP + 4) * 4
PIXELS_IN_FLIGHT = 5  # of each thread
# Instructions of one warp.
BLOCK_INSTRUCTIONS, TILE_INSTRUCTIONS, PIXEL_INSTRUCTIONS, CHANNEL_INSTRUCTIONS = 220, 200, 65, 6
BLOCK_NS, TILE_NS = 450, 800


@dataclass(frozen=True)
class StemPlan(Plan):
    math: Math
    channels: int
    tile: Triple
    images: int
    blocks: int
    shared_bytes: int
    kernel = "gather_stem"

    @property
    def settings(self) -> Settings:
        return Settings(self.tile)

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        output, size = problem.output.size, problem.dtype.bytes
        tile = Tile(self.images, self.tile)
        tiles = ceil_div(tile.count_in(output.n, output.pixels), self.blocks)
        warps, slices, fragments = ceil_div(tile.pixels, WARP), _slices(problem), self.channels // SIDE
        products = 4 * fragments * products_per_mma(self.math)
        slice_instructions = products + fragments + 3 + 4 * size + (fragments + 2) * split_instructions(self.math)
        stored = tile.pixels * min(self.channels, output.c) * problem.output_dtype.bytes
        each = Work(
            WARPS * TILE_INSTRUCTIONS + warps * (slices * slice_instructions + self.channels * CHANNEL_INSTRUCTIONS),
            warps * slices * products,
            warps * slices * (4 * fragments + 12) + stored / 48,
            stored,
            TILE_NS,
        ).and_then(thin_fill(patch_of(tile, problem), problem, machine))
        weights = slices * fragments
        start = Work(
            WARPS * BLOCK_INSTRUCTIONS + 40 * weights,
            0,
            25 * weights,
            weights * FRAGMENT_BYTES,
            BLOCK_NS + machine.dram_latency_ns * ceil_div(slices, 4 * size),
        )
        blocks = self.blocks * ceil_div(output.c, self.channels)
        resident = _resident(self.math, self.channels, self.shared_bytes, machine)
        waste = run_waste(problem.output, self.tile.x, problem)
        return launch_estimate(
            start.and_then(each, tiles), blocks, resident, self.shared_bytes, 0, problem, machine, waste
        )

    def __str__(self) -> str:
        return f"stem {self.math.name} ({Tile(self.images, self.tile)} pixels by {self.channels} channels)"


def stem_plans(problem: Problem, machine: Machine) -> Iterator[StemPlan]:
    forward = problem.form is Form.forward or (problem.form is Form.transposed and problem.stride == (1, 1, 1))
    if not forward or problem.groups > 1 or problem.input.size.c > FEW_CHANNELS or problem.extras.residual:
        return
    output, math = problem.output, Math.of(problem)
    grain = 4 if output.stride.x == 1 and output.size.x % 4 == 0 else 1
    tiles = tiles_of(output.size.n, output.size.pixels, (THREADS, THREADS // 2), grain)
    for channels in (32, 64)[: 1 + (math is not Math.fp32 and output.size.c > 32)]:
        for tile in tiles:
            plan = stem_plan(problem, machine, channels, tile)
            if plan.shared_bytes <= machine.shared_bytes:
                yield plan


def stem_plan(problem: Problem, machine: Machine, channels: int, tile: Tile) -> StemPlan:
    output, math, size = problem.output.size, Math.of(problem), problem.dtype.bytes
    patch = thin_bytes(patch_of(tile, problem), problem)
    filters = _slices(problem) * (channels // SIDE * FRAGMENT_BYTES + 8 * size)
    shared_bytes = channels * CHANNEL_BYTES + TABLE_BYTES + filters + patch
    resident = _resident(math, channels, shared_bytes, machine)
    blocks = walkers(tile.count_in(output.n, output.pixels), ceil_div(output.c, channels), resident, machine)
    return StemPlan(math, channels, tile.box, tile.images, blocks, shared_bytes)


def thin_units(problem: Problem) -> int:
    """The units of one filter. csrc/sm80/gather/patch.cuh says what a unit is."""
    return problem.filter.volume * (1 if problem.dtype.bytes == 2 else problem.input.size.c)


def thin_bytes(pixels: int, problem: Problem) -> int:
    """The bytes of a patch, and of the unit of zeros behind it."""
    return pixels * (8 if problem.dtype.bytes == 2 else 4 * problem.input.size.c) + 8


def thin_fill(pixels: int, problem: Problem, machine: Machine) -> Work:
    loads, moved = pixels / WARP, pixels * problem.input.size.c * problem.dtype.bytes
    waiting = memory_ns(machine) * ceil_div(pixels, PIXELS_IN_FLIGHT * THREADS)
    return Work(loads * PIXEL_INSTRUCTIONS, 0, 12 * loads, 1.5 * moved, waiting)


def _slices(problem: Problem) -> int:
    return ceil_div(thin_units(problem), 2 * problem.dtype.bytes)


def _resident(math: Math, channels: int, shared_bytes: int, machine: Machine) -> int:
    most = 1 if math is Math.fp32 else 3 if channels == 32 else 2
    return machine.resident_blocks(THREADS, REGISTERS // THREADS // most, shared_bytes)
