"""The time that one chunk needs to fetch its rows from L2."""

from __future__ import annotations

from typing import NamedTuple

from vggkernels.planner.estimate import CROWDED, LINE_BYTES, SECTOR_BYTES, slowest
from vggkernels.planner.plans import ROW_BYTES
from vggkernels.planner.problem import Layout
from vggkernels.planner.sm90.tiled.cost.loaders import Conversion
from vggkernels.planner.sm90.tiled.cost.work import Work
from vggkernels.planner.sm90.tiled.loading import Loader

SHARING = 1 / 3  # a row that n blocks want costs each of them n ** -SHARING of a row of its own
DRIFT = 2  # blocks with many jobs fall out of step, and their misaligned rows then cost this many times more


class _Fetch(NamedTuple):
    """The two limits on a fetch's time."""

    port: float  # through one multiprocessor's port
    crowd: float  # out of L2, while all multiprocessors do the same


def fetching(work: Work, loader: Conversion, inputs: int, weights: int) -> float:
    """The time that a chunk's rows need through one multiprocessor's port, or out of L2 with everyone else's."""
    plan, problem = work.plan, work.problem
    weight, input = _weight_row(work), _inputs(work, loader, inputs)
    # The results of all jobs but the last pass through L2 meanwhile.
    results = problem.output.elements + (problem.extras.kept.elements if problem.extras.kept else 0)
    stored = results * problem.output_dtype.bytes / ROW_BYTES / plan.jobs / plan.loading.chunks * (1 - 1 / work.jobs)
    crowd = weights * weight.crowd + input.crowd + stored * work.machine.costs.port_row_ns
    return slowest(weights * weight.port + input.port, crowd * work.busy * (1 + 2 * work.lopsided), power=CROWDED)


def _weight_row(work: Work) -> _Fetch:
    plan, problem, costs = work.plan, work.problem, work.machine.costs
    loading, tiles = plan.loading, plan.tiling.tiles.volume
    channel_blocks, slot = plan.channel_blocks, plan.shared.weights.slot_bytes // ROW_BYTES
    odd = 0 if loading.pack_weight or loading.weights_across else _misalignment(work, problem.weight) / 2
    # TMA fills the weights of outputs beyond the last with zeros. A block keeps its outputs, or takes all in turn.
    absent = -problem.output.size.c % slot / slot * costs.absent_row_ns
    keeps = work.jobs == 1 or plan.blocks % channel_blocks == 0
    port = ROW_BYTES / work.machine.port_gbs + odd + absent / (1 if keeps else channel_blocks)
    cold = costs.cold_weight_share * ROW_BYTES * work.machine.multiprocessors / work.machine.dram_gbs
    shared = (costs.crowded_row_ns + cold) / tiles**SHARING
    return _Fetch(port, shared + (odd + absent / channel_blocks) * (1 + DRIFT * (1 - 1 / work.jobs)))


def _inputs(work: Work, loader: Conversion, rows: int) -> _Fetch:
    plan, costs = work.plan, work.machine.costs
    loading, port_row = plan.loading, ROW_BYTES / work.machine.port_gbs
    sharers: float = plan.channel_blocks
    if loading.loader is Loader.im2col:  # its many short loads are shared only while the blocks are in step
        port_row, sharers = 2 * port_row, 1 + (sharers - 1) / work.jobs
    crowded_row = costs.crowded_row_ns / sharers**SHARING
    if loading.pack_input:
        return _Fetch(rows * port_row, rows * crowded_row * (1 + costs.packed_row_share))
    if loading.loader.copies:
        return _Fetch(rows * (port_row + _misalignment(work, work.problem.input)), rows * crowded_row)
    # Each row of a raw box is a request of its own, and starts inside a sector.
    requests = (loading.loader is Loader.transpose) * plan.math.chunk_channels * plan.tiling.box.y
    return _Fetch(requests * (port_row + costs.split_sector_ns), loader.rows * crowded_row)


def _misalignment(work: Work, layout: Layout) -> float:
    """What TMA loses on a row that starts inside a line, or even inside a sector."""
    pitch, costs = layout.size.c * work.problem.dtype.bytes, work.machine.costs
    return (pitch % LINE_BYTES > 0) * costs.split_line_ns + (pitch % SECTOR_BYTES > 0) * costs.split_sector_ns
