"""A rough time for a launch of the tiled kernel, cheap enough to sort all of a layer's hundreds by."""

from __future__ import annotations

from vggkernels.planner.estimate import CROWDED, operand_bytes
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import GROUP_CHANNELS, ROW_BYTES, ceil_div
from vggkernels.planner.problem import Problem
from vggkernels.planner.sm90.tiled.cost.launch import PACK_BLOCK_BYTES, lateness
from vggkernels.planner.sm90.tiled.cost.loop import ISSUING_SHARE
from vggkernels.planner.sm90.tiled.cost.traffic import SHARING
from vggkernels.planner.sm90.tiled.loading import Loading
from vggkernels.planner.sm90.tiled.tiles import Tiling

RESIDENT_BYTES = 96 << 10  # weights up to this size usually stay in shared memory
STORE_COLUMNS = 64  # that a warpgroup empties from its stage in one batch


class Rough:
    """It keeps the main terms of the full model, and knows nothing of shared memory's layout or of loading warps."""

    def __init__(self, problem: Problem, machine: Machine, loading: Loading) -> None:
        self.costs, self.loading, self.machine = machine.costs, loading, machine
        self.tap = machine.costs.tap_ns + (problem.dtype.bytes <= 2) * machine.costs.half_tap_ns
        self.packing_blocks = ceil_div(loading.workspace_bytes, PACK_BLOCK_BYTES)
        self.port_row, self.output_ns = ROW_BYTES / machine.port_gbs, operand_bytes(problem)[2] / machine.l2_gbs

    def __call__(self, tiling: Tiling, groups: int, job_channels: int, jobs: int, ranks: int, copies: bool) -> float:
        costs, taps, columns = self.costs, self.loading.taps, tiling.columns
        everywhere, tiles = self.machine.multiprocessors, tiling.tiles.volume
        rounds, chunks = ceil_div(jobs * ranks, everywhere), ceil_div(self.loading.chunks, ranks)
        busy = jobs * ranks / rounds / everywhere
        inputs, weights = tiling.shifts * tiling.box.volume, taps * job_channels
        weights *= rounds == 1 or weights * chunks * ROW_BYTES > RESIDENT_BYTES

        multiplying = taps * groups * columns * (costs.column_ns + busy * costs.busy_column_ns)
        issuing = taps * (self.tap + (groups - 1) * costs.teamed_tap_ns) + tiling.shifts * costs.box_ns
        issuing += multiplying * ISSUING_SHARE
        sharing = (taps * groups * (GROUP_CHANNELS + columns) + inputs + weights) * costs.shared_row_ns
        crowd = (inputs * (tiles / jobs) ** SHARING + weights / tiles**SHARING) * costs.crowded_row_ns * busy
        stages = (multiplying, issuing, sharing, crowd, (inputs + weights) * self.port_row)
        main = chunks * sum([time**CROWDED for time in stages]) ** (1 / CROWDED)

        epilogue = costs.epilogue_ns + columns * costs.stage_column_ns
        if not copies:
            epilogue += ceil_div(columns, STORE_COLUMNS * ranks) * costs.batch_ns
        if ranks > 1:
            epilogue += (ranks + 1) * costs.rank_ns + groups * 2 * columns * (1 - 1 / ranks) * costs.remote_row_ns
        period = main + epilogue + costs.handoff_ns
        if groups == 1:
            period = max(main + costs.epilogue_share * epilogue, period / 2)
        start = (
            lateness(min(jobs * ranks, everywhere), self.packing_blocks or jobs * ranks, ranks, self.machine) / rounds
        )
        return float(start + main + epilogue + (rounds - 1) * period + self.output_ns / rounds)
