"""The plans and the cost of the mma.sync kernel. Each block shape gets the tile that needs the fewest blocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from vggkernels.planner.estimate import ISSUE, LINE_BYTES, SECTOR_BYTES, SHARED, TENSOR_CORES, Estimate, Level, slowest
from vggkernels.planner.kernel_costs import KernelCosts
from vggkernels.planner.limits import MAX_COUNT, MAX_OFFSET, MAX_STEPS, packed_weight_limit
from vggkernels.planner.machine import WARP_SCHEDULERS, Machine
from vggkernels.planner.plans import (
    OCTET,
    ROW_BYTES,
    WARP,
    Kernel,
    Math,
    Pixels,
    Plan,
    Settings,
    ceil_div,
    even_share,
    round_up,
)
from vggkernels.planner.problem import VECTOR_BYTES, Pair, Problem
from vggkernels.planner.sm80 import SIDE, SLICE_BYTES, SLICES
from vggkernels.planner.sm80.cost import Block, grid_estimate

PITCH = ROW_BYTES + VECTOR_BYTES
TABLE_ENTRY_BYTES, SUM_BYTES = 8, 4
TABLE_SLACK = 96  # entries that a batch of copies may read past the last
ROW_VECTORS = ROW_BYTES // VECTOR_BYTES
BATCH_COPIES = 4  # as in csrc/sm80/mma/loader.cuh
# One warp's instructions, counted in the machine code for sm_90.
MMA_STEP, WEIGHT_COPY, ROUNDING, MMA_ENDS, TABLE_ROUND, STAGED_SUM = 25, 5, 8, 450, 60, 5
COPY_BATCH, HALF_GATHER, FLOAT_GATHER, VECTOR_STORE, ELEMENT_STORE = 62, 115, 27, 75, 10


class BlockShape(NamedTuple):
    """A compiled instance of the mma.sync kernel."""

    warp_pixels: int
    warp_channels: int
    pixel_warps: int
    channel_warps: int
    warp_sets: int
    stages: int
    registers: int

    @property
    def pixels(self) -> int:
        return self.warp_pixels * self.pixel_warps

    @property
    def channels(self) -> int:
        return self.warp_channels * self.channel_warps

    @property
    def warps(self) -> int:
        return self.pixel_warps * self.channel_warps * self.warp_sets


# As in csrc/sm80/mma/shapes.cuh.
BLOCK_SHAPES = (
    BlockShape(64, 64, 4, 1, 1, 4, registers=255),
    BlockShape(64, 64, 2, 2, 1, 3, registers=255),
    BlockShape(112, 32, 2, 2, 2, 4, registers=255),
    BlockShape(112, 32, 2, 2, 1, 4, registers=255),
    BlockShape(64, 32, 2, 2, 1, 3, registers=168),
    BlockShape(32, 16, 2, 2, 1, 6, registers=128),
    BlockShape(16, 16, 1, 2, 1, 8, registers=128),
)


@dataclass(frozen=True)
class MmaPlan(Plan):
    math: Math
    shape: int
    tile: Pixels
    tiles: Pixels
    patch: Pixels
    sample: Pair
    patch_slots: int
    gather: bool
    vector_output: bool
    table_offset: int
    shared_bytes: int
    blocks: int
    workspace_bytes: int = 0
    kernel = "mma"

    @property
    def settings(self) -> Settings:
        return Settings(self.tile, BLOCK_SHAPES[self.shape].stages)

    @property
    def pack_weight(self) -> bool:
        return self.workspace_bytes > 0

    def __str__(self) -> str:
        shape = BLOCK_SHAPES[self.shape]
        notes = [
            f"{'×'.join(map(str, self.tile))} in {shape.pixels} pixels by {shape.channels} channels",
            *["gathered input"] * self.gather,
            *["packed weights"] * self.pack_weight,
        ]
        return f"mma.sync {self.math.name} ({', '.join(notes)})"

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        """A scheduler issues no other instruction in the shadow of an mma.sync, so the times of the two add up."""
        shape, size, costs = BLOCK_SHAPES[self.shape], problem.dtype.bytes, machine.costs
        chunks, threads = ceil_div(problem.input.size.c, self.math.chunk_channels), shape.warps * WARP
        steps, share = problem.filter.volume * chunks, shape.warps / WARP_SCHEDULERS
        loading, waiting, patch_read = self._loading(problem, costs)

        fragments = SLICES / shape.warp_sets * (shape.warp_pixels + shape.warp_channels) / SIDE
        step = MMA_STEP + shape.warp_pixels / SIDE + WEIGHT_COPY * shape.channels * ROW_VECTORS / threads
        step += fragments * (1 + ROUNDING * (self.math is Math.tf32))
        stores = ceil_div(self.tile.volume // problem.pool**2 * shape.channels * size, VECTOR_BYTES * threads)
        ends: float = MMA_ENDS + TABLE_ROUND * ceil_div(self.patch.volume, threads)
        ends += STAGED_SUM * shape.pixels * shape.channels / threads
        ends += stores * (VECTOR_STORE + (not self.vector_output) * ELEMENT_STORE * VECTOR_BYTES / size)
        issue = (steps * step + chunks * loading + ends) * share * costs.mma_issue_cycles / machine.clock_ghz
        # TF32 has half the channels in a step, at half the rate.
        tensor = (
            steps * shape.pixels * shape.channels * ROW_BYTES / (machine.mma_tflops * 1e3 / machine.multiprocessors)
        )
        read = shape.warps / shape.warp_sets * (shape.warp_pixels * bank_conflicts(self, problem) + shape.warp_channels)
        l1_bytes = (steps * (read + shape.channels) + chunks * self.patch.volume) * ROW_BYTES
        l1_bytes += 2 * shape.pixels * shape.channels * size
        busy = {
            TENSOR_CORES if tensor > issue else ISSUE: tensor + issue,
            SHARED: l1_bytes / LINE_BYTES * machine.line_ns,
        }

        waits = (steps * costs.barrier_cycles + chunks * waiting) / shape.warp_sets / machine.clock_ghz
        latency = machine.l2_latency_ns + (machine.dram_latency_ns - machine.l2_latency_ns) / self.tiles.volume
        alone = slowest((tensor + issue) / min(share, 1) + waits, steps * latency / (shape.stages - 2), busy[SHARED])
        real = min(shape.channels, problem.output.size.c) * problem.input.size.c * problem.filter.volume * size
        resident = machine.resident_blocks(threads, shape.registers, self.shared_bytes)
        block = Block(resident, busy, alone, Level(self.shared_bytes, l1_bytes), chunks * patch_read + real)
        launch = machine.launch_ns + costs.mma_start_cycles / machine.clock_ghz
        if self.pack_weight:
            launch += machine.launch_ns + machine.dram_latency_ns + 2 * self.workspace_bytes / machine.dram_gbs
        return grid_estimate(block, self.blocks, self.blocks // self.tiles.volume, launch, problem, machine)

    def _loading(self, problem: Problem, costs: KernelCosts) -> tuple[float, float, float]:
        """For one patch: a warp's instructions, the cycles that it waits, and the bytes that come from L2."""
        size, threads, patch = problem.dtype.bytes, BLOCK_SHAPES[self.shape].warps * WARP, self.patch
        filled = problem.input.size.c / round_up(problem.input.size.c, self.math.chunk_channels)
        fetched = patch.volume * ROW_BYTES * filled
        if not self.gather:
            batches = ceil_div(patch.volume * ROW_VECTORS, BATCH_COPIES * threads)
            return batches * COPY_BATCH, 0, fetched
        vectors = ceil_div(patch.volume, threads) * ROW_VECTORS
        instructions, wait = (
            (HALF_GATHER, costs.half_gather_cycles) if size == 2 else (FLOAT_GATHER, costs.float_gather_cycles)
        )
        return vectors * instructions, vectors * wait * filled, fetched * (1 + SECTOR_BYTES / (patch.x * size))


def mma_plans(problem: Problem, machine: Machine) -> Iterator[MmaPlan]:
    math = Math.of(problem)
    if math is Math.fp32 or machine.capability < math.least_capability or not _in_range(problem):
        return
    weight, size = problem.weight, problem.dtype.bytes
    packed = weight.elements // weight.size.c * round_up(weight.size.c * size, VECTOR_BYTES)
    workspace = 0 if weight.has_vectors(problem.dtype) else packed
    if workspace > packed_weight_limit(problem) or (workspace and max(weight.span, packed) > MAX_OFFSET):
        return
    for shape in range(len(BLOCK_SHAPES)):
        plans = (_plan(problem, math, shape, tile, workspace) for tile in _tiles(problem, BLOCK_SHAPES[shape].pixels))
        fitting = [plan for plan in plans if plan.shared_bytes <= machine.shared_bytes and plan.blocks <= MAX_COUNT]
        if fitting:
            yield min(fitting, key=lambda plan: (plan.blocks, _rows_moved(plan, problem)))


def _in_range(problem: Problem) -> bool:
    slices = problem.filter.y * problem.filter.x * ceil_div(problem.input.size.c * problem.dtype.bytes, SLICE_BYTES)
    return problem.plain and problem.activation.is_floor and problem.groups == 1 and slices <= MAX_STEPS


def bank_conflicts(plan: MmaPlan, problem: Problem) -> float:
    """The passes that ldmatrix needs for eight neighbouring pixels: rows a multiple of eight apart share banks."""
    width, across = plan.tile.x, max(problem.stride.x // plan.sample.x, 1)
    down = problem.stride.y // plan.sample.y * plan.patch.x
    broken = plan.tile.y > 1 and (down - width * across) % OCTET != 0
    return gcd(across, OCTET) + broken * min(1, (OCTET - gcd(width, OCTET)) / width)


def _rows_moved(plan: MmaPlan, problem: Problem) -> float:
    """The rows that one chunk moves. In NCHW, each row of a patch also fetches about half a cache line in vain."""
    ragged = (problem.input.stride.x == 1) * plan.patch.n * plan.patch.y * ROW_BYTES // problem.dtype.bytes // 2
    read = problem.filter.volume * BLOCK_SHAPES[plan.shape].pixels * bank_conflicts(plan, problem)
    return plan.patch.volume + ragged + read


def _tiles(problem: Problem, most: int) -> set[Pixels]:
    """Boxes of up to `most` pixels, made of whole pooling windows. Smaller ones serve where a patch is large."""
    size, grain = problem.output.size, problem.pool
    height, width = size.y * grain, size.x * grain
    tiles = set()
    for room in (most, most // 2, most // 4, grain**2):
        for widest in (room // grain, 64, 32, 28, 16, 14, 8, 4):
            for multiple in (grain, OCTET):  # idle columns can cost less than bank conflicts
                x = even_share(width, min(widest, room // grain), multiple)
                if y := x and even_share(height, room // x, grain):
                    tiles.add(Pixels(even_share(size.n, room // (y * x)), y, x))
    return tiles


def _plan(problem: Problem, math: Math, index: int, tile: Pixels, workspace: int) -> MmaPlan:
    shape, size, pool = BLOCK_SHAPES[index], problem.output.size, problem.pool
    sample, sides = zip(
        *map(_reach, tile[1:], problem.filter[1:], problem.stride[1:], problem.dilation[1:]), strict=True
    )
    patch = Pixels(tile.n, *sides)
    tiles = Pixels(*map(ceil_div, (size.n, size.y * pool, size.x * pool), tile))
    chunks = ceil_div(problem.input.size.c, math.chunk_channels)
    # There is a slot for the chunk in use, and one for each chunk that the copies have reached.
    slots = min(chunks, 1 + ceil_div(shape.stages - 1, problem.filter.y * problem.filter.x))
    pipelines = (shape.stages * shape.channels + slots * patch.volume) * PITCH
    stage = shape.pixels * (shape.channels * problem.dtype.bytes + VECTOR_BYTES)
    stage += (shape.warp_sets - 1) * shape.pixels * shape.channels * SUM_BYTES
    return MmaPlan(
        math,
        index,
        tile,
        tiles,
        patch,
        Pair(*sample),
        slots,
        gather=not problem.input.has_vectors(problem.dtype),
        vector_output=problem.output.has_vectors(problem.dtype),
        table_offset=pipelines,
        shared_bytes=max(pipelines + (patch.volume + TABLE_SLACK) * TABLE_ENTRY_BYTES, stage),
        blocks=tiles.volume * ceil_div(size.c, shape.channels),
        workspace_bytes=workspace,
    )


def _reach(pixels: int, taps: int, stride: int, dilation: int) -> tuple[int, int]:
    """Along one axis: the step between the input pixels that a tile reads, and how many there are."""
    step = gcd(stride * (pixels > 1), dilation * (taps > 1)) or max(stride, dilation)
    return step, ((pixels - 1) * stride + (taps - 1) * dilation) // step + 1


KERNEL = Kernel(
    "mma", mma_plans, takes="2-D forward layers of one group in fp16, bf16 or TF32, with at most bias, ReLU and pool"
)
