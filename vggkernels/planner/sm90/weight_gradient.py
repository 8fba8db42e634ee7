"""The plans and the cost of the Hopper kernels for weight gradients. csrc/sm90/weight_gradient.cuh explains them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from vggkernels.planner.estimate import (
    DRAM,
    L2,
    LATENCY,
    LAUNCH,
    PIPELINED,
    TENSOR_CORES,
    Estimate,
    Level,
    operand_bytes,
    slowest,
)
from vggkernels.planner.limits import MAX_COUNT, MAX_STEPS, WIDE_CHANNELS
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import (
    GROUP_WARPS,
    ROW_BYTES,
    WARP,
    Kernel,
    Math,
    Plan,
    Settings,
    ceil_div,
    even_share,
    round_up,
)
from vggkernels.planner.problem import Form, Problem
from vggkernels.planner.sm90.cluster import ALONE, Cluster
from vggkernels.planner.sm90.tiled.loading import in_tma_range
from vggkernels.planner.sm90.tiled.shared_memory import BARRIER_BYTES, CAPACITY, SWIZZLE_BYTES, Pipeline, check_stages
from vggkernels.planner.sm90.tiled.unfolding import unfolding

UNIT = 64  # a unit is this many input channels of one tap
STEP_BYTES = 32  # the depth of one wgmma
TILE_WIDTH, TILE_GRAIN, MOST_TILE_ROWS, HALO = 8, 4, 16, 2
MOST_SLOTS = 8
# In 16 bits, wgmma reads a tile's three units where they overlap. compute-sanitizer takes them to lie end to end, and
# would stop the kernel at the last slot. One such block fills a multiprocessor's registers, so the margin is free.
SANITIZER_MARGIN = 3072
WORKSPACE_SLACK = 32 * 2**20
REGISTERS = (64, 96, 128, 160)  # of a thread, by the blocks of 64 × 64 sums that its warpgroup holds


class Warpgroups(NamedTuple):
    """How many there are, and what each sums."""

    groups: int
    units: int
    share_outputs: bool = True  # otherwise they have the same units
    outputs: int = UNIT

    @property
    def block_outputs(self) -> int:
        return self.outputs * (1 if self.share_outputs else self.groups)

    @property
    def block_units(self) -> int:
        return self.units * (self.groups if self.share_outputs else 1)


_IN_16_BITS = [Warpgroups(1, 1), Warpgroups(1, 2)] + [
    Warpgroups(groups, units, shared)
    for groups in (2, 3)
    for units in (1, 2, 3, 4)[: 6 - groups]
    for shared in (False, True)
]
_IN_32_BITS = [Warpgroups(groups, 1, outputs=outputs) for groups in (1, 2) for outputs in (64, 128)] + [
    Warpgroups(3, 1)
]
_WIDER = [
    Warpgroups(groups, units, True, outputs)
    for groups, units, outputs in ((3, 1, 128), (2, 2, 128), (1, 1, 256), (2, 1, 256))
]
FOR_RUNS = {Math.fp16: _IN_16_BITS, Math.bf16: _IN_16_BITS, Math.tf32: _IN_32_BITS + _WIDER, Math.fp32: _IN_32_BITS}
FOR_TILES = Warpgroups(3, 3)

STEP_CYCLES = 32  # to multiply one unit by 64 outputs, for one step
READ_CYCLES = 16  # for shared memory to deliver as much of either operand
FRAGMENT_CYCLES = 80  # in 32 bits, for a warpgroup to load a step's units and await their products
TRANSPOSE_CYCLES = 200  # for two warps to transpose a slot's 64 outputs


class Fit(NamedTuple):
    """Constants that are fitted to timings of the candidate plans of real and random layers on an H100."""

    row_cycles: float  # for TMA's im2col mode to load one pixel's full row
    ragged_cycles: float  # extra, for a short one
    load_cycles: float  # to issue a slot's loads
    busy_clock: float  # the share of its clock that the card keeps while all tensor cores work
    shared_reads: float  # L2 delivers this many times its measured rate when many blocks read the same lines
    port_bytes: float  # per cycle, from L2 into one multiprocessor
    misaligned: float  # extra, as a share of a load's time, where pixels do not start on a cache line
    dram: float  # DRAM's time, relative to its peak rate
    wait: float  # for a slot's load, in latencies of DRAM, as are the next three
    wave: float  # a block's first load and its last store
    launch: float
    second: float  # the launch that adds up the splits
    stored: float  # the time to store the sums, relative to loading as much
    added: float  # the time to add them up, relative to reading them from DRAM
    sharpness: float  # the power for `slowest`


FITS = {  # by an element's bytes
    2: Fit(0.35, 1.36, 59, 0.91, 1.03, 72, 0.2, 1, 2.7, 5.1, 1, 2.8, 2.7, 1.21, 3.6),
    4: Fit(2.6, 2.4, 200, 0.85, 1.2, 56, 0, 1, 2, 3, 3, 4, 2, 1, PIPELINED),
}


@dataclass(frozen=True)
class WeightGradientPlan(Plan):
    math: Math
    groups: int
    units: int
    share_outputs: bool
    outputs: int
    tile_rows: int
    overhangs: bool
    splits: int
    pipeline: Pipeline
    jobs: int
    loads: int
    load_bytes: int
    workspace_bytes: int = 0
    cluster: Cluster = ALONE
    kernel = "weight_gradient"

    @property
    def warpgroups(self) -> Warpgroups:
        return Warpgroups(self.groups, self.units, self.share_outputs, self.outputs)

    @property
    def sums_bias(self) -> bool:
        """In TF32 the gradient arrives rounded, and PyTorch sums a bias's from the exact values."""
        return self.math in (Math.fp16, Math.bf16)

    @property
    def through_workspace(self) -> bool:
        return self.workspace_bytes > 0

    @property
    def barrier_offset(self) -> int:
        return self.pipeline.end

    @property
    def shared_bytes(self) -> int:
        units_overlap = self.tile_rows > 0 and self.math in (Math.fp16, Math.bf16)
        return self.pipeline.end + BARRIER_BYTES + SANITIZER_MARGIN * units_overlap

    @property
    def tile(self) -> tuple[int, int]:
        """A block's output channels and input channels."""
        return self.warpgroups.block_outputs, self.warpgroups.block_units * UNIT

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
        cluster = f", {self.cluster}" * (self.cluster != ALONE)
        return f"wgmma weight gradient ({loading}, {block}, split-K {self.splits}{cluster})"

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        blocks, loads, fit = self.jobs * self.splits, ceil_div(self.loads, self.splits), FITS[problem.dtype.bytes]
        sms = min(machine.multiprocessors, machine.concurrent_blocks(self.cluster.ranks))
        turns, active = ceil_div(blocks, sms), min(blocks, sms)
        held, busy = self.units * self.outputs // UNIT * _products(self.math), active / machine.multiprocessors
        threads = (self.groups + 1) * GROUP_WARPS * WARP
        waves = ceil_div(turns, machine.resident_blocks(threads, REGISTERS[held - 1], self.shared_bytes))
        shared_gbs, port_gbs = machine.l2_gbs * fit.shared_reads / active, fit.port_bytes * machine.clock_ghz
        inputs, weights, outputs = operand_bytes(problem)
        written, read, fetched = self.workspace_bytes or weights, inputs + outputs, self._fetched(problem)
        clock = machine.clock_ghz * (1 - (1 - fit.busy_clock) * busy)
        bounds = {
            TENSOR_CORES: turns * loads * self._multiplying_cycles(problem, held, machine) / clock,
            L2: turns * loads * slowest(self.load_bytes / port_gbs, fetched / shared_gbs),
            "TMA": turns * loads * self._copying_cycles(problem) / machine.clock_ghz,
            DRAM: (read + weights) * fit.dram / machine.dram_gbs,
            LATENCY: waves * loads * fit.wait * machine.dram_latency_ns / max(self.pipeline.slots - 1, 1),
        }
        # A block's first load and its stores overlap with nothing. The second kernel finds some of its input in L2.
        ends = (waves * fit.wave + fit.launch + self.through_workspace * fit.second) * machine.dram_latency_ns
        ends += written / active * slowest(1 / port_gbs, 1 / shared_gbs) * fit.stored
        ends += self.workspace_bytes * fit.added / machine.dram_gbs
        fetched *= self.jobs * self.loads
        return Estimate(
            ends + slowest(*bounds.values(), power=fit.sharpness),
            bounds | {LAUNCH: ends},
            busy,
            Level(self.shared_bytes, fetched + written),
            Level(self.workspace_bytes, fetched + 2 * written),
            Level(read + weights, read + weights),
            read,
        )

    def _fetched(self, problem: Problem) -> float:
        """A block's own share of a load, in bytes of L2's traffic."""
        outputs, inputs = self.tile
        sides = ((outputs / self.cluster.columns, problem.output), (inputs / self.cluster.rows, problem.input))
        extra = FITS[problem.dtype.bytes].misaligned
        rows = sum(own * (1 + extra * bool(each.pitch * problem.dtype.bytes % ROW_BYTES)) for own, each in sides)
        return self.load_bytes * rows / (outputs + inputs)

    def _copying_cycles(self, problem: Problem) -> float:
        fit, channels = FITS[problem.dtype.bytes], problem.input.size.c
        ragged = (channels % UNIT > 0) / ceil_div(channels, UNIT)
        unfolded_rows = 0 if self.tile_rows else self.tile[1] / self.cluster.rows
        return fit.load_cycles + unfolded_rows * (fit.row_cycles + ragged * fit.ragged_cycles)

    def _multiplying_cycles(self, problem: Problem, held: int, machine: Machine) -> float:
        steps = _steps(problem, self.tile_rows) / self.loads
        cycles = steps * self.groups * max(STEP_CYCLES * machine.wgmma_slowness * held, READ_CYCLES * (1 + held))
        return max(cycles, self._staging_cycles(steps, held)) if problem.dtype.bytes == 4 else cycles

    def _staging_cycles(self, steps: float, held: int) -> float:
        """In 32 bits a slot may wait for shared memory, for the transposing warps, or for a warpgroup's own loads."""
        products = _products(self.math)
        shared = steps * self.groups * READ_CYCLES * (held + self.units) + self.outputs * (1 + products)
        transposing = TRANSPOSE_CYCLES * products * self.outputs / UNIT
        alone = steps * (FRAGMENT_CYCLES * products + STEP_CYCLES * held)
        return max(shared + self.load_bytes / ROW_BYTES, transposing, alone)


def _products(math: Math) -> int:
    return 2 if math is Math.fp32 else 1


def _steps(problem: Problem, tile_rows: int) -> int:
    """The steps of one warpgroup, if one block took all pixels."""
    size, step_pixels = problem.output.size, STEP_BYTES // problem.dtype.bytes
    if tile_rows:
        return size.n * size.z * round_up(size.y, TILE_GRAIN) * round_up(size.x, TILE_WIDTH) // step_pixels
    return round_up(size.n * size.pixels.volume, ROW_BYTES // problem.dtype.bytes) // step_pixels


def weight_gradient_plans(problem: Problem, machine: Machine) -> Iterator[WeightGradientPlan]:
    if problem.form is not Form.weight_gradient or problem.groups > 1 or problem.weight.elements > MAX_COUNT:
        return
    readable = all(
        each.has_vectors(problem.dtype) and in_tma_range(each, problem) for each in (problem.input, problem.output)
    )
    if not readable or not unfolding(problem):
        return
    math, height = Math.of(problem), problem.output.size.y
    plain = (problem.filter[1:], problem.stride[1:], problem.dilation[1:]) == ((3, 3), (1, 1), (1, 1))
    if plain and math is not Math.fp32:
        rows = even_share(height, TILE_GRAIN if math is Math.tf32 else MOST_TILE_ROWS, TILE_GRAIN)
        yield from _plans(problem, machine, FOR_TILES, rows)
    if problem.output.folds("nzyx"):
        for warpgroups in FOR_RUNS[math]:
            yield from _plans(problem, machine, warpgroups, tile_rows=0)


def _promising_plans(problem: Problem, machine: Machine) -> Iterator[WeightGradientPlan]:
    """On a few channels in full fp32, wgmma gains nothing for its coarser corrections. mma.sync's are in TF32."""
    if Math.of(problem) is not Math.fp32 or min(problem.input.size.c, problem.output.size.c) >= WIDE_CHANNELS:
        yield from weight_gradient_plans(problem, machine)


def _plans(problem: Problem, machine: Machine, warpgroups: Warpgroups, tile_rows: int) -> Iterator[WeightGradientPlan]:
    size, weight, math = problem.output.size, problem.weight, Math.of(problem)
    outputs, units, all_units = (
        warpgroups.block_outputs,
        warpgroups.block_units,
        problem.filter.volume * ceil_div(weight.size.c, UNIT),
    )
    spare_units = warpgroups.groups - 1 if warpgroups.share_outputs else 0
    if outputs > round_up(size.c, max(UNIT, warpgroups.outputs // 2)) or units > all_units + spare_units:
        return
    jobs, boxes = ceil_div(size.c, outputs) * ceil_div(all_units, units), UNIT * problem.dtype.bytes // ROW_BYTES
    if tile_rows:
        loads = size.n * size.z * ceil_div(size.y, tile_rows) * ceil_div(size.x, TILE_WIDTH)
        rows = tile_rows * TILE_WIDTH + (tile_rows + HALO) * (TILE_WIDTH + HALO)
        load_bytes, slot_bytes = boxes * rows * ROW_BYTES, boxes * round_up(rows * ROW_BYTES, SWIZZLE_BYTES)
    else:
        loads = ceil_div(size.n * size.pixels.volume, UNIT // boxes)
        load_bytes = (outputs + units * UNIT) * ROW_BYTES
        slot_bytes = (outputs * _products(math) + units * UNIT) * ROW_BYTES
    overhangs = tile_rows > 0 and bool(size.y % TILE_GRAIN or size.x % TILE_WIDTH)
    in_place = weight.has_vectors(problem.dtype) and weight.folds("zyx") and not overhangs
    least = ceil_div(_steps(problem, tile_rows) * _products(math), MAX_STEPS)
    shares = not tile_rows and problem.dtype.bytes == 2
    clusters = Cluster.dividing(ceil_div(all_units, units), ceil_div(size.c, outputs)) if shares else [ALONE]
    for splits, cluster in _grids(jobs, loads, least, clusters, machine):
        slots = min(MOST_SLOTS, (CAPACITY - BARRIER_BYTES) // slot_bytes, ceil_div(loads, splits))
        workspace = 0 if in_place and splits == 1 else splits * (weight.elements + size.c) * 4  # with the bias
        if workspace <= WORKSPACE_SLACK + 2 * sum(operand_bytes(problem)) and jobs * splits <= MAX_COUNT:
            pipeline = Pipeline(0, slot_bytes, slots)
            yield WeightGradientPlan(
                math, *warpgroups, tile_rows, overhangs, splits, pipeline, jobs, loads, load_bytes, workspace, cluster
            )


def _grids(
    jobs: int, loads: int, least: int, clusters: Iterable[Cluster], machine: Machine
) -> Iterator[tuple[int, Cluster]]:
    """The fewest splits that the precision allows, and those that fill half the card or a few whole waves."""
    for cluster in clusters:
        blocks = min(machine.multiprocessors, machine.concurrent_blocks(cluster.ranks))
        first = ceil_div(jobs * least, blocks)
        filling = (int(waves * blocks) // jobs for waves in (0.25, 0.5, 0.75, first, first + 1, first + 2))
        yield from product({min(max(count, least), loads) for count in (least, *filling)}, [cluster])


KERNEL = Kernel(
    "weight_gradient",
    weight_gradient_plans,
    takes="channels_last weight gradients of one group, whose channels fill whole vectors of 16 bytes",
    shortlist=_promising_plans,
)
