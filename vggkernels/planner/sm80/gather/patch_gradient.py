"""The plans and the costs of the weight gradients of stems and of narrow groups."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from vggkernels.planner.estimate import LINE_BYTES, Estimate
from vggkernels.planner.limits import MAX_STEPS
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import WARP, Math, Plan, Settings, ceil_div
from vggkernels.planner.problem import VECTOR_BYTES, Form, Problem, Triple
from vggkernels.planner.sm80 import SIDE, SLICE_BYTES
from vggkernels.planner.sm80.gather.band import BAND_CHANNELS, band_fill, band_load_mode, band_pitch, has_bands
from vggkernels.planner.sm80.gather.cost import Work, instructions_per_fragment, launch_estimate, parts_ns, run_waste
from vggkernels.planner.sm80.gather.limits import workspace_limit
from vggkernels.planner.sm80.gather.product import LoadMode
from vggkernels.planner.sm80.gather.shapes import SITE_BYTES, THREADS, WARPS
from vggkernels.planner.sm80.gather.stem import thin_bytes, thin_fill, thin_units
from vggkernels.planner.sm80.gather.tiling import FEW_CHANNELS, Tile, patch_of, tiles_of, walkers

STEM, BAND = "gather_stem_gradient", "gather_band_gradient"
REGISTERS, SHEAF, BLOCK_TAPS = 128, 32, 12  # as in csrc/sm80/gather/stem_gradient.cu and band_gradient.cu
BLOCK_INSTRUCTIONS, TILE_INSTRUCTIONS = 800, 250  # of one warp
BLOCK_NS, TILE_NS = 2000, 330


@dataclass(frozen=True)
class PatchGradientPlan(Plan):
    kernel: str
    math: Math
    channels: int
    tile: Triple
    images: int
    tap_sets: int
    split_k: int
    input: LoadMode
    other: LoadMode
    shared_bytes: int
    workspace_bytes: int = 0

    @property
    def settings(self) -> Settings:
        return Settings(self.tile, split_k=self.split_k)

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        tile, size, output = Tile(self.images, self.tile), problem.dtype.bytes, problem.output.size
        patch, slices = patch_of(tile, problem), ceil_div(tile.pixels * size, SLICE_BYTES)
        if self.kernel == STEM:
            fill, each_slice = thin_fill(patch, problem, machine), self._stem_slice(problem)
        else:
            fill, each_slice = band_fill(patch, self.input, size, machine), self._band_slice(problem)
        moved = tile.pixels * self.channels * size
        loads = THREADS * self.channels / WARP / (1 if self.other.by_element else VECTOR_BYTES // size)
        waiting = machine.dram_latency_ns * self.channels / 16 * (self.other.by_element and size == 2)
        own = Work(WARPS * TILE_INSTRUCTIONS + 8 * loads, 0, 6 * loads + moved / LINE_BYTES, moved, TILE_NS + waiting)
        tiles = ceil_div(tile.count_in(output.n, output.pixels), self.split_k)
        sets = self.tap_sets * ceil_div(output.c, self.channels)
        results = problem.weight.elements / sets
        block = Work(WARPS * BLOCK_INSTRUCTIONS + results, 0, results / 4, 4 * results, BLOCK_NS)
        work = block.and_then(own.and_then(fill).and_then(each_slice, slices), tiles)
        resident = machine.resident_blocks(THREADS, REGISTERS, self.shared_bytes)
        passes = parts_ns(problem.weight.elements, self.split_k, machine) * (self.split_k > 1)
        waste = run_waste(problem.output, self.tile.x, problem)
        return launch_estimate(work, sets * self.split_k, resident, self.shared_bytes, passes, problem, machine, waste)

    def _stem_slice(self, problem: Problem) -> Work:
        sheaves, fragments = ceil_div(_sheaves(problem), self.tap_sets), self.channels // SIDE
        instructions = 30 + fragments * (4 + instructions_per_fragment(self.math))
        return Work(
            sheaves * instructions, sheaves * fragments * 4, sheaves * (14 + 4 * fragments), 0, 50 / (WARPS // sheaves)
        )

    def _band_slice(self, problem: Problem) -> Work:
        taps, halves = min(problem.filter.volume, BLOCK_TAPS), ceil_div(problem.weight.size.c, SIDE)
        fragments = 2 * taps + WARPS * halves
        instructions = fragments * (4 + instructions_per_fragment(self.math)) + 4 * taps * halves
        return Work(instructions, 4 * taps * halves, fragments * (7 if problem.stride.x > 1 else 5), 0, 30)

    def __str__(self) -> str:
        notes = [
            f"{Tile(self.images, self.tile)} pixels by {self.channels} channels",
            *[f"{self.tap_sets} sets of taps"] * (self.tap_sets > 1),
            *[f"split-K {self.split_k}"] * (self.split_k > 1),
        ]
        return f"{'stem' if self.kernel == STEM else 'band'} weight gradient {self.math.name} ({', '.join(notes)})"


def patch_gradient_plans(problem: Problem, machine: Machine) -> Iterator[PatchGradientPlan]:
    if problem.form is not Form.weight_gradient or Math.of(problem) is Math.fp32:
        return
    if has_bands(problem):
        kernel, widths, tap_sets = BAND, [BAND_CHANNELS], {ceil_div(problem.filter.volume, BLOCK_TAPS)}
    elif problem.groups == 1 and problem.input.size.c <= FEW_CHANNELS:
        kernel, widths = STEM, [32, 64][: 1 + (problem.output.size.c > 32)]
        tap_sets = {ceil_div(_sheaves(problem), most) for most in (WARPS, WARPS // 2)}
    else:
        return
    tiles = tiles_of(problem.output.size.n, problem.output.size.pixels, (THREADS, THREADS // 2)[: 1 + (kernel == BAND)])
    plans = (_plan(problem, machine, kernel, *choice) for choice in product(widths, tiles, sorted(tap_sets), (1, 2)))
    for plan in dict.fromkeys(plans):
        if plan.shared_bytes <= machine.shared_bytes and plan.workspace_bytes <= workspace_limit(problem):
            yield plan


def _plan(
    problem: Problem, machine: Machine, kernel: str, channels: int, tile: Tile, tap_sets: int, resident: int
) -> PatchGradientPlan:
    size, output, patch = problem.dtype.bytes, problem.output.size, patch_of(tile, problem)
    shared_bytes = THREADS * (SITE_BYTES + 4 + (channels + 8) * size) + channels * SITE_BYTES
    if kernel == STEM:
        shared_bytes = max(shared_bytes + thin_bytes(patch, problem), WARPS * channels * (SHEAF + 1) * 4)
    else:
        shared_bytes += (patch + 1) * band_pitch(problem)
    resident = min(resident, machine.resident_blocks(THREADS, REGISTERS, shared_bytes))
    count = tile.count_in(output.n, output.pixels)
    least = ceil_div(count, MAX_STEPS * SLICE_BYTES // (THREADS * size))
    splits = max(least, walkers(count, tap_sets * ceil_div(output.c, channels), resident, machine))
    load_modes = band_load_mode(problem.input, problem), band_load_mode(problem.output, problem)
    workspace = 4 * problem.weight.elements * splits * (splits > 1)
    return PatchGradientPlan(
        kernel,
        Math.of(problem),
        channels,
        tile.box,
        tile.images,
        tap_sets,
        splits,
        *load_modes,
        shared_bytes,
        workspace,
    )


def _sheaves(problem: Problem) -> int:
    return ceil_div(thin_units(problem), SHEAF // FEW_CHANNELS if problem.dtype.bytes == 2 else SHEAF)
