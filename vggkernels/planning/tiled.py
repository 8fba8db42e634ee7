"""The tiled kernel's plans: each feed, teaming and tiling, spread over blocks in each way that fits."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from itertools import product

from vggkernels.planning.feeds import FEW_WARPS, K_STEPS, MANY_WARPS, feeds
from vggkernels.planning.limits import MAX_COUNT, MAX_SPLIT_STEPS, MAX_STEPS
from vggkernels.planning.machine import Machine
from vggkernels.planning.plans import (
    GROUP_CHANNELS,
    ROW_BYTES,
    WARP,
    Feed,
    Loader,
    Math,
    Pixels,
    Teaming,
    TiledPlan,
    Tiling,
    ceil_div,
    round_up,
)
from vggkernels.planning.problem import VECTOR_BYTES, Problem
from vggkernels.planning.shared_memory import MAX_SLOTS, Demand, allot
from vggkernels.planning.tiles import MAX_BOX_SIDE, Canvas, best_tiling

# The values of wgmma's N that csrc/hopper/tiled_kernel.cu is built for.
SPLIT_COLUMNS = (32, 56, 64, 104, 112, 128)
COLUMNS = {
    FEW_WARPS: (*SPLIT_COLUMNS, 160, 192, 200, 216, 224, 240, 256),
    MANY_WARPS: (64, 104, 112, 128, 160, 192, 200),
}
SQUARES_PER_LANE = {2: 3, 4: 4}  # by element size, as in csrc/hopper/transpose.cuh
RANKS = (1, 2, 3, 4, 6, 8)


def _canvas(problem: Problem, halo: int) -> Canvas:
    size, pool = problem.output.size, problem.pool
    zero_sides = problem.padding.x == 1 and problem.input.size.x == size.x * pool
    return Canvas(Pixels(size.n, size.y * pool, size.x * pool), halo, pool, zero_sides)


def _styles(feed: Feed) -> tuple[str, ...]:
    if feed.taps == 1:
        return ("flat", "lines")
    return ("tall", "wide", "flat", "wrapped", "dense" if feed.loader is Loader.tma else "lines")


def tiled_plans(problem: Problem, math: Math, machine: Machine) -> Iterator[TiledPlan]:
    teamings = [team for team in Teaming if team is not Teaming.channels or problem.output.size.c > GROUP_CHANNELS]
    tiling_of = cache(best_tiling)
    for feed in feeds(problem, math):
        canvas = _canvas(problem, halo=0 if feed.taps == 1 else 2)
        for teaming in teamings:
            fit = partial(tiling_of, canvas, halves=2 if teaming is Teaming.pixels else 1)
            seen = set()  # a wider N for the same tile only wastes columns
            for columns in SPLIT_COLUMNS if math is Math.fp32 else COLUMNS[feed.input_warps]:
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
    most_chunks = (MAX_SPLIT_STEPS if math is Math.fp32 else MAX_STEPS) // (feed.taps * K_STEPS)
    least_ranks = ceil_div(feed.chunks, most_chunks)
    slab_width = _slab_width(problem, tiling) if feed.loader is Loader.transpose else 0
    if slab_width and not _slab_fits(problem, tiling, slab_width):
        return
    for ranks in RANKS:
        fills_idle = jobs * ranks <= machine.concurrent_blocks(ranks) and ranks <= feed.chunks
        if ranks < least_ranks or jobs * ranks > MAX_COUNT or not (fills_idle or ranks < 2 * least_ranks):
            continue
        blocks = jobs * ranks if ranks > 1 else _persistent_blocks(jobs, channel_blocks, machine)
        block_jobs = ceil_div(jobs * ranks, blocks)
        stage_bytes = tiling.columns * GROUP_CHANNELS * (4 if ranks > 1 else problem.dtype.bytes)
        for stages, depth in product(_stage_counts(teaming, block_jobs, ranks), (2, 3) if slab_width else (0,)):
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
                most_inputs=_most_inputs(feed, tiling),
                slabs=depth * feed.input_warps,
                slab_width=slab_width,
            )
            if shared := allot(demand):
                yield TiledPlan(math, feed, teaming, tiling, shared, jobs, blocks, ranks)


def _slab_width(problem: Problem, tiling: Tiling) -> int:
    """The box, widened to the aligned columns on either side of any tile."""
    vector = VECTOR_BYTES // problem.dtype.bytes
    lead = max((tile * tiling.tile.x - problem.padding.x) % vector for tile in range(min(tiling.tiles.x, vector)))
    return round_up(lead + tiling.box.x, vector)


def _slab_fits(problem: Problem, tiling: Tiling, width: int) -> bool:
    squares = tiling.box.y * width * problem.dtype.bytes // VECTOR_BYTES
    return tiling.box.n == 1 and width <= MAX_BOX_SIDE and squares <= SQUARES_PER_LANE[problem.dtype.bytes] * WARP


def _most_inputs(feed: Feed, tiling: Tiling) -> int:
    """Loading warps need little slack, and plain loads need the L1 that shared memory leaves them."""
    return MAX_SLOTS if feed.loader is Loader.tma else max(3, 1 + ceil_div(feed.input_warps * WARP, tiling.box.volume))


def _persistent_blocks(jobs: int, channel_blocks: int, machine: Machine) -> int:
    """One block per multiprocessor, or a few less where that lets each block keep its weights at no cost."""
    blocks = min(jobs, machine.multiprocessors)
    even = blocks - blocks % channel_blocks
    return even if even and ceil_div(jobs, even) == ceil_div(jobs, blocks) else blocks


def _stage_counts(teaming: Teaming, block_jobs: int, ranks: int) -> tuple[int, ...]:
    if teaming is Teaming.alternate and block_jobs == 1:
        return (1,)
    return (2,) if ranks > 1 else (2, 1)
