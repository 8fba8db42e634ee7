"""The plans of the pass that applies an epilogue to sums that are already in memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import WARP, Plan, ceil_div
from vggkernels.planner.problem import Dims, Dtype, Layout, Mask, Problem
from vggkernels.planner.simt.thread_group import (
    MOST_INDEX,
    MOST_THREADS,
    QUAD,
    TILE_PIXELS,
    ThreadGroup,
    evened,
    has_quads,
    image_span,
)

STRIP = TILE_PIXELS // 2
MIXED_LANES = 8  # with four quads to a warp, both layouts then fill their sectors
# Long blocks leave a tail, and drift apart in DRAM. Only sums, which each block must add up, make up for that.
ROUNDS, ROUNDS_WITH_SUMS = 2, 8
PLANAR_WINDOW_QUADS = 8  # more planes at once would leave each in short pieces
BLOCKS_PER_SM = 2


class Access(Enum):
    elements = 0
    channels = 1
    pixels = 2


class View(NamedTuple):
    stride: Dims = Dims(0, 0, 0, 0, 0)
    access: Access = Access.elements


@dataclass(frozen=True)
class DirectPointwisePlan(Plan):
    """Element by element: for float64, and for what the tiles' indices cannot count."""

    float_input: bool
    channel_sums: bool
    kernel = "direct_pointwise"

    def __str__(self) -> str:
        return self.kernel.replace("_", " ") + " with channel sums" * self.channel_sums


@dataclass(frozen=True)
class PointwisePlan(DirectPointwisePlan):
    threads: ThreadGroup
    items: int
    size: Dims
    input: View
    output: View
    residual: View
    kept: View
    mask_stride: Dims
    kernel = "pointwise"

    @property
    def workspace_bytes(self) -> int:
        return self.threads.shares(self.items) * self.size.c * Dtype.float32.bytes * self.channel_sums


def pointwise_plan(problem: Problem, machine: Machine | None, *, float_input: bool, channel_sums: bool) -> Plan:
    """`problem.input` holds the sums. With `channel_sums`, the call's bias receives each output channel's sum."""
    extras = problem.extras
    named = {"input": problem.input, "output": problem.output, "residual": extras.residual, "kept": extras.kept}
    tensors = {name: tensor for name, tensor in named.items() if tensor}
    pooled = "input" if extras.mask is Mask.unpool else "output" if problem.pool > 1 else None
    size = problem.output.size
    if pooled == "output":
        size = extras.kept.size if extras.kept else size._replace(y=2 * size.y, x=2 * size.x)
    if extras.mask is not Mask.none:
        tensors["mask"] = _mask_layout(tensors["output" if pooled == "input" else "input"].size)
    countable = all(tensor.elements and image_span(tensor, 2 * STRIP) < MOST_INDEX for tensor in tensors.values())
    if problem.dtype is Dtype.float64 or problem.pool > 2 or not countable:
        return DirectPointwisePlan(float_input, channel_sums)
    if not pooled:
        size, tensors = _merged(size, tensors)

    mask = tensors.pop("mask", None)
    planar = [tensor.stride.x == 1 and tensor.stride.c != 1 for tensor in tensors.values() if any(tensor.stride)]
    adjacent = 1
    if any(planar):
        most = WARP if all(planar) and not mask else MIXED_LANES
        adjacent = most if pooled else min(most, 1 << (ceil_div(size.x, TILE_PIXELS) - 1).bit_length())
    row_items = ceil_div(size.x, STRIP) if pooled else ceil_div(size.x, TILE_PIXELS * adjacent) * adjacent
    items = size.n * size.z * ceil_div(size.y, 2 if pooled else 1) * row_items
    if items * size.c >= MOST_INDEX * QUAD:
        return DirectPointwisePlan(float_input, channel_sums)
    views = [_view(tensors[name], size.x, name == pooled) if name in tensors else View() for name in named]
    threads = _thread_group(size.c, items, adjacent, machine, windows=bool(pooled), sums=channel_sums)
    input, output, residual, kept = views
    mask_stride = mask.stride if mask else View().stride
    return PointwisePlan(float_input, channel_sums, threads, items, size, input, output, residual, kept, mask_stride)


def _mask_layout(unpooled: Dims) -> Layout:
    n, quads, z, y, x = unpooled._replace(c=ceil_div(unpooled.c, QUAD))
    return Layout.of((n, quads, z, y, x), (z * y * x * quads, 1, y * x * quads, x * quads, quads))


def _merged(size: Dims, tensors: dict[str, Layout]) -> tuple[Dims, dict[str, Layout]]:
    """Make rows as long as all tensors allow: a dense image, or a whole dense batch, is one row."""
    for axis in ("y", "z", "n"):
        count = getattr(size, axis)
        if count == 1:
            continue
        longer = size._replace(x=size.x * count, **{axis: 1})
        joined = {}
        for name, (own, stride, aligned) in tensors.items():
            step = stride.x if size.x > 1 else getattr(stride, axis)
            joined[name] = Layout(longer._replace(c=own.c), stride._replace(x=step, **{axis: 0}), aligned)
            if getattr(stride, axis) != step * size.x or image_span(joined[name], 2 * STRIP) >= MOST_INDEX:
                return size, tensors
        size, tensors = longer, joined
    return size, tensors


def _view(tensor: Layout, width: int, pooled: bool) -> View:
    n, c, z, y, x = tensor.stride
    if has_quads(tensor):
        return View(tensor.stride, Access.channels)
    strips = tensor.aligned and x == 1 and math.gcd(width, n, c, z, y) % STRIP == 0 and not pooled
    return View(tensor.stride, Access.pixels if strips else Access.elements)


def _thread_group(
    channels: int, items: int, adjacent: int, machine: Machine | None, *, windows: bool, sums: bool
) -> ThreadGroup:
    quads = ceil_div(channels, QUAD)
    planar_windows = windows and adjacent > 1
    most = 2 if adjacent == WARP else PLANAR_WINDOW_QUADS if planar_windows else min(WARP, MOST_THREADS // adjacent)
    columns = evened(quads, most, QUAD)
    lanes = min(MOST_THREADS // (columns * adjacent), ceil_div(items, adjacent)) * adjacent
    blocks = ceil_div(quads, columns) * ceil_div(items, lanes)
    most_rounds = ROUNDS_WITH_SUMS if sums else 1 if planar_windows else ROUNDS
    rounds = evened(ceil_div(blocks, BLOCKS_PER_SM * (machine.multiprocessors if machine else 1)), most_rounds)
    return ThreadGroup(columns, lanes, adjacent, rounds)
