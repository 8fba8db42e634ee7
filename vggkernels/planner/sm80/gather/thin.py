"""The plans and the cost of the kernel for 1×1 filters whose weights fit shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from vggkernels.planner.estimate import Estimate
from vggkernels.planner.limits import MAX_COUNT
from vggkernels.planner.machine import REGISTERS, Machine
from vggkernels.planner.plans import WARP, Math, Plan, Settings, ceil_div
from vggkernels.planner.problem import VECTOR_BYTES, Form, Layout, Problem
from vggkernels.planner.sm80.gather.cost import Work, launch_estimate, memory_ns

TILE_PIXELS, PART_OUTPUTS, STEP_BYTES, MOST_THREADS = 32, 64, 64, 512  # as in csrc/sm80/gather/thin.cu
HALF_PRODUCTS = 16  # of a step, for each 32 outputs
MOST_SETS = 4  # each reads the whole input
BLOCK_INSTRUCTIONS, STEP_INSTRUCTIONS, STORE_INSTRUCTIONS = 200, 60, 150  # of one warp
PREFETCHES = (0, 4)


@dataclass(frozen=True)
class ThinPlan(Plan):
    math: Math
    planar: bool
    weight_vectors: bool
    parts: int
    threads: int
    walkers: int
    prefetched: int
    shared_bytes: int
    kernel = "gather_thin"

    @property
    def settings(self) -> Settings:
        return Settings((self.threads // self.parts, self.parts * PART_OUTPUTS))

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        steps, warps, latency = _steps(problem), self.threads // WARP, memory_ns(machine)
        outputs, tiles = min(self.parts * PART_OUTPUTS, problem.output.size.c), ceil_div(_tiles(problem), self.walkers)
        halves, parts = ceil_div(outputs, PART_OUTPUTS // 2), ceil_div(outputs, PART_OUTPUTS)
        loaded, stored = steps * TILE_PIXELS * STEP_BYTES, TILE_PIXELS * outputs * problem.dtype.bytes
        tile = Work(
            steps * (parts * STEP_INSTRUCTIONS + halves * HALF_PRODUCTS) + halves * STORE_INSTRUCTIONS,
            steps * halves * HALF_PRODUCTS,
            steps * halves * HALF_PRODUCTS + (parts * loaded + stored) / STEP_BYTES,
            loaded + stored,
            0,
        )
        staged = self.parts * steps * PART_OUTPUTS * STEP_BYTES / VECTOR_BYTES / WARP
        rounds = ceil_div(tiles, warps // self.parts)
        start = Work(
            warps * BLOCK_INSTRUCTIONS + 20 * staged,
            0,
            12 * staged,
            self.shared_bytes,
            latency * (1 + staged / warps / 4) + rounds * (steps + 1) * latency / 2,
        )
        blocks = self.walkers * ceil_div(problem.output.size.c, self.parts * PART_OUTPUTS)
        resident = machine.resident_blocks(self.threads, REGISTERS // MOST_THREADS, self.shared_bytes)
        return launch_estimate(start.and_then(tile, tiles), blocks, resident, self.shared_bytes, 0, problem, machine)

    def __str__(self) -> str:
        pixels, outputs = self.settings.tile or ()
        return f"thin {self.math.name} ({pixels} pixels by {outputs} channels{', prefetching' * bool(self.prefetched)})"


def thin_plans(problem: Problem, machine: Machine) -> Iterator[ThinPlan]:
    math, planar = Math.of(problem), problem.input.stride.c != 1
    if not _is_pointwise(problem) or math is Math.fp32 or (planar and math is not Math.tf32):
        return
    images = (problem.input, problem.output, problem.extras.residual)
    if problem.extras.wide or not all(_comes_in_vectors(each, problem, planar) for each in images if each):
        return
    all_parts, vectors = ceil_div(problem.output.size.c, PART_OUTPUTS), problem.weight.has_vectors(problem.dtype)
    for parts, threads in product((1, 2, 4, 8), (MOST_THREADS // 2, MOST_THREADS)):
        shared_bytes = parts * PART_OUTPUTS * (VECTOR_BYTES + _steps(problem) * STEP_BYTES)
        sets = ceil_div(all_parts, parts)
        if shared_bytes > machine.shared_bytes or parts >= 2 * all_parts or sets > MOST_SETS:
            continue
        resident = machine.resident_blocks(threads, REGISTERS // MOST_THREADS, shared_bytes)
        walkers = max(min(_tiles(problem), resident * machine.multiprocessors // sets), 1)
        for prefetched in PREFETCHES[: 1 + (_steps(problem) > 1)]:
            yield ThinPlan(math, planar, vectors, parts, threads, walkers, prefetched, shared_bytes)


def _is_pointwise(problem: Problem) -> bool:
    dense = problem.form is not Form.weight_gradient and problem.groups == 1 and not problem.linear
    single = problem.filter.volume == problem.stride.volume == 1 and not any(problem.padding)
    same = problem.input.size.pixels == problem.output.size.pixels
    return dense and single and same and _tiles(problem) * TILE_PIXELS <= MAX_COUNT


def _comes_in_vectors(images: Layout, problem: Problem, planar: bool) -> bool:
    if not planar:
        return images.folds("zyx") and images.has_vectors(problem.dtype)
    lengths = (images.size.pixels.volume, images.stride.n, images.stride.c)
    aligned = images.aligned and not any(each * problem.dtype.bytes % VECTOR_BYTES for each in lengths)
    return aligned and images.folds("zyx") and images.pitch == 1


def _steps(problem: Problem) -> int:
    return ceil_div(problem.input.size.c * problem.dtype.bytes, STEP_BYTES)


def _tiles(problem: Problem) -> int:
    return ceil_div(problem.input.size.n * problem.input.size.pixels.volume, TILE_PIXELS)
