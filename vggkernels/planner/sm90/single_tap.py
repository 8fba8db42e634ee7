"""The plans and the cost of the kernel for 1×1 filters, and for transposed ones that are as wide as their stride."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from vggkernels.planner.estimate import (
    DRAM,
    Estimate,
    Level,
)
from vggkernels.planner.limits import MAX_COUNT, MAX_STEPS, stores_one_tensor
from vggkernels.planner.machine import REGISTERS, RESERVED_SHARED_BYTES, Machine
from vggkernels.planner.plans import OCTET, ROW_BYTES, WARP, Kernel, Math, Plan, Settings, ceil_div, round_up
from vggkernels.planner.problem import VECTOR_BYTES, Activation, Dtype, Form, Layout, Problem
from vggkernels.planner.sm90.tiled.shared_memory import Pipeline

# As in csrc/sm90/single_tap.cu.
GROUP_PIXELS, GROUP_THREADS, ACROSS_OUTPUTS, BARRIER_BYTES, CHUNK_STEPS = 64, 128, 64, 512, 4
REGISTERS_BY_WIDTH = {  # first by whether it is planar. Counted in the machine code
    False: {16: 40, 32: 56, 48: 72, 64: 64, 96: 88, 128: 96, 192: 128, 256: 160},
    True: {32: 96, 64: 96, 96: 128, 128: 152, 192: 168},
}
MOST_SLOTS, PRELOADED_CHUNKS = 12, 4  # the latter for each block
FLOAT_BYTES = Dtype.float32.bytes


@dataclass(frozen=True)
class SingleTapPlan(Plan):
    math: Math
    groups: int
    columns: int
    planar: bool
    weights_across: bool
    input_vectors: bool
    output_vectors: bool
    preloaded_chunks: int
    pipeline: Pipeline
    barrier_offset: int
    shared_bytes: int
    debug: int = 0
    kernel = "single_tap"

    @property
    def settings(self) -> Settings:
        return Settings((self.groups * GROUP_PIXELS, self.columns), self.pipeline.slots)

    def __str__(self) -> str:
        tile = f"{self.groups * GROUP_PIXELS} pixels by {self.columns} channels"
        return f"single tap {self.math.name} ({tile}, {self.pipeline.slots} slots)"

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        return Estimate(1e9, {DRAM: 1}, 1, Level(0, 0), Level(0, 0), Level(0, 0), 0)


def single_tap_plans(problem: Problem, machine: Machine) -> Iterator[SingleTapPlan]:
    math, planar, dtype, weight = Math.of(problem), problem.input.stride.c != 1, problem.dtype, problem.weight
    if not (_has_one_tap(problem) and _fits(problem) and math is not Math.fp32):
        return
    across = not weight.has_vectors(dtype)
    readable = _planes_suit(problem) if planar else _rows_suit(problem)
    if not readable or (across and not (dtype.bytes == 2 and _swapped(weight).has_vectors(dtype))):
        return
    results = [each for each in (problem.output, problem.extras.residual) if each]
    input_vectors = problem.stride.volume == 1 and _has_pixel_vectors(problem.input)
    output_vectors = all(_has_pixel_vectors(each) if planar else each.has_vectors(dtype) for each in results)
    chunks = ceil_div(weight.size.c, math.chunk_channels)
    for groups, columns in product((1, 2), _widths(weight.size.n, planar)):
        pixels = groups * GROUP_PIXELS
        tiles = ceil_div(_pixels(problem), pixels)
        slot_bytes = (pixels + round_up(columns, ACROSS_OUTPUTS if across else OCTET)) * ROW_BYTES
        stage_bytes = FLOAT_BYTES * (pixels * columns * 5 // 4 if planar else pixels * (columns + OCTET))
        residual_bytes = bool(problem.extras.residual) * output_vectors * pixels * columns * dtype.bytes
        other_bytes = BARRIER_BYTES + 2 * FLOAT_BYTES * columns + residual_bytes
        most = min(
            _most_resident(groups, columns, planar),
            ceil_div(_blocks(problem, pixels, columns), machine.multiprocessors) + 1,
        )
        shares = (
            (machine.shared_bytes + RESERVED_SHARED_BYTES) // resident - RESERVED_SHARED_BYTES
            for resident in range(1, most + 1)
        )
        for slots in {min((share - other_bytes) // slot_bytes, chunks, MOST_SLOTS) for share in shares}:
            offset = max(slots * slot_bytes, stage_bytes)
            if slots >= min(chunks, 2) and offset + other_bytes <= machine.shared_bytes:
                access = (planar, across, input_vectors, output_vectors, min(chunks, PRELOADED_CHUNKS * tiles))
                yield SingleTapPlan(
                    math, groups, columns, *access, Pipeline(0, slot_bytes, slots), offset, offset + other_bytes
                )


def _has_one_tap(problem: Problem) -> bool:
    if problem.form is Form.weight_gradient or problem.groups > 1 or problem.linear or any(problem.padding):
        return False
    axes = list(
        zip(
            problem.input.size.pixels,
            problem.output.size.pixels,
            problem.filter,
            problem.stride,
            problem.dilation,
            strict=True,
        )
    )
    if problem.form is Form.transposed:
        return all(
            fine == coarse * taps and stride == taps and (dilation == 1 or taps == 1)
            for coarse, fine, taps, stride, dilation in axes
        )
    return all(taps == 1 and coarse == ceil_div(fine, stride) for fine, coarse, taps, stride, _ in axes)


def _fits(problem: Problem) -> bool:
    """Its epilogue is one that the kernel has, its sums are short enough, and its offsets fit into 32 bits."""
    extras, step = problem.extras, max(problem.stride)
    if not stores_one_tensor(problem) or extras.wide or problem.activation is Activation.prelu:
        return False
    tensors = [each for each in (problem.input, problem.output, extras.residual, problem.weight) if each]
    in_reach = all(max(each.span, each.elements) * step < MAX_COUNT and min(each.stride) >= 0 for each in tensors)
    return in_reach and ceil_div(problem.weight.size.c, Math.of(problem).chunk_channels) * CHUNK_STEPS <= MAX_STEPS


def _rows_suit(problem: Problem) -> bool:
    strided = problem.form is Form.forward and problem.stride.volume > 1
    return not strided and problem.input.has_vectors(problem.dtype) and problem.input.folds("nzyx")


def _planes_suit(problem: Problem) -> bool:
    return problem.dtype is Dtype.float32 and problem.filter.volume == 1


def _has_pixel_vectors(images: Layout) -> bool:
    lengths = (images.size.pixels.volume, images.stride.n, images.stride.c)
    aligned = images.aligned and not any(each * FLOAT_BYTES % VECTOR_BYTES for each in lengths)
    return aligned and images.folds("zyx") and images.pitch == 1


def _swapped(weight: Layout) -> Layout:
    size, stride = weight.size, weight.stride
    return weight._replace(size=size._replace(n=size.c, c=size.n), stride=stride._replace(n=stride.c, c=stride.n))


def _widths(outputs: int, planar: bool) -> Iterator[int]:
    """The narrowest for each number of tiles."""
    widths = sorted(REGISTERS_BY_WIDTH[planar], reverse=True)
    yield from {ceil_div(outputs, columns): columns for columns in widths}.values()


def _pixels(problem: Problem) -> int:
    coarse = problem.input if problem.form is Form.transposed else problem.output
    return coarse.size.n * coarse.size.pixels.volume


def _blocks(problem: Problem, pixels: int, columns: int) -> int:
    return ceil_div(_pixels(problem), pixels) * ceil_div(problem.output.size.c, columns) * problem.filter.volume


def _most_resident(groups: int, columns: int, planar: bool) -> int:
    return REGISTERS // ((groups * GROUP_THREADS + WARP) * REGISTERS_BY_WIDTH[planar][columns])


KERNEL = Kernel(
    "single_tap",
    single_tap_plans,
    takes="1×1 filters and transposed ones as wide as their stride, without padding, pool, mask or PReLU, in "
    "channels_last or in TF32",
)
