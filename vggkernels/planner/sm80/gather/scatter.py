"""The plans and the cost of the kernel for outputs with few channels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd

from vggkernels.planner.estimate import Estimate
from vggkernels.planner.machine import REGISTERS, Machine
from vggkernels.planner.plans import WARP, Math, Plan, Settings, ceil_div, even_share, round_up
from vggkernels.planner.problem import Form, Pair, Problem
from vggkernels.planner.sm80 import SIDE, SLICE_BYTES
from vggkernels.planner.sm80.gather.cost import (
    Work,
    instructions_per_fragment,
    launch_estimate,
    memory_ns,
    products_per_mma,
    run_waste,
)
from vggkernels.planner.sm80.gather.product import operands_of
from vggkernels.planner.sm80.gather.shapes import CHANNEL_BYTES, THREADS, WARPS
from vggkernels.planner.sm80.gather.tiling import FEW_CHANNELS, walkers

# As in csrc/sm80/gather/scatter.cu.
CHUNK_BYTES, MOST_PHASES = 2 * SLICE_BYTES, 32
TABLE_BYTES = FEW_CHANNELS * CHANNEL_BYTES + 8 * MOST_PHASES
BOXES = (THREADS, 224, 192, 128)  # input pixels of a block. Fewer can make room for a second block
MOST_CHUNKS = 256  # a sum of this length stays within every precision's error limit
# Instructions of one warp.
BLOCK_INSTRUCTIONS, TILE_INSTRUCTIONS, PIXEL_INSTRUCTIONS, TAP_INSTRUCTIONS = 375, 300, 150, 14
BLOCK_NS, TILE_NS = 1000, 750


@dataclass(frozen=True)
class ScatterPlan(Plan):
    math: Math
    columns: int
    tile: Pair
    blocks: int
    vectors: bool
    shared_bytes: int
    kernel = "gather_scatter"

    @property
    def settings(self) -> Settings:
        return Settings(self.tile)

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        stride, size, halo = problem.stride, problem.dtype.bytes, _halo(problem)
        box = (self.tile.y + halo.y) * (self.tile.x + halo.x)
        taps = problem.filter.y / stride.y * problem.filter.x
        columns = max(1, round(taps * problem.output.size.c))
        fragments, passes = ceil_div(columns, SIDE), ceil_div(columns, self.columns)
        warps, chunks = ceil_div(box, WARP), _chunks(problem) / stride.z
        loads = passes * chunks * 4 * (1 if self.vectors else 16 // size)
        products = chunks * 8 * fragments * products_per_mma(self.math)
        reads = chunks * 2 * (fragments + 2 * passes * (instructions_per_fragment(self.math) - 1))
        pixels = self.tile.y * self.tile.x * stride.x / WARP
        latency = memory_ns(machine)
        tile = Work(
            warps * (TILE_INSTRUCTIONS + 6 * loads + products + reads + columns)
            + pixels * (PIXEL_INSTRUCTIONS + taps / stride.x * TAP_INSTRUCTIONS),
            warps * products,
            warps * (6 * loads + 8 * chunks * fragments + 3 * columns) + 8 * pixels,
            passes * box * chunks * CHUNK_BYTES,
            TILE_NS + passes * max(1, chunks / 2) * latency + pixels / WARPS * (100 + 20 * taps / stride.x),
        )
        weights = _chunks(problem) * fragments
        start = Work(
            WARPS * BLOCK_INSTRUCTIONS + 150 * weights,
            0,
            80 * weights,
            weights * SIDE * CHUNK_BYTES,
            BLOCK_NS + machine.dram_latency_ns * ceil_div(weights, WARPS),
        )
        work = start.and_then(tile, ceil_div(_tiles(problem, self.tile), self.blocks))
        resident = _resident(self.math, self.shared_bytes, machine)
        waste = run_waste(problem.input, self.tile.x, problem)
        return launch_estimate(work, self.blocks * stride.y, resident, self.shared_bytes, 0, problem, machine, waste)

    def __str__(self) -> str:
        return f"scatter {self.math.name} ({self.tile.y}×{self.tile.x} pixels by {self.columns} columns)"


def scatter_plans(problem: Problem, machine: Machine) -> Iterator[ScatterPlan]:
    transposed = problem.form is Form.transposed or (problem.form is Form.forward and problem.stride == (1, 1, 1))
    if not transposed or problem.groups > 1 or problem.output.size.c > FEW_CHANNELS:
        return
    if max(problem.stride) > MOST_PHASES or _chunks(problem) > MOST_CHUNKS:
        return
    halo, (_, height, width) = _halo(problem), map(ceil_div, problem.output.size.pixels, problem.stride)
    columns = 32 if Math.of(problem) is Math.fp32 or _columns(problem) <= 32 else 64
    tiles = {
        Pair(even_share(height, rows), x)
        for x in {even_share(width, box - halo.x) for box in (16, 18, 21, 25, 32, 64, THREADS) if box > halo.x}
        for pixels in BOXES
        if (rows := pixels // (x + halo.x) - halo.y) > 0
    }
    plans = (scatter_plan(problem, machine, columns, tile) for tile in sorted(tiles))
    yield from (plan for plan in plans if plan.shared_bytes <= machine.shared_bytes)


def scatter_plan(problem: Problem, machine: Machine, columns: int, tile: Pair) -> ScatterPlan:
    halo = _halo(problem)
    box = round_up((tile.y + halo.y) * (tile.x + halo.x), WARP)
    weights = _chunks(problem) * ceil_div(_columns(problem), SIDE) * SIDE * CHUNK_BYTES
    shared_bytes, math = TABLE_BYTES + weights + _columns(problem) * 4 * (box + 8), Math.of(problem)
    blocks = walkers(_tiles(problem, tile), problem.stride.y, _resident(math, shared_bytes, machine), machine)
    return ScatterPlan(math, columns, tile, blocks, operands_of(problem)[0].has_vectors, shared_bytes)


def _row_taps(problem: Problem) -> int:
    """The filter rows of the phase that has the most."""
    return ceil_div(problem.filter.y, problem.stride.y // gcd(problem.stride.y, problem.dilation.y))


def _columns(problem: Problem) -> int:
    return _row_taps(problem) * problem.filter.x * problem.output.size.c


def _chunks(problem: Problem) -> int:
    return problem.filter.z * ceil_div(problem.input.size.c * problem.dtype.bytes, CHUNK_BYTES)


def _halo(problem: Problem) -> Pair:
    """The input pixels that a tile needs beyond its own. With a stride of 1, padding has no part in it."""
    stride, padding, span = problem.stride.x, problem.padding.x, (problem.filter.x - 1) * problem.dilation.x
    rows = (_row_taps(problem) - 1) * (problem.dilation.y // gcd(problem.stride.y, problem.dilation.y))
    return Pair(rows, (span - padding) // stride + ceil_div(padding, stride))


def _tiles(problem: Problem, tile: Pair) -> int:
    size, stride = problem.output.size, problem.stride
    return size.n * size.z * ceil_div(size.y, tile.y * stride.y) * ceil_div(size.x, tile.x * stride.x)


def _resident(math: Math, shared_bytes: int, machine: Machine) -> int:
    return machine.resident_blocks(THREADS, REGISTERS // THREADS // (1 if math is Math.fp32 else 2), shared_bytes)
