"""From a job's sums to its output, and how much of that the next job hides."""

from __future__ import annotations

from math import gcd

from vggkernels.planner.estimate import CROWDED, SECTOR_BYTES, slowest
from vggkernels.planner.plans import GROUP_CHANNELS, GROUP_WARPS, ROW_BYTES, WARP, ceil_div
from vggkernels.planner.problem import VECTOR_BYTES, Mask
from vggkernels.planner.sm90.tiled.cost.loaders import latency
from vggkernels.planner.sm90.tiled.cost.loop import LOADERS, Chunk
from vggkernels.planner.sm90.tiled.cost.work import Work
from vggkernels.planner.sm90.tiled.loading import Loader
from vggkernels.planner.sm90.tiled.stores import Store

STORE_BATCH, RANKS_AT_ONCE, WINDOW = 4, 4, 4  # as in csrc/sm90/stage.cuh
BUNDLE = 16  # as in csrc/sm90/store_packed.cuh
SOLE_STAGE = 1.6  # epilogues: two warpgroups take one stage in turn, and overlap only in what does not need it
# In batches of the plain store. No probe reaches these.
CORNER_BATCHES, WINDOW_BATCHES, GENERAL_BATCHES = 0.2, 0.85, 5
PACKED_BATCHES, TENSOR_BATCHES = 1.05, 0.6  # the latter on top, for a mask and for a residual
STAGED_RESIDUAL, MOMENTS = 0.5, 1.0  # of the time to fill the stage: to add what lies there, and to sum it afterwards
SCATTERED_RESIDUAL = 2.5  # times as long, if it comes element by element and nothing prefetches it


def turns(work: Work, chunk: Chunk) -> tuple[float, float]:
    """The time from one job to the next, and that after the last one's products.

    A warpgroup is `working` on its epilogue, and then the memory system is `storing` it.
    """
    costs, slots = work.machine.costs, work.plan.shared.stages.slots
    working, storing = costs.epilogue_ns + work.plan.tiling.columns * costs.stage_column_ns, _storing(work)
    sweeps = work.plan.stages_residual * STAGED_RESIDUAL + work.problem.extras.moments * MOMENTS
    working += sweeps * work.plan.tiling.columns * costs.stage_column_ns
    if not work.plan.store.copies:
        working += _emptying_stage(work) + _adding_ranks(work)
    if work.groups == 1:  # the loading warps carry on through an epilogue, for the other warpgroup
        main, loading = work.chunks * chunk.unhindered, work.chunks * chunk.stages[LOADERS]
        shared = main + costs.epilogue_share * (working + storing)
        own = (work.jobs > 2) * (main + working + costs.handoff_ns) / 2
        own = max(own, work.plan.stages_residual * (latency(work) + working + 2 * storing) / 2)
        period = slowest(shared, own, (working + storing) / slots, power=CROWDED)
        return slowest(period, loading, power=CROWDED), working + storing / 2
    main, both = work.chunks * chunk.nanoseconds, working * (1 if slots > 1 else SOLE_STAGE)
    return slowest(main + both + costs.handoff_ns + 2 * costs.epilogue_share * storing, 2 * storing), both + storing


def _vectors(work: Work) -> int:
    """In one row of the stage."""
    return GROUP_CHANNELS * (4 if work.plan.float_stage else 2) // VECTOR_BYTES


def _emptying_stage(work: Work) -> float:
    plan, problem, costs = work.plan, work.problem, work.machine.costs
    by_vectors = problem.output.has_vectors(problem.output_dtype)
    batch = costs.batch_ns + (not by_vectors and not plan.float_stage) * costs.half_batch_ns
    if plan.ranks > 1:  # with planes, the rows' own cost covers the first trip
        batch += (ceil_div(plan.ranks, RANKS_AT_ONCE) - (not by_vectors)) * costs.cluster_batch_ns
    batches = _packed_batches(work) if plan.store is Store.packed else _batches(work, by_vectors)
    at_once = work.groups > 1 and plan.shared.stages.slots > 1
    return batches * batch * (costs.teamed_share if at_once else 1)


def _batches(work: Work, by_vectors: bool) -> float:
    plan, corners = work.plan, work.problem.pool**2
    pieces, each = STORE_BATCH, 1 + (corners - 1) * CORNER_BATCHES
    if plan.store is Store.general:
        each = GENERAL_BATCHES * (WINDOW if work.problem.extras.mask is Mask.unpool else corners)
        residual = work.problem.extras.residual
        each *= SCATTERED_RESIDUAL if residual and not residual.has_vectors(work.problem.output_dtype) else 1
    elif plan.ranks > 1 and corners > 1:
        pieces, each = 1, WINDOW_BATCHES
    pixels = plan.tiling.part.volume // corners
    warp_pieces = ceil_div(pixels * _vectors(work), WARP) if by_vectors else ceil_div(pixels, WARP) * _vectors(work)
    return ceil_div(warp_pieces, GROUP_WARPS * pieces * plan.ranks) * each


def _packed_batches(work: Work) -> float:
    """A warp takes a whole bundle of pixels or windows, even where the other warps get none."""
    problem, extras = work.problem, work.problem.extras
    bundles = ceil_div(work.plan.tiling.part.volume // problem.pool**2, GROUP_WARPS * BUNDLE)
    pixels = BUNDLE * (WINDOW if problem.pool > 1 or extras.mask is Mask.unpool else 1)
    vectors = pixels * GROUP_CHANNELS * problem.output_dtype.bytes // VECTOR_BYTES
    tensors = (extras.mask is not Mask.none) + (bool(extras.residual) and not work.plan.stages_residual)
    return bundles * vectors / WARP / STORE_BATCH * (PACKED_BATCHES + tensors * TENSOR_BATCHES)


def _adding_ranks(work: Work) -> float:
    """Each rank reads its share of every other rank's stages."""
    plan, problem, costs = work.plan, work.problem, work.machine.costs
    if plan.ranks == 1:
        return 0
    rows = work.groups * plan.tiling.part.volume * _vectors(work) * VECTOR_BYTES / ROW_BYTES * (1 - 1 / plan.ranks)
    row = costs.remote_row_ns
    if not problem.output.has_vectors(problem.output_dtype):  # what planes add goes with the pixels that are stored
        row += (costs.remote_plane_ns - row) / problem.pool**2
    return (plan.ranks + 1) * costs.rank_ns + rows * row


def _storing(work: Work) -> float:
    """L2 has to merge what ends inside a sector with its neighbour."""
    plan, problem, costs = work.plan, work.problem, work.machine.costs
    part, output, size = plan.tiling.part, problem.output.size, problem.output_dtype.bytes
    time = 0.0
    if plan.store.copies:
        ragged = plan.store is Store.tma_rows and output.c * size % SECTOR_BYTES > 0
        time = part.volume * size * GROUP_CHANNELS / ROW_BYTES * costs.port_row_ns * (1 + ragged)
    cut = problem.output.stride.x == 1 and plan.tiling.tiles.x > 1 and plan.loading.loader is not Loader.im2col
    if cut and gcd(part.x // problem.pool, output.x) * size % SECTOR_BYTES:
        time += part.n * max(part.y // problem.pool, 1) * costs.ragged_piece_ns * work.busy / plan.ranks
    return time
