"""The plans of the kernel for 1×1 filters, and for transposed ones that are as wide as their stride."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import product

from vggkernels.planner.limits import MAX_COUNT, MAX_STEPS, stores_one_tensor
from vggkernels.planner.machine import RESERVED_SHARED_BYTES, Machine
from vggkernels.planner.plans import ROW_BYTES, Kernel, Math, ceil_div, round_up
from vggkernels.planner.problem import VECTOR_BYTES, Activation, Dtype, Form, Layout, Problem
from vggkernels.planner.sm90.cluster import Cluster
from vggkernels.planner.sm90.single_tap.plan import SingleTapPlan
from vggkernels.planner.sm90.single_tap.tiles import REGISTERS, Access, Tiles
from vggkernels.planner.sm90.tiled.loading import K_STEPS
from vggkernels.planner.sm90.tiled.shared_memory import Pipeline

BARRIER_BYTES, COLUMN_BYTES = 512, 16  # as in csrc/sm90/single_tap_store.cuh
GROUPS = {False: (1, 2, 3), True: (1, 2)}  # by whether it is planar
MOST_SLOTS, LEAST_RESIDENT_SLOTS = 15, 3  # resident weights must leave that many
NARROW_ROWS = (32, 64)  # bytes, for pixels of few channels
MOST_WAVES = 3  # of blocks that have one tile each
FLOAT_BYTES = Dtype.float32.bytes
PROMISING_TILES, PAIR = 6, Cluster(1, 2)
MANY_PIXELS, MANY_CHANNELS = 1024, 16


def single_tap_plans(problem: Problem, machine: Machine) -> Iterator[SingleTapPlan]:
    for tiles in _tilings(problem):
        yield from _plans_of(tiles, _clusters(tiles), machine)


def _promising_plans(problem: Problem, machine: Machine) -> Iterator[SingleTapPlan]:
    """Those of the few tiles that do best in a cluster of two."""

    def time(tiles: Tiles) -> float:
        plans = _plans_of(tiles, [PAIR], machine)
        return min((plan.nanoseconds(problem, machine) for plan in plans), default=math.inf)

    for tiles in sorted(filter(_stores_whole_lines, _tilings(problem)), key=time)[:PROMISING_TILES]:
        yield from _plans_of(tiles, _clusters(tiles), machine)


def is_unrivalled(problem: Problem) -> bool:
    """On such layers no other kernel was timed more than 3% faster, and the others' models promise too much."""
    size, coarse = problem.weight.size, problem.output.elements // problem.output.size.c // problem.filter.volume
    large = coarse >= MANY_PIXELS and min(size.n, size.c) >= MANY_CHANNELS
    return large and any(map(_stores_whole_lines, _tilings(problem)))


def _stores_whole_lines(tiles: Tiles) -> bool:
    """A warp's lanes follow the input's layout. In a result of the other layout, each would touch a line of its own."""
    results = filter(None, (tiles.problem.output, tiles.problem.extras.residual))
    return all((each.stride.c != 1) == tiles.access.planar for each in results)


def _tilings(problem: Problem) -> Iterator[Tiles]:
    if _has_one_tap(problem) and _fits(problem) and (access := _access(problem)):
        yield from (Tiles(problem, access, *each) for each in product(GROUPS[access.planar], _widths(problem)))


def _clusters(tiles: Tiles) -> list[Cluster]:
    """Blocks share only what TMA loads. Any number of walkers can be made even."""
    return Cluster.dividing(1 if tiles.access.planar else tiles.column_tiles, 2)


def _plans_of(tiles: Tiles, clusters: list[Cluster], machine: Machine) -> Iterable[SingleTapPlan]:
    most = min(tiles.resident_blocks(machine), ceil_div(tiles.jobs, machine.multiprocessors) + 1)
    shapes = product(range(1, most + 1), clusters)
    return dict.fromkeys(plan for each in shapes for plan in _plans(tiles, *each, machine))


def _plans(tiles: Tiles, sharing: int, cluster: Cluster, machine: Machine) -> Iterator[SingleTapPlan]:
    """For that many blocks on each multiprocessor."""
    access, problem, across = tiles.access, tiles.problem, cluster.rows
    stage = tiles.pixels * tiles.columns * problem.dtype.bytes
    tail = BARRIER_BYTES + COLUMN_BYTES * tiles.columns + bool(problem.extras.residual) * stage
    room = (machine.shared_bytes + RESERVED_SHARED_BYTES) // sharing - RESERVED_SHARED_BYTES - tail
    inputs, weights = tiles.pixels * access.row_bytes, tiles.weight_rows * ROW_BYTES

    def plan(walkers: int, pipeline: Pipeline, stage_offset: int) -> SingleTapPlan:
        end = max(pipeline.end, stage_offset + stage)
        shape = (Math.of(problem), tiles.groups, tiles.columns, access, cluster, walkers)
        return SingleTapPlan(*shape, pipeline, stage_offset, end, end + tail)

    slots = min(room // (inputs + weights), tiles.chunks, MOST_SLOTS)
    blocks = sharing * machine.concurrent_blocks(cluster.ranks)
    walkers = max(blocks // (tiles.column_tiles * across), 1) * across
    if slots >= min(tiles.chunks, 2) and stage <= room and tiles.pixel_tiles <= MOST_WAVES * walkers:
        yield plan(round_up(tiles.pixel_tiles, across), Pipeline(0, inputs + weights, slots), 0)
    if walkers < tiles.pixel_tiles:
        held = tiles.chunks * weights
        resident = room - stage - held >= LEAST_RESIDENT_SLOTS * inputs
        offset, slot_bytes = (held, inputs) if resident else (0, inputs + weights)
        pipeline = Pipeline(offset, slot_bytes, min((room - stage - offset) // slot_bytes, MOST_SLOTS))
        if pipeline.slots >= 2:
            yield plan(walkers, pipeline, pipeline.end)


def _access(problem: Problem) -> Access | None:
    planar, dtype, weight, taps = problem.input.stride.c != 1, problem.dtype, problem.weight, problem.filter.volume
    readable = dtype is Dtype.float32 if planar else _rows_suit(problem)
    if Math.of(problem) is Math.fp32 or not readable or not _is_matrix(weight, planar):
        return None
    along, row = taps == 1 and weight.has_vectors(dtype), weight.size.c * dtype.bytes
    across = dtype.bytes == 2 and not along
    if across and not weight.swapped().has_vectors(dtype):
        return None
    output, results = problem.output, [each for each in (problem.output, problem.extras.residual) if each]
    vectors = all(taps == 1 and _has_pixel_vectors(each) if planar else each.has_vectors(dtype) for each in results)
    even = output.aligned and not any(each % 2 for each in output.stride[:-1])
    return Access(
        planar,
        weights_across=across,
        packed_bytes=0 if along or across else weight.size.n * taps * round_up(row, ROW_BYTES),
        row_bytes=next((each for each in NARROW_ROWS if row <= each and not planar), ROW_BYTES),
        input_vectors=not _skips_pixels(problem) and _has_pixel_vectors(problem.input),
        output_vectors=vectors,
        output_pairs=planar and problem.filter.x % 2 == 0 and output.stride.x == 1 and even,
        tma_store=vectors and not planar and taps == 1 and output.folds("nzyx"),
    )


def _has_one_tap(problem: Problem) -> bool:
    if problem.form is Form.weight_gradient or problem.groups > 1 or problem.linear or any(problem.padding):
        return False
    inputs, outputs = problem.input.size.pixels, problem.output.size.pixels
    axes = zip(inputs, outputs, problem.filter, problem.stride, problem.dilation, strict=True)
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
    return in_reach and ceil_div(problem.weight.size.c, Math.of(problem).chunk_channels) * K_STEPS <= MAX_STEPS


def _is_matrix(weight: Layout, planar: bool) -> bool:
    """Whether the product's columns lie evenly apart. In channels_last the kernel steps by an output's stride."""
    if planar:
        return weight.folds("nzyx")
    return weight.folds("zyxn") and (weight.size.n > 1 or weight.size.pixels.volume == 1)


def _skips_pixels(problem: Problem) -> bool:
    return problem.form is Form.forward and problem.stride.volume > 1


def _rows_suit(problem: Problem) -> bool:
    return not _skips_pixels(problem) and problem.input.has_vectors(problem.dtype) and problem.input.folds("nzyx")


def _has_pixel_vectors(images: Layout) -> bool:
    lengths = (images.size.pixels.volume, images.stride.n, images.stride.c)
    aligned = images.aligned and not any(each * FLOAT_BYTES % VECTOR_BYTES for each in lengths)
    return aligned and images.folds("zyx") and images.pitch == 1


def _widths(problem: Problem) -> Iterator[int]:
    """The narrowest for each number of tiles."""
    outputs = problem.output.size.c * problem.filter.volume
    widths = sorted(REGISTERS[problem.dtype.bytes], reverse=True)
    yield from {ceil_div(outputs, columns): columns for columns in widths}.values()


KERNEL = Kernel(
    "single_tap",
    single_tap_plans,
    takes="1×1 filters and transposed ones as wide as their stride, without padding, pool, mask or PReLU, in "
    "channels_last or in TF32",
    shortlist=_promising_plans,
)
