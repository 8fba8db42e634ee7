"""Every plan that can run a problem."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

from vggkernels.planning.feeds import FEW_WARPS, K_STEPS, MANY_WARPS, feeds
from vggkernels.planning.machine import Machine
from vggkernels.planning.plans import (
    GROUP_CHANNELS,
    ROW_BYTES,
    DirectPlan,
    Feed,
    Loader,
    Math,
    Pixels,
    Plan,
    StreamPlan,
    Teaming,
    TiledPlan,
    Tiling,
    ceil_div,
)
from vggkernels.planning.problem import Dtype, Problem
from vggkernels.planning.shared_memory import Demand, allot
from vggkernels.planning.tiles import Canvas, best_tiling

# The values of wgmma's N that csrc/hopper/tiled_kernel.cu is built for.
SPLIT_COLUMNS = (32, 56, 64, 104, 112, 128)
COLUMNS = {
    FEW_WARPS: (*SPLIT_COLUMNS, 160, 192, 200, 216, 224, 240, 256),
    MANY_WARPS: (64, 104, 112, 128, 160, 192, 200),
}
RANKS = (1, 2, 3, 4, 6, 8)

# The Hopper kernels count sides, pixels of a row and jobs in 32 bits. Whole tensors may be larger.
MAX_COUNT = 2**30
# Rounding error grows with the length of a sum. These many tensor-core steps keep each precision's promise.
MAX_STEPS, MAX_SPLIT_STEPS = 4096, 7200


def candidates(problem: Problem, machine: Machine) -> Iterator[Plan]:
    if machine.hopper and _suits_hopper(problem):
        math = Math.of(problem)
        yield from _stream_plans(problem, math)
        yield from _tiled_plans(problem, math, machine)
    yield DirectPlan()


def _suits_hopper(problem: Problem) -> bool:
    plain = (problem.stride, problem.dilation, problem.groups) == ((1, 1), (1, 1), 1)
    tensors = (problem.input, problem.weight, problem.output)
    counts = [count for tensor in tensors for count in tensor.size]
    return (
        problem.dtype is not Dtype.float64
        and plain
        and (problem.linear or problem.filter == (3, 3))
        and all(0 < count <= MAX_COUNT for count in counts)
        and max(problem.input.stride.c, problem.weight.stride.c, *problem.padding) <= MAX_COUNT
    )


def _stream_plans(problem: Problem, math: Math) -> Iterator[StreamPlan]:
    if not (problem.linear and problem.input.has_vectors(problem.dtype) and problem.weight.has_vectors(problem.dtype)):
        return
    steps = problem.input.size.c * problem.dtype.bytes // (ROW_BYTES // K_STEPS)
    for octets, depth in ((1, 8), (1, 4), (2, 4), (4, 2)):
        blocks = ceil_div(problem.output.size.x, 16) * ceil_div(problem.output.size.c, 8 * octets)
        for warps in (8, 16):
            if steps <= MAX_STEPS * warps and blocks <= MAX_COUNT:
                yield StreamPlan(math, octets, depth, warps)


def _canvas(problem: Problem, halo: int) -> Canvas:
    size, pool = problem.output.size, problem.pool
    zero_sides = problem.padding.x == 1 and problem.input.size.x == size.x * pool
    return Canvas(Pixels(size.n, size.y * pool, size.x * pool), halo, pool, zero_sides)


def _styles(feed: Feed) -> tuple[str, ...]:
    if feed.taps == 1:
        return ("flat", "lines")
    return ("tall", "wide", "flat", "wrapped", "dense" if feed.loader is Loader.tma else "lines")


def _tiled_plans(problem: Problem, math: Math, machine: Machine) -> Iterator[TiledPlan]:
    teamings = [team for team in Teaming if team is not Teaming.channels or problem.output.size.c > GROUP_CHANNELS]
    tiling_of = cache(best_tiling)
    for feed in feeds(problem, math):
        canvas = _canvas(problem, halo=0 if feed.taps == 1 else 2)
        for teaming in teamings:
            fit = partial(tiling_of, canvas, halves=2 if teaming is Teaming.pixels else 1)
            seen = set()  # a wider N for the same tile only wastes columns
            for columns in SPLIT_COLUMNS if math is Math.split else COLUMNS[feed.input_warps]:
                for style in _styles(feed):
                    tiling = fit(style, columns)
                    if tiling and (shape := (tiling.tile, tiling.part, tiling.box, tiling.column_step)) not in seen:
                        seen.add(shape)
                        yield from _schedules(problem, math, machine, feed, teaming, tiling)


def _schedules(
    problem: Problem, math: Math, machine: Machine, feed: Feed, teaming: Teaming, tiling: Tiling
) -> Iterator[TiledPlan]:
    """The ways to spread one tiling's jobs over blocks."""
    job_channels = GROUP_CHANNELS * (2 if teaming is Teaming.channels else 1)
    channel_blocks = ceil_div(problem.output.size.c, job_channels)
    jobs = tiling.tiles.volume * channel_blocks
    most_chunks = (MAX_SPLIT_STEPS if math is Math.split else MAX_STEPS) // (feed.taps * K_STEPS)
    least_ranks = ceil_div(feed.chunks, most_chunks)
    for ranks in RANKS:
        fills_idle = jobs * ranks <= machine.multiprocessors and ranks <= feed.chunks
        if ranks < least_ranks or jobs * ranks > MAX_COUNT or not (fills_idle or ranks < 2 * least_ranks):
            continue
        blocks = jobs * ranks if ranks > 1 else _persistent_blocks(jobs, channel_blocks, machine)
        block_jobs = ceil_div(jobs * ranks, blocks)
        stage_bytes = tiling.columns * GROUP_CHANNELS * (4 if ranks > 1 else problem.dtype.bytes)
        for stages in _stage_counts(teaming, block_jobs, ranks):
            demand = Demand(
                tiling,
                weight_slot_bytes=job_channels * ROW_BYTES,
                stage_bytes=stage_bytes,
                stages=stages,
                taps_per_load=feed.taps // tiling.shifts,
                loads_per_job=ceil_div(feed.chunks, ranks) * tiling.shifts,
                jobs=block_jobs,
                same_weights=blocks % channel_blocks == 0,
                clustered=ranks > 1,
            )
            if shared := allot(demand):
                yield TiledPlan(math, feed, teaming, tiling, shared, jobs, blocks, ranks)


def _persistent_blocks(jobs: int, channel_blocks: int, machine: Machine) -> int:
    """One block per multiprocessor, or a few less where that lets each block keep its weights at no cost."""
    blocks = min(jobs, machine.multiprocessors)
    even = blocks - blocks % channel_blocks
    return even if even and ceil_div(jobs, even) == ceil_div(jobs, blocks) else blocks


def _stage_counts(teaming: Teaming, block_jobs: int, ranks: int) -> tuple[int, ...]:
    if teaming is Teaming.alternate and block_jobs == 1:
        return (1,)
    return (2,) if ranks > 1 else (2, 1)
