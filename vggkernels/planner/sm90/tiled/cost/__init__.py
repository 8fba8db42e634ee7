"""The cost of the tiled kernel: a pipeline at the pace of its slowest stage, plus a start and an end.

Traffic is counted in rows of 128 bytes: one chunk of one pixel's channels, or of one output's weights.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from vggkernels.planner.estimate import DRAM, LAUNCH, Estimate, Level, blockwise_dram, operand_bytes, slowest
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import ROW_BYTES
from vggkernels.planner.problem import Form, Problem
from vggkernels.planner.sm90.tiled.cost.epilogue import turns
from vggkernels.planner.sm90.tiled.cost.launch import launching
from vggkernels.planner.sm90.tiled.cost.loaders import latency
from vggkernels.planner.sm90.tiled.cost.loop import LOADERS, Chunk, chunk_of
from vggkernels.planner.sm90.tiled.cost.work import Work, work_of
from vggkernels.planner.sm90.tiled.loading import Loader

if TYPE_CHECKING:
    from vggkernels.planner.sm90.tiled.plan import TiledPlan

FIRST_BOXES = 3
FIRST_CHUNK_SHARE = 0.5  # of a later chunk's time, because nothing else uses the multiprocessor yet
INTERLEAVED_PASSES = 7  # over the output, as timed on transposed layers of stride 2
LAST_SHARE = 0.75  # of the last epilogue, during which no other block uses DRAM


def estimate_tiled(plan: TiledPlan, problem: Problem, machine: Machine) -> Estimate:
    work = work_of(plan, problem, machine)
    inputs, weights, outputs = operand_bytes(problem)
    chunk = chunk_of(work)
    main = work.chunks * chunk.nanoseconds
    period, last = turns(work, chunk)
    # All blocks write their last results at once.
    flow = _first_wait(work, chunk) + main + (work.jobs - 1) * period + last + outputs / work.jobs / machine.l2_gbs
    launch = launching(work)

    l2_set, dram_read = blockwise_dram(problem, machine, min(work.jobs, plan.tiling.tiles.volume))
    extras, stored = problem.extras, (problem.extras.result or problem.dtype).bytes
    dram_read += extras.residual.elements * stored if extras.residual else 0
    outputs += extras.kept.elements * stored if extras.kept else 0
    dram = (dram_read + _wasted_bytes(work) + _interleaved_bytes(work)) * machine.costs.tiled_dram_share + outputs
    dram *= (1 + work.lopsided) / machine.dram_gbs

    bounds = {name: work.jobs * work.chunks * time for name, time in chunk.stages.items()}
    bounds |= {"epilogue": last + (work.jobs - 1) * (period - main), DRAM: dram, LAUNCH: launch}
    all_bytes = plan.jobs * plan.loading.chunks * ROW_BYTES
    kept = plan.shared.resident * plan.blocks * work.chunks * plan.loading.taps * plan.shared.weights.slot_bytes
    return Estimate(
        launch + slowest(flow, dram + last * LAST_SHARE),
        bounds,
        work.blocks / machine.multiprocessors,
        Level(plan.shared.bytes, all_bytes * chunk.moved_rows + kept + 2 * outputs),
        Level(l2_set, max(all_bytes * chunk.fetched_rows + kept, dram_read) + outputs + 2 * plan.workspace_bytes),
        Level(inputs + weights + outputs, dram_read + outputs),
        dram_read,
    )


def _first_wait(work: Work, chunk: Chunk) -> float:
    """All blocks ask for their first boxes at once, and the average block has its own after half of them."""
    plan, machine = work.plan, work.machine
    loader = plan.loading.loader
    rows = plan.tiling.box.volume * (min(plan.tiling.shifts, FIRST_BOXES) if loader is Loader.tma else 1)
    cold = 0 if plan.loading.pack_input else min(work.blocks * rows * ROW_BYTES, operand_bytes(work.problem)[0])
    wait = cold / 2 / machine.dram_gbs + (loader is Loader.im2col) * machine.costs.unfolding_ns
    # Loading warps make the first chunk before any product, and have no work during the last.
    wait += chunk.stages[LOADERS] * FIRST_CHUNK_SHARE - (chunk.nanoseconds - chunk.unhindered + chunk.stolen)
    return wait + (loader is Loader.transpose) * 2 * latency(work)  # for its tensor map, and then for a raw box


def _wasted_bytes(work: Work) -> float:
    """Tiles cut the rows of an NCHW tensor into short runs. Beyond what L2 holds, DRAM opens a page for each."""
    plan, problem = work.plan, work.problem
    if plan.tiling.tiles.x == 1 or plan.loading.loader is Loader.im2col:
        return 0
    inputs, _, outputs = operand_bytes(problem)
    planar = (problem.output.stride.x == 1) * outputs
    planar += (problem.input.stride.x == 1 and not plan.loading.pack_input) * inputs
    runs = planar / (plan.tiling.part.x * problem.dtype.bytes)
    return max(0, 1 - work.machine.l2_bytes / outputs) * runs * work.machine.costs.run_bytes


def _interleaved_bytes(work: Work) -> float:
    """In NCHW a transposed layer's phases share sectors. Those that leave L2 half written must be read again."""
    problem = work.problem
    if problem.form is not Form.transposed or problem.stride.x == 1 or problem.output.stride.x != 1:
        return 0
    return INTERLEAVED_PASSES * max(0, operand_bytes(problem)[2] - work.machine.l2_bytes / 2)
