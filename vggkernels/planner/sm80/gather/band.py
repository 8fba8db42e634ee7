"""The plans and the cost of the kernel for narrow groups."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from vggkernels.planner.estimate import LINE_BYTES, Estimate
from vggkernels.planner.limits import MAX_COUNT
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import WARP, Math, Plan, Settings, ceil_div
from vggkernels.planner.problem import VECTOR_BYTES, Form, Layout, Problem, Triple
from vggkernels.planner.sm80 import SIDE, SLICE_BYTES
from vggkernels.planner.sm80.gather.cost import Work, launch_estimate, memory_ns, run_waste
from vggkernels.planner.sm80.gather.product import LoadMode, phases_of
from vggkernels.planner.sm80.gather.shapes import CHANNEL_BYTES, SITE_BYTES, THREADS, WARPS
from vggkernels.planner.sm80.gather.tiling import Tile, patch_of, tiles_of

# As in csrc/sm80/gather/band.cu.
BAND_CHANNELS, WIDTHS, MOST_TAPS, MOST_PHASES = 32, (4, 8, 16, 32), 64, 16
STAGE_BYTES = WARP * (4 * BAND_CHANNELS + VECTOR_BYTES + SITE_BYTES)
# Instructions of one warp.
BLOCK_INSTRUCTIONS, ITEM_INSTRUCTIONS, UNIT_INSTRUCTIONS, PIXEL_INSTRUCTIONS = 160, 750, 70, 110
COPY_INSTRUCTIONS = 10  # for each byte of an element
BLOCK_NS, ITEM_NS, TAP_NS = 400, 650, 55


@dataclass(frozen=True)
class BandPlan(Plan):
    math: Math
    tile: Triple
    images: int
    input: LoadMode
    other: LoadMode
    shared_bytes: int
    kernel = "gather_band"

    @property
    def settings(self) -> Settings:
        return Settings(self.tile)

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        tile, size, width = Tile(self.images, self.tile), problem.dtype.bytes, problem.weight.size.c
        phases, taps = phases_of(problem).volume, problem.filter.volume
        loads = ceil_div(tile.pixels, WARP)
        slices, group_bytes = BAND_CHANNELS * size // SLICE_BYTES, width * size
        products = WARP // SIDE * slices * max(width // 8, SLICE_BYTES // group_bytes)
        conflicts = 2 if problem.stride.x % 2 == 0 and phases == 1 else 1
        tap = Work(
            10 + 2 * slices * (9 if size == 4 else 1) + products * (4 if group_bytes < SLICE_BYTES else 2),
            products,
            8 * slices * conflicts + products,
            0,
            0,
        )
        stored = tile.pixels * phases * BAND_CHANNELS * problem.output_dtype.bytes
        units = taps * group_bytes // 8
        own = Work(
            WARPS * BLOCK_INSTRUCTIONS + units * UNIT_INSTRUCTIONS + loads * phases * ITEM_INSTRUCTIONS,
            0,
            30 * units + 200 * loads * phases,
            stored + units * WARP * 8,
            BLOCK_NS + ceil_div(loads * phases, WARPS) * (ITEM_NS + TAP_NS * taps / phases) + machine.dram_latency_ns,
        )
        work = own.and_then(tap, loads * taps).and_then(band_fill(_patch(tile, problem), self.input, size, machine))
        resident = machine.resident_blocks(THREADS, 128 if width == 4 else 80, self.shared_bytes)
        waste = run_waste(problem.output, self.tile.x, problem) ** phases_of(problem).x ** 2
        return launch_estimate(work, _blocks(tile, problem), resident, self.shared_bytes, 0, problem, machine, waste)

    def __str__(self) -> str:
        return f"band {self.math.name} ({Tile(self.images, self.tile)} pixels, input {self.input.name})"


def has_bands(problem: Problem) -> bool:
    square = problem.input.size.c == problem.output.size.c and problem.weight.size.c in WIDTHS
    return square and problem.groups > 1 and Math.of(problem) is not Math.fp32


def band_load_mode(layout: Layout, problem: Problem) -> LoadMode:
    return (
        LoadMode.vectors
        if layout.has_vectors(problem.dtype)
        else LoadMode.across
        if layout.stride.c == 1
        else LoadMode.down
    )


def band_pitch(problem: Problem) -> int:
    return BAND_CHANNELS * problem.dtype.bytes + VECTOR_BYTES


def band_fill(pixels: int, load_mode: LoadMode, size: int, machine: Machine) -> Work:
    """The work of loading a patch."""
    loads, moved = pixels / WARP, pixels * BAND_CHANNELS * size
    if load_mode is LoadMode.vectors:
        return Work(
            loads * (PIXEL_INSTRUCTIONS + size * COPY_INSTRUCTIONS),
            0,
            6 * moved / LINE_BYTES,
            moved,
            memory_ns(machine),
        )
    lines = WARP if load_mode is LoadMode.across else 4
    waiting = ceil_div(pixels, THREADS) * memory_ns(machine)
    return Work(
        loads * (PIXEL_INSTRUCTIONS + 5 * BAND_CHANNELS), 0, loads * BAND_CHANNELS * lines, 1.3 * moved, waiting
    )


def band_plans(problem: Problem, machine: Machine) -> Iterator[BandPlan]:
    fits = problem.filter.volume <= MOST_TAPS and phases_of(problem).volume <= MOST_PHASES
    if problem.form is Form.weight_gradient or not has_bands(problem) or not fits:
        return
    group_bytes, weight = problem.weight.size.c * problem.dtype.bytes, problem.weight.stride
    weights = problem.filter.volume * BAND_CHANNELS * (group_bytes + VECTOR_BYTES * (group_bytes > VECTOR_BYTES))
    load_modes = (
        band_load_mode(problem.input, problem),
        LoadMode.down if abs(weight.n) < abs(weight.c) else LoadMode.across,
    )
    for tile in tiles_of(problem.output.size.n, _image(problem), (2 * THREADS, THREADS, THREADS // 2, THREADS // 4)):
        stages = min(WARPS, ceil_div(tile.pixels, WARP) * phases_of(problem).volume) * STAGE_BYTES
        shared_bytes = BAND_CHANNELS * CHANNEL_BYTES + weights + _patch(tile, problem) * band_pitch(problem) + stages
        if shared_bytes <= machine.shared_bytes and _blocks(tile, problem) <= MAX_COUNT:
            yield BandPlan(Math.of(problem), tile.box, tile.images, *load_modes, shared_bytes)


def _image(problem: Problem) -> Triple:
    return Triple(*map(ceil_div, problem.output.size.pixels, phases_of(problem)))


def _blocks(tile: Tile, problem: Problem) -> int:
    return tile.count_in(problem.output.size.n, _image(problem)) * ceil_div(problem.output.size.c, BAND_CHANNELS)


def _patch(tile: Tile, problem: Problem) -> int:
    if problem.form is Form.forward:
        return patch_of(tile, problem)
    axes = zip(tile.box, problem.stride, problem.padding, problem.filter, problem.dilation, strict=True)
    sides = (side + ((taps - 1) * gap - pad) // step + ceil_div(pad, step) for side, step, pad, taps, gap in axes)
    return tile.images * Triple(*sides).volume
