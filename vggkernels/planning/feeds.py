"""The ways in which a problem's operands can reach the tiled kernel's shared memory."""

from __future__ import annotations

from collections.abc import Iterator

from vggkernels.planning.limits import packed_weight_limit
from vggkernels.planning.plans import ROW_BYTES, Feed, Loader, Math, ceil_div
from vggkernels.planning.problem import Layout, Problem

FEW_WARPS, MANY_WARPS = 3, 7
GATHER_CHANNELS = 4
K_STEPS = 4  # wgmmas across one row
MAX_TMA_STRIDE_BYTES = 2**40
MAX_PACKED_INPUT_BYTES = 16 * 2**20  # a copy this small stays in L2


def _in_tma_range(layout: Layout, problem: Problem) -> bool:
    steps = [step for count, step in zip(layout.size, layout.stride, strict=True) if count > 1]
    return all(0 < step * problem.dtype.bytes < MAX_TMA_STRIDE_BYTES for step in steps)


def _tma_reads(layout: Layout, problem: Problem, math: Math) -> bool:
    return math is not Math.fp32 and layout.has_vectors(problem.dtype) and _in_tma_range(layout, problem)


def _feed(problem: Problem, math: Math, loader: Loader, warps: int, pack_input: bool = False) -> Feed:
    channels, taps = problem.input.size.c, problem.filter.y * problem.filter.x
    if loader is Loader.gather:
        channels, taps = taps * GATHER_CHANNELS, 1
    chunks = ceil_div(channels, math.chunk_channels)
    half_empty = chunks * math.chunk_channels - channels >= math.chunk_channels // 2
    pack_weight = loader is Loader.gather or not _tma_reads(problem.weight, problem, math)
    weight_bytes = pack_weight * problem.weight.size.n * taps * chunks * ROW_BYTES
    input_bytes = pack_input * problem.input.elements // problem.input.size.c * chunks * ROW_BYTES
    return Feed(
        loader, warps, pack_input, pack_weight, chunks, half_empty, taps, weight_bytes, weight_bytes + input_bytes
    )


def _all_feeds(problem: Problem, math: Math) -> Iterator[Feed]:
    if problem.input.size.c <= GATHER_CHANNELS and problem.filter == (1, 3, 3):
        yield _feed(problem, math, Loader.gather, MANY_WARPS)
    elif _tma_reads(problem.input, problem, math):
        yield _feed(problem, math, Loader.tma, FEW_WARPS)
    else:
        yield _feed(problem, math, Loader.tma, FEW_WARPS, pack_input=True)
        if problem.input.has_aligned_rows(problem.dtype) and _in_tma_range(problem.input, problem):
            yield _feed(problem, math, Loader.transpose, FEW_WARPS)
        loader = Loader.quads if math is Math.fp32 and problem.input.has_vectors(problem.dtype) else Loader.planes
        yield _feed(problem, math, loader, FEW_WARPS)
        yield _feed(problem, math, loader, MANY_WARPS)


def feeds(problem: Problem, math: Math) -> Iterator[Feed]:
    """Those whose workspace stays within twice the weights plus 32 MB."""
    weight_limit = packed_weight_limit(problem)
    for feed in _all_feeds(problem, math):
        weight_bytes = feed.packed_input_offset
        if weight_bytes <= weight_limit and feed.workspace_bytes - weight_bytes <= MAX_PACKED_INPUT_BYTES:
            yield feed
