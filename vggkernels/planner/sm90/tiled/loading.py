"""The ways in which a problem's operands can reach the tiled kernel's shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from math import gcd
from typing import NamedTuple

from vggkernels.planner.limits import MAX_COUNT, packed_weight_limit
from vggkernels.planner.plans import ROW_BYTES, Math, ceil_div
from vggkernels.planner.problem import Form, Layout, Pair, Problem
from vggkernels.planner.sm90.tiled.unfolding import MAX_STRIDE, unfolding

FEW_WARPS, MANY_WARPS = 3, 7  # that load the input
GATHER_CHANNELS = 4
INPUT_MASK_CHANNELS = 16  # in a word of a mask
K_STEPS = 4  # wgmmas across one row
MAX_BOXES, MAX_BOX_TAPS = 12, 50
MAX_TMA_STRIDE_BYTES = 2**40
MAX_PACKED_INPUT_BYTES = 16 * 2**20  # a copy this small stays in L2


class Loader(Enum):
    tma = 0
    planes = 1
    quads = 2
    gather = 3
    transpose = 4
    im2col = 5

    @property
    def copies(self) -> bool:
        """Whether TMA fills the input's slots as they are, with no warps that convert."""
        return self in (Loader.tma, Loader.im2col)


class Loading(NamedTuple):
    """How the operands reach shared memory."""

    loader: Loader
    input_warps: int
    pack_input: bool
    pack_weight: bool
    weights_across: bool
    chunks: int
    last_steps: int
    taps: int  # that the main loop walks for each chunk; an average, if a transposed layer has several phases
    packed_input_offset: int
    workspace_bytes: int
    input_mask: Pair = Pair(0, 0)


def is_flat(problem: Problem) -> bool:
    """Whether the layer is 2-D and has a stride of 1."""
    flat = (problem.input.size.z, problem.output.size.z, problem.filter.z, problem.padding.z) == (1, 1, 1, 0)
    return flat and problem.stride.volume == 1


def sharing(problem: Problem) -> tuple[int, Pair]:
    """How many boxes of input serve all taps, and the rows and columns that each has beyond its tile."""
    loads, halo = problem.filter.z, []
    for taps, stride, dilation in zip(problem.filter[1:], problem.stride[1:], problem.dilation[1:], strict=True):
        period = stride // gcd(stride, dilation)
        loads *= min(period, taps)
        halo.append((taps - 1) // period * period * dilation // stride)
    return loads, Pair(*halo)


def has_boxes(problem: Problem) -> bool:
    phased = problem.form is Form.transposed and problem.stride.volume > 1
    fits = problem.filter.volume <= MAX_BOX_TAPS and sharing(problem)[0] <= MAX_BOXES
    return fits and not phased and max(problem.stride) <= MAX_STRIDE


def is_vgg_like(problem: Problem) -> bool:
    """Whether it is a linear layer, or a 3×3 filter of stride 1."""
    return problem.linear or (is_flat(problem) and (problem.filter, problem.dilation[1:]) == ((1, 3, 3), (1, 1)))


def in_tma_range(layout: Layout, problem: Problem) -> bool:
    steps = [step for count, step in zip(layout.size, layout.stride, strict=True) if count > 1]
    return all(0 < step * problem.dtype.bytes < MAX_TMA_STRIDE_BYTES for step in steps)


def tma_reads(layout: Layout, problem: Problem) -> bool:
    whole = Math.of(problem) is not Math.fp32
    return whole and layout.has_vectors(problem.dtype) and in_tma_range(layout, problem)


def _weight_routes(problem: Problem, loader: Loader) -> Iterator[tuple[bool, bool]]:
    """For each way to load the weights: whether they are packed first, and whether their rows run along the outputs."""
    weight = problem.weight
    in_place = loader is not Loader.gather and weight.folds("zyx")
    if in_place and tma_reads(weight, problem):
        yield False, False
        return
    if in_place and problem.dtype.bytes == 2 and tma_reads(weight.swapped(), problem):
        yield False, True
        if weight.size.c > Math.fp16.chunk_channels // 2:  # otherwise packing halves the products
            return
    if weight.folds("zy"):
        yield True, False


def _loadings(problem: Problem, loader: Loader, warps: int, pack_input: bool = False) -> Iterator[Loading]:
    channels, taps, math = problem.input.size.c, problem.filter.volume, Math.of(problem)
    if loader is Loader.gather:
        channels, taps = taps * GATHER_CHANNELS, 1
    chunks = ceil_div(channels, math.chunk_channels)
    last_steps = max(ceil_div((channels - 1) % math.chunk_channels + 1, math.chunk_channels // K_STEPS), 2)
    last_steps += last_steps == 3 and problem.dtype.bytes > 1
    input_bytes = pack_input * problem.input.elements // problem.input.size.c * chunks * ROW_BYTES
    job_taps = ceil_div(taps, problem.stride.volume) if problem.form is Form.transposed else taps
    for packed, across in _weight_routes(problem, loader):
        weight_bytes = packed * problem.weight.size.n * taps * chunks * ROW_BYTES
        if weight_bytes <= packed_weight_limit(problem) and input_bytes <= _packed_input_limit(problem):
            sizes = (chunks, K_STEPS if across else last_steps, job_taps, weight_bytes, weight_bytes + input_bytes)
            yield Loading(loader, warps, pack_input, packed, across, *sizes)


def _packed_input_limit(problem: Problem) -> int:
    """A VGG-like layer's loading warps convert a large input. Other layers may copy theirs, if padding adds little."""
    copy = 0 if is_vgg_like(problem) and not problem.mixed else 3 * problem.input.elements * problem.dtype.bytes
    return min(MAX_PACKED_INPUT_BYTES + copy, MAX_COUNT * ROW_BYTES)


def _box_loadings(problem: Problem) -> Iterator[Loading]:
    few_channels = problem.input.size.c <= GATHER_CHANNELS and problem.form is Form.forward
    if few_channels and is_vgg_like(problem) and not problem.linear:
        yield from _loadings(problem, Loader.gather, MANY_WARPS)
    elif tma_reads(problem.input, problem):
        yield from _loadings(problem, Loader.tma, FEW_WARPS)
    elif problem.input.folds("zy"):
        yield from _loadings(problem, Loader.tma, FEW_WARPS, pack_input=True)
        if not is_flat(problem):
            return
        if problem.input.has_aligned_rows(problem.dtype) and in_tma_range(problem.input, problem):
            yield from _loadings(problem, Loader.transpose, FEW_WARPS)
        quads = Math.of(problem) is Math.fp32 and problem.input.has_vectors(problem.dtype)
        for warps in (FEW_WARPS, MANY_WARPS):
            yield from _loadings(problem, Loader.quads if quads else Loader.planes, warps)


def _masked_loadings(problem: Problem, input_mask: Pair) -> Iterator[Loading]:
    if is_flat(problem) and has_boxes(problem) and problem.input.size.c % INPUT_MASK_CHANNELS == 0:
        loader = Loader.quads if problem.input.has_vectors(problem.dtype) else Loader.planes
        for warps in (FEW_WARPS, MANY_WARPS):
            yield from (loading._replace(input_mask=input_mask) for loading in _loadings(problem, loader, warps))


def _mixed_loadings(problem: Problem) -> Iterator[Loading]:
    """The mixed variant has no loading warps. From bf16 it makes only bf16."""
    math, results, in_place = Math.of(problem), problem.output_dtype, tma_reads(problem.input, problem)
    if math is Math.fp32 or problem.extras.wide or (math is Math.bf16 and results is not problem.dtype):
        return
    if in_place or (problem.input.folds("zy") and not problem.indexed and not problem.extras.second):
        if has_boxes(problem) and (not problem.extras.second or tma_reads(problem.extras.second, problem)):
            yield from _loadings(problem, Loader.tma, FEW_WARPS, pack_input=not in_place)
        if _unfolds(problem) and not problem.indexed and not problem.extras.second:
            yield from _loadings(problem, Loader.im2col, FEW_WARPS, pack_input=not in_place)


def _unfolds(problem: Problem) -> bool:
    return problem.pool == 1 and not problem.linear and unfolding(problem) is not None


def loadings(problem: Problem) -> Iterator[Loading]:
    if problem.mixed:
        yield from _mixed_loadings(problem)
        return
    if problem.input_mask:
        yield from _masked_loadings(problem, problem.input_mask)
        return
    if problem.extras.second:
        if has_boxes(problem) and all(tma_reads(each, problem) for each in (problem.input, problem.extras.second)):
            yield from _loadings(problem, Loader.tma, FEW_WARPS)
        return
    if has_boxes(problem):
        yield from _box_loadings(problem)
    if _unfolds(problem):
        in_place = tma_reads(problem.input, problem)
        if in_place or problem.input.folds("zy"):
            yield from _loadings(problem, Loader.im2col, FEW_WARPS, pack_input=not in_place)
