"""The mma.sync kernel's plans: each block shape, with the tile that covers the output in the fewest blocks."""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd

from vggkernels.planner.limits import MAX_COUNT, MAX_STEPS, packed_weight_limit
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import BLOCK_SHAPES, ROW_BYTES, Math, MmaPlan, Pixels, ceil_div, round_up
from vggkernels.planner.problem import VECTOR_BYTES, Pair, Problem
from vggkernels.planner.sm90.tiled.tiles import OCTET, even_share

PITCH = ROW_BYTES + VECTOR_BYTES
TABLE_ENTRY_BYTES, SUM_BYTES = 8, 4
TABLE_SLACK = 96  # entries that a batch of copies may read past the last
SLICE_BYTES = 32  # the depth of one mma
LEAST_CAPABILITY = {Math.fp16: 75, Math.bf16: 80, Math.tf32: 80}


def mma_plans(problem: Problem, machine: Machine) -> Iterator[MmaPlan]:
    math = Math.of(problem)
    if math not in LEAST_CAPABILITY or machine.capability < LEAST_CAPABILITY[math] or not _in_range(problem):
        return
    weight, size = problem.weight, problem.dtype.bytes
    packed = weight.elements // weight.size.c * round_up(weight.size.c * size, VECTOR_BYTES)
    workspace = 0 if weight.has_vectors(problem.dtype) else packed
    if workspace > packed_weight_limit(problem):
        return
    for shape in range(len(BLOCK_SHAPES)):
        plans = (_plan(problem, math, shape, tile, workspace) for tile in _tiles(problem, BLOCK_SHAPES[shape].pixels))
        fitting = [plan for plan in plans if plan.shared_bytes <= machine.shared_bytes and plan.blocks <= MAX_COUNT]
        if fitting:
            yield min(fitting, key=lambda plan: (plan.blocks, _rows_moved(plan, problem)))


def _in_range(problem: Problem) -> bool:
    slices = problem.filter.y * problem.filter.x * ceil_div(problem.input.size.c * problem.dtype.bytes, SLICE_BYTES)
    return problem.plain and problem.groups == 1 and slices <= MAX_STEPS


def bank_conflicts(plan: MmaPlan, problem: Problem) -> float:
    """The passes that ldmatrix needs for eight neighbouring pixels: rows a multiple of eight apart share banks."""
    width, across = plan.tile.x, max(problem.stride.x // plan.sample.x, 1)
    down = problem.stride.y // plan.sample.y * plan.patch.x
    broken = plan.tile.y > 1 and (down - width * across) % OCTET != 0
    return gcd(across, OCTET) + broken * min(1, (OCTET - gcd(width, OCTET)) / width)


def _rows_moved(plan: MmaPlan, problem: Problem) -> float:
    """For one chunk. In NCHW each line of a patch drags in about half a cache line that it does not need."""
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
                    tiles.add(Pixels(even_share(size.n, room // (y * x), 1), y, x))
    return tiles


def _plan(problem: Problem, math: Math, index: int, tile: Pixels, workspace: int) -> MmaPlan:
    shape, size, pool = BLOCK_SHAPES[index], problem.output.size, problem.pool
    sample, sides = zip(
        *map(_reach, tile[1:], problem.filter[1:], problem.stride[1:], problem.dilation[1:]), strict=True
    )
    patch = Pixels(tile.n, *sides)
    tiles = Pixels(*map(ceil_div, (size.n, size.y * pool, size.x * pool), tile))
    chunks = ceil_div(problem.input.size.c, math.chunk_channels)
    # The chunk in use, and those that the copies have reached.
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
