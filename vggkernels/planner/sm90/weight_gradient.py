"""The plans and the cost of the Hopper kernel for weight gradients. csrc/sm90/weight_gradient.cu explains it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from vggkernels.planner.estimate import (
    DRAM,
    L2,
    LATENCY,
    LAUNCH,
    TENSOR_CORES,
    Estimate,
    Level,
    operand_bytes,
    slowest,
)
from vggkernels.planner.limits import MAX_COUNT, MAX_STEPS
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import ROW_BYTES, WARP, Kernel, Plan, Settings, ceil_div, round_up
from vggkernels.planner.problem import Form, Problem
from vggkernels.planner.sm90.tiled.loading import tma_reads
from vggkernels.planner.sm90.tiled.shared_memory import BARRIER_BYTES, CAPACITY, SWIZZLE_BYTES, Pipeline, check_stages
from vggkernels.planner.sm90.tiled.unfolding import unfolding

UNIT = 64  # a unit is this many input channels of one tap
RUN_PIXELS, STEP_PIXELS = 64, 16
TILE_WIDTH, TILE_GRAIN, MOST_TILE_ROWS, HALO = 8, 4, 16, 2
MOST_SLOTS = 8
WORKSPACE_SLACK = 32 * 2**20
REGISTERS = (64, 96, 128, 160)  # of a thread, by its warpgroup's units
# (warpgroups, units of each, whether they have the same output channels)
WARPGROUP_SHAPES = [(1, 1, True), (1, 2, True)] + [
    (groups, units, shared) for groups in (2, 3) for units in (1, 2, 3, 4)[: 6 - groups] for shared in (False, True)
]

STEP_CYCLES = 32  # to multiply one unit by 16 pixels
READ_CYCLES = 16  # for shared memory to deliver as much of either operand
ROW_CYCLES, RAGGED_ROW_CYCLES = 2.6, 5.0  # for TMA's im2col mode to load one pixel's full row, and a short one
LOAD_CYCLES = 200  # to issue a slot's loads
BUSY_CLOCK = 0.85  # the share of its clock that the card keeps while all tensor cores work
SHARED_READS = 1.2  # L2 delivers more than its measured rate when many blocks read the same lines
PORT_BYTES = 56  # per cycle, from L2 into one multiprocessor


@dataclass(frozen=True)
class WeightGradientPlan(Plan):
    groups: int
    units: int
    share_outputs: bool
    tile_rows: int
    overhangs: bool
    splits: int
    pipeline: Pipeline
    jobs: int
    loads: int
    load_bytes: int
    workspace_bytes: int = 0
    kernel = "weight_gradient"

    @property
    def through_workspace(self) -> bool:
        return self.workspace_bytes > 0

    @property
    def barrier_offset(self) -> int:
        return self.pipeline.end

    @property
    def shared_bytes(self) -> int:
        return self.pipeline.end + BARRIER_BYTES

    @property
    def tile(self) -> tuple[int, int]:
        """A block's output channels and input channels."""
        outputs = 1 if self.share_outputs else self.groups
        return outputs * UNIT, self.groups // outputs * self.units * UNIT

    @property
    def settings(self) -> Settings:
        return Settings(self.tile, self.pipeline.slots, self.splits)

    def with_stages(self, stages: int) -> WeightGradientPlan:
        check_stages(stages)
        changed = replace(self, pipeline=self.pipeline._replace(slots=stages))
        if changed.shared_bytes > CAPACITY:
            raise ValueError(f"stages={stages} needs more shared memory than a block has, with {self}")
        return changed

    def __str__(self) -> str:
        loading = f"tiles of {self.tile_rows}×{TILE_WIDTH}" if self.tile_rows else "im2col"
        block = f"{self.tile[0]}×{self.tile[1]} in {self.groups} warpgroups"
        return f"wgmma weight gradient ({loading}, {block}, split-K {self.splits})"

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        blocks, loads = self.jobs * self.splits, ceil_div(self.loads, self.splits)
        turns, active = ceil_div(blocks, machine.multiprocessors), min(blocks, machine.multiprocessors)
        busy, threads = active / machine.multiprocessors, (4 * self.groups + 2) * WARP
        waves = ceil_div(turns, machine.resident_blocks(threads, REGISTERS[self.units - 1], self.shared_bytes))
        cycles = _steps(problem, self.tile_rows) / self.loads * self.groups
        cycles *= max(STEP_CYCLES * self.units, READ_CYCLES * (1 + self.units))
        rate = min(PORT_BYTES * machine.clock_ghz, machine.l2_gbs * SHARED_READS / active)
        inputs, weights, outputs = operand_bytes(problem)
        written, read = self.workspace_bytes or weights, inputs + outputs
        unfolded_rows = 0 if self.tile_rows else self.units * RUN_PIXELS * (self.groups if self.share_outputs else 1)
        ragged = (problem.input.size.c % UNIT > 0) / ceil_div(problem.input.size.c, UNIT)
        row_cycles = ROW_CYCLES + ragged * (RAGGED_ROW_CYCLES - ROW_CYCLES)
        bounds = {
            TENSOR_CORES: turns * loads * cycles / (machine.clock_ghz * (1 - (1 - BUSY_CLOCK) * busy)),
            L2: turns * loads * self.load_bytes / rate,
            "TMA": turns * loads * (LOAD_CYCLES + unfolded_rows * row_cycles) / machine.clock_ghz,
            DRAM: (read + weights) / machine.dram_gbs,
            LATENCY: waves * loads * 2 * machine.dram_latency_ns / max(self.pipeline.slots - 1, 1),
        }
        # A block's first load and its stores overlap with nothing. The second kernel finds half its input in L2.
        ends = (waves + 1) * 3 * machine.dram_latency_ns + written / (rate * active) * 2
        ends += self.through_workspace * (4 * machine.dram_latency_ns + written / machine.dram_gbs)
        fetched = self.jobs * self.loads * self.load_bytes
        return Estimate(
            ends + slowest(*bounds.values()),
            bounds | {LAUNCH: ends},
            busy,
            Level(self.shared_bytes, fetched + written),
            Level(self.workspace_bytes, fetched + 2 * written),
            Level(read + weights, read + weights),
            read,
        )


def _steps(problem: Problem, tile_rows: int) -> int:
    """The wgmmas of one warpgroup, if one block took all pixels."""
    size = problem.output.size
    if tile_rows:
        return size.n * size.z * round_up(size.y, TILE_GRAIN) * round_up(size.x, TILE_WIDTH) // STEP_PIXELS
    return round_up(size.n * size.pixels.volume, RUN_PIXELS) // STEP_PIXELS


def weight_gradient_plans(problem: Problem, machine: Machine) -> Iterator[WeightGradientPlan]:
    if problem.form is not Form.weight_gradient or problem.dtype.bytes != 2 or problem.groups > 1:
        return
    readable = tma_reads(problem.input, problem) and tma_reads(problem.output, problem) and unfolding(problem)
    if not readable or problem.weight.elements > MAX_COUNT:
        return
    if (problem.filter[1:], problem.stride[1:], problem.dilation[1:]) == ((3, 3), (1, 1), (1, 1)):
        height = problem.output.size.y
        yield from _plans(
            problem, machine, 3, 3, True, round_up(ceil_div(height, ceil_div(height, MOST_TILE_ROWS)), TILE_GRAIN)
        )
    if problem.output.folds("nzyx"):
        for warpgroups in WARPGROUP_SHAPES:
            yield from _plans(problem, machine, *warpgroups, tile_rows=0)


def _plans(
    problem: Problem, machine: Machine, groups: int, units: int, share_outputs: bool, tile_rows: int
) -> Iterator[WeightGradientPlan]:
    size, weight = problem.output.size, problem.weight
    output_units, input_units = (1, groups * units) if share_outputs else (groups, units)
    all_units = problem.filter.volume * ceil_div(weight.size.c, UNIT)
    if output_units > ceil_div(size.c, UNIT) or input_units >= all_units + groups * share_outputs + (not share_outputs):
        return
    jobs = ceil_div(size.c, output_units * UNIT) * ceil_div(all_units, input_units)
    if tile_rows:
        loads = size.n * size.z * ceil_div(size.y, tile_rows) * ceil_div(size.x, TILE_WIDTH)
        rows = tile_rows * TILE_WIDTH + (tile_rows + HALO) * (TILE_WIDTH + HALO)
    else:
        loads, rows = ceil_div(size.n * size.pixels.volume, RUN_PIXELS), (output_units + input_units) * RUN_PIXELS
    overhangs = tile_rows > 0 and bool(size.y % TILE_GRAIN or size.x % TILE_WIDTH)
    in_place = weight.has_vectors(problem.dtype) and weight.folds("zyx") and not overhangs
    slot_bytes = round_up(rows * ROW_BYTES, SWIZZLE_BYTES)
    for splits in _split_counts(jobs, loads, ceil_div(_steps(problem, tile_rows), MAX_STEPS), machine):
        pipeline = Pipeline(
            0, slot_bytes, min(MOST_SLOTS, (CAPACITY - BARRIER_BYTES) // slot_bytes, ceil_div(loads, splits))
        )
        workspace = 0 if in_place and splits == 1 else splits * weight.elements * 4
        if workspace <= WORKSPACE_SLACK + 2 * sum(operand_bytes(problem)) and jobs * splits <= MAX_COUNT:
            warpgroups = (groups, units, share_outputs, tile_rows, overhangs)
            yield WeightGradientPlan(*warpgroups, splits, pipeline, jobs, loads, rows * ROW_BYTES, workspace)


def _split_counts(jobs: int, loads: int, least: int, machine: Machine) -> set[int]:
    """The fewest splits that the precision allows, and those that fill half the card or a few whole waves."""
    first = ceil_div(jobs * least, machine.multiprocessors)
    filling = (int(waves * machine.multiprocessors) // jobs for waves in (0.25, 0.5, 0.75, first, first + 1, first + 2))
    return {min(max(count, least), loads) for count in (least, *filling)}


KERNEL = Kernel(
    "weight_gradient",
    weight_gradient_plans,
    takes="16-bit channels_last weight gradients of one group, with multiples of 8 channels",
)
