"""The tiled kernel's plans: each loading, schedule and tiling, spread over blocks in each way that fits."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice, product
from math import gcd
from operator import mod

from vggkernels.planner.limits import MAX_COUNT, MAX_SPLIT_STEPS, MAX_STEPS
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import GROUP_CHANNELS, ROW_BYTES, WARP, Kernel, Math, Pixels, ceil_div, round_up
from vggkernels.planner.problem import VECTOR_BYTES, Activation, Form, Pair, Problem
from vggkernels.planner.sm90.tiled.cost.rough import Rough
from vggkernels.planner.sm90.tiled.loading import (
    FEW_WARPS,
    K_STEPS,
    MANY_WARPS,
    MAX_BOXES,
    Loader,
    Loading,
    is_vgg_like,
    loadings,
    sharing,
)
from vggkernels.planner.sm90.tiled.plan import Schedule, TiledPlan, run_taps_of
from vggkernels.planner.sm90.tiled.shared_memory import MAX_SLOTS, MAX_WRITTEN_SLOTS, Demand, allot
from vggkernels.planner.sm90.tiled.stores import (
    Store,
    after_staged_residual,
    as_stored,
    fits_general_store,
    float_stage,
    general_store,
    has_store,
    lone_store,
    plane_grain,
)
from vggkernels.planner.sm90.tiled.tiles import MAX_BOX_SIDE, TileSpace, Tiling, best_tiling
from vggkernels.planner.sm90.tiled.unfolding import runs, unfolding

# The values of wgmma's N that csrc/sm90/tiled_kernel.cu is built for.
SPLIT_COLUMNS = (32, 56, 64, 104, 112, 128)
COLUMNS = {
    FEW_WARPS: (*SPLIT_COLUMNS, 160, 192, 200, 216, 224, 240, 256),
    MANY_WARPS: (64, 104, 112, 128, 160, 192, 200),
}
MIXED_COLUMNS = (64, 128, 160, 192, 224, 256)
INTERLEAVED_WEIGHT_BYTES = 4 << 20  # above that, interleaved phases were timed slower
SQUARES_PER_LANE = {2: 3, 4: 4}  # by element size, as in csrc/sm90/transpose.cuh
RANKS = (1, 2, 3, 4, 6, 8)  # the sizes of a cluster, whose blocks split each job's sum (split-K)
MAX_REACH = 2**24  # of padding and dilation, so that coordinates fit in 32 bits
MOST_STEPS = {Math.fp32: MAX_SPLIT_STEPS, Math.int8: MAX_STEPS - 1}  # one more could overflow an int32
PROMISING, PROMISING_WITH_WARPS = 10, 30  # launches of one loading that get the full model

Spread = tuple[Schedule, Tiling, int, int]  # with its jobs and its ranks


def _left_padding(problem: Problem) -> int:
    span = (problem.filter.x - 1) * problem.dilation.x
    return span - problem.padding.x if problem.form is Form.transposed else problem.padding.x


def _tile_space(problem: Problem, loading: Loading) -> TileSpace:
    _, height, width = (round_up(side, problem.pool) for side in problem.pixels)
    loads, halo = (1, Pair(0, 0)) if loading.taps == 1 else sharing(problem)
    zero_sides = (
        is_vgg_like(problem) and _left_padding(problem) == 1 and (problem.input_mask or problem.input.size).x == width
    )
    size = Pixels(problem.output.size.n * problem.pixels.z, height, width)
    stride, stacks = max(problem.stride[1:]), problem.pixels.z == 1 and not problem.indexed
    return TileSpace(size, halo, problem.pool, zero_sides, plane_grain(as_stored(problem)), loads, stride, stacks)


def _styles(problem: Problem, loading: Loading) -> tuple[str, ...]:
    if loading.taps == 1:
        return ("flat", "lines", "wide") if plane_grain(as_stored(problem)) else ("flat", "lines")
    dense = loading.loader is Loader.tma and problem.dilation.x == problem.stride.x == 1
    dense &= sharing(problem)[0] * problem.filter.x <= MAX_BOXES
    return ("tall", "wide", "flat", "wrapped", "dense" if dense else "lines")


def _tilings(problem: Problem, loading: Loading, halves: int) -> Iterator[Tiling]:
    widths = SPLIT_COLUMNS if Math.of(problem) is Math.fp32 else COLUMNS[loading.input_warps]
    widths = MIXED_COLUMNS if problem.mixed else widths
    if loading.loader is Loader.im2col and (unfolded := unfolding(problem)):
        yield from runs(unfolded, loading.taps, widths, halves)
        return
    tile_space, seen = _tile_space(problem, loading), set()  # a wider N for the same tile only wastes columns
    for columns, style in product(widths, _styles(problem, loading)):
        tiling = best_tiling(tile_space, style, columns, halves)
        if tiling and (shape := (tiling.tile, tiling.part, tiling.box, tiling.column_step)) not in seen:
            seen.add(shape)
            yield tiling


def tiled_plans(problem: Problem, machine: Machine) -> Iterator[TiledPlan]:
    for loading in _loadings(problem):
        yield from plans_of_loading(problem, machine, loading)


def promising_plans(problem: Problem, machine: Machine) -> Iterator[TiledPlan]:
    """For each loading, the plans of the few launches that are fastest by a rough model."""
    for loading in _loadings(problem):
        launches = _Launches(problem, machine, loading)
        ordered = (list(launches.plans(*spread)) for spread in sorted(launches.spreads(), key=launches.rough))
        count = PROMISING if loading.loader.copies else PROMISING_WITH_WARPS
        yield from chain.from_iterable(islice(filter(None, ordered), count))


def plans_of_loading(problem: Problem, machine: Machine, loading: Loading) -> Iterator[TiledPlan]:
    launches = _Launches(problem, machine, loading)
    for spread in launches.spreads():
        yield from launches.plans(*spread)


def _loadings(problem: Problem) -> Iterator[Loading]:
    planes = max(problem.extras.gathered_from, problem.extras.scattered_to) * problem.pixels.z
    in_reach = max(*problem.padding, *problem.dilation) <= MAX_REACH and planes <= MAX_COUNT
    if problem.form is not Form.weight_gradient and problem.groups == 1 and in_reach:
        yield from loadings(problem)


class _Launches:
    """The ways to spread a tiling's jobs over blocks."""

    def __init__(self, problem: Problem, machine: Machine, loading: Loading) -> None:
        self.problem, self.machine, self.loading, self.math = problem, machine, loading, Math.of(problem)
        unfolded = unfolding(problem) if loading.loader is Loader.im2col else None
        self._rough = Rough(problem, machine, loading)
        self.phased = unfolded is not None and unfolded.phases > 1
        most_steps = MOST_STEPS.get(self.math, MAX_STEPS)
        most_chunks = most_steps // ((unfolded.most_taps if unfolded else loading.taps) * K_STEPS)
        self.least_ranks = ceil_div(loading.chunks, most_chunks) if most_chunks else max(RANKS) + 1
        styles, stored = ("run", *_styles(problem, loading)), as_stored(problem)
        self.stored = stored
        self.staged = {style: loading.loader.copies and after_staged_residual(stored, style) for style in styles}
        self.lone_stores = {style: lone_store(self.staged[style] or stored, style) for style in styles}
        self.stores = {
            ranks: (Store.general if general_store(stored, ranks) else Store.plain, float_stage(stored, ranks))
            for ranks in RANKS
            if self.least_ranks <= ranks <= loading.chunks
            and (not general_store(stored, ranks) or fits_general_store(stored))
        }

    def spreads(self) -> Iterator[Spread]:
        problem, machine, loading = self.problem, self.machine, self.loading
        tilings = {halves: list(_tilings(problem, loading, halves)) for halves in (1, 2)}
        concurrent = {ranks: machine.concurrent_blocks(ranks) for ranks in self.stores}
        for schedule in Schedule:
            if schedule is Schedule.cooperative_channels and problem.output.size.c <= GROUP_CHANNELS:
                continue
            channel_blocks = ceil_div(problem.output.size.c, schedule.job_channels)
            for tiling in tilings[2 if schedule is Schedule.cooperative_pixels else 1]:
                jobs = tiling.tiles.volume * channel_blocks
                for ranks, most in concurrent.items():
                    if problem.extras.moments and not self._leaves_moments(tiling, ranks):
                        continue
                    if jobs * ranks <= MAX_COUNT and (jobs * ranks <= most or ranks < 2 * self.least_ranks):
                        yield schedule, tiling, jobs, ranks

    def _leaves_moments(self, tiling: Tiling, ranks: int) -> bool:
        """They are summed from the stage, so that must hold the final values, and those of one image."""
        problem = self.stored
        apart = problem.output.size.n == 1 or (tiling.tile.n == 1 and tiling.style != "run")
        unchanged = ranks == problem.pool == 1 and problem.activation is Activation.none
        rows = self.lone_stores[tiling.style] in (Store.plain, Store.tma_rows)
        return apart and unchanged and rows and problem.output.has_vectors(problem.dtype)

    def rough(self, spread: Spread) -> float:
        schedule, tiling, jobs, ranks = spread
        groups, copies = (
            1 if schedule is Schedule.ping_pong else 2,
            ranks == 1 and self.lone_stores[tiling.style].copies,
        )
        return self._rough(tiling, groups, schedule.job_channels, jobs, ranks, copies)

    def plans(self, schedule: Schedule, tiling: Tiling, jobs: int, ranks: int) -> Iterator[TiledPlan]:
        problem, loading, channel_blocks = self.problem, self.loading, jobs // tiling.tiles.volume
        raw_box_width = _raw_box_width(problem, tiling) if loading.loader is Loader.transpose else 0
        if raw_box_width and not _raw_box_fits(problem, tiling, raw_box_width):
            return
        blocks = jobs * ranks if ranks > 1 else _persistent_blocks(jobs, channel_blocks, self.machine)
        interleaved = self.phased and _interleaved_blocks(problem, blocks, jobs * ranks, channel_blocks)
        blocks = interleaved or blocks
        block_jobs, (store, floats) = ceil_div(jobs * ranks, blocks), self.stores[ranks]
        store = self.lone_stores[tiling.style] if ranks == 1 else store
        staged, counts = ranks == 1 and bool(self.staged[tiling.style]), _stage_counts(schedule, block_jobs, ranks)
        if staged:  # a residual needs its warpgroup's own stage
            floats, counts = self.stored.dtype.bytes == 4, counts[:1]
        if not has_store(self.stored, store, ranks):
            return
        for stages, depth in product(counts, (2, 3) if raw_box_width else (0,)):
            demand = Demand(
                tiling,
                weight_slot_bytes=schedule.job_channels * ROW_BYTES,
                stage_bytes=tiling.columns * GROUP_CHANNELS * (4 if floats else 2),
                stages=stages,
                taps_per_job=max(ceil_div(loading.chunks, ranks) * loading.taps, 2 * self.phased),
                loads_per_job=max(ceil_div(loading.chunks, ranks) * tiling.shifts, 2 * self.phased),
                jobs=block_jobs,
                same_weights=blocks % channel_blocks == 0 and not self.phased,
                clustered=ranks > 1,
                most_inputs=_most_inputs(loading, tiling),
                packed_weights=loading.pack_weight,
                raw_boxes=depth * loading.input_warps,
                raw_box_width=raw_box_width,
            )
            if shared := allot(demand):
                launch = channel_blocks, blocks, ranks
                yield TiledPlan(
                    self.math,
                    loading,
                    schedule,
                    tiling,
                    shared,
                    *launch,
                    store,
                    floats,
                    staged,
                    problem.mixed,
                    run_taps_of(problem),
                    bool(interleaved),
                )


def _interleaved_blocks(problem: Problem, blocks: int, jobs: int, channel_blocks: int) -> int:
    """How many blocks run a transposed layer with the phases of each run side by side, or 0 where that would lose.

    They then share their input in L2, and in NCHW the sectors of their output, but all weights are in use at once.
    """
    small = problem.weight.elements * problem.dtype.bytes <= INTERLEAVED_WEIGHT_BYTES
    if not (small or problem.output.stride.x == 1) or problem.filter.volume < problem.stride.volume:
        return 0
    if blocks == jobs or not any(map(mod, problem.filter, problem.stride)):
        return blocks
    # The phases have different numbers of taps, so each block must take all of them in turn.
    steps = range(blocks // channel_blocks, 0, -1)
    fewer = channel_blocks * next((step for step in steps if gcd(step, problem.stride.volume) == 1), 0)
    return fewer if fewer and ceil_div(jobs, fewer) == ceil_div(jobs, blocks) >= problem.stride.volume else 0


def _raw_box_width(problem: Problem, tiling: Tiling) -> int:
    """TMA fetches NCHW rows in aligned vectors, so the raw box is the box widened to those, for any tile."""
    vector = VECTOR_BYTES // problem.dtype.bytes
    lead = max((tile * tiling.tile.x - _left_padding(problem)) % vector for tile in range(min(tiling.tiles.x, vector)))
    vectors = ceil_div(lead + tiling.box.x, vector)
    rounds = [ceil_div(tiling.box.y * count, WARP) for count in (vectors, vectors | 1)]
    return (vectors | (rounds[0] == rounds[1])) * vector  # an odd count spreads the rows over the banks


def _raw_box_fits(problem: Problem, tiling: Tiling, width: int) -> bool:
    squares = tiling.box.y * width * problem.dtype.bytes // VECTOR_BYTES
    return tiling.box.n == 1 and width <= MAX_BOX_SIDE and squares <= SQUARES_PER_LANE[problem.dtype.bytes] * WARP


def _most_inputs(loading: Loading, tiling: Tiling) -> int:
    """The most input slots. Loading warps need few, and their loads need the L1 that shared memory leaves free."""
    if loading.loader.copies:
        return MAX_SLOTS
    return min(max(3, 1 + ceil_div(loading.input_warps * WARP, tiling.box.volume)), MAX_WRITTEN_SLOTS)


def _persistent_blocks(jobs: int, channel_blocks: int, machine: Machine) -> int:
    """One block per multiprocessor, or a few fewer where that lets each block keep its weights at no cost."""
    blocks = min(jobs, machine.multiprocessors)
    even = blocks - blocks % channel_blocks
    return even if even and ceil_div(jobs, even) == ceil_div(jobs, blocks) else blocks


def _stage_counts(schedule: Schedule, block_jobs: int, ranks: int) -> tuple[int, ...]:
    if schedule is Schedule.ping_pong and block_jobs == 1:
        return (1,)
    return (2,) if ranks > 1 else (2, 1)


KERNEL = Kernel(
    "tiled",
    tiled_plans,
    takes="layers and input gradients of one group within TMA's limits, and pooling only at stride 1 in 2-D",
    shortlist=promising_plans,
)
